"""The scores of bsuite, and their tables and figures."""
