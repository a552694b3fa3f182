"""Environments that cannot be jitted. Compiled programs step them through callbacks.

They live in this process, and a program's state holds only a handle to them. So the agent,
the evaluator and the meta-step are the same code for both kinds of environment.
"""

import abc
import contextlib
import random
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from disco._src.core import trees
from disco._src.core.byte_bounds import ByteBounds
from disco._src.core.errors import InputError, describe
from disco._src.core.spaces import ActionSpace, Discrete, as_space, box_of, parts_of
from disco._src.core.types import Array, Key, Tree
from disco._src.envs import host_calls
from disco._src.envs.base import AnyEnvironment, action_space_of, set_actions
from disco._src.envs.batch import Transition
from disco._src.envs.spreading import Spreader

# The Gymnasium adapter's own. Any other option goes to the environment.
GYMNASIUM_OPTIONS = (
    "discretize",
    "factored",
    "use_action_mask",
    "channels_at",
    "score_wrapped",
    "check_state",
)
# Of a policy's unit. Only a diverged agent gets so far, and a game's arithmetic may overflow there.
_FARTHEST = 1e9

# For each copy, the numbers that outlast its episodes, such as a wrapper's running mean.
Statistics: TypeAlias = Sequence[Mapping[str, np.ndarray]]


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
    score: np.ndarray | None = None  # [B], if the environment `has_own_score`.


class Copies(Protocol):
    """B running copies. The step after a `final` one ignores its action, and only resets."""

    def reset(self, seed: int) -> View: ...

    def step(self, action: np.ndarray) -> HostStep: ...

    def render(self) -> np.ndarray | None:
        """[H, W, 3] uint8: the first copy."""

    def close(self) -> None: ...

    def statistics(self) -> Statistics:
        return ()

    def restore(self, statistics: Statistics) -> None:
        """Before the first reset. The copies take those of `statistics` in turn."""
        return None


class HostEnvironment(AnyEnvironment):
    """Opens copies of itself on request, and keeps them until they are stopped."""

    terminal_time_limit = False
    has_own_score = False  # Whether a wrapper changes the rewards, beneath which it is scored.
    needs_statistics = False  # Whether its observations are known to depend on its statistics.
    has_own_actions = False  # Whether it is played in another space than the one it declares.
    has_own_generators = False  # Whether it holds random generators, which each copy seeds anew.
    moves_on = False  # Whether its state outlasts an episode.
    options: dict[str, Any]  # The adapter's own.
    byte_bounds: ByteBounds

    def __init__(self, name: str, actions: int | ActionSpace):
        self.name = name
        set_actions(self, as_space(actions))
        self._waiting: dict[bytes, Statistics] = {}  # For the copies that a handle will open.
        self.running: dict[bytes, Copies] = {}
        weakref.finalize(self, _close_all, self.running)  # It runs at exit too.
        self.failure: BaseException | None = None
        self.spreader = Spreader()
        self._try_one_step()

    def _try_one_step(self) -> None:
        """So that a fault shows now. It also finds the `view_shapes`."""
        copies = self.open(1)
        try:
            view = copies.reset(0)
            rng = np.random.default_rng(0)
            copies.step(random_action(action_space_of(self), view.action_mask, rng)[None])
        finally:
            copies.close()
        self.view_shapes = jax.eval_shape(lambda view: trees.index(view, 0), view)

    @abc.abstractmethod
    def open(self, num_envs: int) -> Copies:
        """New copies, not yet reset."""

    def statistics(self, handle: np.ndarray) -> Statistics:
        """Of the copies that `handle` [2] names, or will open."""
        if (copies := self.running.get(handle.tobytes())) is not None:
            return copies.statistics()
        return self._waiting.get(handle.tobytes(), ())

    def for_agent(self, statistics: Statistics) -> Statistics:
        """Those of `statistics` that its policy depends on."""
        return statistics

    def suit(self, statistics: Statistics, byte_bounds: ByteBounds | None) -> None:
        """Shows observations as a saved agent knew them, or refuses. See `AgentDesign`."""

    def hand_on(self, statistics: Statistics, handle: np.ndarray | None = None) -> np.ndarray:
        """A handle [2], whose copies will open with `statistics`. Any that it names are closed."""
        handle = _new_handle() if handle is None else handle
        if (copies := self.running.pop(handle.tobytes(), None)) is not None:
            copies.close()
        if any(statistics):
            self._waiting[handle.tobytes()] = statistics
        return handle

    def start_copies(self, num_envs: int, earlier: np.ndarray) -> np.ndarray:
        """The handle [2] of new copies, which have what was handed on to the handle `earlier`."""
        handle = _new_handle()
        copies = self.running[handle.tobytes()] = self.open(num_envs)
        copies.restore(self._waiting.pop(earlier.tobytes(), ()))
        return handle

    def raise_if_failed(self) -> None:
        if isinstance(self.failure, Exception):
            message = f"environment {self.name} failed: {describe(self.failure)}"
            raise InputError(message) from self.failure
        if self.failure is not None:  # An interrupt, after which the environment is still usable.
            interrupt, self.failure = self.failure, None
            raise interrupt


