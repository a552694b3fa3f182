"""Exports traces as chats for fine-tuning, and imports chats or other libraries' rollouts.

  python -m experiments.convert traces --output=chats.jsonl --rewarded_only
  python -m experiments.convert chats.jsonl --output=traces
  python -m experiments.convert log.npz --output=traces --reward=after_action \\
      --final_observation=dropped

A directory is exported, as JSON Lines. A file is imported: an .npz file holds arrays that are named
as the fields of disco.LoggedSteps, and any other holds chats, as JSON Lines or one JSON array.
"""

from disco._src.cli.command import Command
from disco._src.cli.flags import TraceFlags
from disco._src.core.errors import InputError
from disco._src.core.settings import Size
from disco._src.runs.directory import new_file
from disco._src.traces import convert
from disco._src.traces.chats.chat import Dialect

_FOR_EXPORTING = ("training_step", "rewarded_only", "dialect", "bare")


class ConvertFlags(TraceFlags):
    output: str | None = None
    """The file to export to, or the directory to add to."""
    overwrite: bool = False
    """Replace the exported file if it exists."""
    dialect: Dialect = "openai"
    """How a call's arguments are exported: as JSON text for openai, and else as an object. A chat
    template would escape that text a second time, so choose transformers for one."""
    bare: bool = False
    """Leave out the reward, group, step and run. Messages, tools, options and a label stay."""
    reward: str | None = None
    """For arrays: whether a reward's row is after_action or with_observation."""
    final_observation: str | None = None
    """For arrays: whether an episode's last observation is dropped or kept."""
    num_actions: Size | None = None
    """For arrays without behaviour_logits."""


def _run(flags: ConvertFlags) -> None:
    [source] = flags.sources("one directory to export, or one file to import", only_one=True)
    output = flags.path("output")
    if not convert.is_foreign(source):
        convert.export_chats(
            flags.selection((source,)), new_file(output, flags.overwrite), flags.dialect, flags.bare
        )
    elif stray := flags.model_fields_set.intersection(_FOR_EXPORTING):
        raise InputError(f"--{min(stray)} is for exporting, and {source} would be imported")
    else:
        convert.import_file(
            source, output, flags.reward, flags.final_observation, flags.num_actions
        )


main = Command(__doc__, ConvertFlags, {}, _run, takes_operands=True)
