"""Configs for meta_train. Each lists what it sets; `--helpfull` gives every key and default."""
