"""Hand-written rules to compare with."""
