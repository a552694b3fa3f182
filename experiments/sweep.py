"""Run `python -m experiments.sweep --help`. The code is in `disco/cli/sweep.py`."""

import sys

from disco.cli.sweep import main

if __name__ == "__main__":
    sys.exit(main())
