"""A stored rule in a training loop, and with a network, that are the user's own."""
