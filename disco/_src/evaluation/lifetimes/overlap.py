"""Trains agents in host environments, collecting the next rollout while learning the last."""

import concurrent.futures
from collections.abc import Callable
from typing import TypeAlias

import jax

from disco._src.agents.agent import AgentState
from disco._src.core.types import Tree

# (rollout's number, acting parameters, actor) -> (actor, what was played)
Act: TypeAlias = Callable[[int, Tree, Tree], tuple[Tree, Tree]]
# (rollout's number, learner, replay, what was played) -> (learner, replay, a summary)
Learn: TypeAlias = Callable[[int, Tree, Tree, Tree], tuple[Tree, Tree, Tree]]


def train_overlapped(
    act: Act,
    learn: Learn,
    state: AgentState,
    numbers: range,
    is_last: Callable[[], bool] = lambda: False,
) -> tuple[AgentState, list[Tree]]:
    """What `Agent.step` would make of `state` over these rollouts, and a summary of each.

    The agent must act with lagged parameters, so that a rollout never waits for the last update.
    `is_last` is asked once after each rollout, and may end it early.
    """
    learner, actor, replay, lagged = state
    summaries = []

    def play(number: int, params: Tree, actor: Tree) -> tuple[Tree, Tree]:
        return jax.block_until_ready(act(number, params, actor))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        playing = pool.submit(play, numbers[0], lagged, actor)
        for number in numbers:
            actor, played = playing.result()
            lagged = learner.params
            if not (last := is_last() or number == numbers[-1]):
                playing = pool.submit(play, number + 1, lagged, actor)
            learner, replay, summary = jax.block_until_ready(learn(number, learner, replay, played))
            summaries.append(summary)
            if last:
                break
    return AgentState(learner, actor, replay, lagged), summaries
