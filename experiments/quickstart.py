"""Run `python -m experiments.quickstart --help`. The code is in `disco/cli/quickstart.py`."""

import sys

from disco.cli.quickstart import main

if __name__ == "__main__":
    sys.exit(main())
