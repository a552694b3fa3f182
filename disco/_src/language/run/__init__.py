"""`train_lm`: a whole training in its work directory."""
