"""Makes one self-contained page that plays groups of rollouts side by side.

  python -m experiments.view traces --output=rollouts.html

It takes directories of traces, which evaluate --save_traces records, and JSON Lines files of chats.
"""

from disco._src.cli.command import Command
from disco._src.cli.flags import Flags
from disco._src.core.settings import PositiveCount
from disco._src.traces.viewer.view import view


class ViewFlags(Flags):
    output: str = "rollouts.html"
    """The page. It replaces an earlier one."""
    groups: PositiveCount | None = None
    """The groups to show of each family of tasks, for each run and training step. By default up
    to 16, and fewer once a step's groups pass 1 MiB."""


def _run(flags: ViewFlags) -> None:
    sources = flags.sources("a directory of traces, or a file of chats")
    view(sources, flags.path("output"), flags.groups)


main = Command(__doc__, ViewFlags, {}, _run, takes_operands=True)
