"""Runs a saved agent again: scores it, and can record its episodes.

  python -m experiments.play agent.npz --save_traces=traces --video=agent.mp4

By default it plays the environment and the task that it learned on, from new starts.
"""

from disco._src.cli.command import Command
from disco._src.cli.flags import ConfigFlags
from disco._src.evaluation.playback.play import PlayConfig, play


class PlayFlags(ConfigFlags):
    env: str | None = None
    """The environment to score on, if not the one that the file names."""
    save_traces: str | None = None
    """A directory to record episodes in."""
    video: str | None = None
    """A new .mp4 or .gif file, for one episode as the environment draws it."""


def _run(flags: PlayFlags) -> None:
    [agent] = flags.sources("one agent file", only_one=True)
    traces, video = map(flags.optional_path, ("save_traces", "video"))
    print(play(agent, flags.settings(PlayConfig), flags.env, traces, flags.allow_import, video))


main = Command(__doc__, PlayFlags, {"": PlayConfig}, _run, takes_operands=True)
