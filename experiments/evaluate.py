"""Run `python -m experiments.evaluate --help`. The code is in `disco/cli/evaluate.py`."""

import sys

from disco.cli.evaluate import main

if __name__ == "__main__":
    sys.exit(main())
