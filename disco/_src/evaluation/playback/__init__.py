"""Trained agents, saved and played again."""
