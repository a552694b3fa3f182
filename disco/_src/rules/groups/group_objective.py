"""A group objective with meta-parameters. It reads one action's probability, so it suits tokens."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from disco._src.core.types import Array, Key, Rollout, Tree
from disco._src.rules.groups.grpo import CISPO, GroupTargets, episode_mean

FEATURES = (
    "constant",
    "step's rise",
    "step's fall",
    "episode's rise",
    "episode's fall",
    "probability",
    "log advantage",
    "group's mean",
)
_RATIO_UNIT = 0.25  # A log-ratio at which the hand-written objectives clip.
_MAX_GAIN = 8.0


class GroupObjective(CISPO):
    """CISPO, with each step's gradient scaled by exp(weights · features).

    Steps of episodes above their group's mean have one set of weights, and those below another.
    All start at 0. Negative weights on a rise and a fall make a soft clip.
    """

    traced_settings = True
    reads_whole_episodes = True

    @property
    def ignores_reward_scale(self) -> bool:
        return False  # The group's mean is read as a rate of success.

    def evolution_space(self) -> tuple[Sequence[str], float]:
        return ("*",), 0.3

    def init_params(self, key: Key) -> Tree:
        return {"gain": {side: jnp.zeros(len(FEATURES)) for side in ("better", "worse")}}

    def _surrogate(
        self, params: Tree, log_ratio: Array, targets: GroupTargets, rollout: Rollout
    ) -> Array:
        features = _features(jax.lax.stop_gradient(log_ratio), targets, rollout.valid)
        better, weights = targets.advantage[..., None] > 0, params["gain"]
        log_gain = jnp.sum(features * jnp.where(better, weights["better"], weights["worse"]), -1)
        gain = jnp.exp(jnp.minimum(log_gain, jnp.log(_MAX_GAIN)))
        return gain * super()._surrogate(params, log_ratio, targets, rollout)


def _features(log_ratio: Array, targets: GroupTargets, valid: Array) -> Array:
    """[T, B, F]: those of FEATURES, each of about unit size."""
    step, episode = log_ratio / _RATIO_UNIT, episode_mean(log_ratio, valid) / _RATIO_UNIT
    moves = [jnp.clip(x, 0, 4) for x in (step, -step, episode, -episode)]
    probability = jnp.exp(jnp.minimum(log_ratio + targets.behaviour_log_prob, 0))
    size = jnp.log(jnp.maximum(jnp.abs(targets.advantage), 0.1))
    success = jnp.clip(targets.group_mean, 0, 1)
    features = [jnp.ones_like(step), *moves, 2 * probability - 1, size, 2 * success - 1]
    return jnp.where(valid[..., None], jnp.stack(features, axis=-1), 0)
