"""An agent's network: a torso, an optional memory, and the heads that its rule declares."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import pydantic

from disco import trees
from disco.maths.lstm import lstm_step
from disco.networks import images
from disco.settings import NonNegative, Settings, Size, Sizes
from disco.types import Array, Head, Heads, Key, Tree


class NetworkSettings(Settings):
    image_encoder: images.Encoder = "auto"
    """What reads images [H, W, C] before the MLP: flat (nothing), conv, or IMPALA's resnet.
    "auto" is conv for boards under 36 pixels a side, and resnet for screens."""
    channels: Annotated[Sizes, pydantic.Field(min_length=1)] | None = None
    """Channels of conv's layers or resnet's stages. None means the usual ones."""
    torso: Sizes = (64, 64)
    """Widths of the MLP's layers."""
    activation: Literal["relu", "tanh"] = "relu"
    """The MLP's nonlinearity."""
    activate_torso: bool = True
    """Whether it follows the last layer too."""
    layer_norm: bool | Literal["all"] = False
    """True normalises the MLP's first layer, so that the observation's scale does not matter.
    "all" normalises every layer of the MLP and of conv."""
    memory_size: Size | None = None
    """Units of a GRU after the torso, or None for a feed-forward agent."""
    action_heads: Literal["linear", "lstm"] = "linear"
    """How per-action heads are made: linear, or one LSTM step on each action and then an MLP."""
    action_lstm_size: Size = 128
    """Units of that LSTM."""
    action_mlp: Sizes = (128,)
    """Hidden widths of that MLP."""
    head_deviation: NonNegative = 0.01
    """Initial deviation of the linear heads' weights."""


class Features(NamedTuple):
    """The forward pass, up to the point where one action's work can be told from another's."""

    per_state: Heads  # [T, B, ...]: finished heads.
    per_action: Heads  # [T, B, A, ...]: what `Network.read` turns into each per-action head.


