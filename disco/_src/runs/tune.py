"""A whole tuning in its work directory: each rule's search, its winner, and the winners' scores."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import jax

from disco._src.core.errors import InputError, check_known, unknown_name, warn
from disco._src.core.imports import Trust
from disco._src.core.settings import Count, Positive, Settings, Size, differences, flatten
from disco._src.evaluation.comparison import Comparison, EvaluationJob, Record
from disco._src.evaluation.search import Search, Trial, TrialRun
from disco._src.report import searches as search_tables
from disco._src.runs import directory as directories
from disco._src.runs import objects, tuning_plan
from disco._src.runs.config import Config, Overrides, PathLike, load_config
from disco._src.runs.directory import WAYS_OUT
from disco._src.runs.discover import run_discovery
from disco._src.runs.discovery_run import DiscoveryRun
from disco._src.runs.evaluate import EvaluationResult, EvaluationRun
from disco._src.runs.jobs import EvaluateConfig, default_steps, make_jobs, steps_by_env
from disco._src.runs.specialize import specialization
from disco._src.runs.tuning_plan import Contender
from disco._src.runs.writers import DEFAULT_WRITERS, Writers, check_writers
from disco._src.runtime.progress import progress_bar, say
from disco._src.runtime.signals import pause_if_asked, stopping_later
from disco._src.storage import workdir as files
from disco._src.storage.lifetime_checkpoints import LifetimeCheckpoints
from disco._src.storage.results import read_results, write_results
from disco._src.storage.rule_file import StoredRule, load_rule, save_rule
from disco._src.storage.run_record import record_start
from disco._src.storage.tuning_file import read_searches, write_searches

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# More than an evaluation can have seeds, so no tuning seed is ever among those that are reported.
TUNING_SEED_OFFSET = 2_000_000
DEFAULT_TRIALS, DEFAULT_SEEDS, TRIALS_AT_ONCE = 32, 2, 4
_PROGRESS_STEPS = 1000


@dataclasses.dataclass(frozen=True, repr=False)
class TuningResult(EvaluationResult):
    rules: dict[str, StoredRule]  # Each with its best hyperparameters, as in NAME.npz.
    searches: list[Search]  # As in tuning.json.

    def figure(self, kind: str = "budget") -> "Figure":
        """The best merit against the "budget", the "sensitivity", or one of an evaluation's."""
        from disco._src.report import plots, search_plots  # Importing matplotlib takes a second.

        own = {"budget": search_plots.best_so_far, "sensitivity": search_plots.sensitivity}
        if kind not in (known := [*own, "curves", "iqm", "profiles"]):
            raise unknown_name("figure", kind, known)
        with plots.styled():
            return own[kind](self.searches) if kind in own else super().figure(kind)

    def __repr__(self) -> str:
        scores = [super().__repr__()] if self.records else []
        return "\n\n".join([search_tables.winners_table(self.searches), *scores])


def tune(
    rules: Any,
    envs: Any,
    *,
    trials: int | None = None,
    seconds: float | None = None,
    steps: int | Mapping[str, int] | None = None,
    seeds: int | None = None,
    test_envs: Any = None,
    test_seeds: int | None = None,
    space: Mapping[str, Any] | None = None,
    per_env: bool = False,
    objective: str = "score",
    trials_at_once: int = TRIALS_AT_ONCE,
    evolve: int = 0,
    workdir: PathLike | None = None,
    config: Config = None,
    overrides: Overrides = None,
    overwrite: bool = False,
    allow_import: Trust = False,
    writers: Writers = DEFAULT_WRITERS,
    checkpoint_seconds: float = 300,
) -> TuningResult:
    """Gives each rule the same search for its hyperparameters, and scores the winners afresh.

    Args:
        rules: As for `evaluate`.
        envs: Those to tune on. A suite file stands for its validation split, or else its train.
        trials: Settings to try for each rule, its own first. 32 if no budget is given.
        seconds: Or the training time that each rule may use. With both, the first to run out.
        steps: Environment steps of each agent's training, as for `evaluate`.
        seeds: Agents for each trial and environment, by default 2.
        test_envs: Where the winners are scored. By default `envs`, or their suite file's test.
        test_seeds: Agents for that, on seeds that no trial has. By default what the suite
            file says, or else `seeds`, or 4. With 0 the winners are only saved.
        space: Changes to the rules' search spaces, by `KEY` or `RULE:KEY`. Each is a range such
            as "log 1e-4..1e-2", a list of choices, or None to leave the key alone.
        per_env: Search each environment apart, each with the whole budget.
        objective: The final "score", the "area" under the learning curve, or "both".
        trials_at_once: Trials that are chosen together, and run side by side.
        evolve: Trials whose steps a discovered rule spends first on evolving its meta-parameters.
        workdir: Where to save, and resume from. With None, only the result is kept.
        config: As for `evaluate`. A setting that it gives is not searched.
        overrides: Changes to that, by dotted key.
        overwrite: Start these rules afresh, replacing their results in `workdir`.
        allow_import: Import the code that rule files name: all, or these import paths.
        writers: As for `evaluate`. They get the winners' curves and scores.
        checkpoint_seconds: Time between checkpoints of unfinished lifetimes.

    Returns:
        The tuned `rules`, their `searches`, and the winners' `records` with `iqm()` and `figure()`.
    """
    directories.prepare_process()
    budget = {"trials": trials, "seconds": seconds, "seeds": seeds, "test_seeds": test_seeds}
    budget["evolve"] = evolve
    method = {"per_env": per_env, "objective": objective, "trials_at_once": trials_at_once}
    settings, given = TuningSettings.from_dict(budget | method), load_config(config, overrides)
    run = TuningRun(rules, envs, test_envs, steps, space or {}, settings, given, allow_import)
    with directories.given_or_temporary(workdir) as directory:
        return run.complete(directory, overwrite, writers, checkpoint_seconds)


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
    trials_at_once: Size = TRIALS_AT_ONCE
    """Trials that are chosen together, and run side by side. Raise it if cores are idle."""
    evolve: Count = 0
    """Trials whose steps a discovered rule spends first on evolving its meta-parameters, on a
    suite file's train split or else on --env. It searches with the rest."""


