"""Other libraries' environments. Each is imported on first use."""
