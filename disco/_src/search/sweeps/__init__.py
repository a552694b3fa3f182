"""`sweep`: a command for each combination of settings."""
