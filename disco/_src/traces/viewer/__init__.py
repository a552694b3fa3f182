"""`view`: a page of stored episodes."""
