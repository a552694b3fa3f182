"""`evaluate`: lifetimes with a fixed rule, and their scores."""
