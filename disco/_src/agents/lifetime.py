"""An agent's whole lifetime as one pure function, so that `vmap` over it makes a population."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from disco._src.agents import rollout
from disco._src.agents.agent import Agent, AgentState, Experience, Hyperparameters
from disco._src.agents.episode_log import EpisodeLog
from disco._src.agents.rollout import ActorState, Episodes
from disco._src.core import trees
from disco._src.core.types import Array, Key, Tree
from disco._src.maths.loops import largest_in_batch

CURVE_POINTS = 20


def curve_edges(rollouts: Any, points: int = CURVE_POINTS) -> Any:
    """[P + 1] int: the rollouts before each part of a lifetime, and then all of them."""
    parts = np.arange(points + 1)
    # This is rollouts * parts // points, whose product could overflow.
    return rollouts // points * parts + rollouts % points * parts // points


class Tracker(Protocol):
    """A pytree that follows a lifetime rollout by rollout, such as evolution's fitness."""

    def add(self, seen: Experience, actor: ActorState, number: Array, rollouts: ArrayLike) -> Self:
        """Takes in rollout `number` [] of `rollouts` [], which left the environments at `actor`."""


class Curve(NamedTuple):
    """Sums over P equal parts of a lifetime."""

    episodes: Episodes  # [P]: the training episodes that ended.
    scalars: dict[str, Array]  # [P]: the rule's own, each a mean over a rollout's updates.
    rollouts: Array  # [P] int

    @classmethod
    def of(cls, seen: Experience) -> Self:
        """[]: of one rollout."""
        return cls(seen.episodes, jax.tree.map(jnp.mean, seen.updates.scalars), jnp.ones((), int))

    def placed(self, number: ArrayLike, rollouts: ArrayLike, points: int) -> Self:
        """[P], from [] of rollout `number` of `rollouts`: 0 in every part but that rollout's."""
        edges = curve_edges(rollouts, points)
        here = (edges[:-1] <= number) & (number < edges[1:])
        return jax.tree.map(lambda x: jnp.where(here, x, 0), self)

    @property
    def returns(self) -> Array:
        """[P]: the mean raw return. NaN where no episode ended."""
        return self.episodes.total_return / self.episodes.number


class Lifetime(NamedTuple):
    state: AgentState
    curve: Curve
    tracker: Any = None


def train_lifetime(
    agent: Agent,
    rule_params: Tree,
    hyperparameters: Hyperparameters,
    task: Tree,
    key: Key,
    rollouts: ArrayLike,
    *,
    points: int = CURVE_POINTS,
    resume: tuple[AgentState, ArrayLike, ArrayLike] | None = None,
    tracker: Tracker | None = None,
) -> Lifetime:
    """Trains one agent from its initialisation to the end of its lifetime.

    All but `agent` and `points` may be traced, so under `vmap` one compiled program runs a
    population of rules, a sweep of hyperparameters, a set of tasks or many seeds.

    Args:
        agent: The environment, the rule, and the settings that decide shapes.
        rule_params: The rule's meta-parameters.
        hyperparameters: New values [] for any of `agent.hyperparameters`, by key.
        task: From `agent.env.sample_task`.
        key: Decides the initial parameters and every later draw.
        rollouts: [] int: the length of the lifetime. If the state to `resume` has a log of
            episodes, then this, the part's ends, the age and the curve all count episodes.
        points: P, the points of the learning curve.
        resume: To run only a part: the state before it, its first rollout, and the one after its
            last. With the same `key`, the parts make up the whole.
        tracker: Follows every rollout, and comes back as the result's `tracker`.

    Returns:
        The final `state`, and the learning `curve`, whose `returns` are [P].
    """
    agent = agent.with_hyperparameters(hyperparameters)
    init_key = jax.random.fold_in(key, jnp.uint32(2**32 - 1))  # No rollout has this number.
    state, start, stop = resume or (agent.init(task, init_key), 0, rollouts)

    def step(number: Array, before: Lifetime) -> Lifetime:
        log = before.state.actor.log
        gone = number if log is None else log.episodes
        its_key, age = jax.random.fold_in(key, number), gone / rollouts
        state, seen = agent.step(rule_params, task, before.state, its_key, age)
        curve = jax.tree.map(jnp.add, before.curve, Curve.of(seen).placed(gone, rollouts, points))
        followed = (
            None if tracker is None else before.tracker.add(seen, state.actor, number, rollouts)
        )
        return Lifetime(state, curve, followed)

    one = Curve(Episodes.none(), {}, jnp.zeros((), int))
    if agent.learner.rule.logs_scalars:  # It costs a trace.
        one = jax.eval_shape(lambda: Curve.of(agent.step(rule_params, task, state, key)[1]))
    first = Lifetime(state, trees.zeros(one, points), tracker)
    lived = (
        _loop(start, stop, step, first) if state.actor.log is None else _until(stop, step, first)
    )
    if resume is None:
        rollout.stop(agent.env, lived.state.actor)
    return lived


def _loop(
    start: ArrayLike, stop: ArrayLike, step: Callable[[Array, Lifetime], Lifetime], first: Lifetime
) -> Lifetime:
    """`fori_loop`, but under `vmap` the whole batch has one bound.

    With a bound for each agent, JAX would choose between the old and the new replay at each round.
    """
    if not any(isinstance(x, jax.core.Tracer) for x in (start, stop)):
        return jax.lax.fori_loop(start, stop, step, first)
    count = jnp.subtract(stop, start)

    def step_unless_over(done: Array, before: Lifetime) -> Lifetime:
        after = step(done + start, before)
        return _unless(_is_over(done, count), before, after)

    longest = largest_in_batch(count)
    with jax.named_scope("lifetime"):
        return jax.lax.fori_loop(0, longest, step_unless_over, first)


def _until(
    episodes: ArrayLike, step: Callable[[Array, Lifetime], Lifetime], first: Lifetime
) -> Lifetime:
    """Takes whole rollouts until the log holds so many `episodes` []."""

    def log_of(lifetime: Lifetime) -> EpisodeLog:
        assert lifetime.state.actor.log is not None
        return lifetime.state.actor.log

    def goes_on(lifetime: Lifetime) -> Array:
        return largest_in_batch(log_of(lifetime).episodes < episodes)

    def step_unless_over(before: Lifetime) -> Lifetime:
        log = log_of(before)
        return _unless(_is_over(log.episodes, episodes), before, step(log.rollouts, before))

    with jax.named_scope("lifetime"):
        return jax.lax.while_loop(goes_on, step_unless_over, first)


def _unless(is_over: Array, before: Lifetime, after: Lifetime) -> Lifetime:
    """`after`, but an agent whose part `is_over` [] waits for the rest of its batch."""
    if (replay := after.state.replay) is None:
        return trees.where(is_over, before, after)
    # An agent that waits writes over its oldest trajectories, as its next rollout will anyway.
    kept = trees.where(is_over, _storing(before, None), _storing(after, None))
    return _storing(kept, replay.trajectories)


def _storing(lifetime: Lifetime, trajectories: Any) -> Lifetime:
    replay = lifetime.state.replay
    assert replay is not None
    replay = replay._replace(trajectories=trajectories)
    return lifetime._replace(state=lifetime.state._replace(replay=replay))


@jax.custom_batching.custom_vmap
def _is_over(done: Array, count: Array) -> Array:
    """[] bool: `done >= count`, which in a round of the loop is never so if all share a count."""
    return jnp.zeros((), bool)


@_is_over.def_vmap
def _is_over_in_batch(size: int, batched: Any, done: Array, count: Array) -> tuple[Array, bool]:
    return done >= count, True
