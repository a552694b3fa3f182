"""A pretrained model with the part of it that is trained, and its passes over prefix trees.

Trained parameters are dictionaries by part: `layers.0` and so on, `embedding`, and `output`. With
the frozen ones they make the `Weights`, in which the layers are stacked.
"""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from disco._src.core.errors import InputError
from disco._src.core.settings import Count, Positive, Settings, Size, merge
from disco._src.core.trees import num_bytes
from disco._src.core.types import Array, Key, Tree
from disco._src.language import llama
from disco._src.language.attention import Layout
from disco._src.language.forest import Forest
from disco._src.language.llama import Architecture
from disco._src.language.lora import AdapterConfig
from disco._src.runtime.limits import check_fits, device_memory

_AXIS = "model"
_TRAINED_BYTES = 16  # In float32: a weight, its gradient, and Adam's two moments.
_SPLIT_BY_INPUT = ("o_proj", "down_proj")  # As in Megatron: one sum over devices for each pair.
_SHARE = 0.3  # Of the memory that the weights leave. Padding and copies may more than double it.


class ModelSettings(Settings):
    name: Annotated[str, pydantic.Field(min_length=1)] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Llama, Qwen2 or Qwen3 chat model on the Hugging Face hub, or its folder."""
    revision: Annotated[str | None, pydantic.Field(coerce_numbers_to_str=True)] = None
    """Its commit, branch or tag on the hub. None means the latest."""
    adapter: str | None = None
    """A folder with a LoRA to go on from, in PEFT's format. It decides the next three keys."""
    trained_layers: Size | None = 8
    """Only so many layers at the top are trained. None means all, and with lora_rank 0 the
    embeddings too."""
    lora_rank: Count = 8
    """The rank of the adapter on each of their products. At 0 their own weights are trained, and
    the run saves a model for transformers."""
    lora_alpha: Positive = 16.0
    """The adapter's output is scaled by this over its rank."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the frozen weights, and of the products with them. Trained weights are float32."""
    devices: Size | None = None
    """Each weight is split over so many devices, which has run only on CPUs. None means every
    accelerator, or one CPU."""
    pass_tokens: Size | None = None
    """A batch with more tokens is learned from in parts, with the same gradient. None means as
    many as fit in memory."""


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


def new_adapter(settings: ModelSettings, depth: int) -> AdapterConfig:
    """On every product of the top layers."""
    return AdapterConfig(
        peft_type="LORA",
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        target_modules=list(llama.PROJECTIONS),
        layers_to_transform=list(range(depth))[-(settings.trained_layers or depth) :],
    )


class Weights(NamedTuple):
    embedding: Tree
    lower: Tree  # The layers below all that is trained, stacked. It may be empty.
    upper: Tree  # The others.
    output: Tree


class Reading(NamedTuple):
    """What a pass over a forest needs, on the devices."""

    tokens: Array  # [N] int
    layout: Layout
    frozen_outputs: Array | None  # [N, D]: of the lower layers, unless the embedding is trained.


