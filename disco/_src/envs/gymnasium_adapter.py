"""Any Gymnasium environment, stepped on the host."""

import copy
import functools
import importlib
import importlib.util
import math
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from disco._src.core.errors import InputError, describe
from disco._src.core.imports import import_extra
from disco._src.core.trees import layout
from disco._src.envs import observations
from disco._src.envs.gymnasium_actions import translate
from disco._src.envs.host import GYMNASIUM_OPTIONS, HostEnvironment, HostStep, View
from disco._src.envs.masks import MaskReader, Seen, layers

_RESET = "reset must return (observation, info), and be `def reset(self, seed=None, options=None)`"
_STEP = (
    "step must return (observation, reward, terminated, truncated, info), where gym's `done` "
    "is `truncated` at a time limit and otherwise `terminated`"
)
# Where an environment that resets itself leaves an episode's last observation.
_FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")


def names() -> list[str]:
    return list(gymnasium.registry)


def make(name: str, /, **options: Any) -> "Gymnasium":
    """Any `options` but GYMNASIUM_OPTIONS go to `gymnasium.make`."""
    if name not in gymnasium.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("disco._src.envs.atari_adapter")  # It registers ale-py's ids.
    if "mujoco" in str(getattr(gymnasium.registry.get(name), "entry_point", "")):
        import_extra("mujoco", "mujoco", "MuJoCo environments")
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
    ):
        if channels_at not in (None, "first", "last", "legacy"):
            raise InputError(f"channels_at is first, last or legacy, not {channels_at!r}")
        self._build, self._built = build, weakref.WeakValueDictionary[int, gymnasium.Env]()
        with self._new() as env:
            self.own_space = copy.deepcopy(env.action_space)
            space, self.decode = translate(self.own_space, discretize, factored)
            self.frames_per_second = env.metadata.get("render_fps") or self.frames_per_second
            self.encode = observations.encoder(env.observation_space, channels_at)
            wanted = use_action_mask if isinstance(use_action_mask, str) else bool(use_action_mask)
            _reset(env, seed=0)
            self.masks = MaskReader(_reset(env), space, wanted)
        super().__init__(name, space)

    def open(self, num_envs: int) -> "_Copies":
        return _Copies(self, [self._new() for _ in range(num_envs)])

    def _new(self) -> gymnasium.Env:
        check_kind(env := self._build())
        held = [x for layer in layers(env) for x in (layer, *vars(layer).values())]
        parts = {id(x): x for x in held if isinstance(x, gymnasium.Env)}
        if shared := [x for key, x in parts.items() if key in self._built]:
            raise InputError(
                f"each call gives the same {type(shared[-1]).__name__} object, and every copy "
                "needs its own; construct it inside the function, as in `lambda: MyEnv()`"
            )
        self._built.update(parts)
        return env


class _Copies:
    """Unlike Gymnasium's own vectors, it spends no step on a termination."""

    def __init__(self, owner: Gymnasium, envs: list[gymnasium.Env]):
        self._envs, self._final = envs, np.zeros(len(envs), bool)
        self._decode, self._encode, self._masks = owner.decode, owner.encode, owner.masks
        self._spaces = [owner.own_space] * len(envs)  # The last that each was seen to have.

    def reset(self, seed: int) -> View:
        seeds = np.random.SeedSequence(seed).generate_state(len(self._envs)).tolist()
        pairs = zip(self._envs, seeds, strict=True)
        return self._stack([self._look(_reset(env, seed=seed), False) for env, seed in pairs])

    def step(self, action: np.ndarray) -> HostStep:
        reward = np.zeros(len(action))
        terminated, truncated, final = np.zeros((3, len(action)), bool)
        views = []
        for i, env in enumerate(self._envs):
            if not self._final[i]:
                if (space := env.action_space) is not self._spaces[i] and space != self._spaces[i]:
                    raise InputError("its action space changes; keep one, and give an action mask")
                self._spaces[i] = space
                seen, reward[i], terminated[i], truncated[i] = _step(env, self._decode(action[i]))
                final[i] = truncated[i] and not terminated[i]
            views.append(
                self._look(_reset(env) if self._final[i] or terminated[i] else seen, final[i])
            )
        self._final = final
        return HostStep(self._stack(views), reward, terminated, truncated, final)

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
        return View(self._encode(list(values)), None if masks[0] is None else np.array(masks))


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
