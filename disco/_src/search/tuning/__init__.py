"""`tune`: the same search for each rule's hyperparameters."""
