"""The executor of lifetimes, which `evaluate`, `tune`, validation and `disco.Evaluator` share.

It takes a list of `Runs`, cuts their lifetimes into batches that each fill one compiled program,
and trains all the batches in one pool of threads.
"""

import concurrent.futures
import functools
import math
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from disco._src.agents.agent import AgentState
from disco._src.agents.lifetime import CURVE_POINTS, Curve, curve_edges
from disco._src.core import trees
from disco._src.core.types import Tree
from disco._src.envs.host import Statistics
from disco._src.evaluation.lifetimes.programs import Programs
from disco._src.evaluation.lifetimes.result import FinalScore, Result, result_of
from disco._src.evaluation.lifetimes.resuming import (
    BatchState,
    Schedule,
    Store,
    concatenate,
    handles_of,
    take,
)
from disco._src.evaluation.lifetimes.training import AgentSpec, Algorithm, Span
from disco._src.runtime.devices import SPLIT, gather
from disco._src.runtime.signals import Paused
from disco._src.runtime.threads import Progress, one_of, side_by_side


class AgentSnapshot(NamedTuple):
    """One agent at one point of its life. The arrays are on the host."""

    seed: int
    task_number: int
    task: Tree
    params: Tree
    steps: int
    is_last: bool
    statistics: Statistics = ()  # Those of a host environment's wrappers, which the policy needs.


class Callback(Protocol):
    ages: Sequence[float]  # Shares of a life, rounded to the curve's points. Its end is seen too.

    def see(self, moment: AgentSnapshot) -> None: ...


class Runs(NamedTuple):
    """Each algorithm on each seed, with a lifetime on each task. Their results come together."""

    programs: Programs
    algorithms: Sequence[Algorithm]
    seeds: Sequence[int]
    steps: int  # Of each lifetime.
    callback: Callback | None = None
    store: Store | None = None
    small_batch: int | None = None  # Where they are a part of more runs, that of the whole.

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the lifetimes. A row is a place in this, flattened."""
        return len(self.algorithms), self.programs.num_tasks, len(self.seeds)

    @property
    def schedule(self) -> Schedule:
        rollouts = self.programs.num_rollouts(self.steps)
        ages = () if self.callback is None else (*self.callback.ages, 1)
        shown = {round(age * CURVE_POINTS) for age in ages}
        watched = {x for point, x in enumerate(curve_edges(rollouts).tolist()) if point in shown}
        return Schedule(rollouts, watched, self.programs.training.rollouts_per_call)


class _Batch(NamedTuple):
    place: int  # Of its `Runs`.
    rows: range
    size: int  # The last batch is filled up to this with repeats of its last agent.


class _Inputs(NamedTuple):
    """What the batches of one `Runs` share."""

    algorithms: Algorithm  # [M, ...], on the devices.
    specs: AgentSpec  # [rows], on the host.
    digest: str  # With a batch's rows, it names the batch's checkpoint.


class _Ended(NamedTuple):
    final: FinalScore  # [N]
    curve: Curve | None  # [N, the points that hold a rollout]
    seconds: np.ndarray  # [N]


def execute(
    work: Sequence[Runs], on_progress: Progress, runs_in_all: int = 1
) -> Generator[tuple[int, list[list[Result]]]]:
    """As each of `work` ends, yields its place and its results, by algorithm and seed.

    `on_progress` is told of the updates as they are made. If it raises `Paused`, every batch is
    saved first. `runs_in_all` counts those that are done too, so that a resumed command takes the
    programs that it would have.
    """
    by_place = [_batches(place, runs) for place, runs in enumerate(work)]
    batches = _in_order_of_compiling([batch for its in by_place for batch in its], work)
    threads = min(runs.programs.threads for runs in work) if len(batches) > 1 else 1
    inputs = functools.lru_cache(threads)(lambda place: _inputs(work[place]))

    @one_of(runs_in_all)
    def run(batch: _Batch, report: Progress) -> _Ended:
        return _run_batch(work[batch.place], inputs(batch.place), batch, report)

    jobs = [functools.partial(run, batch) for batch in batches]
    ended: dict[_Batch, _Ended] = {}
    left = list(map(len, by_place))
    for number, end in side_by_side(jobs, threads, on_progress):
        place = batches[number].place
        ended[batches[number]] = end
        left[place] -= 1
        if not left[place]:
            yield place, _results(work[place], concatenate(list(map(ended.pop, by_place[place]))))


def _batches(place: int, runs: Runs) -> list[_Batch]:
    programs, total = runs.programs, math.prod(runs.shape)
    size = (
        runs.small_batch
        or programs.small_batch(len(runs.algorithms) * len(runs.seeds), runs.steps)
        or programs.batch_size(total)
    )
    return [_Batch(place, range(total)[i : i + size], size) for i in range(0, total, size)]


def _in_order_of_compiling(batches: list[_Batch], work: Sequence[Runs]) -> list[_Batch]:
    """One batch of each program comes first, so that no thread waits for another's compiler."""
    firsts: dict[Programs, _Batch] = {}
    for batch in batches:
        firsts.setdefault(work[batch.place].programs, batch)
    return list(dict.fromkeys([*firsts.values(), *batches]))


