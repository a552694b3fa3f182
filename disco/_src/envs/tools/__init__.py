"""Small tasks of tool use, in tokens."""
