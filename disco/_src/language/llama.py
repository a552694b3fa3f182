"""A Llama-style transformer, as functions of its weights, on rows of tokens in prefix trees.

N is the number of rows, and D their width. The layers' weights are stacked, so one compiled body
serves them all. Every matrix is the transpose of a checkpoint's, which makes a product with few
rows up to twice as fast on a CPU.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax.ad_checkpoint import checkpoint_name

from disco._src.core.settings import Size
from disco._src.core.types import Array, Tree
from disco._src.language.attention import KEPT, Layout, attend
from disco._src.runtime.precision import full_precision

# Each product, with the part of a layer that holds it in a checkpoint.
PROJECTIONS = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "self_attn")
PROJECTIONS |= dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "mlp")
MODEL_TYPES = ("llama", "qwen2", "qwen3")


class Rope(pydantic.BaseModel, frozen=True, extra="forbid"):
    rope_type: Literal["default", "llama3"]
    type: str | None = pydantic.Field(None, exclude=True)  # The old name of rope_type.
    rope_theta: pydantic.PositiveFloat
    partial_rotary_factor: float = pydantic.Field(1.0, ge=1, le=1)
    factor: pydantic.PositiveFloat = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    @pydantic.model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low_freq_factor > self.high_freq_factor:
            raise ValueError("low_freq_factor should not be above high_freq_factor")
        return self


class Architecture(pydantic.BaseModel, frozen=True):
    """What is read of a checkpoint's config, once transformers has filled in its defaults."""

    model_type: str  # One of MODEL_TYPES.
    hidden_act: Literal["silu", "swish"]
    layer_types: tuple[Literal["full_attention"], ...] = ()
    sliding_window: None = None
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[Size, pydantic.Field(le=4096)]
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: pydantic.PositiveInt
    rms_norm_eps: pydantic.PositiveFloat
    tie_word_embeddings: bool
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: Rope

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_its_type_reads_it(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Qwen has fixed biases, and a window only on the layers that `layer_types` names."""
        unread = {
            "llama": (),
            "qwen2": ("sliding_window", "mlp_bias", "attention_bias"),
            "qwen3": ("sliding_window", "mlp_bias"),
        }[given["model_type"]]
        given = {key: x for key, x in given.items() if x is not None and key not in unread}
        return {"head_dim": given["hidden_size"] // max(given["num_attention_heads"], 1)} | given

    @pydantic.model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads or self.head_dim % 2:
            raise ValueError("head_dim should be even, and the key heads should divide the heads")
        return self

    def frequencies(self) -> np.ndarray:
        """[head_dim / 2]: RoPE's, in radians for each position."""
        rope = self.rope_parameters
        plain = rope.rope_theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        if rope.rope_type == "default":
            return plain
        turns = rope.original_max_position_embeddings * plain / (2 * np.pi)
        kept = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        return plain * (kept + (1 - kept) / rope.factor)


def shapes(model: Architecture) -> Tree:
    """A checkpoint's weights by part, module and name."""

    def module(*shape: int, has_bias: bool = False) -> Tree:
        found = {"weight": shape} | ({"bias": shape[1:]} if has_bias else {})
        return {name: jax.ShapeDtypeStruct(x, np.float32) for name, x in found.items()}

    width, inner = model.hidden_size, model.intermediate_size
    queries = model.num_attention_heads * model.head_dim
    keys = model.num_key_value_heads * model.head_dim
    has_bias = model.attention_bias or model.model_type == "qwen2"
    layer = {
        "input_layernorm": module(width),
        "q_proj": module(width, queries, has_bias=has_bias),
        "k_proj": module(width, keys, has_bias=has_bias),
        "v_proj": module(width, keys, has_bias=has_bias),
        "o_proj": module(queries, width, has_bias=model.attention_bias),
        "post_attention_layernorm": module(width),
        "gate_proj": module(width, inner, has_bias=model.mlp_bias),
        "up_proj": module(width, inner, has_bias=model.mlp_bias),
        "down_proj": module(inner, width, has_bias=model.mlp_bias),
    }
    if model.model_type == "qwen3":
        layer |= dict.fromkeys(("q_norm", "k_norm"), module(model.head_dim))
    parts = {f"layers.{number}": layer for number in range(model.num_hidden_layers)}
    parts["embedding"] = {"embed_tokens": module(width, model.vocab_size)}
    parts["output"] = {"norm": module(width)}
    if not model.tie_word_embeddings:
        parts["output"]["lm_head"] = module(width, model.vocab_size)
    return parts


def compiled(function: Callable[..., Any], *donated: str) -> Callable[..., Any]:
    """Of a function whose first argument is an Architecture."""
    return jax.jit(full_precision(function), static_argnums=0, donate_argnames=donated)


def _rounded_product(x: Array, weight: Array) -> Array:
    return jnp.dot(x.astype(weight.dtype), weight, preferred_element_type=float)


# Left alone, the backward pass would widen the weights to float32.
_frozen_product = jax.custom_vjp(_rounded_product)
_frozen_product.defvjp(
    lambda x, weight: (_rounded_product(x, weight), weight),
    lambda weight, cotangent: (_rounded_product(cotangent, weight.T), None),
)


def _project(module: Tree, x: Array) -> Array:
    """[N, O] float32, from `x` [N, I]. The product is in the weight's type. Of a LoRA (Hu et al.
    2021), `lora_A` [I, rank] has been scaled already."""
    weight = module["weight"]
    if weight.dtype == np.uint16:
        weight = jax.lax.bitcast_convert_type(weight, jnp.bfloat16)
    y = x @ weight if weight.dtype == x.dtype else _frozen_product(x, weight)
    if "bias" in module:
        y += module["bias"]
    if "lora_A" in module:
        y += checkpoint_name(x @ module["lora_A"], KEPT) @ module["lora_B"]
    return checkpoint_name(y, KEPT)


def _normalize(model: Architecture, module: Tree, x: Array) -> Array:
    """RMSNorm, over the last axis."""
    square = jnp.mean(x**2, axis=-1, keepdims=True)
    return module["weight"] * x * jax.lax.rsqrt(square + model.rms_norm_eps)


def _rotation(model: Architecture, position: Array) -> tuple[Array, Array]:
    """RoPE's cosines and sines [N, 1, head_dim / 2]."""
    angle = position[:, None, None] * model.frequencies().astype(np.float32)
    return jnp.cos(angle), jnp.sin(angle)


def _attention_inputs(
    model: Architecture, layer: Tree, x: Array, rotation: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Queries [N, heads, head_dim], and keys beside values [N, shared heads, 2 * head_dim]."""
    x = _normalize(model, layer["input_layernorm"], x)
    cos, sin = rotation

    def heads(name: str) -> Array:
        y = _project(layer[f"{name}_proj"], x).reshape(len(x), -1, model.head_dim)
        if name == "v":
            return y
        if model.model_type == "qwen3":
            y = _normalize(model, layer[f"{name}_norm"], y)
        first, second = jnp.split(y, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    return heads("q"), jnp.concatenate([heads("k"), heads("v")], axis=-1)


def _layer_output(model: Architecture, layer: Tree, x: Array, attended: Array) -> Array:
    """[N, D]"""
    x += _project(layer["o_proj"], attended)
    y = _normalize(model, layer["post_attention_layernorm"], x)
    gated = jax.nn.silu(_project(layer["gate_proj"], y)) * _project(layer["up_proj"], y)
    return x + _project(layer["down_proj"], gated)


@jax.jit
def embed(embedding: Tree, tokens: Array) -> Array:
    """[N, D], from `tokens` [N]."""
    module = embedding["embed_tokens"]
    x = module["weight"][:, tokens].T
    if x.dtype == np.uint16:
        x = jax.lax.bitcast_convert_type(x, jnp.bfloat16)
    if "lora_A" in module:
        return x + jnp.dot(module["lora_A"][tokens], module["lora_B"], precision="highest")
    return x.astype(float)


@compiled
def read(model: Architecture, layers: Tree, x: Array, layout: Layout) -> Array:
    """[N, D]: `x` after the stacked `layers`. A row's slot is its number.

    The backward pass keeps only the outputs of the products and of attention.
    """
    rotation = _rotation(model, layout.position)
    policy = jax.checkpoint_policies.save_only_these_names(KEPT)

    @functools.partial(jax.checkpoint, policy=policy, prevent_cse=False)
    def apply(x: Array, layer: Tree) -> tuple[Array, None]:
        query, memory = _attention_inputs(model, layer, x, rotation)
        return _layer_output(model, layer, x, attend(query, memory, layout)), None

    return jax.lax.scan(apply, x, layers)[0] if layers else x


def read_cached(
    model: Architecture,
    layers: Tree,
    first: int,
    x: Array,
    layout: Layout,
    slots: Array,
    cache: Array,
) -> tuple[Array, Array]:
    """As `read`, for layers from number `first` on, and rows that are new to their paths.

    Their keys and values take the `slots` [N] of `cache` [slots * depth, heads, 2 * head_dim].
    """
    rotation = _rotation(model, layout.position)
    depth = model.num_hidden_layers

    def apply(carry: Tree, layer: Tree) -> Tree:
        x, cache, number = carry
        query, memory = _attention_inputs(model, layer, x, rotation)
        cache = cache.at[slots * depth + number].set(memory)
        attended = attend(query, cache, layout._replace(paths=layout.paths * depth + number))
        return (_layer_output(model, layer, x, attended), cache, number + 1), None

    return jax.lax.scan(apply, (x, cache, first), layers)[0][:2] if layers else (x, cache)


def logits(model: Architecture, output: Tree, x: Array) -> Array:
    """[N, vocabulary]"""
    return _project(output["lm_head"], _normalize(model, output["norm"], x))
