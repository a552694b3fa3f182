"""A whole sweep, with its held-out scores and its report."""
