"""An agent's network: a torso, an optional memory, and the heads that its rule declares."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp
import pydantic
from haiku.initializers import TruncatedNormal

from disco._src.core.imports import ImportPath
from disco._src.core.layers import FirstLayer, Layers
from disco._src.core.packing import Packed, pack, unpacked
from disco._src.core.settings import Fraction, NonNegative, Positive, Settings, Size, Sizes
from disco._src.core.spaces import ActionSpace, Box, Discrete, Mixed, as_space
from disco._src.core.trees import named_leaves
from disco._src.core.types import Array, Candidates, Head, Heads, Key, Tree
from disco._src.maths.categorical import at_action
from disco._src.maths.distributions import weigh_candidates
from disco._src.maths.linear import Linear, Precision, in_precision, product
from disco._src.maths.lstm import lstm_step
from disco._src.networks import actions, history, images, normalization, torso, units
from disco._src.networks.embedding import Embedding
from disco._src.networks.wiring import find_layers
from disco._src.runtime.precision import tensor_cores

Shapes: TypeAlias = dict[str, tuple[int, ...]]
_NARROW_HEAD = 64


class NetworkSettings(Settings):
    module: ImportPath | None = None
    """Your own torso, as in my_file.py:MyTorso: a Haiku module class that takes no arguments and
    maps observations [N, ...] to features [N, D]. It replaces the image encoder and the MLP."""
    image_encoder: images.Encoder = "auto"
    """What reads images [H, W, C] before the MLP: flat (nothing), conv, or IMPALA's resnet.
    "auto" is conv, after cutting an image of over 256 pixels into up to 10 by 10 patches."""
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
    history: tuple[Fraction, ...] = ()
    """Decays of running averages of the episode's observations, which the MLP's first layer reads
    too, with a clock. 0 gives the last observation, and 1 the first."""
    action_heads: Literal["linear", "lstm"] = "linear"
    """How per-action heads are made: linear, or one LSTM step on each action and then an MLP."""
    dueling: Positive | None = None
    """If set, a linear per-action head is one that all actions share, plus this times each
    action's own. Below 1, the differences between actions are less noisy."""
    action_lstm_size: Size = 128
    """Units of that LSTM."""
    action_mlp: Sizes = (128,)
    """Hidden widths of that MLP."""
    head_deviation: NonNegative = 0.01
    """Initial deviation of the linear heads' weights."""
    precision: Precision = "float32"
    """Of the layers' products, the GRU's apart. Parameters and all else stay float32."""
    separate_policy: bool = False
    """Whether the policy has an image encoder and an MLP that no other head reads. A torso of your
    own, or one with memory, is always shared."""
    normalize_observations: bool | Literal["soft"] = False
    """Standardises each input by its mean and variance so far, which are saved with the agent.
    "soft" then bends it to lie within ±3, so that a rare input is not huge."""
    normalize_rewards: bool = False
    """The rule sees rewards over their root mean square so far, which is saved likewise."""
    remove_reward_offset: bool = False
    """The rule sees rewards less their usual value, if that is far from 0, for as long as all
    episodes that terminate have had one length."""
    correct_units: bool = True
    """Brings observations and rewards to a size of 1 if they are huge, tiny or far from 0.
    Ordinary ones pass as they are, and so does what a torso of your own reads."""
    initial_std: Positive = 0.6
    """A new Gaussian policy's standard deviation, where 1 is half the width of the actions' box."""
    min_std: Positive | None = None
    """Its floor. None means 0.001, or 0.2 where action values must be learned from its spread."""
    state_dependent_std: bool = False
    """Whether it depends on the observation."""

    @property
    def has_history(self) -> bool:
        return bool(self.history and self.torso and not self.module)

    @property
    def has_two_torsos(self) -> bool:
        return self.separate_policy and not (self.module or self.memory_size)


def least_std(settings: NetworkSettings, heads: Mapping[str, Head]) -> float:
    """The floor under a Gaussian policy's standard deviation."""
    if settings.min_std is not None:
        return settings.min_std
    return 0.2 if any(head.per_action for head in heads.values()) else 1e-3


