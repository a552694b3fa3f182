"""Decides what each rule does on each environment: its settings, its steps and its scoring."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from disco._src.agents.rollout import observation_shapes
from disco._src.agents.settings import AgentSettings
from disco._src.core.errors import InputError, check_known
from disco._src.core.settings import Count, Settings, Size, flatten, merge, refuse_idle
from disco._src.core.spaces import box_of
from disco._src.envs import suites
from disco._src.envs.base import AnyEnvironment, action_space_of
from disco._src.envs.bsuite.game import Setting
from disco._src.evaluation.comparison import EvaluationJob, Record, idle_by_job
from disco._src.evaluation.lifetimes.programs import ScoringSettings
from disco._src.evaluation.playback.artifacts import TraceSettings
from disco._src.evaluation.results import origin_of
from disco._src.migrations.runs import with_recorded_encoder
from disco._src.networks.images import is_large
from disco._src.rules.base import needs_candidates
from disco._src.runs.objects import as_env, game_of, suites_of
from disco._src.runs.rule_file import StoredRule


class EvaluateConfig(ScoringSettings):
    seed: Count = 0
    """The first seed. The others follow it."""
    agent: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Changes to each rule's own agent settings, whose keys follow with the library's defaults."""
    rule: dict[str, Any] = {}  # noqa: RUF012
    """Changes to each rule's own hyperparameters, such as rule.discount."""
    traces: TraceSettings = TraceSettings()


class _Budget(Settings):
    steps: Count | None = None
    seeds: Size = 4


def steps_by_env(
    steps: int | Mapping[str, int] | None, envs: Mapping[str, Any]
) -> dict[str, int | None]:
    by_env = steps if isinstance(steps, Mapping) else dict.fromkeys(envs, steps)
    check_known("environment in steps", by_env, envs)
    return {name: _Budget.from_dict({"steps": by_env.get(name)}).steps for name in envs}


def num_seeds(seeds: int | None, envs: Mapping[str, Any]) -> int:
    """`seeds`, or else the most that a suite file of `envs` asks for."""
    if seeds is None:
        seeds = max(filter(None, (x.seeds for x in suites_of(envs.values()))), default=None)
    return _Budget.from_dict({} if seeds is None else {"seeds": seeds}).seeds


def default_steps(name: str, env: Any) -> int:
    return game_of(env).steps or _suite(name).steps


def _suite(env_name: str) -> suites.Suite:
    return suites.SUITES.get(suites.suite_of(env_name) or "", suites.NO_SUITE)


def make_jobs(
    rules: Mapping[str, StoredRule],
    steps: Mapping[str, int | None],
    config: EvaluateConfig | None = None,
    live: Mapping[str, Any] | None = None,
) -> list[EvaluationJob]:
    """`steps` names the environments. What it and `config` leave open, their suites decide."""
    config = config or EvaluateConfig()
    changes = config.model_dump(exclude_unset=True, exclude={"seed", "traces"})
    scoring = {key: changes[key] for key in changes.keys() & ScoringSettings.model_fields}
    live = {name: (live or {}).get(name, name) for name in steps}
    games = {name: game_of(env) for name, env in live.items()}

    def settle(rule: str, name: str, env: AnyEnvironment | None = None) -> StoredRule:
        agent = merge(games[name].agent, config.agent)
        try:
            return rules[rule].for_env(name, env).updated(config.rule, agent)
        except InputError as error:
            if len(rules) == 1:
                raise
            raise InputError(f"for {rule}: {error}") from error

    # Settings are checked first, since some environments take seconds to make.
    settled = {(rule, name): settle(rule, name) for rule in rules for name in steps}
    envs = {name: as_env(env) for name, env in live.items()}
    large = {name for name, env in envs.items() if _has_large_image(env)}
    jobs = []
    for (rule_name, env_name), stored in settled.items():
        asked, game = steps[env_name], games[env_name]
        if box_of(action_space_of(envs[env_name])):
            stored = settle(rule_name, env_name, envs[env_name])
        needs_candidates(stored.rule, action_space_of(envs[env_name]))  # Before any job runs.
        notes: Record = {"seen": stored.has_seen(env_name), "changes": flatten(changes)}
        if origin := origin_of(stored.provenance):
            notes["discovery"] = origin
        if game.references:
            notes["reference_scores"] = list(game.references)
        if env_name in large:
            notes["large_image"] = True
        job = EvaluationJob(
            rule_name,
            env_name,
            stored.rule,
            stored.params,
            envs[env_name],
            stored.agent,
            steps=default_steps(env_name, live[env_name]) if asked is None else asked,
            scoring=ScoringSettings.from_dict(_suite(env_name).scoring | game.scoring | scoring),
            notes=notes,
            former_digests=stored.former_digests,
        )
        if isinstance(setting := job.env, Setting):
            _check_protocol(setting, asked, stored.agent)
            most = setting.game.episodes * setting.longest
            notes = notes | {"bsuite_id": setting.name}
            job = job._replace(env=setting.game, steps=most, notes=notes, setting=setting)
        jobs.append(job)
    return jobs


def _has_large_image(env: AnyEnvironment) -> bool:
    if isinstance(env, Setting):  # None has an image, and to trace hundreds takes long.
        return False
    return any(is_large(leaf.shape) for leaf in jax.tree.leaves(observation_shapes(env)))


def _check_protocol(setting: Setting, steps: int | None, agent: AgentSettings) -> None:
    name = f"bsuite/{setting.name}"
    if steps is not None:
        raise InputError(
            f"{name} has a budget of {setting.game.episodes:,} episodes, so it takes no steps"
        )
    if agent.group_size is not None and agent.rollout_length < setting.longest:
        raise InputError(
            f"a group needs whole episodes, and those of {name} last up to {setting.longest:,} "
            f"steps; raise agent.rollout_length from {agent.rollout_length}"
        )


def check_settings_act(jobs: Sequence[EvaluationJob], config: EvaluateConfig) -> None:
    """Refuses a setting of the user's that has no effect in any of `jobs`."""
    given = flatten({"agent": config.agent, "rule": config.rule})
    refuse_idle(idle_by_job(jobs), given)


def continuing(job: EvaluationJob, records: Sequence[Record]) -> EvaluationJob:
    """`job`, with the agent that its stored `records` had, unless the user has chosen another."""
    if "large_image" not in job.notes or "agent.network.image_encoder" in job.notes["changes"]:
        return job
    own = (x for x in records if (x["rule"], x["env"]) == job.names)
    return job._replace(agent=with_recorded_encoder(job.agent, own))
