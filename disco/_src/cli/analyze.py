"""Shows what a rule does, over the lifetime of one agent that it trains.

  python -m experiments.analyze --rule=minidisco --env=gymnax/CartPole-v1 --workdir=runs/analysis

It finds how much of the policy's update familiar terms explain, which inputs the targets are
sensitive to and how far ahead, and what the agent's predictions encode. Writes analysis.json and
analysis.html, which gather all that has been analysed in the directory. experiments.report shows
the same figures.
"""

from disco._src.agents.settings import AgentSettings
from disco._src.analysis.analyze import AnalyzeConfig, analyze
from disco._src.cli.command import Command
from disco._src.cli.flags import ConfigFlags
from disco._src.core.settings import PositiveCount
from disco._src.evaluation.summary.table import layout
from disco._src.report.pages import analysis_page


class AnalyzeFlags(ConfigFlags):
    rule: str | None = None
    """Any rule that evaluate takes."""
    env: tuple[str, ...] = ()
    """An environment, named as for evaluate. Repeat the flag to see the rule on several."""
    steps: PositiveCount = 50_000
    """Environment steps of the agent's lifetime."""
    workdir: str = "runs/analysis"
    """The directory to write to."""
    overwrite: bool = False
    """Replace an analysis of this rule and environment that had other settings."""
    keep_results: bool = False
    """Keep such an analysis although the code has changed."""


def _run(flags: AnalyzeFlags) -> None:
    rule, directory, config = (
        flags.required("rule"),
        flags.path("workdir"),
        flags.settings(AnalyzeConfig),
    )
    options = flags.pick("steps", "overwrite", "allow_import", "keep_results")
    for env in flags.required("env"):
        print(layout(analyze(rule, env, directory, config, **options)))
        analysis_page(directory)


main = Command(__doc__, AnalyzeFlags, {"": AnalyzeConfig, "agent.": AgentSettings}, _run)
