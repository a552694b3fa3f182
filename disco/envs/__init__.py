"""Jittable environments: the interface, the built-in ones, and finding one by name."""
