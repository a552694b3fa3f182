"""What all runs share: a work directory, its identity, config, checkpoints and writers."""
