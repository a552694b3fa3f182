"""`meta_train`: a whole discovery in its work directory."""
