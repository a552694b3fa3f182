"""Gymnasium's spaces and wrappers, stepped on the host."""
