"""What a tuning will search, checked in full before anything is trained or written."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import jax

from disco._src.core.errors import InputError, check_known, unknown_name
from disco._src.core.imports import Trust, file_digests, is_import_path
from disco._src.core.settings import Count, Positive, Settings, Size, flatten, nested
from disco._src.evaluation.comparison import env_identities, identified
from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.evaluation.jobs import EvaluateConfig, default_steps, make_jobs, steps_by_env
from disco._src.evaluation.lifetimes.programs import tasks_of
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.meta.run.specialize import specialization
from disco._src.runs import objects
from disco._src.runs.config import Config
from disco._src.runs.rule_file import StoredRule
from disco._src.runtime import cpu
from disco._src.search.tuning.contenders import Contender, known_keys
from disco._src.search.tuning.search import Search

# More than an evaluation can have seeds, so no tuning seed is ever among those that are reported.
TUNING_SEED_OFFSET = 2_000_000
_LARGEST_ROUND = 1024
DEFAULT_TRIALS = 32
DEFAULT_SEEDS = 2
# Small rounds let the sampler learn from more of the trials. An accelerator trains a large round in
# about the time of a small one.
_CPU_ROUND = 4
_ACCELERATOR_ROUND = 32


class TuningSettings(Settings):
    trials: Size | None = None
    """Settings to try for each rule, its own first. 32 if no budget is given."""
    seconds: Positive | None = None
    """Or the training time that each rule may use, without compiling. With both, the first to run
    out ends the search."""
    seeds: Size | None = None
    """Agents for each trial and environment, by default 2."""
    test_seeds: Count | None = None
    """Agents that score each winner, on seeds that no trial has. By default what the suite file
    says, or else --seeds, or 4. With 0 the winners are only saved."""
    per_env: bool = False
    """Tune one setting for each environment, each with the whole budget, and not one for all."""
    objective: Literal["score", "area", "both"] = "score"
    """What to maximise: the final score, the area under the learning curve, or both alike."""
    trials_at_once: Size | None = None
    """Trials that are chosen together, and run side by side: by default 4 on a CPU and 32 on an
    accelerator. A tuning that is resumed keeps its own."""
    evolve: Count = 0
    """Trials whose steps a discovered rule spends first on evolving its meta-parameters, on a
    suite file's train split or else on --env. It searches with the rest."""


