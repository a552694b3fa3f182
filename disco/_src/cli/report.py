"""Makes one self-contained page from any runs or sweeps, finished or not.

  python -m experiments.report runs/first runs/sweep --output=report.html --export=figures

It says which rule is best and how sure that is. Then it shows learning curves, scores, searches,
discoveries and the settings that differ. Directories are searched for runs at any depth.
"""

from disco._src.cli.command import Command
from disco._src.cli.flags import Flags
from disco._src.report.pages import report


class ReportFlags(Flags):
    output: str = "report.html"
    """The page. It replaces an earlier report."""
    export: str | None = None
    """A directory to write the numbers to as CSV, the tables as LaTeX, and each figure as PDF.
    If it holds an export of other runs, the files go into a folder inside it."""


def _run(flags: ReportFlags) -> None:
    directories = flags.sources("the directories of one or more runs")
    report(directories, flags.path("output"), flags.path("export") if flags.export else None)


main = Command(__doc__, ReportFlags, {}, _run, takes_operands=True)
