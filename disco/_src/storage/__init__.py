"""Writes files whole, and reads them without trusting them."""
