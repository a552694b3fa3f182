"""The estimator that needs no derivative."""
