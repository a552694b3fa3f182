"""Searches over settings: tunings and sweeps."""