class TuningRun:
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
        if jax.process_count() > 1:
            raise InputError("tuning runs in one process, on all of its devices")
        sources = tuning_plan.file_names(rules)
        self._sources = [Path(x) for x in sources.values() if isinstance(x, str | os.PathLike)]
        rules = {name: objects.as_stored_rule(x, allow_import) for name, x in sources.items()}
        tuned_on = objects.named_envs(envs, ("validation", "train"))
        self._test_envs = objects.named_envs(test_envs or envs, ("test", "validation", "train"))
        trained_on = objects.named_envs(envs, ("train", "validation")) if settings.evolve else {}
        budgets = steps_by_env(steps, trained_on | tuned_on | self._test_envs)
        self._test_steps = {x: budgets[x] for x in self._test_envs}
        has_seeds = any(x.seeds for x in objects.suites_of(self._test_envs.values()))
        usual = None if has_seeds else settings.seeds
        self._test_seeds = usual if settings.test_seeds is None else settings.test_seeds
        self._per_env = settings.per_env
        if settings.per_env and self._test_seeds != 0:
            check_known("environment with a setting of its own", self._test_envs, tuned_on)
        for suite in objects.suites_of([*tuned_on.values(), *self._test_envs.values()]):
            try:
                suite.check_held_out(tuned_on, "tuning, if it is to stay held out")
            except InputError as error:
                warn(str(error))

        self.code = self._evaluation(rules, given).code  # It refuses what the scoring would.
        config = EvaluateConfig.from_dict(given)
        self._scoring = {key: x for key, x in given.items() if key not in ("agent", "rule")}
        jobs = make_jobs(rules, {x: budgets[x] for x in tuned_on}, config, tuned_on)
        asked = [objects.game_of(env).agent for env in tuned_on.values()]
        held = {
            k for x in [*asked, config.agent] for k in flatten({"agent": x, "rule": config.rule})
        }
        # What all the suite's games ask of the agent is part of what was tuned.
        shared = asked[0] if asked.count(asked[0]) == len(asked) else {}
        self._rules = {
            name: x.updated({}, shared).updated(config.rule, config.agent)
            for name, x in rules.items()
        }
        first_seed, self._searches = config.seed + TUNING_SEED_OFFSET, []
        for name, changes in tuning_plan.changes_by_rule(space, rules).items():
            for game in map(objects.game_of, (tuned_on | self._test_envs).values()):
                for key in flatten(game.agent, "agent."):
                    if changes.get(key) is not None:
                        raise InputError(f"{key} cannot be searched, since the suite file sets it")
            own = [job for job in jobs if job.rule_name == name]
            for group in [[job] for job in own] if settings.per_env else [own]:
                contender = Contender(name, rules[name], group, changes)
                search = Search(
                    rule=name,
                    envs=[job.env_name for job in group],
                    seeds=[first_seed + i for i in range(settings.seeds or DEFAULT_SEEDS)],
                    space=contender.space(held),
                    objective=settings.objective,
                    trials_at_once=settings.trials_at_once,
                    fixed=contender.fixed(),
                    max_trials=settings.trials or (None if settings.seconds else DEFAULT_TRIALS),
                    max_seconds=settings.seconds,
                )
                self._searches.append((search, contender))
        self._evolutions: dict[str, DiscoveryRun] = {}
        if settings.evolve:
            lifetimes = {k: budgets[k] or default_steps(k, x) for k, x in trained_on.items()}
            self._plan_evolutions(settings, trained_on, lifetimes)

    def _plan_evolutions(
        self, settings: TuningSettings, envs: Mapping[str, Any], lifetimes: Mapping[str, int]
    ) -> None:
        if settings.seconds or settings.per_env:
            raise InputError("--evolve needs a budget of --trials alone, and no --per_env")
        if settings.evolve >= (trials := settings.trials or DEFAULT_TRIALS):
            raise InputError(f"--evolve must leave at least one of the {trials} trials")
        for search, contender in self._searches:
            budget = settings.evolve * len(search.seeds) * sum(job.steps for job in contender.jobs)
            stored = self._rules[search.rule]
            if run := specialization(stored, envs, lifetimes, budget, search.seeds[0]):
                self._evolutions[search.rule] = run
                search.evolved, search.max_trials = settings.evolve, trials - settings.evolve
        if not self._evolutions:
            warn("--evolve has no effect, because no rule has meta-parameters to evolve")

    def _evolve(self, directory: Path, writers: Writers, checkpoint_seconds: float) -> None:
        """From here on, each rule that evolves has its new meta-parameters."""
        for place, (search, contender) in enumerate(self._searches):
            if run := self._evolutions.get(name := search.rule):
                say(f"Evolving {name} on {', '.join(run.envs)}.")
                folder = directory / files.EVOLUTION / name
                run_discovery(run, folder, False, writers, checkpoint_seconds)
                evolved = load_rule(folder / files.RULE, run.import_paths)
                new = {"params": evolved.params, "provenance": evolved.provenance}
                self._rules[name] = dataclasses.replace(self._rules[name], **new)
                jobs = [job._replace(params=evolved.params) for job in contender.jobs]
                self._searches[place] = search, contender._replace(jobs=jobs)

    def complete(
        self,
        directory: Path,
        overwrite: bool = False,
        writers: Writers = DEFAULT_WRITERS,
        checkpoint_seconds: float = 300,
    ) -> TuningResult:
        """Does what `directory` lacks, saving as it goes."""
        writers, searches = check_writers(writers), [search for search, _ in self._searches]
        paths = {name: directory / f"{name}.npz" for name in self._rules}
        for path in set(map(Path.resolve, paths.values())).intersection(
            source.expanduser().resolve() for source in self._sources
        ):
            raise InputError(f"tuning would replace {path}; choose another --workdir")
        with files.claim(directory):
            others = self._other_searches(directory, overwrite)
            if overwrite:
                _forget_scores(directory, self._rules)
                lifetimes = files.TRIAL_LIFETIMES, files.LIFETIMES
                files.remove(directory / files.EVOLUTION, list(self._rules))
                files.remove(directory, [*lifetimes, *(path.name for path in paths.values())])
                write_searches(directory, others)
            self._resume(directory)
            everyone = [*others, *searches]
            directories.warn_of_edits(directory, self.code)
            self._evolve(directory, writers, checkpoint_seconds)
            self._search(directory, everyone, checkpoint_seconds)
            winners = {}
            for name, stored in self._rules.items():
                its = [search for search in searches if search.rule == name]
                winners[name] = tuning_plan.tuned_rule(stored, its, self._per_env)
                if any(x.saved != x.best for x in its) and _forget_scores(directory, [name]):
                    say(f"{name} has a new best trial, which is scored in place of the old.")
                save_rule(paths[name], winners[name])
                for search in its:
                    search.saved = search.best
            write_searches(directory, everyone)
        if self._test_seeds == 0:
            return TuningResult([], winners, searches)
        say("Scoring each rule's best hyperparameters, on seeds that no trial has had.")
        scoring = self._evaluation(winners, self._scoring)
        scored = scoring.complete(directory, False, writers, checkpoint_seconds=checkpoint_seconds)
        return TuningResult(scored.records, winners, searches)

    def _evaluation(self, rules: Mapping[str, StoredRule], config: Config) -> EvaluationRun:
        steps = {name: x for name, x in self._test_steps.items() if x is not None}
        return EvaluationRun(rules, self._test_envs, steps, self._test_seeds or None, config)

    def _other_searches(self, directory: Path, overwrite: bool) -> list[Search]:
        """Those of rules that were tuned here before. They must have been tuned alike."""
        others = [search for search in read_searches(directory) if search.rule not in self._rules]
        for other, (search, _) in itertools.product(others, self._searches):
            if set(other.envs) != set(search.envs):
                continue
            if changed := differences(_terms(other), _terms(search)):
                raise InputError(
                    f"{directory} holds a search for {other.rule} that differs in "
                    f"{', '.join(changed)}; choose another --workdir, or name it too in --rule"
                    + " and pass --overwrite"
                    * (not overwrite)
                )
            if other.budget != search.budget:
                warn(f"{other.rule} had another budget in {directory}; name it too, to even that")
        return others

    def _resume(self, directory: Path) -> None:
        """Takes over the stored trials of these rules."""
        earlier, scored = read_searches(directory), {x["rule"] for x in read_results(directory)}
        for name in self._rules:
            before = [x for x in earlier if x.rule == name]
            if not before and (name in scored or (directory / f"{name}.npz").exists()):
                raise InputError(f"{directory} holds a {name} that no tuning made; {WAYS_OUT}")
            now = [x for x, _ in self._searches if x.rule == name]
            if before and [sorted(x.envs) for x in before] != [sorted(x.envs) for x in now]:
                raise InputError(f"{directory} has {name} tuned on other environments; {WAYS_OUT}")
            for old, new in zip(before, now, strict=False):
                if changed := differences(_deciding(old), _deciding(new)):
                    raise InputError(
                        f"{directory} holds a search for {name} that differs in "
                        f"{', '.join(changed)}. Only its budget may change; {WAYS_OUT}"
                    )
                new.trials, new.saved = old.trials, old.saved

    def _search(self, directory: Path, everyone: list[Search], checkpoint_seconds: float) -> None:
        """Runs round after round, each with the waiting trials of every search."""
        searches, evaluators = [search for search, _ in self._searches], dict[Any, Any]()

        def progress() -> int:
            return int(_PROGRESS_STEPS * sum(x.share_spent for x in searches) / len(searches))

        if not (jobs := self._next_round()):
            return
        record_start(directory, self.code)
        folder, seeds = directory / files.TRIAL_LIFETIMES, searches[0].seeds
        with (
            stopping_later() as signals,
            LifetimeCheckpoints(folder, checkpoint_seconds, None) as checkpoints,
            progress_bar(_PROGRESS_STEPS, "Tuning", progress()) as bar,
        ):
            while jobs:
                trials = {(job.rule_name, job.env_name): trial for job, trial in jobs}
                done = [
                    {"rule": rule, "env": env, "seed": run.seed}
                    for (rule, env), trial in trials.items()
                    for run in trial.runs
                    if run.env == env
                ]
                comparison = Comparison([job for job, _ in jobs], seeds, evaluators=evaluators)
                runs = comparison.run(lambda _: pause_if_asked(signals), done, checkpoints.of)
                with contextlib.closing(runs):
                    for records in runs:
                        for record in records[len(done) :]:
                            _add_run(trials[record["rule"], record["env"]], record)
                        write_searches(directory, everyone)
                        bar.update(progress() - bar.n)
                say(search_tables.standings(searches))
                jobs = self._next_round()

    def _next_round(self) -> list[tuple[EvaluationJob, Trial]]:
        jobs, failed = [], False
        for search, contender in self._searches:
            for number, trial in contender.waiting(search).items():
                try:
                    its = contender.jobs_with(trial.values, f"{search.rule}, trial {number}")
                    jobs += [(job, trial) for job in its]
                except InputError as error:
                    trial.error, failed = str(error), True
                    warn(f"trial {number} of {search.rule} counts as failed: {error}")
        return self._next_round() if failed and not jobs else jobs


