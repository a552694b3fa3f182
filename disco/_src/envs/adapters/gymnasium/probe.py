"""Finds what a Gymnasium environment remembers between episodes, by playing a few steps again.

Scoring opens new copies, so whatever training's copies have learned must be handed on to them.
"""

import contextlib
import itertools
import numbers
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import jax
import numpy as np

from disco._src.core.spaces import ActionSpace
from disco._src.envs.adapters.gymnasium import state
from disco._src.envs.adapters.gymnasium.wrappers import Inserted, layers, named_layers
from disco._src.envs.host import Copies, View, random_action, seeded_globally

New: TypeAlias = Callable[[], gymnasium.Env]
Open: TypeAlias = Callable[[gymnasium.Env], Copies]
_STEPS = 8
_LONGEST = 500  # Steps of the replay of a whole episode,
_SECONDS = 2.0  # which also ends after this long.
_ROUNDS = 6  # Chance that no seed controls may look like memory once, but not so often.
_REPEATS = 3  # A reused Box2D world strays from an episode now and then.
_IGNORE = "the option check_state=False skips this check"


class Memory(NamedTuple):
    """Layers are named as by `named_layers`."""

    observing: frozenset[str] = frozenset()  # Layers whose numbers change observations alone.
    paying: frozenset[str] = frozenset()  # Wrappers whose numbers change rewards alone.
    moves_on: bool = False  # Whether some state changes both, as a level's number does.
    refusal: str | None = None
    unkept: frozenset[str] = frozenset()  # Such numbers, and the game's that change nothing.

    @property
    def verdict(self) -> tuple[Any, ...]:
        """What no chance in the making of a copy should change."""
        return self.observing, self.paying, self.moves_on, self.refusal is None


class _Difference(NamedTuple):
    observed: bool
    paid: bool


class _Record(NamedTuple):
    views: list[View]
    outcomes: list[Any]

    def against(self, other: "_Record") -> _Difference:
        def differ(a: Any, b: Any) -> bool:
            pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
            return not all(np.allclose(x, y, rtol=1e-4, atol=0) for x, y in pairs)

        return _Difference(differ(self.views, other.views), differ(self.outcomes, other.outcomes))