def _inputs(runs: Runs) -> _Inputs:
    algorithms = runs.programs.stack(runs.algorithms)
    specs = runs.programs.specs(len(runs.algorithms), runs.seeds)
    digest = trees.digest((runs.algorithms, runs.seeds, runs.steps)) if runs.store else ""
    return _Inputs(algorithms, specs, digest)


def _run_batch(runs: Runs, inputs: _Inputs, batch: _Batch, report: Progress) -> _Ended:
    """Starts or restores the agents, trains them to the end of their lives, and scores them."""
    programs, store, schedule = runs.programs, runs.store, runs.schedule
    rows = np.minimum(batch.rows.start + np.arange(batch.size), batch.rows[-1])
    specs = programs.devices.put(take(inputs.specs, rows), SPLIT)
    name = trees.digest((inputs.digest, rows))

    def on_rollouts(count: int) -> None:
        report(len(batch.rows) * count * programs.agent.settings.updates_per_rollout)

    done = BatchState(programs.init(inputs.algorithms, specs), host=programs.host)
    if store:
        restore = functools.partial(done.restored, devices=programs.devices, schedule=schedule)
        whole = batch.size if len(batch.rows) == math.prod(runs.shape) else None
        done = store.load(name, restore, whole) or done
        del restore  # It holds the fresh state.
        on_rollouts(done.rollouts)  # Even of none, so that no batch starts after a stop.
    if done.final is None:
        show = functools.partial(_show, runs, inputs.specs, batch.rows)
        states = _train(runs, inputs.algorithms, specs, done, name, show, on_rollouts)
        done.state = None
        done.final = programs.score(inputs.algorithms, specs, states)
        if store:
            store.save(name, done.to_arrays(), can_wait=True)
    curve = take(done.curve, np.s_[:, schedule.points])
    return _Ended(done.final, curve, np.full(batch.size, done.seconds / len(batch.rows)))


def _train(
    runs: Runs,
    algorithms: Algorithm,
    specs: AgentSpec,
    done: BatchState,
    name: str,
    show: Callable[[AgentState, int], None],
    on_rollouts: Progress,
) -> AgentState:
    """Takes `done` to its last rollout. If `on_rollouts` raises to stop, it saves first."""
    store, schedule = runs.store, runs.schedule
    is_due = store.timer() if store else lambda: False
    stops: list[BaseException] = []
    wants_saving = False

    def should_pause(rollouts: int) -> bool:
        nonlocal wants_saving
        try:
            on_rollouts(rollouts)
        except (Paused, concurrent.futures.CancelledError) as stop:
            stops.append(stop)
        wants_saving = bool(stops) or is_due()
        return wants_saving

    assert done.state is not None
    if not done.rollouts and 0 in schedule.watched:
        show(done.state, 0)
    while done.rollouts < schedule.lifetime:
        stop = schedule.next_stop(done.rollouts, done.seconds)
        span = Span(done.rollouts, stop, schedule.lifetime)
        trained = runs.programs.training.advance(
            algorithms, specs, done.state, span, done.curve, should_pause
        )
        done.state = trained.states
        done.curve = trained.curve
        done.rollouts = trained.rollouts
        done.seconds += trained.seconds
        if done.rollouts == stop and stop in schedule.watched:
            show(done.state, stop)  # Before saving, since a resumed run will not come here again.
        if store and wants_saving:
            store.save(name, done.to_arrays())
        if stops:
            raise stops[0]
    return done.state


def _show(runs: Runs, specs: AgentSpec, rows: range, states: AgentState, rollouts: int) -> None:
    """Shows the callback each agent of a batch, after so many `rollouts`."""
    assert runs.callback is not None
    programs = runs.programs
    params = gather(states.learner.params)
    statistics: list[Statistics] = [()] * len(rows)
    if host := programs.host:
        statistics = [host.for_agent(host.statistics(x)) for x in handles_of(states)]
    for place, row in enumerate(rows):
        _, task_number, seed_number = map(int, np.unravel_index(row, runs.shape))
        snapshot = AgentSnapshot(
            seed=runs.seeds[seed_number],
            task_number=task_number,
            task=take(specs.task, row),
            params=take(params, place),
            steps=rollouts * programs.agent.settings.steps_per_rollout,
            is_last=rollouts == programs.num_rollouts(runs.steps),
            statistics=statistics[place],
        )
        runs.callback.see(snapshot)


def _results(runs: Runs, ended: _Ended) -> list[list[Result]]:
    programs, schedule = runs.programs, runs.schedule
    ends = curve_edges(schedule.lifetime)[schedule.points + 1].tolist()
    curve_steps = [end * programs.agent.settings.steps_per_rollout for end in ends]
    return [
        [
            result_of(seed, programs.env.families, curve_steps, *take(ended, rows))
            for seed, rows in zip(runs.seeds, by_task.T, strict=True)
        ]
        for by_task in np.arange(math.prod(runs.shape)).reshape(runs.shape)
    ]
