"""XLA's GPU compiler, without a card. Every private name of JAX that this takes is here."""

import contextlib
import importlib
import importlib.util
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from disco._src.core.errors import InputError

_DRIVERS = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # The files that JAX looks for.
_NEEDS_EXTRA = "--card needs Linux and an extra. In disco's clone, run: pip install '.[cards]'"


def keep_asleep() -> None:
    """Without a card, JAX would load its CUDA plugin at each start, and print why that failed."""
    if (name := _installed_plugin()) and not any(map(os.path.exists, _DRIVERS)):
        stand_in: Any = types.ModuleType(name)
        stand_in.initialize = lambda: None
        sys.modules.setdefault(name, stand_in)


def is_installed() -> bool:
    return _installed_plugin() is not None


def _installed_plugin() -> str | None:
    for version in (13, 12):
        if importlib.util.find_spec(f"jax_cuda{version}_plugin"):
            return f"jax_plugins.xla_cuda{version}"
    return None


@contextlib.contextmanager
def compile_only_devices(description: str, count: int) -> Iterator[list[Any]]:
    """`count` cards of one host, for which JAX can compile inside this context.

    `description` is a GpuTargetConfigProto of XLA, as text.
    """
    from unittest import mock

    import jax
    from jax._src import compiler, xla_bridge

    if (plugin := _installed_plugin()) is None:
        raise InputError(_NEEDS_EXTRA)
    jax.devices()  # With a card, this has registered the plugin.
    if "cuda" not in xla_bridge._topology_factories:
        sys.modules.pop(plugin, None)
        with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
            importlib.import_module(plugin).initialize()
    topology: Any = xla_bridge._topology_factories["cuda"](
        "", target_config=description, topology=f"1x1x{count}"
    )
    devices = topology._make_compile_only_devices()
    compile_for_present = compiler.compile_or_get_cached

    def compile_for_any(client: Any, module: Any, *rest: Any) -> Any:
        """A client that only compiles can neither load a cached program nor hold callbacks."""
        if client is not devices[0].client:
            return compile_for_present(client, module, *rest)
        _, options, _, its_devices, *_ = rest
        try:
            return client.compile(module, its_devices, options)
        except jax.errors.JaxRuntimeError as error:
            if re.search(
                "No PTX compilation provider|libdevice (is required|not found)", str(error)
            ):
                raise InputError(f"CUDA's ptxas or libdevice is missing: {_NEEDS_EXTRA}") from error
            raise

    with (
        mock.patch.object(compiler, "compile_or_get_cached", compile_for_any),
        # A callback's lowering asks which kind of GPU is present.
        mock.patch.object(xla_bridge, "canonicalize_platform", lambda x: x.replace("gpu", "cuda")),
    ):
        yield devices
