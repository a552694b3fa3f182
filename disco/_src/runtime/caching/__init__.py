"""What one command leaves for the next, beside JAX's cache of compiled programs."""
