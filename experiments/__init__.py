"""The commands, as in `python -m experiments.meta_train --help`. Their code is in `disco.cli`."""
