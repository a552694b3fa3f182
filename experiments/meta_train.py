"""Run `python -m experiments.meta_train --help`. The code is in `disco/cli/meta_train.py`."""

import sys

from disco.cli.meta_train import main

if __name__ == "__main__":
    sys.exit(main())
