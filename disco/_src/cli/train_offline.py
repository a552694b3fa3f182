"""Trains a new agent from stored traces alone: by imitation, distillation or offline RL.

  python -m experiments.train_offline traces --method=imitation --rewarded_only --output=agent.npz

It saves the agent, and then scores it on the environment that the traces came from, beside the
returns of the traces themselves.
"""

from disco._src.cli.command import Command
from disco._src.cli.flags import ConfigFlags, TraceFlags
from disco._src.offline.rules import AWRSettings
from disco._src.offline.train_offline import OfflineConfig, train_offline
from disco._src.runs.directory import new_file


class OfflineFlags(ConfigFlags, TraceFlags):
    training_step: str = "last"
    """Take the traces from this step of training; or `last`, for each agent's latest; or `all`."""
    method: str | None = None
    """imitation of the actions; distillation of the stored probabilities; or awr, offline RL by
    advantage-weighted regression."""
    output: str = "agent.npz"
    """The agent file to write."""
    overwrite: bool = False
    """Replace that file if it exists."""
    env: str | None = None
    """The environment to score on, if not the one that the traces name."""


def _run(flags: OfflineFlags) -> None:
    method, output = flags.required("method"), new_file(flags.path("output"), flags.overwrite)
    config = flags.settings(OfflineConfig)
    traces = flags.selection(flags.sources("the directories of the traces"))
    for line in train_offline(traces, method, output, config, flags.env, flags.allow_import):
        print(line)


main = Command(
    __doc__, OfflineFlags, {"": OfflineConfig, "rule.": AWRSettings}, _run, takes_operands=True
)
