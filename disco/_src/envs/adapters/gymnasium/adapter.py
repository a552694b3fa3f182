"""Any Gymnasium environment, stepped on the host."""

import copy
import functools
import importlib
import importlib.util
import itertools
import math
import re
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces, wrappers

from disco._src.core.byte_bounds import ByteBounds, scaled
from disco._src.core.errors import InputError, describe
from disco._src.core.imports import import_extra
from disco._src.core.trees import layout
from disco._src.envs.adapters.gymnasium import observations, state
from disco._src.envs.adapters.gymnasium.actions import translate
from disco._src.envs.adapters.gymnasium.masks import MaskReader, Seen
from disco._src.envs.adapters.gymnasium.probe import Memory, find_memory
from disco._src.envs.adapters.gymnasium.wrappers import (
    Meter,
    acting_space,
    check_wrappers,
    is_stock,
    layers,
    named_layers,
)
from disco._src.envs.host import (
    GYMNASIUM_OPTIONS,
    Copies,
    HostEnvironment,
    HostStep,
    Statistics,
    View,
)

_RESET = "reset must return (observation, info), and be `def reset(self, seed=None, options=None)`"
_STEP = (
    "step must return (observation, reward, terminated, truncated, info), where gym's `done` "
    "is `truncated` at a time limit and otherwise `terminated`"
)
# Where an environment that resets itself leaves an episode's last observation.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
_OWN_REWARD = "unless score_wrapped=True, the reward beneath its reward wrappers"
_MOST_SKIPPED = 128  # Episodes.


def names() -> list[str]:
    return list(gymnasium.registry)


def make(name: str, /, **options: Any) -> "Gymnasium":
    """Any `options` but GYMNASIUM_OPTIONS go to `gymnasium.make`."""
    if name not in gymnasium.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("disco._src.envs.adapters.atari")  # It registers ale-py's ids.
    entry_point = str(getattr(gymnasium.registry.get(name), "entry_point", ""))
    if "mujoco" in entry_point:
        import_extra("mujoco", "mujoco", "MuJoCo environments")
    if entry_point.startswith("gymnasium.envs.box2d"):
        # Its bindings warn as they load, and crash the process if warnings are errors.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            import_extra("Box2D", "box2d", "Box2D environments")
    ours = {key: options.pop(key) for key in GYMNASIUM_OPTIONS if key in options}
    build = functools.partial(gymnasium.make, name, **{"disable_env_checker": True, **options})
    return Gymnasium(f"gymnasium/{name}", build, **ours)


def check_kind(env: Any) -> None:
    """Refuses all but one Gymnasium environment for one agent, and says what to give."""
    kinds = {kind.__name__ for kind in type(env).__mro__}
    if kinds & {"AECEnv", "ParallelEnv", "MultiAgentEnv"}:
        advice = "it has several agents: write a gymnasium.Env for one, which plays the others"
    elif kinds & {"VectorEnv", "VecEnv"}:
        advice = "it is a vector of environments: give a single one, and set agent.num_envs"
    elif hasattr(env, "step_env") and not isinstance(env, gymnasium.Env):
        advice = (
            "it is gymnax's: name a stock one as gymnax/ID, and call any other from a "
            "disco.Environment; gymnax.wrappers.GymnaxToGymWrapper serves one without wrappers"
        )
    elif not isinstance(env, gymnasium.Env):
        advice = f"it is a {type(env).__name__}, not a disco.Environment or gymnasium.Env"
        if hasattr(env, "step"):
            advice += "; subclass one, or convert it with shimmy if it is gym's or dm_env's"
    elif not all(
        isinstance(getattr(env, name, None), spaces.Space)
        for name in ("observation_space", "action_space")
    ):
        advice = "set observation_space and action_space in __init__, from gymnasium.spaces"
    else:
        return
    raise InputError(advice)


