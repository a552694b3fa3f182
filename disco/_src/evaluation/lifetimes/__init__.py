"""Trains and scores whole lifetimes, and resumes them."""
