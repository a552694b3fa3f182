"""A pretrained model with the part of it that is trained, and its passes over prefix trees.

Parameters are dictionaries by part: `layers.0` and so on, `embedding`, and `output`, each of which
holds Haiku's modules. The frozen and the trained ones together make the model.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from disco._src.core.errors import InputError
from disco._src.core.settings import Count, Positive, Settings, Size, merge
from disco._src.core.types import Array, Key, Tree
from disco._src.language import llama
from disco._src.language.forest import PrefixTree, lay_out, padded_size
from disco._src.language.llama import Adapter, Architecture, Layout
from disco._src.runtime.limits import check_fits

_AXIS = "model"
_TRAINED_BYTES = 16  # In float32: a weight, its gradient, and Adam's two moments.
_SPLIT_BY_INPUT = ("o_proj", "down_proj")  # As in Megatron: one sum over devices for each pair.


class ModelSettings(Settings):
    name: Annotated[str, pydantic.Field(min_length=1)] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Llama, Qwen2 or Qwen3 chat model on the Hugging Face hub, or its folder."""
    revision: Annotated[str | None, pydantic.Field(coerce_numbers_to_str=True)] = None
    """Its commit, branch or tag on the hub. None means the latest."""
    adapter: str | None = None
    """A folder with a LoRA to go on from, in PEFT's format. It must fit the next three keys."""
    trained_layers: Size | None = 8
    """Only so many layers at the top are trained. None means all, and with lora_rank 0 the
    embeddings too."""
    lora_rank: Count = 8
    """The rank of the adapter on each of their products. At 0 their own weights are trained."""
    lora_alpha: Positive = 16.0
    """The adapter's output is scaled by this over its rank."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the frozen weights, and of the products with them. Trained weights are float32."""
    devices: Size | None = None
    """Each weight is split over so many devices. None means every accelerator, or one CPU."""


def _num_devices(settings: ModelSettings) -> int:
    count = settings.devices or (1 if jax.default_backend() == "cpu" else jax.device_count())
    if count > jax.device_count():
        raise InputError(f"model.devices is {count}, and JAX sees {jax.device_count()}")
    return count


def _trained_parts(parts: Collection[str], settings: ModelSettings) -> list[str]:
    """Those of a checkpoint's parts that get an adapter, or whose own weights are trained."""
    if not (settings.lora_rank or settings.trained_layers):
        return list(parts)
    depth = sum(part.startswith("layers.") for part in parts)
    return [f"layers.{number}" for number in range(depth)][-(settings.trained_layers or depth) :]


