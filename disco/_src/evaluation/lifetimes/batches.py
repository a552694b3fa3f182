"""Gathers the lifetimes that share a program into batches. It compiles and runs nothing."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from disco._src.core import trees
from disco._src.core.types import Tree
from disco._src.evaluation.lifetimes.programs import Programs
from disco._src.evaluation.lifetimes.resuming import Saved, Schedule
from disco._src.evaluation.lifetimes.runs import Runs
from disco._src.evaluation.lifetimes.training import AgentSpec, Algorithm, Call
from disco._src.runtime.devices import COPIED, SPLIT

# A process can keep only about twenty environments' programs. Were each seed to go round more of
# them, every one would be forgotten and traced again before its next turn.
_WAVE = 8


class Life(NamedTuple):
    """One lifetime to be trained."""

    runs: Runs
    place: int  # Of its `runs` in the list of all.
    row: int
    algorithm: Algorithm  # Checked.
    task_number: int
    seed: int
    digest: str  # That of its `runs`, if they have a store.
    saved: Saved | None


class Batch(NamedTuple):
    """Lifetimes that train in one call of a program, and have all come equally far."""

    programs: Programs  # On the devices that it takes.
    lives: Sequence[Life]
    size: int  # Repeats of the last lifetime fill it up to this.
    shares_weights: bool  # Whether all have one rule's meta-parameters, which is faster.

    @property
    def schedule(self) -> Schedule:
        return self.lives[0].runs.schedule

    def inputs(self) -> tuple[Tree, AgentSpec]:
        """On the host, its shared meta-parameters and its specs [N]."""
        wanted = [(x.algorithm, x.runs.setting or x.task_number, x.seed) for x in self.lives]
        wanted += wanted[-1:] * (self.size - len(wanted))
        return self.programs.inputs(wanted, self.shares_weights)

    def compile(self, training: bool = True) -> None:
        """Its programs, ahead of their first calls."""
        weights, specs = self.inputs()
        put = self.programs.devices.put
        rollouts = self.schedule.lifetime
        self.programs.compile(put(weights, COPIED), put(specs, SPLIT), rollouts, training)

    def calls(self) -> list[Call]:
        """Its programs in their order, each with the shapes of its arguments."""
        weights = self.lives[0].algorithm.rule_params
        return self.programs.calls(weights, self.size, self.shares_weights)


def plan(work: Sequence[Runs]) -> list[Batch]:
    """The batches of `work`, in its order, but with one of each program first.

    That way no thread waits for another's compiler. Many programs go in waves.
    """
    groups: dict[Hashable, list[Life]] = {}
    for kind, life in _lives(work):
        groups.setdefault((kind, life.saved and life.saved.stage), []).append(life)

    batches: list[Batch] = []
    taken = 0
    for lives in groups.values():
        batches += _cut(lives, taken)
        taken += batches[-1].programs.devices.count
    batches.sort(key=lambda batch: batch.lives[0].place)
    firsts = first_of_each_program(batches)
    waves = {batch.programs: number // _WAVE for number, batch in enumerate(firsts)}
    ordered = sorted([*firsts, *batches], key=lambda batch: waves[batch.programs])
    return list({id(batch): batch for batch in ordered}.values())


def first_of_each_program(batches: Sequence[Batch]) -> list[Batch]:
    firsts: dict[Programs, Batch] = {}
    for batch in batches:
        firsts.setdefault(batch.programs, batch)
    return list(firsts.values())


def _lives(work: Sequence[Runs]) -> Iterator[tuple[Hashable, Life]]:
    """Each with the kind of its runs."""
    checked: dict[Hashable, list[Algorithm]] = {}  # Many runs share one list.
    for place, runs in enumerate(work):
        if (key := (runs.programs, id(runs.algorithms))) not in checked:
            checked[key] = [*map(runs.programs.checked, runs.algorithms)]
        digest = runs.digest if runs.store else ""
        saved = runs.store.find(digest, runs.num_lifetimes) if runs.store else {}
        kind = _kind(runs)
        rows = itertools.product(checked[key], range(runs.programs.num_tasks), runs.seeds)
        for row, inputs in enumerate(rows):
            yield kind, Life(runs, place, row, *inputs, digest, saved.get(row))


def _kind(runs: Runs) -> Hashable:
    """Equal for runs whose lifetimes may be in one batch.

    A core gains little from a batch, so on a CPU each list of algorithms keeps to itself. Its
    rounding then does not depend on what else is run.
    """
    own = id(runs.algorithms) if runs.programs.is_threaded else None
    layout = trees.layout(runs.algorithms[0].rule_params)
    return runs.programs, runs.schedule, runs.small_batch, layout, own


def _cut(lives: Sequence[Life], taken: int) -> list[Batch]:
    """Equal batches, of which only the last may need filling up."""
    runs = lives[0].runs
    programs = runs.programs
    size = runs.small_batch or programs.small_batch(len(runs.algorithms) * len(runs.seeds))
    if size is None:
        programs, size = programs.laid_out(len(lives), taken)
    shares_weights = size == 1 or _are_equal([life.algorithm.rule_params for life in lives])
    starts = range(0, len(lives), size)
    return [Batch(programs, lives[i : i + size], size, shares_weights) for i in starts]


def _are_equal(weights: Sequence[Tree]) -> bool:
    objects = {id(x): x for x in weights}.values()
    return len(objects) == 1 or len(set(map(trees.digest, objects))) == 1
