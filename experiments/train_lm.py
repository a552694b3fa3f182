"""Run `python -m experiments.train_lm --help`."""

import sys

from disco._src.cli.train_lm import main

if __name__ == "__main__":
    sys.exit(main())
