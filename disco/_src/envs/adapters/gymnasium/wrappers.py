"""What Gymnasium's stock wrappers change about training and scoring."""

from typing import Any

import gymnasium
from gymnasium import wrappers

from disco._src.core.errors import InputError

_LIVES = "ends an episode at a lost life, so the score would be that of one life; leave that out"
_TENSORS = "gives PyTorch's tensors; leave it out"
# By name, since some cannot be imported without a library of their own.
_REFUSED = {
    "RecordVideo": "would have every copy write the same files; leave it out, and use play --video",
    "HumanRendering": "would open a window for every copy; leave it out, and use play --video",
    "JaxToTorch": f"{_TENSORS}, and use JaxToNumpy",
    "NumpyToTorch": _TENSORS,
    "EpisodicLifeEnv": _LIVES,  # Stable-Baselines3's, which many have copied.
}


def layers(env: Any) -> list[Any]:
    """Its wrappers, outermost first, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def named_layers(env: gymnasium.Env) -> dict[str, Any]:
    """Its layers by class, innermost first. A second of one class is `Name#2`."""
    named: dict[str, Any] = {}
    for layer in (x for x in reversed(layers(env)) if not isinstance(x, Inserted)):
        name = type(layer).__name__
        earlier = sum(other.partition("#")[0] == name for other in named)
        named[f"{name}#{earlier + 1}" if earlier else name] = layer
    return named


def check_wrappers(env: gymnasium.Env) -> None:
    for layer in layers(env):
        for name in _REFUSED.keys() & {kind.__name__ for kind in type(layer).__mro__}:
            raise InputError(f"the wrapper {name} {_REFUSED[name]}")
        if isinstance(layer, wrappers.AtariPreprocessing) and layer.terminal_on_life_loss:
            raise InputError(f"AtariPreprocessing's terminal_on_life_loss {_LIVES}")


def acting_space(env: gymnasium.Env) -> gymnasium.Space:
    """The action space, with the bounds that ClipAction hides."""
    for layer in layers(env):
        if isinstance(layer, wrappers.ClipAction) and layer.action_space == env.action_space:
            return acting_space(layer.env)
        if isinstance(layer, gymnasium.ActionWrapper) and type(layer) is not wrappers.StickyAction:
            break
    return env.action_space


def is_stock(layer: Any) -> bool:
    """Whether all its code is Gymnasium's or ale-py's. A Transform wrapper runs a user's."""
    kind = type(layer)
    is_theirs = kind.__module__.startswith(("gymnasium.", "ale_py."))
    return is_theirs and not kind.__name__.startswith("Transform")


class Inserted(gymnasium.Wrapper):
    """A layer of ours, which puts itself beneath one of the user's."""

    def __init__(self, above: gymnasium.Wrapper):
        super().__init__(above.env)
        above.env = self


class Meter(Inserted):
    """Lies beneath a wrapper that changes rewards, and keeps those that the game pays."""

    def __init__(self, above: gymnasium.Wrapper):
        super().__init__(above)
        self.paid: list[Any] = []

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.paid.append(result[1])
        return result