class _Tipping(Inserted):
    """Adds to every reward of the game, since a normaliser above it would leave zeros alone."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        match result:
            case (observation, numbers.Real() as reward, *others):
                return observation, reward + 1, *others
        return result


def find_memory(new: New, open_one: Open, space: ActionSpace) -> Memory:
    memory = _examine(new, open_one, space)
    repeats = (_examine(new, open_one, space) for _ in range(_ROUNDS - 1))
    if memory != Memory() and any(x.verdict != memory.verdict for x in repeats):
        memory = Memory()
    if memory.refusal or memory.moves_on:
        return memory
    return memory._replace(moves_on=_pays_by_level(new, open_one, space))


def _pays_by_level(new: New, open_one: Open, space: ActionSpace) -> bool:
    """Whether, from one seed, each new copy pays alike for a whole episode, and a used one not."""

    def episode(copies: Copies) -> list[tuple[float, bool]]:
        rng = np.random.default_rng(0)
        deadline = time.monotonic() + _SECONDS
        found: list[tuple[float, bool]] = []
        with seeded_globally(0):
            view = copies.reset(0)
            while len(found) < _LONGEST and time.monotonic() < deadline:
                step = copies.step(random_action(space, view.action_mask, rng)[None])
                view = step.view
                score = step.reward if step.score is None else step.score
                found.append((score.item(), ended := (step.terminated | step.truncated).item()))
                if ended:
                    break
        return found

    def differ(one: list[Any], other: list[Any]) -> bool:
        return not all(np.allclose(x, y) for x, y in zip(one, other, strict=False))

    with new() as env, new() as other:
        used = open_one(env)
        first = episode(used)
        moved = any(differ(first, episode(used)) for _ in range(_REPEATS))
        return moved and not differ(first, episode(open_one(other)))


def _examine(new: New, open_one: Open, space: ActionSpace) -> Memory:
    with new() as env, new() as other:
        for wrapped in (env, other):
            for innermost in layers(wrapped)[-2:-1]:
                _Tipping(innermost)
        copies, others = open_one(env), open_one(other)

        def play(values: dict[str, Any], beside: Iterator[Any] | None = None) -> _Record:
            state.put_back(env, values)
            return _record(_steps(env, copies, space, 0), beside)

        born = state.numbers(env)
        first = play({})
        grown = state.changed(born, state.numbers(env))
        young = {key: born[key] for key in grown if key in born}
        second = play({})
        remembers = any(second.against(first))
        if remembers and any(hidden := play(young).against(first)):
            if any(_record(_steps(other, others, space, 0)).against(first)):
                return Memory()  # No seed decides it, so nothing can be told.
            later = itertools.pairwise(play(young) for _ in range(_REPEATS + 1))
            return _of_hidden(hidden, all(any(a.against(b)) for a, b in later))

        def is_disturbed() -> bool:
            crowded = play(young, _steps(other, others, space, 1))
            return any(crowded.against(first)) and not any(play(young).against(first))

        if all(is_disturbed() for _ in range(_REPEATS)):
            return Memory(
                refusal="stepping one copy changes another, so they share a global or an attribute "
                f"of their class; keep all state on self ({_IGNORE})"
            )
        if not remembers or any(play(grown).against(second)):
            return Memory()
        effects = {key: play(grown | {key: young[key]}).against(second) for key in young}
        return _of_effects(effects, next(iter(named_layers(env))))


def _of_hidden(effect: _Difference, goes_on: bool) -> Memory:
    """Of state that lies in no number. Unless it `goes_on` changing, it was only set up late."""
    if not goes_on or all(effect):
        return Memory(moves_on=goes_on)
    if effect.paid:
        return Memory(refusal=_changing_rewards("state"))
    return Memory(
        refusal="its observations depend on earlier episodes through state that cannot be saved "
        f"for scoring; keep that in numbers or NumPy arrays, set in __init__ ({_IGNORE})"
    )


def _of_effects(effects: dict[str, _Difference], game: str) -> Memory:
    """`game` names the layer that is no wrapper."""

    def keys(observed: bool, paid: bool) -> frozenset[str]:
        return frozenset(key for key, effect in effects.items() if effect == (observed, paid))

    of_game = {key for key in effects if state.layer_of(key) == game}
    for key in sorted(keys(observed=False, paid=True) & of_game):
        return Memory(refusal=_changing_rewards(key.replace("/", ".")))
    return Memory(
        observing=frozenset(map(state.layer_of, keys(observed=True, paid=False))),
        paying=frozenset(map(state.layer_of, keys(observed=False, paid=True))),
        moves_on=bool(progress := keys(observed=True, paid=True)),
        unkept=progress | (keys(observed=False, paid=False) & of_game),
    )


def _changing_rewards(what: str) -> str:
    return (
        f"{what} that outlasts a reset changes its rewards, so scores would have no fixed unit; "
        f"move that into a gymnasium.RewardWrapper, beneath which the score is taken ({_IGNORE})"
    )


def _record(steps: Iterator[tuple[View, Any]], beside: Iterator[Any] | None = None) -> _Record:
    """`beside` is advanced after each of `steps`."""
    record = _Record([], [])
    for view, outcome in steps:
        record.views.append(view)
        record.outcomes.append(outcome)
        if beside is not None:
            next(beside)
    return record


def _steps(
    env: gymnasium.Env, copies: Copies, space: ActionSpace, seed: int
) -> Iterator[tuple[View, Any]]:
    """What is seen after a reset and after each step, with the score and the endings."""
    rng = np.random.default_rng(seed)
    with _seeded(env, rng):
        view = copies.reset(seed)
    yield view, ()
    for _ in range(_STEPS):
        with _seeded(env, rng):
            step = copies.step(random_action(space, view.action_mask, rng)[None])
        view = step.view
        score = step.reward if step.score is None else step.score
        yield view, (score, step.terminated, step.truncated)


@contextlib.contextmanager
def _seeded(env: gymnasium.Env, rng: np.random.Generator) -> Iterator[None]:
    """For one call, the global generators and all that `env` can reach are decided by `rng`."""
    seed = int(rng.integers(2**31))
    held = [(place, place.value) for place in state.generators(env)]
    for place, _ in held:
        state.seed_generator(place, seed)
    try:
        with seeded_globally(seed):
            yield
    finally:
        for place, generator in held:
            place.set(generator)