def check_memory(shapes: Tree, settings: ModelSettings) -> None:
    """Refuses a checkpoint of these shapes if its share of a device is too large."""
    own = [] if settings.lora_rank else _trained_parts(shapes, settings)
    total = 0
    for part, leaves in shapes.items():
        each = _TRAINED_BYTES if part in own else np.dtype(settings.dtype).itemsize
        total += each * sum(x.size for x in jax.tree.leaves(leaves))
    count = _num_devices(settings)
    check_fits(total // count, f"the model {settings.name}", count)


class LanguageModel:
    def __init__(
        self, architecture: Architecture, weights: Tree, settings: ModelSettings, digest: str
    ):
        """`weights` are a checkpoint's, as NumPy arrays, and `digest` tells it from any other."""
        self.architecture, self.settings = architecture, settings
        self.digest = digest
        self.depth = architecture.num_hidden_layers
        self.lowest_trained = max(self.depth - (settings.trained_layers or self.depth), 0)
        self.trains_embedding = not (settings.lora_rank or settings.trained_layers)
        self._mesh = Mesh(np.array(jax.devices()[: _num_devices(settings)]), (_AXIS,))

        self.parts = list(weights)
        self._trained_parts = _trained_parts(weights, settings)
        own = [] if settings.lora_rank else self._trained_parts
        self._pretrained = {part: weights[part] for part in own}
        self.frozen = self.place({k: x for k, x in weights.items() if k not in own}, settings.dtype)

    def init(self, key: Key) -> Tree:
        """The trained parameters, as they are where the model is the checkpoint's."""
        if not self.settings.lora_rank:
            return self.place(self._pretrained)

        @jax.jit
        def draw(key: Key) -> Tree:
            layer = llama.init_layer(self.architecture, self._adapter(self.depth), key)
            return {x: {k: layer[x][k] for k in ("lora_A", "lora_B")} for x in llama.PROJECTIONS}

        keys = jax.random.split(key, len(self._trained_parts))
        return self.place(dict(zip(self._trained_parts, map(draw, keys), strict=True)))

    def place(self, params: Tree, dtype: str = "float32") -> Tree:
        """On the devices, with each large matrix split among them."""

        def put(path: Tree, x: Array) -> Array:
            spec: list[str | None] = [None] * x.ndim
            if x.ndim == 2 and path[-1].key == "weight":
                axis = int(path[-2].key not in _SPLIT_BY_INPUT)
                spec[axis] = None if x.shape[axis] % self._mesh.size else _AXIS
            sharding = NamedSharding(self._mesh, PartitionSpec(*spec))
            return jax.device_put(
                np.asarray(x, dtype if x.ndim == 2 else "float32", order="C"), sharding
            )

        return jax.tree.map_with_path(put, params)

    @property
    def on_every_device(self) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec())

    def part(self, params: Tree, name: str) -> Tree:
        found = merge(self.frozen.get(name, {}), params.get(name, {}))
        if name == "output" and self.architecture.tie_word_embeddings:
            found["lm_head"] = self.part(params, "embedding")["embed_tokens"]
        return found

    def embed(self, params: Tree, tokens: np.ndarray) -> Array:
        """[N, D], from `tokens` [N]."""
        if tokens.max() >= (size := self.architecture.vocab_size):  # JAX would take the last row.
            raise InputError(
                f"the tokenizer of {self.settings.name} gives the token {tokens.max()}, and the "
                f"model has only {size:,}; resize its embeddings"
            )
        return _rows(self.part(params, "embedding")["embed_tokens"]["weight"], tokens)

    def layers(
        self, params: Tree, x: Array, layout: Layout, numbers: range, caches: Tree = None
    ) -> Array:
        """[N, D]: `x` after those layers. `caches`, by layer, are replaced in their list."""
        for number in numbers:
            layer = self.part(params, f"layers.{number}"), self.architecture, self._adapter(number)
            inputs = llama.attention_inputs(*layer, x, layout.position)
            if caches is None:
                attended = llama.attend(*inputs, layout)
            else:
                attended, caches[number] = llama.attend_cached(*inputs, layout, caches[number])
            x = llama.layer_output(*layer, x, attended)
        return x

    def read(self, params: Tree, trees: Sequence[PrefixTree]) -> Array:
        """[N, D]: the last layer's output at every node, tree by tree. It can be differentiated."""
        size = padded_size(max(map(len, trees)), 64)
        tokens, layout = lay_out(trees, [0] * len(trees), size, size)
        layout = jax.device_put(layout, self.on_every_device)
        if self.trains_embedding:
            return self.layers(params, self.embed(params, tokens), layout, range(self.depth))
        if any(len(tree.frozen_outputs) < len(tree) for tree in trees):
            x = self.layers({}, self.embed({}, tokens), layout, range(self.lowest_trained))
            rows = iter(np.asarray(x))
            for tree in trees:
                tree.frozen_outputs = [next(rows) for _ in tree.tokens]
        else:
            kept = np.stack([row for tree in trees for row in tree.frozen_outputs])
            x = jax.device_put(
                np.pad(kept, ((0, len(tokens) - len(kept)), (0, 0))), self.on_every_device
            )
        return self.layers(params, x, layout, range(self.lowest_trained, self.depth))

    def _adapter(self, number: int) -> Adapter:
        if number < self.lowest_trained or not (rank := self.settings.lora_rank):
            return Adapter()
        return Adapter(rank, self.settings.lora_alpha / rank)


@jax.jit
def _rows(table: Array, tokens: Array) -> Array:
    return table[:, tokens].T.astype(float)


class Reader:
    """Reads growing trees, each node once, with a cache of keys and values."""

    def __init__(self, model: LanguageModel, params: Tree, trees: Sequence[PrefixTree]):
        self._model, self._params, self._trees = model, params, trees
        self._caches: list[tuple[Array, ...]] = []
        self._size = 0
        self.outputs: list[list[np.ndarray]] = [[] for _ in trees]  # By tree and node: [D].

    def catch_up(self) -> None:
        """Reads the nodes that are new since the last call."""
        model, params, starts = self._model, self._params, list(map(len, self.outputs))
        if not (most := max(len(x) - start for x, start in zip(self._trees, starts, strict=True))):
            return
        self._make_room(max(map(len, self._trees)))
        queries = 1 if most == 1 else max(1 << (most - 1).bit_length(), 8)
        tokens, layout = lay_out(self._trees, starts, queries, self._size)
        layout = jax.device_put(layout, model.on_every_device)
        lower, upper = range(model.lowest_trained), range(model.lowest_trained, model.depth)
        middle = model.layers(params, model.embed(params, tokens), layout, lower, self._caches)
        last = model.layers(params, middle, layout, upper, self._caches)
        rows = zip(np.asarray(middle), np.asarray(last), strict=True)
        for tree, outputs in zip(self._trees, self.outputs, strict=True):
            while len(outputs) < len(tree):
                frozen, output = next(rows)
                tree.frozen_outputs.append(frozen)
                outputs.append(output)

    def _make_room(self, nodes: int) -> None:
        if nodes <= self._size:
            return
        model, self._size = self._model, padded_size(nodes, 64)
        heads, width = model.architecture.num_key_value_heads, model.architecture.head_dim
        if not self._caches:
            empty = np.zeros((len(self._trees), heads, 0, width), np.float32)
            self._caches = [(jax.device_put(empty, model.on_every_device),) * 2] * model.depth
        for number, cache in enumerate(self._caches):
            self._caches[number] = tuple(_widened(x, self._size) for x in cache)


@functools.partial(jax.jit, static_argnums=1)
def _widened(cache: Array, nodes: int) -> Array:
    return jnp.pad(cache, ((0, 0), (0, 0), (0, nodes - cache.shape[2]), (0, 0)))