class Gymnasium(HostEnvironment):
    """`build` makes a new environment at each call. docs/environments.md explains the options."""

    def __init__(
        self,
        name: str,
        build: Callable[[], gymnasium.Env],
        discretize: int | None = None,
        use_action_mask: bool | str = True,
        channels_at: str | None = None,
        factored: bool | None = None,
        score_wrapped: bool = False,
        check_state: bool = True,
    ):
        if channels_at not in (None, "first", "last", "legacy"):
            raise InputError(f"channels_at is first, last or legacy, not {channels_at!r}")
        for key, value in (("score_wrapped", score_wrapped), ("check_state", check_state)):
            if not isinstance(value, int):
                raise InputError(f"{key} is True or False, not {value!r}")
        given = discretize, factored, use_action_mask, channels_at, score_wrapped, check_state
        self.options = dict(zip(GYMNASIUM_OPTIONS, given, strict=True))
        self.build = build
        self._built = weakref.WeakValueDictionary[int, gymnasium.Env]()
        self.memory = Memory()
        with self._new() as env:
            self.born = state.numbers(env)
            self._layers = named_layers(env)
            self.own_space = copy.deepcopy(env.action_space)
            space, self.decode = translate(copy.deepcopy(acting_space(env)), discretize, factored)
            self.frames_per_second = env.metadata.get("render_fps") or self.frames_per_second
            self.encode = observations.encoder(env.observation_space, channels_at)
            self.byte_bounds = observations.byte_bounds(env.observation_space, channels_at)
            wanted = use_action_mask if isinstance(use_action_mask, str) else bool(use_action_mask)
            self.has_own_actions = acting_space(env) != self.own_space
            self.has_own_generators = bool(state.own_generators(env))
            _reset(env, seed=0)
            self.masks = MaskReader(_reset(env), space, wanted, discretize, factored)
        self._sort_layers()
        if check_state and not all(map(is_stock, self._layers.values())):
            self.memory = find_memory(self._new, lambda env: _Copies(self, [env]), space)
            if self.memory.refusal:
                raise InputError(self.memory.refusal)
            self._sort_layers()
        self.moves_on = self.memory.moves_on
        super().__init__(name, space)

    def open(self, num_envs: int) -> "_Copies":
        return _Copies(self, [self._new() for _ in range(num_envs)])

    def for_agent(self, statistics: Statistics) -> Statistics:
        def of_observations(numbers: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {key: x for key, x in numbers.items() if state.layer_of(key) in self._observing}

        return [*map(of_observations, statistics)]

    def suit(self, statistics: Statistics, byte_bounds: ByteBounds | None) -> None:
        held = {state.layer_of(key) for numbers in statistics for key in numbers}
        for name in sorted(self._needed - held):
            raise InputError(
                f"{name} changes the observations by running statistics, and the agent holds none; "
                "train it again with evaluate --save_agents"
            )
        for name in sorted(held - self._observing):
            raise InputError(f"the agent saw observations through {name}, which {self.name} lacks")
        self.byte_bounds = {} if byte_bounds is None else self.byte_bounds | byte_bounds
        self._try_one_step()

    def _sort_layers(self) -> None:
        """Decides whose numbers are handed on, and beneath which wrapper the score is taken."""
        self._needed = set(self.memory.observing)
        self._observing = set(self.memory.observing)
        paying = set(self.memory.paying)
        self.scored_beneath: str | None = None
        for name, layer in self._layers.items():
            if isinstance(layer, wrappers.NormalizeObservation) and layer.update_running_mean:
                self._needed.add(name)
            is_own = isinstance(layer, gymnasium.ObservationWrapper) and not is_stock(layer)
            if is_own or name in self._needed:
                self._observing.add(name)
            has_no_unit = isinstance(layer, wrappers.NormalizeReward) or name in self.memory.paying
            if has_no_unit or isinstance(layer, gymnasium.RewardWrapper):
                paying.add(name)
                if has_no_unit or not self.options["score_wrapped"]:
                    self.scored_beneath = self.scored_beneath or name
        self.remembering = self._observing | paying
        self.needs_statistics = bool(self._needed)
        self.has_own_score = self.scored_beneath is not None

    def _new(self) -> gymnasium.Env:
        check_kind(env := self.build())
        check_wrappers(env)
        held = [x for layer in layers(env) for x in (layer, *vars(layer).values())]
        parts = {id(x): x for x in held if isinstance(x, gymnasium.Env)}
        if shared := [x for key, x in parts.items() if key in self._built]:
            raise InputError(
                f"each call gives the same {type(shared[-1]).__name__} object, and every copy "
                "needs its own; construct it inside the function, as in `lambda: MyEnv()`"
            )
        self._built.update(parts)
        return env


class _Copies(Copies):
    """Unlike Gymnasium's own vectors, it spends no step on a termination."""

    def __init__(self, owner: Gymnasium, envs: list[gymnasium.Env]):
        self._envs, self._final = envs, np.zeros(len(envs), bool)
        self._decode, self._encode, self._masks = owner.decode, owner.encode, owner.masks
        self._spaces = [owner.own_space] * len(envs)  # The last that each was seen to have.
        self._byte_bounds = owner.byte_bounds
        self._memory = owner.memory
        self._remembering = owner.remembering
        self._born = owner.born
        self._is_new = True
        beneath = owner.scored_beneath
        self._meters = [Meter(named_layers(env)[beneath]) for env in envs] if beneath else []

    def reset(self, seed: int) -> View:
        views = []
        self._final = np.zeros(len(self._envs), bool)
        seeds = np.random.SeedSequence(seed).generate_state(len(self._envs)).tolist()
        for number, (env, seed) in enumerate(zip(self._envs, seeds, strict=True)):
            if self._is_new and state.own_generators(env):
                _reset(env, seed=seed)  # A task that it draws once is then the same in each copy.
            state.seed_own_generators(env, seed)
            # Where each reset opens the next level, every copy would otherwise play the first.
            for _ in range(number % _MOST_SKIPPED * self._memory.moves_on):
                _reset(env, seed=seed)
            views.append(self._look(_reset(env, seed=seed), False))
        self._is_new = False
        return self._stack(views)

    def step(self, action: np.ndarray) -> HostStep:
        reward = np.zeros(len(action))
        score = np.zeros(len(action)) if self._meters else None
        terminated, truncated, final = np.zeros((3, len(action)), bool)
        views = []
        for meter in self._meters:
            meter.paid.clear()
        for i, env in enumerate(self._envs):
            if not self._final[i]:
                if (space := env.action_space) is not self._spaces[i] and space != self._spaces[i]:
                    raise InputError("its action space changes; keep one, and give an action mask")
                self._spaces[i] = space
                seen, reward[i], terminated[i], truncated[i] = _step(env, self._decode(action[i]))
                final[i] = truncated[i] and not terminated[i]
                if score is not None:
                    score[i] = sum(_number(x, _OWN_REWARD) for x in self._meters[i].paid)
            views.append(
                self._look(_reset(env) if self._final[i] or terminated[i] else seen, final[i])
            )
        self._final = final
        return HostStep(self._stack(views), reward, terminated, truncated, final, score)

    def statistics(self) -> Statistics:
        def learned(env: gymnasium.Env) -> dict[str, np.ndarray]:
            numbers = state.changed(self._born, state.numbers(env, self._remembering))
            kept = (key for key in numbers if key not in self._memory.unkept)
            return {key: np.asarray(numbers[key]) for key in kept if numbers[key] is not None}

        return [*map(learned, self._envs)] if self._remembering else ()

    def restore(self, statistics: Statistics) -> None:
        for env, numbers in zip(self._envs, itertools.cycle(statistics), strict=False):
            state.restore(env, numbers)

    def render(self) -> Any:
        if "rgb_array" not in (env := self._envs[0]).metadata.get("render_modes", ()):
            return None
        env.unwrapped.render_mode = "rgb_array"
        return env.render()

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _look(self, seen: Seen, final: bool) -> View:
        """Of one environment. It is a copy, as the next may write to the same buffer."""
        x = seen.observation
        x = x.copy() if isinstance(x, np.ndarray) else copy.deepcopy(x)
        return View(x, self._masks.read(seen, final))

    def _stack(self, views: list[View]) -> View:
        values, masks = zip(*views, strict=True)
        observation = scaled(self._encode(list(values)), self._byte_bounds)
        return View(observation, None if masks[0] is None else np.array(masks))


def _reset(env: gymnasium.Env, **seed: Any) -> Seen:
    try:
        result = env.reset(**seed)
    except (TypeError, ValueError) as error:  # A wrapper may be the first to trip on gym's API.
        if re.search(r"argument.*'(seed|options)'|unpack (\(expected 2|non-iter)", str(error)):
            raise InputError(f"{_RESET} ({describe(error)})") from error
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise InputError(_RESET)
    return Seen(env, *result)


def _step(env: gymnasium.Env, action: Any) -> tuple[Seen, float, bool, bool]:
    """Also the reward, and whether the episode was terminated and truncated."""
    try:
        result = env.step(action)
    except ValueError as error:
        if "(expected 5, got 4)" in str(error):
            raise InputError(_STEP) from error
        raise
    if not (isinstance(result, tuple | list) and len(result) == 5):
        raise InputError(_STEP)
    observation, reward, terminated, truncated, info = result
    if not isinstance(info := {} if info is None else info, Mapping):
        raise InputError(_STEP)
    reward = _number(reward, "the reward")
    terminated = terminated is not None and bool(_number(terminated, "terminated"))
    truncated = truncated is not None and bool(_number(truncated, "truncated"))
    if (terminated or truncated) and info.get("TimeLimit.truncated"):  # gym's word for it.
        terminated, truncated = False, True
    for key in _FINAL_KEYS if truncated else ():
        if key in info and layout(info[key]) == layout(observation):
            observation = info[key]
    return Seen(env, observation, info), reward, terminated, truncated


def _number(value: Any, name: str) -> float:
    try:
        number = value if type(value) in (float, bool) else np.asarray(value).item()
        if math.isfinite(number):
            return number
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} must be one finite number, not {' '.join(repr(value).split()):.60}")