def random_action(space: ActionSpace, mask: Any, rng: np.random.Generator) -> np.ndarray:
    """One legal action, by a `mask` [1, A] or None."""
    liking = rng.random(space.policy_size) + (0 if mask is None else mask[0])
    if isinstance(space, Discrete):
        return np.asarray(liking.argmax(), space.blank.dtype)
    action: list[Any] = []
    if parts := parts_of(space):
        action += map(np.argmax, np.split(liking, np.cumsum(parts.sizes))[:-1])
    if box := box_of(space):
        values = box.centre + box.scale * rng.uniform(-1, 1, len(box.low))
        action += list(values.clip(box.low, box.high))
    return np.array(action, space.blank.dtype)


@contextlib.contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Many environments draw from these generators, and not from their own."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _new_handle() -> np.ndarray:
    return np.frombuffer(secrets.token_bytes(8), np.uint32)


def handle_with(env: AnyEnvironment, statistics: Statistics) -> np.ndarray | None:
    """For one `rollout.start`, whose copies then open with `statistics`. None if it is jittable."""
    return env.hand_on(statistics) if isinstance(env, HostEnvironment) else None


def to_arrays(statistics: Statistics, prefix: str) -> dict[str, np.ndarray]:
    numbered = enumerate(statistics)
    return {f"{prefix}{copy}/{key}": x for copy, of_copy in numbered for key, x in of_copy.items()}


def from_arrays(arrays: Mapping[str, np.ndarray], prefix: str) -> Statistics:
    by_copy: dict[str, dict[str, np.ndarray]] = {}
    for name in (name for name in arrays if name.startswith(prefix)):
        copy, _, key = name.removeprefix(prefix).partition("/")
        by_copy.setdefault(copy, {})[key] = arrays[name]
    return list(by_copy.values())


def _close_all(running: dict[bytes, Copies]) -> None:
    while running:
        running.popitem()[1].close()


class HostState(NamedTuple):
    handle: Array  # [2] uint32: random, so that one from a checkpoint names nothing here.
    action_mask: Array | None  # [B, A] bool


def _harmless(space: ActionSpace, action: Array, mask: Array | None) -> tuple[Array, Array]:
    """Actions [B, ...] that a game can take, and [B] bool: where a diverged agent's was not one."""
    if box := box_of(space):
        choices, values = jnp.split(action, [action.shape[-1] - len(box.low)], axis=-1)
        is_sane = jnp.abs(values - box.centre) / box.scale < _FARTHEST
        values = jnp.where(is_sane, values, box.blank)
        return jnp.concatenate([choices, values], axis=-1), ~is_sane.all(axis=-1)
    if mask is None or not isinstance(space, Discrete):
        return action, jnp.zeros(len(action), bool)
    is_legal = mask[jnp.arange(len(action)), action]
    return jnp.where(is_legal, action, mask.argmax(axis=-1)), ~is_legal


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
            handle = self._env.start_copies(num_envs, handle)
            return handle, self._env.running[handle.tobytes()].reset(int(seed)), True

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
        reward = jnp.zeros(len(action))
        score = reward if self._env.has_own_score else None
        like: Tree = HostStep(view, reward, *[padding] * 3, score)  # type: ignore[arg-type, call-arg]
        action, diverged = _harmless(action_space_of(self._env), action, state.action_mask)
        # The handle goes through each call, which keeps the calls in order.
        handle, (view, reward, terminated, truncated, final, score) = self._call(
            step, (state.handle, like), state.handle, action, map_=self._env.spreader.map
        )
        failed = ~handle.any()
        return Transition(
            HostState(handle, view.action_mask),
            view.observation,
            jnp.where(failed | diverged, jnp.nan, reward),
            terminated | failed | (truncated & self._env.terminal_time_limit),
            truncated,
            final,
            None if score is None else jnp.where(failed | diverged, jnp.nan, score),
        )

    def action_mask(self, state: HostState, num_envs: int) -> Array | None:
        return state.action_mask

    def stop(self, state: HostState, condition: Array) -> None:
        def close(handle: np.ndarray, condition: np.ndarray) -> None:
            if condition and (copies := self._env.running.pop(handle.tobytes(), None)):
                copies.close()

        self._call(close, None, state.handle, condition)

    def _call(
        self, function: Callable[..., Tree], like: Tree, *arguments: Array, map_: Any = map
    ) -> Tree:
        """Arrays `like` those given, from `function` on the host. Zeros if it gives none.

        An exception cannot leave a compiled program cleanly, so it waits for `raise_if_failed`.
        """
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)

        def fit(value: Tree, shape: jax.ShapeDtypeStruct) -> np.ndarray:
            if np.shape(value) != shape.shape:
                raise InputError(f"it gave an array {np.shape(value)} in place of {shape.shape}")
            return np.asarray(value, shape.dtype)

        def for_one(arguments: tuple[np.ndarray, ...]) -> Tree:
            result = function(*arguments)
            return result and jax.tree.map(fit, result, shapes)

        def for_all(agents: list[tuple[np.ndarray, ...]]) -> list[Tree]:
            try:
                if self._env.failure is None:
                    return [*map_(for_one, agents)]
            except BaseException as error:
                self._env.failure = error
            return [None] * len(agents)

        return host_calls.call(for_all, shapes, *arguments)
