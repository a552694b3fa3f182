"""The examples that the guides link to."""
