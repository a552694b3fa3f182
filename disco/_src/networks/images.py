"""Convolutional encoders, for the parts of an observation that are images [N, H, W, C]."""

import math
from collections.abc import Sequence
from typing import Literal, TypeAlias

import haiku as hk
import jax
import jax.numpy as jnp

from disco._src.core.types import Array
from disco._src.maths.linear import Linear, convolve

Encoder: TypeAlias = Literal["auto", "flat", "conv", "resnet", "conv_or_resnet"]
READ_GRIDS = ("conv", "resnet")  # These take a grid [H, W] for an image of one channel.
PATCH_LAYER = "patches"

_SMALLEST_IMAGE = 5  # Anything narrower is a table, such as a puzzle's faces.
_SMALLEST_SCREEN = 36  # The least that the strided layers below leave a pixel of.
_LARGEST_BOARD, _PATCHES = 256, 10  # More pixels are cut into up to so many patches a side.
_STRIDED_LAYERS = ((8, 4), (4, 2), (3, 1))  # Kernel and stride, as in DQN (Mnih et al. 2015).


def is_image(shape: Sequence[int]) -> bool:
    """Whether one step's array of this shape is taken for [H, W, C]."""
    return len(shape) == 3 and min(shape[:2]) >= _SMALLEST_IMAGE


def is_large(shape: Sequence[int]) -> bool:
    """Whether "auto" cuts an array of this shape into patches."""
    return is_image(shape) and shape[0] * shape[1] > _LARGEST_BOARD


def encode(
    name: str, image: Array, encoder: Encoder, channels: Sequence[int] | None, layer_norm: bool
) -> Array:
    """[N, D], from `image` [N, H, W, C]. Call it inside `hk.transform`."""
    is_screen = min(image.shape[1:3]) >= _SMALLEST_SCREEN
    if encoder == "auto" and is_large(image.shape[1:]):
        channels = channels or ((32,) if is_screen else (16,))
        image = _patches(f"{name}_{PATCH_LAYER}", image, channels[0])
        image, is_screen = jax.nn.relu(image), False
    if encoder == "resnet" or (encoder == "conv_or_resnet" and is_screen):
        image = _residual_net(name, image, channels or (16, 32, 32))
    elif encoder != "flat":
        widths = channels or ((32, 64, 64) if is_screen else (16,))
        for depth, width in enumerate(widths):
            strided = is_screen and depth < len(_STRIDED_LAYERS)
            kernel, stride = _STRIDED_LAYERS[depth] if strided else (3, 1)
            pad = min(image.shape[1:3]) < kernel
            image = Convolution(f"{name}_{depth}")(image, width, kernel, stride, pad)
            if layer_norm:
                image = jax.nn.standardize(image, axis=(1, 2, 3), epsilon=1e-5)
            image = jax.nn.relu(image)
    return image.reshape(len(image), -1)


def _patches(name: str, x: Array, channels: int) -> Array:
    """[N, H', W', channels]: one linear layer on each patch, so each pixel is read only once."""
    tall, wide = (math.ceil(side / _PATCHES) for side in x.shape[1:3])
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % tall), (0, -x.shape[2] % wide), (0, 0)])
    count, rows, columns = len(x), x.shape[1] // tall, x.shape[2] // wide
    x = x.reshape(count, rows, tall, columns, -1).swapaxes(2, 3).reshape(count, rows, columns, -1)
    return Linear(name, x.shape[-1], channels)(x)


def _residual_net(name: str, x: Array, channels: Sequence[int]) -> Array:
    """IMPALA's (Espeholt et al. 2018). Each stage halves the sides, then has two blocks."""
    for stage, width in enumerate(channels):
        x = Convolution(f"{name}_{stage}")(x, width)
        window, strides = (1, 3, 3, 1), (1, 2, 2, 1)
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, strides, "SAME")
        for block in range(2):
            inner = Convolution(f"{name}_{stage}_{block}a")(jax.nn.relu(x), width)
            x += Convolution(f"{name}_{stage}_{block}b")(jax.nn.relu(inner), width)
    return jax.nn.relu(x)


class Convolution(hk.Module):
    """As `hk.Conv2D`, in the precision of its weights."""

    def __call__(
        self, x: Array, channels: int, kernel: int = 3, stride: int = 1, pad: bool = True
    ) -> Array:
        """[N, H', W', channels], from `x` [N, H, W, C]. `pad` keeps the sides at a stride of 1."""
        shape = (kernel, kernel, x.shape[-1], channels)
        w_init = hk.initializers.TruncatedNormal(1 / math.sqrt(math.prod(shape[:-1])))
        w = hk.get_parameter("w", shape, x.dtype, w_init)
        b = hk.get_parameter("b", (channels,), x.dtype, jnp.zeros)
        if pad:
            x = jnp.pad(x, [(0, 0), *[(kernel // 2, kernel // 2)] * 2, (0, 0)])
        return convolve(x, w, stride) + b
