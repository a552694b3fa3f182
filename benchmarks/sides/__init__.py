"""The sides of a timed comparison: the same work, done by this project and by its peers."""