class TuningPlan:
    """Checks everything that `tune` is given, before anything is written."""

    def __init__(
        self,
        rules: Any,
        envs: Any,
        test_envs: Any,
        steps: int | Mapping[str, int] | None,
        space: Mapping[str, Any],
        settings: TuningSettings,
        given: dict[str, Any],
        allow_import: Trust,
    ):
        _check_can_run(settings)
        self.per_env = settings.per_env
        self.chooses_round = settings.trials_at_once is not None
        sources = file_names(rules)
        self.sources = [Path(x) for x in sources.values() if isinstance(x, str | os.PathLike)]
        rules = {name: objects.as_stored_rule(x, allow_import) for name, x in sources.items()}

        tuned_on = objects.named_envs(envs, ("validation", "train"))
        self._test_envs = objects.named_envs(test_envs or envs, ("test", "validation", "train"))
        trained_on = objects.named_envs(envs, ("train", "validation")) if settings.evolve else {}
        budgets = steps_by_env(steps, trained_on | tuned_on | self._test_envs)
        self._test_steps = {x: budgets[x] for x in self._test_envs}
        self.test_seeds = _test_seeds(settings, self._test_envs)
        if settings.per_env and self.test_seeds != 0:
            check_known("environment with a setting of its own", self._test_envs, tuned_on)
        objects.check_held_out(trained_on | tuned_on, self._test_envs, "tuning")

        config = EvaluateConfig.from_dict(given)
        self._jobs = make_jobs(rules, {x: budgets[x] for x in tuned_on}, config, tuned_on)
        self._env_identities: dict[str, str] = {}
        scoring = self.evaluation(rules, given)  # It refuses what the scoring would.
        self._test_jobs = scoring.jobs if self.test_seeds != 0 else []
        self.code = scoring.code | file_digests([*trained_on, *tuned_on])

        suites_set = _set_by_suites([*tuned_on.values(), *self._test_envs.values()])
        self.scoring = _scoring_config(given, config, suites_set)
        self.rules = _as_tuned(rules, tuned_on, config)
        self.searches = self._plan_searches(rules, space, settings, config, suites_set)
        self.evolutions: dict[str, DiscoveryRun] = {}
        if settings.evolve:
            lifetimes = {k: budgets[k] or default_steps(k, x) for k, x in trained_on.items()}
            self._plan_evolutions(settings, trained_on, lifetimes, config.agent)

    def _plan_searches(
        self,
        rules: Mapping[str, StoredRule],
        space: Mapping[str, Any],
        settings: TuningSettings,
        config: EvaluateConfig,
        suites_set: set[str],
    ) -> list[tuple[Search, Contender]]:
        """One for each rule, or with `per_env` for each rule and environment."""
        held = suites_set | _set_by_user(config).keys()
        searches = []
        for name, changes in changes_by_rule(space, rules).items():
            for key in (key for key in sorted(suites_set) if changes.get(key) is not None):
                raise InputError(f"{key} cannot be searched, since the suite file sets it")
            own = [job for job in self._jobs if job.rule_name == name]
            for group in [[job] for job in own] if settings.per_env else [own]:
                contender = Contender(name, rules[name], group, changes)
                search = _new_search(contender, settings, config.seed, held)
                contender.check_acts(search.space)
                searches.append((search, contender))
        return searches

    def _plan_evolutions(
        self,
        settings: TuningSettings,
        envs: Mapping[str, Any],
        lifetimes: Mapping[str, int],
        agent: Mapping[str, Any],
    ) -> None:
        if settings.seconds or settings.per_env:
            raise InputError("--evolve needs a budget of --trials alone, and no --per_env")
        if settings.evolve >= (trials := settings.trials or DEFAULT_TRIALS):
            raise InputError(f"--evolve must leave at least one of the {trials} trials")
        for search, contender in self.searches:
            per_seed = sum(job.steps * len(tasks_of(job.env, 0)) for job in contender.jobs)
            budget = settings.evolve * len(search.seeds) * per_seed
            stored = self.rules[search.rule]
            if run := specialization(stored, envs, lifetimes, budget, search.seeds[0], agent):
                self.evolutions[search.rule] = run
                search.evolved, search.max_trials = settings.evolve, trials - settings.evolve
        if not self.evolutions:
            raise InputError("--evolve needs a rule with meta-parameters to evolve; leave it out")

    def identify(self) -> None:
        """Gives each search its identities, which its trials share. It traces each job's step."""
        # The scoring's too, since trials may change the globals that an environment writes to.
        self._env_identities = env_identities([*self._test_jobs, *self._jobs])
        by_name = {job.names: job for job in identified(self._jobs, self._env_identities)}
        for place, (search, contender) in enumerate(self.searches):
            jobs = [by_name[job.names] for job in contender.jobs]
            search.identities = {job.env_name: job.identities for job in jobs}
            self.searches[place] = search, contender._replace(jobs=jobs)

    def evaluation(self, rules: Mapping[str, StoredRule], config: Config) -> EvaluationRun:
        steps = {name: x for name, x in self._test_steps.items() if x is not None}
        seeds = self.test_seeds or None
        return EvaluationRun(
            rules,
            self._test_envs,
            steps,
            seeds,
            config,
            related=self._jobs,
            env_identities=self._env_identities,
        )


def _max_trials(settings: TuningSettings) -> int | None:
    return settings.trials or (None if settings.seconds else DEFAULT_TRIALS)


def _check_can_run(settings: TuningSettings) -> None:
    if jax.process_count() > 1:
        raise InputError("tuning runs in one process, on all of its devices")
    if min(settings.trials_at_once or 1, _max_trials(settings) or math.inf) > _LARGEST_ROUND:
        raise InputError(f"--trials_at_once is at most {_LARGEST_ROUND:,}")