def _deciding(search: Search) -> dict[str, Any]:
    """All that decides its trials' values and scores."""
    fields = search.model_dump(include={"seeds", "objective", "trials_at_once", "evolved", "fixed"})
    return fields | {"space": {key: str(x) for key, x in search.space.items()}}


def _terms(search: Search) -> dict[str, Any]:
    """What two searches must share for their merits to compare. Rollouts round the steps later."""
    keys = "steps", "episodes", "max_episode_steps", "reference_scores"
    by_env = {env: {key: its.get(key) for key in keys} for env, its in search.fixed.items()}
    return {"seeds": search.seeds, "objective": search.objective, **by_env}


def _add_run(trial: Trial, record: Record) -> None:
    if any((run.env, run.seed) == (record["env"], record["seed"]) for run in trial.runs):
        return
    prefix = "" if record["normalized_score"] is None else "normalized_"
    scores = {name: record[prefix + name] for name in ("score", "area")}
    about = {name: record[name] for name in ("env", "seed", "seconds")}
    trial.runs.append(TrialRun(**scores, **about, normalized=bool(prefix)))
    trial.runs.sort(key=lambda run: (run.env, run.seed))  # Threads end in any order.


def _forget_scores(directory: Path, rules: Collection[str]) -> bool:
    """Whether there were any."""
    records = read_results(directory)
    if len(kept := [x for x in records if x["rule"] not in rules]) < len(records):
        write_results(directory, kept)
    return len(kept) < len(records)