class Features(NamedTuple):
    """The forward pass, up to the point where one action's work can be told from another's."""

    per_state: Heads  # [T, B, ...]: finished heads.
    per_action: Heads  # [T, B, A, ...]: finished linear heads.
    # Of the layer that reads an action: an LSTM's cell [T, B, H] or None, and its sums so far.
    action_layer: tuple[Array | None, Array] | None
    candidates: Array | None = None  # [T, B, K, D]


class LinearShapes(NamedTuple):
    """Of the linear layers that read the embedding."""

    per_state: Shapes  # The policy's head too.
    per_action: Shapes  # Each [A, ...].
    cell_size: int  # Of the input to the layer that reads an action. 0 if no head needs one.


class Network:
    """Pure functions over one set of Haiku parameters, packed or not."""

    def __init__(
        self, settings: NetworkSettings, heads: Mapping[str, Head], space: int | ActionSpace
    ):
        self._settings, self.heads, self.space = settings, dict(heads), as_space(space)

    def output_shapes(self, candidates: int) -> Shapes:
        """For one observation, with so many `candidates` if the actions cannot be listed."""
        count = self.space.size if isinstance(self.space, Discrete) else candidates
        shapes = {name: (count,) * x.per_action + x.shape for name, x in self.heads.items()}
        return {"logits": (self.space.policy_size,), **shapes}

    @property
    def linear_shapes(self) -> LinearShapes:
        settings = self._settings
        per_state = self._policy_head
        per_action = {}
        for name, head in self.heads.items():
            if not head.per_action:
                per_state[name] = head.shape
            elif settings.action_heads == "linear" and isinstance(self.space, Discrete):
                per_action[name] = (self.space.size, *head.shape)
        reads_actions = any(name not in per_state | per_action for name in self.heads)
        return LinearShapes(per_state, per_action, reads_actions * settings.action_lstm_size)

    def init(self, key: Key, observation: Tree) -> Packed:
        """Fresh parameters for observations like `observation` [B, ...]."""

        def deviation(create: Any, shape: Any, dtype: Any, init: Any, context: Any) -> Array:
            if torso.is_own(context.full_name):
                return create(shape, dtype, init)
            return jnp.full(shape, 0 if init is jnp.zeros else init.stddev, dtype)

        def everything(observation: Tree) -> Heads:
            with hk.custom_creator(deviation):
                first, action = jnp.ones((1, 1), bool), jnp.asarray(self.space.blank)[None, None]
                return self._read(self._features(observation, {}, first, memory, None)[0], action)

        # Every weight is a truncated normal, and one draw compiles far faster than one a layer.
        one_step = jax.tree.map(lambda x: x[None, :1], observation)
        memory, own_key = self.initial_memory(1), jax.random.fold_in(key, 1)
        deviations: Tree = hk.transform(everything).init(own_key, one_step)
        drawn = jax.tree.map(
            lambda x: x * jax.random.truncated_normal(key, -2, 2, x.shape, x.dtype),
            pack(deviations),
        )
        own = {layer: params for layer, params in deviations.items() if torso.is_own(layer)}
        return pack(drawn.unpack() | own) if own else drawn

    def fresh_units(self, observation: Tree) -> dict[str, units.Units] | None:
        """The layer that lies beside fresh parameters, for observations like these [B, ...]."""
        if not self._settings.correct_units:
            return None
        # A user's torso may scale its inputs itself, or look them up as numbers of tokens.
        return units.fresh(None if self._settings.module else observation)

    def initial_memory(self, batch_size: int) -> Tree:
        """[B, ...], or None for a feed-forward network."""
        size, module = self._settings.memory_size, self._settings.module
        gru = None if size is None else jnp.zeros((batch_size, size))
        own = None if module is None else torso.blank_memory(module, batch_size)
        decays = self._settings.history
        past = history.blank(decays, batch_size) if self._settings.has_history else None
        return _memory(gru, own, past)

    def policy(self, params: Tree, observation: Tree, first: Array, memory: Tree) -> Any:
        """One step, for acting: logits [B, A] and the next memory. No other head is computed."""

        def logits(observation: Tree, first: Array) -> tuple[Array, Tree]:
            inputs = self._inputs(observation, units.of(params))
            head, next_memory = self._policy_output(inputs, first, memory)
            return self._policy(head), next_memory

        one_step = jax.tree.map(lambda x: x[None], (observation, first))
        return self._apply(logits, params, *one_step)

    def features(
        self,
        params: Tree,
        observation: Tree,
        first: Array,
        memory: Tree,
        candidates: Candidates | None = None,
    ) -> Features:
        """Unrolls over `observation` [T, B, ...] and `first` [T, B], from `memory` [B, M].

        With `candidates`, the logits and the per-action heads are theirs.
        """
        inputs = observation, units.of(params), first, memory, candidates
        return self._apply(self._features, params, *inputs)[0]

    def read(self, params: Tree, features: Features, action: Array | None = None) -> Heads:
        """Finishes the heads: for all actions that can be listed, or for `action` [T, B, ...]."""
        if features.action_layer is not None:
            return self._apply(self._read, params, features, action)
        return self._read(features, action)

    def unroll(self, params: Tree, *inputs: Tree) -> Heads:
        """Every head, [T, B, ...], from what `features` takes."""
        params = unpacked(params)
        return self.read(params, self.features(params, *inputs))

    def layers(self, params: Tree, *inputs: Tree) -> Layers:
        """The parts that `params`, which are by layer, play in `unroll(params, *inputs)`."""
        places = {name: place for place, name in enumerate(named_leaves(params))}
        heads = frozenset(place for name, place in places.items() if name.startswith("head_"))
        policy = frozenset({places["head_logits/w"], places["head_logits/b"]})
        first = [
            FirstLayer(places[f"{layer}/w"], places[f"{layer}/b"])
            for layer in ("torso_0", "policy_torso_0")
            if layer in params
        ]
        if self._settings.module is not None:
            own = {place for name, place in places.items() if torso.is_own(name)}
            first = [x for x in find_layers(self.unroll, params, *inputs).first if x.weights in own]
        past = frozenset(place for name, place in places.items() if name.endswith(history.WEIGHTS))
        return Layers(policy, heads - policy, tuple(first), past)

    @tensor_cores
    def _apply(self, function: Callable[..., Any], params: Tree, *arguments: Any) -> Any:
        precision = self._settings.precision
        params = in_precision(unpacked(params), precision, lambda layer: not torso.is_own(layer))
        return hk.transform(function).apply(params, None, *arguments)

    @property
    def _policy_head(self) -> Shapes:
        return {"logits": (actions.head_size(self.space, self._settings.state_dependent_std),)}

    def _policy(self, head: Array) -> Array:
        """[N, A]: the policy's "logits"."""
        if not isinstance(self.space, Box | Mixed):
            return head
        least = least_std(self._settings, self.heads)
        return actions.gaussian_logits(head, self.space, self._settings.initial_std, least)

    def _inputs(self, observation: Tree, in_units: units.Units) -> Tree:
        """Floats [T * B, ...]."""
        x = units.as_floats(observation, in_units)
        settings = self._settings
        of_rewards = settings.normalize_rewards, settings.remove_reward_offset
        return normalization.standardized(x, in_units, settings.normalize_observations, *of_rewards)

    def _encode(self, observation: Tree, prefix: str) -> Array:
        """[N, D], from any tree of floats [N, ...]."""
        settings, parts = self._settings, []
        for number, x in enumerate(jax.tree.leaves(observation)):
            if x.ndim == 3 and settings.image_encoder in images.READ_GRIDS:
                x = x[..., None]  # On request, a plain grid counts as an image of one channel.
            if images.is_image(x.shape[1:]):
                design = settings.image_encoder, settings.channels, settings.layer_norm == "all"
                x = images.encode(f"{prefix}image_{number}", x, *design)
            parts.append(x.reshape(len(x), -1))
        return jnp.concatenate(parts, axis=-1)

    def _embed(
        self, x: Tree, first: Array, memory: Tree, readers: int, for_policy: bool = False
    ) -> tuple[Embedding, Tree]:
        """The embedding [T * B, E] for heads of `readers` outputs in all, and the next memory."""
        settings = self._settings
        prefix = "policy_" * (for_policy and settings.has_two_torsos)
        own_memory, gru_memory, past_memory = None, memory, None
        if isinstance(memory, dict):
            own_memory, gru_memory = memory["torso"], memory["gru"]
        if settings.module is not None:
            x, own_memory = torso.apply_own(settings.module, x, first, own_memory)
        else:
            x = self._encode(x, prefix)
        for depth, width in enumerate(settings.torso if settings.module is None else ()):
            layer = Linear(f"{prefix}torso_{depth}", x.shape[-1], width)
            normalized = settings.layer_norm == "all" or (settings.layer_norm and depth == 0)
            activated = settings.activate_torso or depth + 1 < len(settings.torso)
            if not (normalized or activated or settings.memory_size or settings.history):
                return Embedding.of(x, layer, readers), None
            if settings.has_history and depth == 0:
                past, past_memory = history.layer(
                    prefix, settings.history, width, x, first, memory["history"]
                )
                x = layer(x) + past
            else:
                x = layer(x)
            if normalized:
                x = jax.nn.standardize(x, epsilon=1e-5)
            if activated:
                x = getattr(jax.nn, settings.activation)(x)
        if (size := settings.memory_size) is not None:
            w_i_init, w_h_init = (TruncatedNormal(1 / math.sqrt(n)) for n in (x.shape[-1], size))
            gru = hk.GRU(size, w_i_init, w_h_init, name="memory")
            outputs, gru_memory = torso.unroll(gru, x, first, gru_memory)
            x = jnp.concatenate([x, outputs], axis=-1)
        return Embedding(x), _memory(gru_memory, own_memory, past_memory)

    def _features(
        self,
        observation: Tree,
        in_units: units.Units,
        first: Array,
        memory: Tree,
        candidates: Candidates | None,
    ) -> tuple[Features, Tree]:
        heads, cell, after = self._outputs(self._inputs(observation, in_units), first, memory)
        heads["logits"] = self._policy(heads["logits"])
        per_action = self.linear_shapes.per_action
        features = Features(
            {name: x for name, x in heads.items() if name not in per_action},
            {name: heads[name] for name in per_action},
            None if cell is None else self._start_action_layer(cell),
        )
        features = jax.tree.map(lambda x: x.reshape(*first.shape, *x.shape[1:]), features)
        if candidates is not None:
            logits = weigh_candidates(candidates, features.per_state["logits"], self.space)
            per_candidate = {**features.per_state, "logits": logits}
            features = features._replace(per_state=per_candidate, candidates=candidates.action)
        return features, after

    def _outputs(
        self, inputs: Tree, first: Array, memory: Tree
    ) -> tuple[dict[str, Array], Array | None, Tree]:
        """The linear heads [N, ...], any action layer's input [N, H], and the next memory."""
        per_state, per_action, cell_size = self.linear_shapes
        if self._settings.has_two_torsos:
            del per_state["logits"]
        readers = sum(map(math.prod, (per_state | per_action).values())) + cell_size
        embedding, after = self._embed(inputs, first, memory, readers)
        heads = dict(self._linear_heads(embedding, per_state, per_action))
        if self._settings.has_two_torsos:
            heads["logits"], _ = self._policy_output(inputs, first, memory)
        if not cell_size:
            return heads, None, after
        layer = Linear("action_cell", embedding.width, cell_size)
        return heads, embedding.through(layer.w, layer.b), after

    def _policy_output(self, inputs: Tree, first: Array, memory: Tree) -> tuple[Array, Tree]:
        """The policy's linear head [N, H] alone, and the next memory."""
        shapes = self._policy_head
        embedding, after = self._embed(inputs, first, memory, shapes["logits"][0], True)
        return self._linear_heads(embedding, shapes, {})["logits"], after

    def _read(self, features: Features, action: Array | None) -> Heads:
        heads = dict(features.per_state)
        for name, every_action in features.per_action.items():
            heads[name] = every_action if action is None else at_action(every_action, action)
        if features.candidates is not None:
            action = (
                features.candidates if action is None else at_action(features.candidates, action)
            )
        if features.action_layer is None or (action is None and self.space.kind != "discrete"):
            return heads
        hidden = self._finish_action_layer(*features.action_layer, action)
        settings, is_lstm = self._settings, self._settings.action_heads == "lstm"
        for name, head in self.heads.items():
            if head.per_action:
                x = hidden.reshape(-1, hidden.shape[-1])
                widths = (*settings.action_mlp * is_lstm, math.prod(head.shape))
                deviation = None if is_lstm else settings.head_deviation
                for depth, width in enumerate(widths):
                    layer = Linear(f"head_{name}_{depth}", x.shape[-1], width, deviation)
                    x = layer(jax.nn.relu(x) if depth else x)
                heads[name] = x.reshape(*hidden.shape[:-1], *head.shape)
        return heads

    def _linear_heads(self, embedding: Embedding, shapes: Shapes, per_action: Shapes) -> Heads:
        """[N, *shape] for each of `shapes` and of `per_action`, whose shapes are [A, ...]."""
        settings, weights = self._settings, {}

        def layer(name: str, shape: tuple[int, ...]) -> tuple[Array, Array]:
            made = Linear(
                f"head_{name}", embedding.width, math.prod(shape), settings.head_deviation
            )
            return made.w, made.b

        for name, shape in (shapes := shapes | per_action).items():
            weights[name] = layer(name, shape)
            if name in per_action and settings.dueling is not None:
                shared = layer(f"{name}_shared", shape[1:])
                weights[name] = jax.tree.map(self._dueling, weights[name], shared)
        # A narrow product costs nearly as much as a wider one, so narrow heads share one.
        narrow = {name: len(b) for name, (_, b) in weights.items() if len(b) <= _NARROW_HEAD}
        outputs = {name: embedding.through(*weights[name]) for name in shapes if name not in narrow}
        if narrow:
            joined = (jnp.concatenate(x, -1) for x in zip(*map(weights.get, narrow), strict=True))
            parts = jax.lax.split(embedding.through(*joined), list(narrow.values()), 1)
            outputs.update(zip(narrow, parts, strict=True))
        return {name: outputs[name].reshape(-1, *shape) for name, shape in shapes.items()}

    def _dueling(self, own: Array, shared: Array) -> Array:
        """[..., A * S], from each action's `own` [..., A * S] and what all share [..., S]."""
        assert self._settings.dueling is not None
        return jnp.tile(shared, self.space.policy_size) + self._settings.dueling * own

    def _start_action_layer(self, x: Array) -> tuple[Array | None, Array]:
        """An LSTM's cell [N, H], and the part of the layer's sums that every action shares."""
        size = self._settings.action_lstm_size
        if self._settings.action_heads == "linear":
            return None, x
        return x, Linear("action_lstm", size, 4 * size, self._lstm_deviation)(jnp.tanh(x))

    def _finish_action_layer(self, cell: Array | None, sums: Array, action: Array | None) -> Array:
        """[T, B, H] for one `action` at each step, and [T, B, K, H] for several or for all."""
        width = actions.as_features(jnp.asarray(self.space.blank), self.space).size
        is_discrete = isinstance(self.space, Discrete)
        w_init = TruncatedNormal(self._lstm_deviation if is_discrete else 1 / math.sqrt(width))
        x = hk.get_parameter("actions", (width, sums.shape[-1]), sums.dtype, w_init)
        if action is not None:
            x = product(actions.as_features(action, self.space), x, exact=True)
        if x.ndim != sums.ndim:
            cell, sums = jax.tree.map(lambda shared: shared[..., None, :], (cell, sums))
        return jax.nn.relu(sums + x) if cell is None else lstm_step(sums + x, cell).hidden

    @property
    def _lstm_deviation(self) -> float:
        return 1 / math.sqrt(self.space.policy_size + self._settings.action_lstm_size)


def _memory(gru: Array | None, own: Tree, past: Tree) -> Tree:
    """Of the GRU, of a user's torso and of the history. Stored replay has each of these layouts."""
    if past is not None:
        return {"gru": gru, "torso": own, "history": past}
    return gru if own is None else {"gru": gru, "torso": own}