class LanguageModel:
    def __init__(
        self,
        architecture: Architecture,
        weights: Tree,
        settings: ModelSettings,
        digest: str,
        adapter: AdapterConfig | None,
    ):
        """`weights` are a checkpoint's, as NumPy arrays, and `digest` tells it from any other.

        With no `adapter`, the model's own weights are trained.
        """
        self.architecture = architecture
        self.settings = settings
        self.digest = digest
        self.adapter = adapter
        self.parts = list(weights)
        self.depth = architecture.num_hidden_layers
        self._mesh = Mesh(np.array(jax.devices()[: _num_devices(settings)]), (_AXIS,))
        self.loras = adapter.loras(architecture) if adapter else {}

        own = [] if adapter else _trained_parts(weights, settings)
        trained = {*own, *(part for part, _ in self.loras)}
        self.trains_embedding = "embedding" in trained
        self._layers = [f"layers.{number}" for number in range(self.depth)]
        is_trained = [self.trains_embedding or part in trained for part in self._layers]
        self.lowest_trained = [*is_trained, True].index(True)
        self._pretrained = {part: weights[part] for part in own}

        def frozen(*parts: str) -> Tree:
            return [weights[part] for part in parts if part not in own] or [{}]

        def put(path: Tree, *layers: np.ndarray, stacked: bool) -> Array:
            return self._put(path, np.stack(layers) if stacked else layers[0], settings.dtype)

        whole = functools.partial(jax.tree.map_with_path, functools.partial(put, stacked=False))
        stack = functools.partial(jax.tree.map_with_path, functools.partial(put, stacked=True))
        self.frozen = Weights(
            whole(*frozen("embedding")),
            stack(*frozen(*self._layers[: self.lowest_trained])),
            stack(*frozen(*self._layers[self.lowest_trained :])),
            whole(*frozen("output")),
        )
        self._as_weights = jax.jit(self._trained_weights)

    def init(self, key: Key) -> Tree:
        """The trained parameters, as they are where the model is the checkpoint's."""
        if not self.adapter:
            return self.place(self._pretrained)
        model, params = self.architecture, dict[str, Tree]()
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        shapes = llama.shapes(model.model_copy(update={"tie_word_embeddings": False}))
        for (part, module), lora in self.loras.items():
            shape = shapes[part][module]["weight"].shape
            inputs, outputs = shape[::-1] if part == "embedding" else shape
            bound = inputs**-0.5  # As PEFT starts it.
            params.setdefault(part, {})[module] = {
                "lora_A": rng.uniform(-bound, bound, (inputs, lora.rank)),
                "lora_B": np.zeros((lora.rank, outputs)),
            }
        return self.place(params)

    def place(self, params: Tree) -> Tree:
        """On the devices, in float32."""
        return jax.tree.map_with_path(lambda path, x: self._put(path, x, "float32"), params)

    def _put(self, path: Tree, x: np.ndarray, dtype: str) -> Array:
        """Each of a checkpoint's matrices takes the `dtype`, and is split among the devices."""
        spec: list[str | None] = [None] * x.ndim
        is_matrix = path[-1].key == "weight" and not path[-2].key.endswith("norm")
        if is_matrix:
            axis = -2 if path[-2].key in _SPLIT_BY_INPUT else -1
            spec[axis] = None if x.shape[axis] % self._mesh.size else _AXIS
        x = np.asarray(x, dtype if is_matrix else "float32", order="C")
        if x.dtype == jnp.bfloat16:  # As bits, or a CPU would widen a whole stack to take a layer.
            x = x.view(np.uint16)
        return jax.device_put(x, NamedSharding(self._mesh, PartitionSpec(*spec)))

    @property
    def on_every_device(self) -> NamedSharding:
        return NamedSharding(self._mesh, PartitionSpec())

    def frozen_parts(self) -> Tree:
        """By part, as NumPy arrays: the checkpoint's weights that are not trained."""

        def numbers(x: Array) -> np.ndarray:
            return np.asarray(x).view(jnp.bfloat16 if x.dtype == np.uint16 else x.dtype)

        frozen = jax.tree.map(numbers, self.frozen)
        parts = {"embedding": frozen.embedding, "output": frozen.output}
        for number, part in enumerate(self._layers):
            stack = frozen.lower if number < self.lowest_trained else frozen.upper
            place = number if number < self.lowest_trained else number - self.lowest_trained
            parts[part] = jax.tree.map(operator.itemgetter(place), stack)
        return parts

    def weights(self, params: Tree) -> Weights:
        """The whole model, with the trained `params`. It can be differentiated."""
        trained = self._as_weights({part: x for part, x in params.items() if part in self.parts})
        found = Weights(*map(merge, self.frozen, trained))
        if not self.architecture.tie_word_embeddings:
            return found
        head = {"lm_head": {"weight": found.embedding["embed_tokens"]["weight"]}}
        return found._replace(output=merge(found.output, head))

    def _trained_weights(self, params: Tree) -> Weights:
        def scaled(path: Tree, x: Array) -> Array:
            part, module, name = (step.key for step in path)
            return self.loras[part, module].scale * x if name == "lora_A" else x

        params = jax.tree.map_with_path(scaled, params)
        layers = [params.get(part, {}) for part in self._layers[self.lowest_trained :]]
        upper: Tree = {}
        for module, names in {k: x for layer in layers for k, x in layer.items()}.items():
            upper[module] = {x: _stack([y.get(module, {}).get(x) for y in layers]) for x in names}
        return Weights(params.get("embedding", {}), {}, upper, params.get("output", {}))

    def check_tokens(self, tokens: Sequence[int]) -> None:
        if (largest := max(tokens)) >= (size := self.architecture.vocab_size):  # JAX would clip it.
            raise InputError(
                f"the tokenizer of {self.settings.name} gives the token {largest}, and the "
                f"model has only {size:,}; resize its embeddings"
            )

    def prepare(self, forest: Forest) -> Reading:
        """The frozen layers run only if sampling has not left their outputs in the trees."""
        self.check_tokens(forest.tokens)
        tokens, layout = jax.device_put(forest.lay_out(), self.on_every_device)
        if self.trains_embedding:
            return Reading(tokens, layout, None)
        if all(node in tree.frozen_outputs for tree, node in forest.rows):
            kept = np.zeros((len(tokens), self.architecture.hidden_size), np.float32)
            kept[: len(forest.rows)] = [tree.frozen_outputs[node] for tree, node in forest.rows]
            return Reading(tokens, layout, jax.device_put(kept, self.on_every_device))
        x = llama.embed(self.frozen.embedding, tokens)
        return Reading(tokens, layout, llama.read(self.architecture, self.frozen.lower, x, layout))

    def read(self, weights: Weights, reading: Reading) -> Array:
        """[N, D]: the last layer's output at every row. It can be differentiated."""
        x = reading.frozen_outputs
        x = llama.embed(weights.embedding, reading.tokens) if x is None else x
        return llama.read(self.architecture, weights.upper, x, reading.layout)

    @property
    def learned_at_once(self) -> int:
        """The most tokens of a pass that is differentiated."""
        return self.settings.pass_tokens or self._tokens_that_fit(self._learning_bytes)

    @property
    def cached_at_once(self) -> int:
        """The most tokens whose keys and values sampling holds."""
        model = self.architecture
        memory = self.depth * 2 * model.num_key_value_heads * model.head_dim
        return self._tokens_that_fit(4 * (memory + model.hidden_size))

    def check_learns_from(self, tokens: int) -> None:
        """Refuses an episode that cannot fit even alone."""
        needed = num_bytes(self.frozen) // self._mesh.size + tokens * self._learning_bytes
        check_fits(needed, f"learning from an episode of {tokens:,} tokens", self._mesh.size)

    @property
    def _learning_bytes(self) -> int:
        """Of a token: what each trained layer keeps, and as much as three more work with."""
        model = self.architecture
        heads = 2 * (model.num_attention_heads + model.num_key_value_heads) * model.head_dim
        kept = heads + 2 * (model.hidden_size + model.intermediate_size)
        return 4 * kept * (self.depth - self.lowest_trained + 3)

    def _tokens_that_fit(self, each: int) -> int:
        weights = num_bytes(self.frozen) + _TRAINED_BYTES * sum(
            x.size for x in jax.tree.leaves(self._pretrained)
        )
        left = device_memory(self._mesh.size) - weights // self._mesh.size
        return max(int(_SHARE * left / each), 1)


def _stack(layers: Sequence[Array | None]) -> Array:
    """Zeros fill in where a layer has no LoRA, or one of a lower rank."""
    shape = np.max([x.shape for x in layers if x is not None], axis=0)

    def filled(x: Array | None) -> Array:
        if x is None:
            return jnp.zeros(shape)
        return jnp.pad(x, [(0, more) for more in shape - x.shape])

    return jnp.stack(list(map(filled, layers)))
