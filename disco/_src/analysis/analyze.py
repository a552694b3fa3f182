"""Analyses a rule over one agent's lifetime, and adds the findings to a directory."""

from pathlib import Path
from typing import Any

from disco._src.agents.agent import Agent
from disco._src.agents.idle import idle_settings
from disco._src.analysis.analysis_file import Findings, read_analyses, write_analyses
from disco._src.analysis.lifetime import Analysis, AnalysisSettings
from disco._src.core.imports import file_digests
from disco._src.core.settings import flatten, merge, refuse_idle
from disco._src.envs.identity import env_identity
from disco._src.envs.loading import make_env
from disco._src.evaluation.identity import agent_identity, users_code
from disco._src.runs import workdir
from disco._src.runs.continuity import Part, Stated, check_same_run
from disco._src.runs.rule_file import load_rule
from disco._src.runs.run_record import record_start
from disco._src.runtime.progress import progress_bar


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
    keep_results: bool,
) -> Any:
    """Returns the rows of the table of terms."""
    from disco._src.analysis import figures as analysis  # Importing matplotlib takes a second.

    stored = load_rule(rule, allow_import)
    made = make_env(env)
    stored = stored.for_env(env, made).updated(config.rule, config.agent)
    given = flatten({"agent": config.agent, "rule": config.rule})
    refuse_idle([idle_settings(made, stored.rule, stored.agent)], given)
    agent = Agent(made, stored.rule, stored.agent)
    lifetime = Analysis(agent, stored.params, config, steps)
    settings = config.model_dump() | {
        "steps": steps,
        "agent": stored.agent.model_dump(),
        "rule": stored.rule.settings.model_dump(),
        "rule_digest": stored.digest,
    }
    code = file_digests([stored.kind, env, *stored.agent.import_paths])
    identities = {
        f"the environment {env}": env_identity(made),
        f"the code of {rule}, or of its agent,": agent_identity(agent, users_code(agent)),
    }
    with workdir.claim(directory):
        analyses = {(found.rule, found.env): found for found in read_analyses(directory)}
        if (old := analyses.get((rule, env))) is None or overwrite:
            record_start(directory, code)
            with progress_bar(lifetime.rollouts, "Analysing") as bar:
                found = lifetime.run(bar.update)
            analyses[rule, env] = Findings(
                rule=rule, env=env, settings=settings, identities=identities, snapshots=found
            )
            write_analyses(directory, list(analyses.values()))
        else:
            defaults = {"agent": stored.agent.defaults(), "rule": stored.rule.settings.defaults()}
            subject = f"{directory} holds an analysis that"
            stated = Stated(subject, merge(defaults, old.settings), settings)
            parts = [Part(name, old.identities.get(name), x) for name, x in identities.items()]
            check_same_run(directory, [stated], lambda: parts, code, keep_results)
    return analysis.term_rows(analyses[rule, env].snapshots)
