"""The executor of lifetimes, which `evaluate`, `tune`, validation and `disco.Evaluator` share.

It takes a list of `Runs`, and trains the batches of their lifetimes in one pool of threads.
"""

import collections
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from disco._src.agents.agent import AgentState
from disco._src.agents.lifetime import Curve
from disco._src.core.types import Tree
from disco._src.envs.host import Statistics
from disco._src.evaluation.lifetimes.batches import Batch, first_of_each_program, plan
from disco._src.evaluation.lifetimes.programs import Programs
from disco._src.evaluation.lifetimes.result import FinalScore, Result, result_of
from disco._src.evaluation.lifetimes.resuming import BatchState, concatenate, handles_of, take
from disco._src.evaluation.lifetimes.runs import AgentSnapshot, Runs
from disco._src.evaluation.lifetimes.training import AgentSpec, Span
from disco._src.runtime.devices import COPIED, SPLIT, gather
from disco._src.runtime.signals import Paused
from disco._src.runtime.threads import Progress, in_background, one_of, side_by_side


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
    with contextlib.closing(execute_by_batch(work, on_progress, runs_in_all)) as ending:
        for results in ending:
            yield from results.items()


def execute_by_batch(
    work: Sequence[Runs], on_progress: Progress, runs_in_all: int = 1
) -> Generator[dict[int, list[list[Result]]]]:
    """As `execute`, with the runs that end together in one dictionary."""
    batches = plan(work)
    threads = min(runs.programs.threads for runs in work) if len(batches) > 1 else 1
    locks = collections.defaultdict[Any, threading.Lock](threading.Lock)

    firsts = first_of_each_program(batches)
    following = dict(zip(map(id, firsts), [*firsts[1:], None], strict=False))

    @one_of(runs_in_all)
    def run(batch: Batch, its_locks: list[threading.Lock], report: Progress) -> _Ended:
        # While an accelerator trains, the cores have nothing else to do.
        if id(batch) in following and not batch.programs.is_threaded:
            soon(functools.partial(batch.compile, training=False))
            if later := following[id(batch)]:
                soon(later.compile)
        with contextlib.ExitStack() as stack:
            for lock in its_locks:
                stack.enter_context(lock)
            return _run_batch(batch, report)

    jobs = [
        functools.partial(run, batch, [locks[x] for x in batch.programs.own_devices])
        for batch in batches
    ]
    by_row: list[dict[int, _Ended]] = [{} for _ in work]
    with (
        in_background() as soon,
        contextlib.closing(side_by_side(jobs, threads, on_progress)) as ending,
    ):
        for number, ended in ending:
            results = {}
            for column, life in enumerate(batches[number].lives):
                rows = by_row[life.place]
                rows[life.row] = take(ended, np.s_[column : column + 1])
                if len(rows) == life.runs.num_lifetimes:
                    whole = concatenate([rows.pop(row) for row in sorted(rows)])
                    results[life.place] = _results(life.runs, whole)
            if results:
                yield results


def _run_batch(batch: Batch, report: Progress) -> _Ended:
    """Starts or restores the agents, trains them to the end of their lives, and scores them."""
    programs, lives, schedule = batch.programs, batch.lives, batch.schedule
    weights, on_host = batch.inputs()
    weights = programs.devices.put(weights, COPIED)
    specs = programs.devices.put(on_host, SPLIT)

    reported = 0

    def on_rollouts(count: int) -> None:
        nonlocal reported
        before = reported
        reported += count
        report(sum(life.runs.updates(reported) - life.runs.updates(before) for life in lives))

    done = BatchState(programs.init(specs), host=programs.host)
    if saved := [life.saved for life in lives if life.saved]:
        done.restore(saved, programs.devices, schedule)
    if any(life.runs.store for life in lives):
        on_rollouts(done.rollouts)  # Even of none, so that no batch starts after a stop.
    if done.final is None:
        show = functools.partial(_show, batch, on_host.task)
        states = _train(batch, weights, specs, done, show, on_rollouts)
        done.state = None
        done.final = programs.score(specs, states)
        _save(batch, done, can_wait=True)
    curve = take(done.curve, np.s_[:, schedule.points])
    return _Ended(done.final, curve, np.full(batch.size, done.seconds / len(lives)))


def _train(
    batch: Batch,
    weights: Tree,
    specs: AgentSpec,
    done: BatchState,
    show: Callable[[AgentState, int], None],
    on_rollouts: Progress,
) -> AgentState:
    """Takes `done` to its last rollout. If `on_rollouts` raises to stop, it saves first."""
    schedule = batch.schedule
    store = next((life.runs.store for life in batch.lives if life.runs.store), None)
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
        trained = batch.programs.training.advance(
            weights, specs, done.state, span, done.curve, should_pause
        )
        done.state = trained.states
        done.curve = trained.curve
        done.rollouts = trained.rollouts
        done.seconds += trained.seconds
        if done.rollouts == stop and stop in schedule.watched:
            show(done.state, stop)  # Before saving, since a resumed run will not come here again.
        if wants_saving:
            _save(batch, done)
        if stops:
            raise stops[0]
    return done.state


def _save(batch: Batch, done: BatchState, can_wait: bool = False) -> None:
    """Each lifetime by itself, so that it can go on in any batch."""
    if any(life.runs.store for life in batch.lives):
        each = done.to_arrays(len(batch.lives), batch.schedule)
        for life, arrays in zip(batch.lives, each, strict=True):
            if store := life.runs.store:
                store.save(life.digest, life.row, arrays, can_wait)


def _show(batch: Batch, tasks: Tree, states: AgentState, rollouts: int) -> None:
    """Shows each agent to its callback, after so many `rollouts`. `tasks` are [N, ...]."""
    programs = batch.programs
    params = gather(states.learner.params)
    statistics: list[Statistics] = [()] * batch.size
    if host := programs.host:
        statistics = [host.for_agent(host.statistics(x)) for x in handles_of(states)]
    log = states.actor.log
    played = [rollouts] * batch.size if log is None else gather(log.rollouts).tolist()
    for column, life in enumerate(batch.lives):
        snapshot = AgentSnapshot(
            seed=life.seed,
            task_number=life.task_number,
            task=take(tasks, column),
            params=take(params, column),
            steps=played[column] * programs.agent.settings.steps_per_rollout,
            is_last=rollouts == batch.schedule.lifetime,
            statistics=statistics[column],
        )
        assert life.runs.callback is not None
        life.runs.callback.see(snapshot)


def _results(runs: Runs, ended: _Ended) -> list[list[Result]]:
    return [
        [
            _result(runs.programs, seed, take(ended, rows))
            for seed, rows in zip(runs.seeds, by_task.T, strict=True)
        ]
        for by_task in np.arange(runs.num_lifetimes).reshape(runs.shape)
    ]


def _result(programs: Programs, seed: int, ended: _Ended) -> Result:
    """From `ended` [tasks, ...]. A rollout of many episodes may have skipped a point."""
    final, curve, seconds = ended
    ends = []
    if curve is not None:
        curve = take(curve, np.s_[:, curve.rollouts[0] > 0])
        ends = np.cumsum(curve.rollouts[0]).tolist()
    curve_steps = [end * programs.agent.settings.steps_per_rollout for end in ends]
    return result_of(seed, programs.env.families, curve_steps, final, curve, seconds)
