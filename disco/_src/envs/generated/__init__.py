"""Distributions of generated tasks, which discovery trains on."""
