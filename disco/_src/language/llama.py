"""The parts of a Llama-style transformer, on rows of tokens that form prefix trees.

N is the number of rows, D their width, G the number of trees, C the most tokens in a tree, and Q
the most rows of one tree. Each part is compiled alone and serves every layer, so a new shape
compiles in a moment however deep the model is. Every matrix is the transpose of a checkpoint's,
which makes a product with few rows up to twice as fast on a CPU.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from jax.ad_checkpoint import checkpoint_name

from disco._src.core.settings import Size
from disco._src.core.types import Array, Tree
from disco._src.runtime.precision import full_precision

# Each product, with the part of a layer that holds it in a checkpoint.
PROJECTIONS = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "self_attn")
PROJECTIONS |= dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "mlp")
MODEL_TYPES = ("llama", "qwen2", "qwen3")
_KEPT = "projection"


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


class Layout(NamedTuple):
    """Where N rows lie in their trees. A padding row has the tree G, which is out of range."""

    position: Array  # [N] int: in its episode.
    tree: Array  # [N] int
    node: Array  # [N] int: its place among the tree's C.
    query: Array  # [N] int: its place among the tree's Q.
    rows: Array  # [G, Q] int: the other way round.
    visible: Array  # [G, Q, C] bool: a row's ancestors and itself.


class Adapter(NamedTuple):
    """The shape of a layer's LoRA (Hu et al. 2021). A rank of 0 is none."""

    rank: int = 0
    scale: float = 1.0


def _product(x: Array, weight: Array) -> Array:
    """[N, O] float32, from `x` [N, I] and `weight` [I, O], in the weight's type."""
    return x @ weight if weight.dtype == x.dtype else _frozen_product(x, weight)


def _rounded_product(x: Array, weight: Array) -> Array:
    return jnp.dot(x.astype(weight.dtype), weight, preferred_element_type=float)


# Left alone, the backward pass would widen the weights to float32.
_frozen_product = jax.custom_vjp(_rounded_product)
_frozen_product.defvjp(
    lambda x, weight: (_rounded_product(x, weight), weight),
    lambda weight, cotangent: (_rounded_product(cotangent, weight.T), None),
)


class Projection(hk.Module):
    def __call__(self, x: Array, width: int, has_bias: bool, adapter: Adapter) -> Array:
        y = _product(x, hk.get_parameter("weight", (x.shape[1], width), init=jnp.zeros))
        if has_bias:
            y += hk.get_parameter("bias", (width,), init=jnp.zeros)
        if adapter.rank:
            bound = x.shape[1] ** -0.5  # As PEFT starts it.
            uniform = hk.initializers.RandomUniform(-bound, bound)
            down = hk.get_parameter("lora_A", (x.shape[1], adapter.rank), init=uniform)
            up = hk.get_parameter("lora_B", (adapter.rank, width), init=jnp.zeros)
            y += checkpoint_name(adapter.scale * (x @ down), _KEPT) @ up
        return checkpoint_name(y, _KEPT)


class RMSNorm(hk.Module):
    def __call__(self, x: Array, epsilon: float) -> Array:
        scale = hk.get_parameter("weight", x.shape[-1:], init=jnp.ones)
        return scale * x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + epsilon)


def _attention_inputs(
    model: Architecture, adapter: Adapter, x: Array, position: Array
) -> tuple[Array, Array, Array]:
    """Queries, keys and values [N, heads, head_dim]."""
    x = RMSNorm("input_layernorm")(x, model.rms_norm_eps)
    angle = position[:, None, None] * model.frequencies().astype(np.float32)
    cos, sin = jnp.cos(angle), jnp.sin(angle)

    def heads(name: str, count: int) -> Array:
        has_bias = model.attention_bias or model.model_type == "qwen2"
        y = Projection(f"{name}_proj")(x, count * model.head_dim, has_bias, adapter)
        y = y.reshape(len(x), count, -1)
        if name == "v":
            return y
        if model.model_type == "qwen3":
            y = RMSNorm(f"{name}_norm")(y, model.rms_norm_eps)
        first, second = jnp.split(y, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)

    shared = model.num_key_value_heads
    return heads("q", model.num_attention_heads), heads("k", shared), heads("v", shared)