class Network:
    """Pure functions over one set of Haiku parameters."""

    def __init__(self, settings: NetworkSettings, heads: Mapping[str, Head], num_actions: int):
        self._settings, self._heads, self._num_actions = settings, dict(heads), num_actions

    def init(self, key: Key, observation: Tree) -> Tree:
        """Fresh parameters for observations like `observation` [B, ...]."""

        def everything(observation: Tree) -> Heads:
            first = jnp.ones((1, 1), bool)
            return self._read(self._features(observation, first, self.initial_memory(1))[0])

        return hk.transform(everything).init(key, jax.tree.map(lambda x: x[None, :1], observation))

    def initial_memory(self, batch_size: int) -> Array | None:
        """[B, M], or None for a feed-forward network."""
        size = self._settings.memory_size
        return None if size is None else jnp.zeros((batch_size, size))

    def policy(self, params: Tree, observation: Tree, first: Array, memory: Tree) -> Any:
        """One step, for acting: logits [B, A] and the next memory. No other head is computed."""

        def logits(observation: Tree, first: Array) -> tuple[Array, Tree]:
            embedding, next_memory = self._embed(observation, first, memory)
            return self._linear("logits", embedding[0], (self._num_actions,)), next_memory

        one_step = jax.tree.map(lambda x: x[None], (observation, first))
        return hk.transform(logits).apply(params, None, *one_step)

    def features(self, params: Tree, observation: Tree, first: Array, memory: Tree) -> Features:
        """Unrolls over `observation` [T, B, ...] and `first` [T, B], from `memory` [B, M]."""
        return hk.transform(self._features).apply(params, None, observation, first, memory)[0]

    def read(self, params: Tree, features: Features) -> Heads:
        """Finishes the heads: for all actions, or for one if the action axis was picked from."""
        return hk.transform(self._read).apply(params, None, features)

    def unroll(self, params: Tree, observation: Tree, first: Array, memory: Tree) -> Heads:
        """Every head, [T, B, ...]."""
        return self.read(params, self.features(params, observation, first, memory))

    def _encode(self, observation: Tree) -> Array:
        """[T * B, D] floats, from any tree of arrays. uint8 is taken for pixels, and scaled."""
        settings, parts = self._settings, []
        for number, leaf in enumerate(jax.tree.leaves(observation)):
            x = jax.lax.collapse(
                leaf / 255 if leaf.dtype == jnp.uint8 else leaf.astype(float), 0, 2
            )
            if x.ndim == 3 and settings.image_encoder in ("conv", "resnet"):
                x = x[..., None]  # On request, a plain grid counts as an image of one channel.
            if images.is_image(x.shape[1:]):
                design = settings.image_encoder, settings.channels, settings.layer_norm == "all"
                x = images.encode(f"image_{number}", x, *design)
            parts.append(x.reshape(len(x), -1))
        return jnp.concatenate(parts, axis=-1)

    def _embed(self, observation: Tree, first: Array, memory: Tree) -> tuple[Array, Tree]:
        """The embedding [T, B, E] and the memory after it."""
        settings = self._settings
        x = self._encode(observation)
        for depth, width in enumerate(settings.torso):
            x = hk.Linear(width, name=f"torso_{depth}")(x)
            if settings.layer_norm == "all" or (settings.layer_norm and depth == 0):
                x = jax.nn.standardize(x, epsilon=1e-5)
            if settings.activate_torso or depth + 1 < len(settings.torso):
                x = getattr(jax.nn, settings.activation)(x)
        x = x.reshape(*first.shape, -1)
        if settings.memory_size is None:
            return x, None
        gru = hk.GRU(settings.memory_size, name="memory")

        def remember(memory: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            x, first = step
            output, memory = gru(x, trees.where(first, jnp.zeros_like(memory), memory))
            return memory, output

        if hk.running_init():
            remember(memory, (x[0], first[0]))  # Parameters cannot be made inside a scan.
        memory, outputs = jax.lax.scan(remember, memory, (x, first))
        return jnp.concatenate([x, outputs], axis=-1), memory

    def _features(self, observation: Tree, first: Array, memory: Tree) -> tuple[Features, Tree]:
        embedding, memory = self._embed(observation, first, memory)
        actions = (self._num_actions,)
        per_state = {"logits": self._linear("logits", embedding, actions)}
        per_action = {}
        for name, head in self._heads.items():
            if not head.per_action:
                per_state[name] = self._linear(name, embedding, head.shape)
            elif self._settings.action_heads == "linear":
                per_action[name] = self._linear(name, embedding, actions + head.shape)
            elif not per_action:
                per_action["lstm"] = self._action_lstm(embedding)
        return Features(per_state, per_action), memory

    def _read(self, features: Features) -> Heads:
        if self._settings.action_heads == "linear":
            return {**features.per_state, **features.per_action}
        heads = dict(features.per_state)
        for name, head in self._heads.items():
            if head.per_action:
                x = features.per_action["lstm"]
                widths = (*self._settings.action_mlp, math.prod(head.shape))
                output = hk.nets.MLP(widths, name=f"head_{name}")(x.reshape(-1, x.shape[-1]))
                heads[name] = output.reshape(*x.shape[:-1], *head.shape)
        return heads

    def _linear(self, name: str, x: Array, shape: tuple[int, ...]) -> Array:
        """[..., *shape], from `x` [..., E]."""
        w_init = hk.initializers.TruncatedNormal(self._settings.head_deviation)
        layer = hk.Linear(math.prod(shape), w_init=w_init, name=f"head_{name}")
        return layer(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], *shape)

    def _action_lstm(self, embedding: Array) -> Array:
        """[T, B, A, H]: one LSTM step on each one-hot action, from a state made of `embedding`."""
        size, num_actions = self._settings.action_lstm_size, self._num_actions
        cell = hk.Linear(size, name="action_cell")(embedding)
        # A one-hot action picks a row of weights, and the hidden state's product is shared.
        w_init = hk.initializers.TruncatedNormal(1 / math.sqrt(num_actions + size))
        from_hidden = hk.Linear(4 * size, w_init=w_init, name="action_lstm")(jnp.tanh(cell))
        from_action = hk.get_parameter("actions", (num_actions, 4 * size), cell.dtype, w_init)
        return lstm_step(from_hidden[..., None, :] + from_action, cell[..., None, :]).hidden