def _test_seeds(settings: TuningSettings, envs: Mapping[str, Any]) -> int | None:
    """None leaves them to the suite file, or to the default of an evaluation."""
    if settings.test_seeds is not None:
        return settings.test_seeds
    return None if any(x.seeds for x in objects.suites_of(envs.values())) else settings.seeds


def _set_by_suites(envs: Iterable[Any]) -> set[str]:
    return {key for env in envs for key in flatten(objects.game_of(env).agent, "agent.")}


def _set_by_user(config: EvaluateConfig) -> dict[str, Any]:
    return flatten({"agent": config.agent, "rule": config.rule})


def _scoring_config(
    given: dict[str, Any], config: EvaluateConfig, suites_set: set[str]
) -> dict[str, Any]:
    """The winners hold the user's settings, but a suite file beats a rule's own."""
    again = nested({key: x for key, x in _set_by_user(config).items() if key in suites_set})
    return {key: x for key, x in given.items() if key not in ("agent", "rule")} | again


def _as_tuned(
    rules: Mapping[str, StoredRule], envs: Mapping[str, Any], config: EvaluateConfig
) -> dict[str, StoredRule]:
    """With the user's settings, and with what all the suite's games ask of the agent."""
    asked = [objects.game_of(env).agent for env in envs.values()]
    shared = asked[0] if asked.count(asked[0]) == len(asked) else {}
    return {
        name: rule.updated({}, shared).updated(config.rule, config.agent)
        for name, rule in rules.items()
    }


def _new_search(
    contender: Contender, settings: TuningSettings, seed: int, held: set[str]
) -> Search:
    default_round = _CPU_ROUND if cpu.in_use() else _ACCELERATOR_ROUND
    return Search(
        rule=contender.name,
        envs=[job.env_name for job in contender.jobs],
        seeds=[seed + TUNING_SEED_OFFSET + i for i in range(settings.seeds or DEFAULT_SEEDS)],
        space=contender.space(held),
        objective=settings.objective,
        trials_at_once=settings.trials_at_once or default_round,
        fixed=contender.fixed(),
        max_trials=_max_trials(settings),
        max_seconds=settings.seconds,
    )


def file_names(rules: Any) -> dict[str, Any]:
    """Each rule by the NAME of its NAME.npz: its own, its file's or its class's."""
    named = objects.named_rules(rules)

    def short(name: str) -> str:
        if is_import_path(name):
            return name.rpartition(":")[2]
        return Path(name).stem if name.endswith(".npz") or "/" in name else name

    def longer(name: str) -> str:
        """With its file's name if it is a class, or its folder's if it is a file."""
        file = Path(name.rpartition(":")[0])
        place = file.name.removesuffix(".py") if is_import_path(name) else Path(name).parent.name
        return f"{place}_{short(name)}" if place else short(name)

    shared = Counter(map(short, named))
    names = [longer(x) if shared[short(x)] > 1 else short(x) for x in named]
    names = list(named) if isinstance(rules, Mapping) else names
    for name in names:
        if not re.fullmatch(r"\w[^/\\\0]{0,99}", name):
            raise InputError(f"{name!r} cannot name a rule's file")
        if [x.lower() for x in names].count(name.lower()) > 1:
            raise InputError(f"two rules would be saved as {name}.npz; rename one")
    return dict(zip(names, named.values(), strict=True))


def changes_by_rule(
    space: Mapping[str, Any], rules: Mapping[str, StoredRule]
) -> dict[str, dict[str, Any]]:
    """`space` has keys `KEY`, for every rule that has it, and `RULE:KEY`, which win over those."""
    changes: dict[str, dict[str, Any]] = {name: {} for name in rules}
    for entry in sorted(space, key=lambda entry: ":" in entry):
        owner, _, key = map(str.strip, entry.rpartition(":"))
        check_known("rule in the search space", [owner] if owner else [], rules)
        known = {name: known_keys(rules[name]) for name in ([owner] if owner else rules)}
        if not (takers := [name for name, keys in known.items() if key in keys]):
            raise unknown_name("key to search", key, (x for keys in known.values() for x in keys))
        for name in takers:
            changes[name][key] = space[entry]
    return changes
