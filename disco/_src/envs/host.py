"""Environments that cannot be jitted. Compiled programs step them through callbacks.

They live in this process, and a program's state holds only a handle to them. So the agent,
the evaluator and the meta-step are the same code for both kinds of environment.
"""

import abc
import secrets
import weakref
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from disco._src.core import trees
from disco._src.core.errors import InputError, describe
from disco._src.core.spaces import ActionSpace, MultiDiscrete, as_space
from disco._src.core.types import Array, Key, Tree
from disco._src.envs.base import AnyEnvironment, set_actions
from disco._src.envs.batch import Transition

# The Gymnasium adapter's own. Any other option goes to the environment.
GYMNASIUM_OPTIONS = ("discretize", "factored", "use_action_mask", "channels_at")


class View(NamedTuple):
    """What the agent sees of B environments."""

    observation: Tree  # [B, ...]
    action_mask: np.ndarray | Array | None  # [B, A] bool


class HostStep(NamedTuple):
    """As a Transition."""

    view: View
    reward: np.ndarray  # [B]
    terminated: np.ndarray  # [B] bool
    truncated: np.ndarray  # [B] bool
    final: np.ndarray  # [B] bool


class Copies(Protocol):
    """B running copies. The step after a `final` one ignores its action, and only resets."""

    def reset(self, seed: int) -> View: ...

    def step(self, action: np.ndarray) -> HostStep: ...

    def render(self) -> np.ndarray | None:
        """[H, W, 3] uint8: the first copy."""

    def close(self) -> None: ...


class HostEnvironment(AnyEnvironment):
    """Opens copies of itself on request, and keeps them until they are stopped."""

    terminal_time_limit = False

    def __init__(self, name: str, actions: int | ActionSpace):
        self.name, space = name, as_space(actions)
        set_actions(self, space)
        self.running: dict[bytes, Copies] = {}
        weakref.finalize(self, _close_all, self.running)  # It runs at exit too.
        self.failure: BaseException | None = None
        copies = self.open(1)
        try:
            view = copies.reset(0)
            copies.step(_first_legal(space, view.action_mask)[None])  # So that a fault shows now.
        finally:
            copies.close()
        self.view_shapes = jax.eval_shape(lambda view: trees.index(view, 0), view)

    @abc.abstractmethod
    def open(self, num_envs: int) -> Copies:
        """New copies, not yet reset."""

    def raise_if_failed(self) -> None:
        if isinstance(self.failure, Exception):
            message = f"environment {self.name} failed: {describe(self.failure)}"
            raise InputError(message) from self.failure
        if self.failure is not None:  # An interrupt, after which the environment is still usable.
            interrupt, self.failure = self.failure, None
            raise interrupt


def _first_legal(space: ActionSpace, mask: np.ndarray | Array | None) -> np.ndarray:
    """One action, by a `mask` [1, A]."""
    if mask is None:
        return space.blank
    if not isinstance(space, MultiDiscrete):
        return np.asarray(np.argmax(mask))
    return np.array([*map(np.argmax, np.split(np.ravel(mask), np.cumsum(space.sizes[:-1])))])


def _close_all(running: dict[bytes, Copies]) -> None:
    while running:
        running.popitem()[1].close()


class HostState(NamedTuple):
    handle: Array  # [2] uint32: random, so that one from a checkpoint names nothing here.
    action_mask: Array | None  # [B, A] bool


class HostBatch:
    """A Batch of host environments. Its calls have effects, so step each state only once."""

    def __init__(self, env: HostEnvironment):
        self._env = env

    def start(self, num_envs: int, key: Key) -> tuple[HostState, Tree]:
        """Blanks, which `resume` fills in. So it has no effects, and may be in a branch."""
        view = trees.zeros(self._env.view_shapes, num_envs)
        return HostState(jnp.zeros(2, jnp.uint32), view.action_mask), view.observation

    def resume(self, state: HostState, observation: Tree, key: Key) -> tuple[Tree, Tree, Array]:
        view = View(observation, state.action_mask)
        num_envs = len(jax.tree.leaves(observation)[0])

        def open_if_unknown(handle: np.ndarray, seed: np.ndarray) -> Tree:
            if handle.tobytes() in self._env.running:
                return None
            name = secrets.token_bytes(8)
            copies = self._env.running[name] = self._env.open(num_envs)
            return np.frombuffer(name, np.uint32), copies.reset(int(seed)), True

        seed = jax.random.randint(key, (), 0, 2**30)
        like = (state.handle, view, jnp.zeros((), bool))
        handle, opening, opened = self._call(open_if_unknown, like, state.handle, seed)
        handle, view = trees.where(opened, (handle, opening), (state.handle, view))
        return HostState(handle, view.action_mask), view.observation, opened

    def draw(self, length: int, num_envs: int, key: Key, reset_key: Key) -> None:
        return None

    def step(self, state: HostState, action: Array, padding: Array, draws: None) -> Transition:
        def step(handle: np.ndarray, action: np.ndarray) -> Tree:
            return handle, self._env.running[handle.tobytes()].step(action)

        view = trees.zeros(self._env.view_shapes, len(action))
        like: Tree = HostStep(view, jnp.zeros(len(action)), *[padding] * 3)  # type: ignore[arg-type]
        # The handle goes through each call, which keeps the calls in order.
        handle, (view, reward, terminated, truncated, final) = self._call(
            step, (state.handle, like), state.handle, action
        )
        failed = ~handle.any()
        return Transition(
            HostState(handle, view.action_mask),
            view.observation,
            jnp.where(failed, jnp.nan, reward),
            terminated | failed | (truncated & self._env.terminal_time_limit),
            truncated,
            final,
        )

    def action_mask(self, state: HostState, num_envs: int) -> Array | None:
        return state.action_mask

    def stop(self, state: HostState, condition: Array) -> None:
        def close(handle: np.ndarray, condition: np.ndarray) -> None:
            if condition and (copies := self._env.running.pop(handle.tobytes(), None)):
                copies.close()

        self._call(close, None, state.handle, condition)

    def _call(self, function: Callable[..., Tree], like: Tree, *arguments: Array) -> Tree:
        """Arrays `like` those given, from `function` on the host. Zeros if it gives none.

        An exception cannot leave a compiled program cleanly, so it waits for `raise_if_failed`.
        """
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)

        def fit(value: Tree, shape: jax.ShapeDtypeStruct) -> np.ndarray:
            if np.shape(value) != shape.shape:
                raise InputError(f"it gave an array {np.shape(value)} in place of {shape.shape}")
            return np.asarray(value, shape.dtype)

        def guarded(*arguments: Array | np.ndarray) -> Tree:
            try:
                if self._env.failure is None and (result := function(*map(np.asarray, arguments))):
                    return jax.tree.map(fit, result, shapes)
            except BaseException as error:
                self._env.failure = error
            return jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)

        def in_place(context: object, buffers: Tree, *arguments: Array) -> None:
            results = guarded(*(np.asarray(x).copy() for x in arguments))  # XLA reuses its buffers.
            jax.tree.map(lambda buffer, x: np.copyto(np.asarray(buffer), x), buffers, results)

        if jax.default_backend() != "cpu":
            return io_callback(guarded, shapes, *arguments)
        # io_callback makes a device array of each argument, which takes longer than many a step.
        call = buffer_callback(in_place, shapes, has_side_effect=True, vmap_method="sequential")
        return call(*arguments)
