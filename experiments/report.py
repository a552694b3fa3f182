"""Run `python -m experiments.report --help`. The code is in `disco/cli/report.py`."""

import sys

from disco.cli.report import main

if __name__ == "__main__":
    sys.exit(main())
