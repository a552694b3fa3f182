"""The settings of the inner loop: the network, the optimiser, and how data is reused."""

from typing import Annotated, Any, Literal, Self

import jax.numpy as jnp
import pydantic
from jax.typing import ArrayLike

from disco._src.core.imports import is_import_path, name_of
from disco._src.core.settings import (
    Count,
    Fraction,
    Idle,
    NonNegative,
    Positive,
    PositiveCount,
    Settings,
    Size,
    is_off,
)
from disco._src.core.types import Array
from disco._src.networks.network import NetworkSettings

_MAX_STEPS = 2**28  # Steps are indexed by 32-bit integers.


def _optimizer(given: Any) -> Any:
    if not (callable(given) or given in ("adam", "sgd") or is_import_path(str(given))):
        raise ValueError("should be 'adam', 'sgd', or an import path such as optax:lion")
    return name_of(given) if callable(given) else given


class AgentSettings(Settings):
    """An agent's hyperparameters: its network, its optimiser, and how it reuses data."""

    network: NetworkSettings = NetworkSettings()

    optimizer: Annotated[Literal["adam", "sgd"] | str, pydantic.BeforeValidator(_optimizer)] = (
        "adam"
    )
    """The agent's optimiser. Or your own, as in my_file.py:my_optimizer: a function from a
    learning rate to an optax transformation."""
    learning_rate: NonNegative = 3e-3
    """The agent's learning rate."""
    final_rate_share: Fraction = 1.0
    """Over the agent's lifetime the rate falls to this fraction of itself."""
    rate_schedule: Literal["linear", "cosine"] = "linear"
    """The shape of that fall."""
    rate_warmup_share: Fraction = 0.0
    """The rate first rises from 0 over this fraction of the lifetime."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay, which makes Adam into AdamW."""
    max_gradient_norm: Positive | None = None
    """A longer gradient is scaled down to this length, before the optimiser sees it."""
    max_update: Positive = 1.0
    """Each element of an update is clipped to this, before the learning rate scales it."""
    adam_epsilon: Positive = 1e-8
    """Added to Adam's denominator."""
    adam_epsilon_root: NonNegative = 1e-10
    """Added under that denominator's square root."""

    num_envs: Size = 16
    """Environments that the agent acts in at once: the trajectories of one rollout."""
    rollout_length: Size = 16
    """Steps of each trajectory."""
    group_size: Annotated[Size, pydantic.Field(ge=2)] | None = None
    """If set, each trajectory is one whole episode of up to rollout_length steps, and so many of
    them share a start."""
    updates_per_rollout: Size = 1
    """Updates after each rollout, each on a new batch and with new targets."""
    epochs: Size = 1
    """Passes that an update makes over its batch, all with the same targets."""
    minibatches: Size = 1
    """Shuffled parts of each pass, with one step of the optimiser on each."""
    batch_size: Size | None = None
    """Trajectories in a batch, or None for as many as num_envs."""
    fresh_share: Fraction = 1.0
    """Fraction of a batch that comes from the latest rollout. The rest is replayed."""
    replay_capacity: PositiveCount = 1024
    """Trajectories that replay holds."""
    replay_warmup: Count = 0
    """Updates wait until replay holds this many trajectories."""
    overlap: bool = False
    """Acts with the parameters from before the last rollout's updates, so that in evaluation
    host environments can be played while the agent learns."""

    candidates: Annotated[Size, pydantic.Field(ge=2, le=1024)] = 8
    """Where a rule reads every action and they cannot be listed, it is shown so many at each step:
    the one that was taken, and draws from the policy."""

    reward_scale: Positive = 1.0
    """The rule sees rewards times this. Scores are always raw."""
    reward_limit: Positive | None = None
    """The rule sees those rewards clipped to plus and minus this."""

    @property
    def import_paths(self) -> list[str]:
        """The user's own code that these settings name."""
        return list(filter(is_import_path, (self.network.module or "", self.optimizer)))

    @property
    def steps_per_rollout(self) -> int:
        return self.num_envs * self.rollout_length

    @property
    def trajectories_per_batch(self) -> int:
        return self.batch_size or self.num_envs

    @property
    def fresh_per_batch(self) -> int:
        return round(self.fresh_share * self.trajectories_per_batch)

    @property
    def uses_replay(self) -> bool:
        """False if every batch is simply the latest rollout."""
        whole_rollout = self.fresh_per_batch == self.trajectories_per_batch == self.num_envs
        return self.replay_warmup > 0 or not whole_rollout

    def rate_share(self, age: ArrayLike) -> Array:
        """[]: the fraction of `learning_rate` that holds at `age` [], which runs from 0 to 1."""
        age = jnp.asarray(age)
        fallen = age if self.rate_schedule == "linear" else (1 - jnp.cos(jnp.pi * age)) / 2
        fraction = 1 - (1 - self.final_rate_share) * fallen
        if is_off(warmup := self.rate_warmup_share):
            return fraction
        return fraction * jnp.where(age < warmup, age / jnp.maximum(warmup, 1e-30), 1)

    def _idle(self) -> Idle:
        network, is_own = self.network, is_import_path(self.optimizer)
        return [
            ("adam_*", self.optimizer != "adam", "agent.optimizer is not adam"),
            ("max_update", is_own, "your own optimiser decides the size of its steps"),
            ("rate_schedule", self.final_rate_share == 1, "agent.final_rate_share is 1"),
            (
                "replay_capacity",
                not self.uses_replay,
                "agent.fresh_share is 1, so none is replayed",
            ),
            ("network.history", not network.has_history, "there is no MLP to read it"),
            ("network.channels", network.image_encoder == "flat", "image_encoder is flat"),
            ("network.dueling", network.action_heads == "lstm", "action_heads is lstm"),
            ("network.action_mlp", network.action_heads == "linear", "action_heads is linear"),
        ]

    @pydantic.model_validator(mode="after")
    def _check_batch(self) -> Self:
        if (steps := steps_at_once(self)) > _MAX_STEPS:
            raise ValueError(
                f"a rollout or batch has {steps:,} steps, and the limit is {_MAX_STEPS:,}"
            )
        if self.num_envs % (self.group_size or 1):
            raise ValueError(
                f"num_envs is {self.num_envs}, which groups of {self.group_size} do not fill"
            )
        if self.fresh_per_batch > self.num_envs:
            raise ValueError(
                f"batch_size and fresh_share ask for {self.fresh_per_batch} fresh trajectories, "
                f"but num_envs gives only {self.num_envs}"
            )
        if self.uses_replay and self.replay_capacity < max(self.num_envs, self.replay_warmup):
            raise ValueError("replay_capacity must be at least num_envs and replay_warmup")
        count = self.trajectories_per_batch
        unit = "trajectories, which a recurrent agent keeps whole"
        if self.network.memory_size is None:
            count, unit = count * self.rollout_length, "steps"
        if self.minibatches > count:
            raise ValueError(f"minibatches is {self.minibatches}, but a batch has {count} {unit}")
        return self


def steps_at_once(settings: AgentSettings) -> int:
    """Those of a rollout or of an update's batch, whichever has more."""
    return settings.rollout_length * max(settings.num_envs, settings.trajectories_per_batch)
