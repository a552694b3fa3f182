"""Tasks of file work in a real shell, for a language model."""
