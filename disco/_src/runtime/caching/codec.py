"""Writes what tracing finds as JSON: plain values, bytes, shapes, and the structure of pytrees.

Reading imports nothing and calls no constructor. A class must be loaded already.
"""

import base64
import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef, default_registry


class CodecError(Exception):
    """The value cannot be written, or cannot be read in this process."""


def encode(value: Any) -> Any:
    encoded = _encoded(value)
    if decode(encoded) != value:
        raise CodecError(f"{value!r:.60} would not be read back as it is")
    return encoded


def decode(encoded: Any) -> Any:
    match encoded:
        case ["tuple", items]:
            return tuple(map(decode, items))
        case ["list", items]:
            return list(map(decode, items))
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["class", module, name]:
            return _loaded_class(module, name)
        case ["shape", shape, dtype, is_weak]:
            dtype = jax.random.key_dtype() if dtype == "key" else jnp.dtype(dtype)
            return jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)
        case ["structure", node, children]:
            make = PyTreeDef.from_node_data_and_children
            return make(default_registry, decode(node), decode(children))
    return encoded


def _encoded(x: Any) -> Any:
    if x is None or type(x) in (bool, int, float, str):
        return x
    if type(x) in (tuple, list):
        return [type(x).__name__, list(map(_encoded, x))]
    if isinstance(x, bytes):
        return ["bytes", base64.b64encode(x).decode()]
    if isinstance(x, type):
        return ["class", x.__module__, x.__qualname__]
    if isinstance(x, jax.ShapeDtypeStruct):
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        return ["shape", x.shape, "key" if is_key else str(x.dtype), x.weak_type]
    if isinstance(x, PyTreeDef):
        return ["structure", _encoded(x.node_data()), _encoded(x.children())]
    raise CodecError(f"cannot write a {type(x).__name__}")


def _loaded_class(module: str, name: str) -> Any:
    if (module, name) == ("builtins", "NoneType"):
        return type(None)
    try:
        return functools.reduce(getattr, name.split("."), sys.modules[module])
    except (KeyError, AttributeError) as error:
        raise CodecError(f"{module}.{name} is not loaded") from error
