"""Analyses a rule over one agent's lifetime, and adds the findings to a directory."""

from pathlib import Path
from typing import Any

from disco._src.agents.agent import Agent
from disco._src.analysis.lifetime import Analysis, AnalysisSettings
from disco._src.core.errors import InputError
from disco._src.core.imports import file_digests
from disco._src.core.settings import differences, merge
from disco._src.core.trees import digest
from disco._src.envs.loading import make_env
from disco._src.runs.directory import warn_of_edits
from disco._src.runtime.progress import progress_bar, say
from disco._src.storage import workdir
from disco._src.storage.analysis_file import Findings, read_analyses, write_analyses
from disco._src.storage.rule_file import load_rule
from disco._src.storage.run_record import record_start


class AnalyzeConfig(AnalysisSettings):
    agent: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Changes to the rule's own agent settings, whose keys follow with the library's defaults."""
    rule: dict[str, Any] = {}  # noqa: RUF012
    """Changes to the rule's own hyperparameters."""


def analyze(
    rule: str,
    env: str,
    directory: Path,
    config: AnalyzeConfig,
    steps: int,
    overwrite: bool,
    allow_import: bool,
) -> Any:
    """Returns the rows of the table of terms."""
    from disco._src.report import analysis, contents, ownership, page, plots  # It takes a second.

    stored, made = load_rule(rule, allow_import), make_env(env)
    stored = stored.for_env(env, made).updated(config.rule, config.agent)
    lifetime = Analysis(Agent(made, stored.rule, stored.agent), stored.params, config, steps)
    settings = config.model_dump() | {
        "steps": steps,
        "agent": stored.agent.model_dump(),
        "rule": stored.rule.settings.model_dump(),
        "rule_digest": digest(stored.params),
    }
    code = file_digests([stored.kind, env, *stored.agent.import_paths])
    if not overwrite:
        warn_of_edits(directory, code)
    with workdir.claim(directory):
        analyses = {(found.rule, found.env): found for found in read_analyses(directory)}
        if (rule, env) not in analyses or overwrite:
            record_start(directory, code)
            with progress_bar(lifetime.rollouts, "Analysing") as bar:
                found = lifetime.run(bar.update)
            analyses[rule, env] = Findings(rule=rule, env=env, settings=settings, snapshots=found)
            write_analyses(directory, list(analyses.values()))
        defaults = {"agent": stored.agent.defaults(), "rule": stored.rule.settings.defaults()}
        if changed := differences(merge(defaults, analyses[rule, env].settings), settings):
            raise InputError(
                f"{directory} holds this analysis with another {', '.join(changed)}; "
                "choose another --workdir, or pass --overwrite"
            )
        with plots.styled():
            html = page.render_page([*contents.analysis_sections([*analyses.values()])])
        ownership.save({directory / workdir.ANALYSIS_PAGE: html.encode(errors="replace")})
    say(f"Saved {directory / workdir.ANALYSIS} and {directory / workdir.ANALYSIS_PAGE}")
    return analysis.term_rows(analyses[rule, env].snapshots)