def _layer_output(model: Architecture, adapter: Adapter, x: Array, attended: Array) -> Array:
    """[N, D]"""
    width, inner, has_bias = model.hidden_size, model.intermediate_size, model.mlp_bias
    x += Projection("o_proj")(attended, width, model.attention_bias, adapter)
    y = RMSNorm("post_attention_layernorm")(x, model.rms_norm_eps)
    gate, up = (Projection(name)(y, inner, has_bias, adapter) for name in ("gate_proj", "up_proj"))
    return x + Projection("down_proj")(jax.nn.silu(gate) * up, width, has_bias, adapter)


def _logits(model: Architecture, x: Array) -> Array:
    """[N, vocabulary]"""
    x = RMSNorm("norm")(x, model.rms_norm_eps)
    return Projection("lm_head")(x, model.vocab_size, False, Adapter())


def _pure(function: Callable[..., Any]) -> Callable[..., Any]:
    """With the parameters as its first argument."""
    transformed: Any = hk.without_apply_rng(hk.transform(function))
    return transformed.apply


def compiled(function: Callable[..., Any], *static: int) -> Callable[..., Any]:
    """Its backward pass keeps only the projections' outputs, for a quarter of the memory."""
    policy = jax.checkpoint_policies.save_only_these_names(_KEPT)
    sparing = jax.checkpoint(function, policy=policy, static_argnums=static, prevent_cse=False)
    return jax.jit(full_precision(sparing), static_argnums=static)


attention_inputs = compiled(_pure(_attention_inputs), 1, 2)
layer_output = compiled(_pure(_layer_output), 1, 2)
logits = _pure(_logits)


def init_layer(model: Architecture, adapter: Adapter, key: Array) -> Tree:
    """One layer's parameters. Only the adapter's are of use: a checkpoint has the others."""

    def whole(x: Array) -> Array:
        query, _, _ = _attention_inputs(model, adapter, x, jnp.zeros(1))
        return _layer_output(model, adapter, x, query.reshape(1, -1))

    return hk.transform(whole).init(key, jnp.zeros((1, model.hidden_size)))


def _attend(query: Array, keys: Array, values: Array, layout: Layout) -> Array:
    """[N, heads * head_dim], from `keys` and `values` [G, shared heads, C, head_dim]."""
    (trees, size), (_, shared, nodes, width) = layout.rows.shape, keys.shape
    grouped = (query * width**-0.5)[layout.rows].transpose(0, 2, 1, 3)
    scores = jnp.einsum("gsqd,gscd->gsqc", grouped.reshape(trees, shared, -1, width), keys)
    scores = jnp.where(layout.visible[:, None], scores.reshape(trees, -1, size, nodes), -1e30)
    weights = jax.nn.softmax(scores).reshape(trees, shared, -1, nodes)
    attended = jnp.einsum("gsqc,gscd->gsqd", weights, values).reshape(grouped.shape)
    return attended.at[layout.tree, :, layout.query].get(mode="clip").reshape(len(query), -1)


@compiled
def attend(query: Array, key: Array, value: Array, layout: Layout) -> Array:
    """Over whole trees, where Q is C."""
    keys, values = (x[layout.rows].transpose(0, 2, 1, 3) for x in (key, value))
    return _attend(query, keys, values, layout)


@functools.partial(jax.jit, donate_argnames="cache")
@full_precision
def attend_cached(
    query: Array, key: Array, value: Array, layout: Layout, cache: tuple[Array, Array]
) -> tuple[Array, tuple[Array, Array]]:
    """For new rows of trees whose keys and values [G, shared heads, C, head_dim] are cached."""
    keys, values = (
        old.at[layout.tree, :, layout.node].set(new, mode="drop")
        for old, new in zip(cache, (key, value), strict=True)
    )
    return _attend(query, keys, values, layout), (keys, values)
