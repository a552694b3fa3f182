"""A whole tuning in its work directory: each rule's search, its winner, and the winners' scores."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from disco._src.core.errors import InputError, unknown_name, warn
from disco._src.core.imports import Trust
from disco._src.core.paths import user_path
from disco._src.evaluation.comparison import Comparison, EvaluationJob, Record
from disco._src.evaluation.continuity import parts_of
from disco._src.evaluation.evaluate import EvaluationResult
from disco._src.evaluation.lifetimes.checkpoints import LifetimeCheckpoints
from disco._src.evaluation.lifetimes.programs import ScoringSettings
from disco._src.evaluation.results import read_results, write_results
from disco._src.meta.run.discover import run_discovery
from disco._src.runs import directory as directories
from disco._src.runs import workdir as files
from disco._src.runs.config import Config, Overrides, PathLike, load_config
from disco._src.runs.continuity import Part, Stated, check_same_run, respellings
from disco._src.runs.directory import WAYS_OUT
from disco._src.runs.process import borrowing_process
from disco._src.runs.rule_file import StoredRule, load_rule, save_rule
from disco._src.runs.run_record import record_start
from disco._src.runs.writers import DEFAULT_WRITERS, Writers, check_writers
from disco._src.runtime.progress import progress_bar, say
from disco._src.runtime.signals import pause_if_asked, stopping_later
from disco._src.runtime.threads import one_of
from disco._src.search.tuning import tables as search_tables
from disco._src.search.tuning.contenders import tuned_rule
from disco._src.search.tuning.plan import TuningPlan, TuningSettings
from disco._src.search.tuning.search import Search, Trial, TrialRun
from disco._src.search.tuning.tuning_file import read_searches, write_searches

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PROGRESS_STEPS = 1000


@dataclasses.dataclass(frozen=True, repr=False)
class TuningResult(EvaluationResult):
    rules: dict[str, StoredRule]  # Each with its best hyperparameters, as in NAME.npz.
    searches: list[Search]  # As in tuning.json.

    def figure(self, kind: str = "budget") -> "Figure":
        """The best merit against the "budget", the "sensitivity", or one of an evaluation's."""
        from disco._src.evaluation.summary import plots  # Importing matplotlib takes a second.
        from disco._src.search.tuning import plots as search_plots

        own = {"budget": search_plots.best_so_far, "sensitivity": search_plots.sensitivity}
        if kind not in (known := [*own, "curves", "iqm", "profiles"]):
            raise unknown_name("figure", kind, known)
        with plots.styled():
            return own[kind](self.searches) if kind in own else super().figure(kind)

    def __repr__(self) -> str:
        scores = [super().__repr__()] if self.records else []
        return "\n\n".join([search_tables.winners_table(self.searches), *scores])


