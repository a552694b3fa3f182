"""Plays groups of whole episodes with a fixed policy, and gives them as traces."""

import dataclasses
import functools
from collections.abc import Iterator
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.agents import rollout
from disco._src.agents.rollout import ActorState
from disco._src.core import trees
from disco._src.core.packing import unpacked
from disco._src.core.settings import PositiveCount, Settings, Size
from disco._src.core.types import Array, Key, Rollout, Tree
from disco._src.envs.base import AnyEnvironment, Environment, action_space_of
from disco._src.envs.host import Statistics, handle_with
from disco._src.maths.categorical import mask_logits
from disco._src.networks.network import Network
from disco._src.runtime.compilation import Compiled
from disco._src.runtime.limits import check_fits
from disco._src.traces.trace import OBSERVATION_FIELDS, STEP_FIELDS, Origin, Trace, episodes_of

_STEPS_PER_CALL = 16
_BYTES_AT_ONCE = 2**26  # If every episode is as long as it may be.


class RecordingSettings(Settings):
    num_groups: Size = 8
    """Groups of episodes that are recorded at a time. Each has a start of its own."""
    group_size: Size = 8
    """Episodes in each. A host environment's start cannot be copied, so there they differ."""
    max_episode_steps: PositiveCount = 1000
    """A longer episode is recorded up to here, as truncated."""


class Recorder:
    def __init__(
        self, env: AnyEnvironment, network: Network, greedy: bool, settings: RecordingSettings
    ):
        self._env, self._network, self._greedy, self._settings = env, network, greedy, settings
        self._shared = settings.group_size if isinstance(env, Environment) else None
        self._space = action_space_of(env)
        step_bytes = trees.num_bytes(rollout.observation_shapes(env)) + 4 * self._space.policy_size
        group_bytes = settings.group_size * settings.max_episode_steps * step_bytes
        check_fits(group_bytes, "one group of traces")
        fitting = 1 if self._shared is None else max(_BYTES_AT_ONCE // group_bytes, 1)
        self._at_once = min(settings.num_groups, fitting)
        self._start = Compiled(self._open, "recording")
        self._advance = Compiled(self._play, "recording")

    def record(
        self,
        params: Tree,
        task: Tree,
        origin: Origin,
        training_step: int,
        seed: int,
        statistics: Statistics = (),
    ) -> Iterator[Trace]:
        """The starts depend on `seed` alone, so two policies can be compared on them."""
        settings, size = self._settings, self._settings.group_size
        origin = dataclasses.replace(origin, shared_starts=self._shared is not None)
        for first in range(0, settings.num_groups, self._at_once):
            seeds = np.array([seed, first], np.uint32)
            actor = self._start(task, seeds, handle_with(self._env, statistics))
            starts = self._starts(task, actor)
            for column, episode in episodes_of(self._first_episodes(params, task, actor, seeds)):
                if (group := first + column // size) == settings.num_groups:
                    return
                start, narrate = starts[column // size]
                text = narrate(episode.action[:, 0].tolist()) if narrate else None
                about = text.task if text else origin.env or ""
                reward = float(episode.reward.sum())
                yield Trace(origin, str(group), training_step, about, reward, episode, text, start)

    def _open(self, task: Tree, seeds: Array, handle: Array | None) -> ActorState:
        size = self._at_once * self._settings.group_size
        memory = self._network.initial_memory(size)
        return rollout.start(self._env, task, size, _key(seeds, 0), memory, self._shared, handle)

    def _play(self, params: Tree, task: Tree, actor: ActorState, seeds: Array, time: Array) -> Tree:
        def behaviour(logits: Array, legal: Array | None) -> Array:
            best = jax.nn.one_hot(logits.argmax(axis=-1), logits.shape[-1], dtype=bool)
            return mask_logits(
                logits, best if self._greedy and self._space.kind == "discrete" else None
            )

        return rollout.collect(
            self._env,
            task,
            functools.partial(self._network.policy, unpacked(params)),
            actor,
            _STEPS_PER_CALL,
            _key(seeds, time + 1),
            behaviour=behaviour,
            greedy=self._greedy,
            group_size=self._shared,
            scored=True,
        )[:2]

    def _starts(self, task: Tree, actor: ActorState) -> list[tuple[str, Tree]]:
        """For each group, the digest of its first state and its narrator. A host has neither."""
        if not isinstance(self._env, Environment):
            return [("", None)]
        states = jax.device_get(actor.env_state[0])
        rows = range(0, len(actor.first), self._settings.group_size)
        firsts = (jax.tree.map(itemgetter(row), states) for row in rows)
        return [(_digest((task, state)), self._env.narrator(task, state)) for state in firsts]

    def _first_episodes(self, params: Tree, task: Tree, actor: ActorState, seeds: Tree) -> Rollout:
        """A rollout in which only each trajectory's first episode is valid."""
        parts, running = [], np.ones(len(actor.first), bool)
        for time in range(0, self._settings.max_episode_steps, _STEPS_PER_CALL):
            actor, steps = self._advance(params, task, actor, seeds, np.int32(time))
            parts.append(jax.device_get(steps))
            self._env.raise_if_failed()
            if not (running := running & parts[-1].continues.all(axis=0)).any():
                break
        rollout.stop(self._env, actor)
        whole = _joined(parts, self._settings.max_episode_steps)
        going = np.logical_and.accumulate(whole.continues, axis=0)
        truncated = np.array(whole.truncated)
        truncated[-1] |= going[-1]
        valid = np.concatenate([np.ones_like(going[:1]), going[:-1]])
        return dataclasses.replace(whole, valid=valid, truncated=truncated)  # type: ignore[arg-type]


def _digest(tree: Tree) -> str:
    def plain(x: Tree) -> Tree:
        return jax.random.key_data(x) if isinstance(x, jax.Array) and trees.is_key(x) else x

    return trees.digest(jax.tree.map(plain, tree))


def _key(seeds: Array, number: Array | int) -> Key:
    """From a stream that training and scoring do not use."""
    stream = jax.random.fold_in(jax.random.key(seeds[0]), jnp.uint32(2**32 - 1))
    return jax.random.fold_in(jax.random.fold_in(stream, seeds[1]), number)


def _joined(parts: list[Rollout], length: int) -> Rollout:
    """Up to `length` steps of rollouts that follow each other."""

    def field(name: str) -> Tree:
        shared = int(name in OBSERVATION_FIELDS)  # Each part opens with the last one's last row.

        def join(head: np.ndarray, *rest: np.ndarray) -> np.ndarray:
            return np.concatenate([head, *(x[shared:] for x in rest)])[: length + shared]

        return jax.tree.map(join, *(getattr(steps, name) for steps in parts))

    fields = {name: field(name) for name in OBSERVATION_FIELDS + STEP_FIELDS}
    return Rollout(**fields, action_space=parts[0].action_space)
