"""Tasks in a sandboxed shell."""