@borrowing_process()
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
    trials_at_once: int | None = None,
    evolve: int = 0,
    workdir: PathLike | None = None,
    config: Config = None,
    overrides: Overrides = None,
    overwrite: bool = False,
    allow_import: Trust = False,
    writers: Writers = DEFAULT_WRITERS,
    checkpoint_seconds: float = 300,
    keep_results: bool = False,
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
        trials_at_once: Trials that are chosen together, and run side by side: by default 4 on a
            CPU and 32 on an accelerator.
        evolve: Trials whose steps a discovered rule spends first on evolving its meta-parameters.
        workdir: Where to save, and resume from. With None, only the result is kept.
        config: As for `evaluate`. A setting that it gives is not searched.
        overrides: Changes to that, by dotted key.
        overwrite: Start these rules afresh, replacing their results in `workdir`.
        allow_import: Import the code that rule files name: all, or these import paths.
        writers: As for `evaluate`. They get the winners' curves and scores, and any evolution's.
        checkpoint_seconds: Time between checkpoints of unfinished lifetimes.
        keep_results: As for `evaluate`.

    Returns:
        The tuned `rules`, their `searches`, and the winners' `records` with `iqm()` and `figure()`.
    """
    budget = {"trials": trials, "seconds": seconds, "seeds": seeds, "test_seeds": test_seeds}
    budget["evolve"] = evolve
    method = {"per_env": per_env, "objective": objective, "trials_at_once": trials_at_once}
    settings, given = TuningSettings.from_dict(budget | method), load_config(config, overrides)
    plan = TuningPlan(rules, envs, test_envs, steps, space or {}, settings, given, allow_import)
    with directories.given_or_temporary(workdir) as directory:
        run = TuningRun(plan)
        return run.complete(directory, overwrite, writers, checkpoint_seconds, keep_results)


class TuningRun:
    def __init__(self, plan: TuningPlan):
        self._plan = plan

    def first_round(self) -> Comparison:
        """The trials that a new tuning starts with, whose `batches()` a dry run reports on."""
        return Comparison([job for job, _ in self._next_round()], self._plan.searches[0][0].seeds)

    def complete(
        self,
        directory: Path,
        overwrite: bool = False,
        writers: Writers = DEFAULT_WRITERS,
        checkpoint_seconds: float = 300,
        keep_results: bool = False,
    ) -> TuningResult:
        """Does what `directory` lacks, saving as it goes."""
        writers, searches = check_writers(writers), [search for search, _ in self._plan.searches]
        paths = {name: directory / f"{name}.npz" for name in self._plan.rules}
        written = [*paths.values(), *(directory / files.EVOLUTION / name for name in paths)]
        for path in (user_path(source).resolve() for source in self._plan.sources):
            if any(path.is_relative_to(x.resolve()) for x in written):
                raise InputError(f"tuning would replace {path}; choose another --workdir")
        with files.claim(directory):
            others = self._join(directory, overwrite, keep_results)
            if overwrite:
                self._start_afresh(directory, others, paths.values())
            everyone = [*others, *searches]
            self._evolve(directory, writers, checkpoint_seconds, keep_results)
            self._search(directory, everyone, checkpoint_seconds)
            winners = {name: self._save_winner(name, path) for name, path in paths.items()}
            write_searches(directory, everyone)
        if self._plan.test_seeds == 0:
            return TuningResult([], winners, searches)
        say("Scoring each rule's best hyperparameters, on seeds that no trial has had.")
        scoring = self._plan.evaluation(winners, self._plan.scoring)
        scored = scoring.complete(
            directory, False, writers, False, checkpoint_seconds, keep_results
        )
        return TuningResult(scored.records, winners, searches)

    def _read(self, directory: Path) -> list[Search]:
        """Its searches, with each file's name spelled as it is in this run."""
        stored = read_searches(directory)
        if not (directory / files.TRIAL_LIFETIMES).exists():  # One that never began binds nobody.
            stored = [search for search in stored if any(trial.runs for trial in search.trials)]
        given = {env for search, _ in self._plan.searches for env in search.envs}
        names = respellings({env for search in stored for env in search.envs}, given)
        return [search.renamed(names) for search in stored]

    def _join(self, directory: Path, overwrite: bool, keep_results: bool) -> list[Search]:
        """Takes over these rules' stored trials, and gives the searches of other rules."""
        stored = self._read(directory)
        others = [search for search in stored if search.rule not in self._plan.rules]
        resumed = [] if overwrite else self._resumed(directory, stored)
        if not self._plan.chooses_round:
            self._keep_rounds(resumed, [] if overwrite else others)
        advice = f". Only its budget may change; {WAYS_OUT}"
        own = (
            Stated(_holds(directory, old), _deciding(old), _deciding(new), advice=advice)
            for old, new in resumed
        )
        settings = itertools.chain(self._beside(directory, others, overwrite), own)
        find_parts = functools.partial(self._identify, others if overwrite else stored)
        check_same_run(directory, settings, find_parts, self._plan.code, keep_results)
        for old, new in resumed:
            new.trials = old.trials
            new.saved = old.saved
        return others

    def _keep_rounds(self, resumed: list[tuple[Search, Search]], others: list[Search]) -> None:
        """The default depends on the machine, and the rules of one directory search alike."""
        sizes = [search.trials_at_once for search in (*(old for old, _ in resumed), *others)]
        for search, _ in self._plan.searches if sizes else ():
            search.trials_at_once = sizes[0]
        for old, new in resumed:
            new.trials_at_once = old.trials_at_once

    def _resumed(self, directory: Path, stored: list[Search]) -> list[tuple[Search, Search]]:
        """Each stored search of these rules, with the one that goes on from it."""
        scored = {record["rule"] for record in read_results(directory)}
        pairs = []
        for name in self._plan.rules:
            before = [x for x in stored if x.rule == name]
            if not before and (name in scored or (directory / f"{name}.npz").exists()):
                raise InputError(f"{directory} holds a {name} that no tuning made; {WAYS_OUT}")
            now = [(x, contender) for x, contender in self._plan.searches if x.rule == name]
            if before and [sorted(x.envs) for x in before] != [sorted(x.envs) for x, _ in now]:
                raise InputError(f"{directory} has {name} tuned on other environments; {WAYS_OUT}")
            for old, (new, contender) in zip(before, now, strict=False):
                old.fixed = contender.with_defaults(old.fixed)
                pairs.append((old, new))
        return pairs

    def _beside(self, directory: Path, others: list[Search], overwrite: bool) -> Iterator[Stated]:
        """Rules that were tuned here before on these environments must have been tuned alike."""
        advice = "; choose another --workdir, or name it too in --rule"
        advice += "" if overwrite else " and pass --overwrite"
        for other, (search, _) in itertools.product(others, self._plan.searches):
            if set(other.envs) != set(search.envs):
                continue
            yield Stated(_holds(directory, other), _terms(other), _terms(search), advice=advice)
            if other.budget != search.budget:
                raise InputError(
                    f"{other.rule} had another budget in {directory}; give the same --trials and "
                    "--seconds, name it too in --rule, or choose another --workdir"
                )

    def _identify(self, stored: list[Search]) -> list[Part]:
        """Gives the plan its identities, and sets them beside those that are stored."""
        self._plan.identify()
        records = [
            {"rule": search.rule, "env": env, **search.identities.get(env, {})}
            for search in stored
            for env in search.envs
        ]
        jobs = [job for _, contender in self._plan.searches for job in contender.jobs]
        return parts_of(jobs, records, tried_in_part=True)

    def _start_afresh(self, directory: Path, others: list[Search], rules: Collection[Path]) -> None:
        _forget_scores(directory, self._plan.rules)
        files.remove(directory / files.EVOLUTION, list(self._plan.rules))
        files.remove(directory, [files.TRIAL_LIFETIMES, files.LIFETIMES, *(x.name for x in rules)])
        write_searches(directory, others)

    def _save_winner(self, name: str, path: Path) -> StoredRule:
        searches = [search for search, _ in self._plan.searches if search.rule == name]
        winner = tuned_rule(self._plan.rules[name], searches, self._plan.per_env)
        if any(x.saved != x.best for x in searches) and _forget_scores(path.parent, [name]):
            say(f"{name} has a new best trial, which is scored in place of the old.")
        save_rule(path, winner)
        for search in searches:
            search.saved = search.best
        return winner

    def _evolve(
        self, directory: Path, writers: Writers, checkpoint_seconds: float, keep_results: bool
    ) -> None:
        """From here on, each rule that evolves has its new meta-parameters."""
        for place, (search, contender) in enumerate(self._plan.searches):
            if run := self._plan.evolutions.get(name := search.rule):
                say(f"Evolving {name} on {', '.join(run.envs)}.")
                folder = directory / files.EVOLUTION / name
                run_discovery(
                    run,
                    folder,
                    False,
                    writers,
                    checkpoint_seconds,
                    more_follows=True,
                    keep_results=keep_results,
                )
                evolved = load_rule(folder / files.RULE, run.import_paths)
                weights: dict[str, Any] = {
                    "params": evolved.params,
                    "former_digests": evolved.former_digests,
                }
                new: dict[str, Any] = weights | {"provenance": evolved.provenance}
                self._plan.rules[name] = dataclasses.replace(self._plan.rules[name], **new)
                jobs = [job._replace(**weights) for job in contender.jobs]
                self._plan.searches[place] = search, contender._replace(jobs=jobs)

    def _search(self, directory: Path, everyone: list[Search], checkpoint_seconds: float) -> None:
        """Runs round after round, each with the waiting trials of every search."""
        searches, evaluators = [search for search, _ in self._plan.searches], dict[Any, Any]()

        def progress() -> int:
            return int(_PROGRESS_STEPS * sum(x.share_spent for x in searches) / len(searches))

        if not (jobs := self._next_round()):
            return
        record_start(directory, self._plan.code)
        write_searches(directory, everyone)  # Its identities vouch for the unfinished lifetimes.
        folder, seeds = directory / files.TRIAL_LIFETIMES, searches[0].seeds
        with (
            stopping_later() as signals,
            LifetimeCheckpoints(folder, checkpoint_seconds, None) as checkpoints,
            progress_bar(_PROGRESS_STEPS, "Tuning", progress()) as bar,
            one_of(jobs=2),  # However few trials of a round are left after a stop.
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
                runs = comparison.run(lambda _: pause_if_asked(signals), done, checkpoints)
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
        for search, contender in self._plan.searches:
            for number, trial in contender.waiting(search).items():
                try:
                    its = contender.jobs_with(trial.values, f"{search.rule}, trial {number}")
                    jobs += [(job, trial) for job in its]
                except InputError as error:
                    trial.error, failed = str(error), True
                    warn(f"trial {number} of {search.rule} counts as failed: {error}")
        return self._next_round() if failed and not jobs else jobs


def _holds(directory: Path, search: Search) -> str:
    return f"{directory} holds a search for {search.rule} that"


def _deciding(search: Search) -> dict[str, Any]:
    """All that decides its trials' values and scores."""
    fields = search.model_dump(include={"seeds", "objective", "trials_at_once", "evolved", "fixed"})
    return fields | {"space": {key: str(x) for key, x in search.space.items()}}


def _terms(search: Search) -> dict[str, Any]:
    """What two searches must share for their merits to compare. Rollouts round the steps later."""
    defaults = {"steps": None, **ScoringSettings.defaults(), "reference_scores": None}
    by_env = {
        env: {key: its.get(key, x) for key, x in defaults.items()}
        for env, its in search.fixed.items()
    }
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
