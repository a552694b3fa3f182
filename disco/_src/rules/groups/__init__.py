"""Objectives that learn from groups of whole episodes."""
