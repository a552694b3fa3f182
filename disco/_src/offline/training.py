"""Trains a new network on a stream of episodes, a bounded pool of them at a time."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from disco._src.agents.learner import Learner, LearnerState
from disco._src.agents.replay import Replay
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.settings import Count, NonNegative, PositiveCount, Settings, Size
from disco._src.core.types import Array, Rollout, Tree
from disco._src.maths.optimizers import agent_optimizer
from disco._src.networks import normalization, units
from disco._src.networks.network import Network, NetworkSettings
from disco._src.rules.base import Rule
from disco._src.runtime.compilation import Compiled
from disco._src.traces.trace import padded_batch, part, space_of

_POOL_BYTES, _POOL_WINDOWS = 2**27, 2**15
_UPDATES_PER_CALL = 100  # Progress and interrupts are seen between two calls.


class OfflineSettings(Settings):
    seed: Count = 0
    """Decides the initial parameters and the batches."""
    network: NetworkSettings = NetworkSettings(torso=(128, 64), layer_norm=True)
    updates: PositiveCount = 8000
    """Steps of Adam."""
    batch_size: Size = 64
    """Windows in a batch."""
    window: Size = 32
    """Longer episodes are cut into windows of so many steps. Memory starts empty in each."""
    learning_rate: NonNegative = 3e-3
    """At the start. It falls to 0 along a line."""
    weight_decay: NonNegative = 0.01
    """Decoupled weight decay."""


class Dataset(NamedTuple):
    episodes: Callable[[np.random.Generator], Iterable[Rollout]]  # One pass over all, as [L, 1].
    example: Rollout  # One of them.
    lengths: dict[int, int]  # How many have each length.


class OfflineTraining:
    def __init__(self, rule: Rule, data: Dataset, settings: OfflineSettings):
        self._data, self._settings = data, settings
        self._length = min(settings.window, max(data.lengths))
        self._windows = sum(n * math.ceil(size / self._length) for size, n in data.lengths.items())
        window_bytes = trees.num_bytes(padded_batch([part(data.example, 0, 1)], self._length, 1))
        self._capacity = min(self._windows, _POOL_WINDOWS, max(_POOL_BYTES // window_bytes, 1))
        space = space_of(data.example)
        network = Network(settings.network, rule.heads(space.policy_size), space)
        optimizer = agent_optimizer(
            "adam", settings.learning_rate, 1.0, weight_decay=settings.weight_decay
        )
        self._learner = Learner(network, rule, optimizer)

    def run(self, on_progress: Callable[[int], object] = lambda updates: None) -> Tree:
        """The network's parameters."""
        settings, train = self._settings, Compiled(self._train, "training")
        observation = trees.index(self._data.example.observation, 0)
        state = Compiled(self._learner.init, "the network")(
            jax.random.key(settings.seed), observation
        )
        done, pools = 0, self._pools(np.random.default_rng(settings.seed))
        while done < settings.updates:
            # Each pool gets its part of the updates, so all data is met however few those are.
            pool = next(pools)
            count = int(pool.size)
            stop = min(done + math.ceil(settings.updates * count / self._windows), settings.updates)
            if self._capacity < self._windows:  # Going round often keeps early pools in mind.
                stop = min(stop, done + math.ceil(4 * count / settings.batch_size))
            for start in range(done, stop, _UPDATES_PER_CALL):
                done = min(start + _UPDATES_PER_CALL, stop)
                state = jax.block_until_ready(train(state, pool, np.array([start, done])))
                on_progress(done - start)
        if not trees.all_finite(state.params):
            raise InputError("the network turned non-finite; are the traces' numbers all finite?")
        return jax.device_get(state.params)

    def _pools(self, rng: np.random.Generator) -> Iterator[Replay]:
        while True:
            windows = (w for episode in self._data.episodes(rng) for w in self._cut(episode))
            pools = 0
            while chosen := list(itertools.islice(windows, self._capacity)):
                pools += 1
                yield jax.device_put(
                    Replay.holding(padded_batch(chosen, self._length, self._capacity), len(chosen))
                )
            if not pools:
                raise InputError("the traces went away while they were being learned from")

    def _cut(self, episode: Rollout) -> Iterator[Rollout]:
        """Copies, so that no shard stays in memory. A return bootstraps where a window ends."""
        for start in range(0, len(episode.action), self._length):
            window = jax.tree.map(np.array, part(episode, start, start + self._length))
            window.truncated[-1] = ~window.terminated[-1]
            yield window

    def _train(self, state: LearnerState, pool: Replay, span: Array) -> LearnerState:
        settings, (start, stop) = self._settings, span
        memory = self._learner.network.initial_memory(settings.batch_size)

        def update(number: Array, state: LearnerState) -> LearnerState:
            key = jax.random.fold_in(jax.random.key(settings.seed), number)
            batch = dataclasses.replace(pool.sample(key, settings.batch_size, 0, 0), memory=memory)
            state = state.calibrated(batch, number / settings.updates)
            statistics = normalization.after(state.params, batch)
            state = state.holding(statistics)
            reward = normalization.reward(batch.reward, statistics)
            if not settings.network.normalize_rewards:
                reward /= units.reward_unit(units.of(state.params))
            batch = dataclasses.replace(batch, reward=reward)
            state = self._learner.update({}, state, batch, 1 - number / settings.updates).state
            return state.holding(statistics)  # Weight decay has shrunk them.

        return jax.lax.fori_loop(start, stop, update, state)
