"""Compiles programs, refuses those that cannot fit, and forgets old ones to make room."""

import functools
import gc
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from disco._src.core import trees
from disco._src.runtime import allocator, cpu, flops, host
from disco._src.runtime.caching import memo
from disco._src.runtime.gpu import cards, launches
from disco._src.runtime.limits import check_fits, share_of_mappings
from disco._src.runtime.precision import full_precision
from disco._src.runtime.threads import num_cores

# Each kernel takes memory mappings, over a thousand for a program that trains lifetimes, and LLVM
# aborts the process at the system's limit. So past this share of it, old programs are forgotten.
_MOST_MAPPINGS_SHARE = 0.8
_FEW_PROGRAMS = 8  # Reading the mappings takes long beside other threads, and so few always fit.
_last_used: weakref.WeakKeyDictionary["Compiled", float] = weakref.WeakKeyDictionary()
_last_used_lock = threading.Lock()
# Traces share the interpreter. In turns, the first reaches XLA sooner, and the last no later.
_tracing = threading.RLock()


class Cost(NamedTuple):
    output_bytes: int  # On each device.
    temporary_bytes: int  # On each device.
    flops: int  # In matrix products, over all devices.
    input_bytes: int  # On each device, less those whose memory the outputs take over.
    launches: launches.Launches | None  # Only for a GPU.

    @property
    def total_bytes(self) -> int:
        """On each device."""
        return self.input_bytes + self.output_bytes + self.temporary_bytes


class Compiled:
    """Like `jax.jit`, with our compiler options, and refusing a program that cannot fit.

    It takes positional arrays only, and cannot be called inside another `jit`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        what: str,
        donate: tuple[int, ...] = (),
        lifetimes: bool = False,
        threaded: bool = False,
        recipe: memo.Recipe = None,
    ):
        """With a `recipe` of all that `function` reads, a later command need not trace it."""
        self._donate, self._recipe = donate, recipe
        self._jitted, self._what = jax.jit(full_precision(function), donate_argnums=donate), what
        self._lifetimes, self._threaded = lifetimes, threaded
        self._programs: dict[Any, jax.stages.Compiled] = {}
        self._lock = threading.Lock()  # So that two threads do not compile the same program.

    def __call__(self, *args: Any) -> Any:
        return self.program(*args)(*args)

    def program(
        self, *args: Any, meanwhile: Callable[[], object] = lambda: None
    ) -> jax.stages.Compiled:
        """The program for arguments of these shapes, compiled on first use.

        `meanwhile` is called once Python's part of that is over, and XLA's begins.
        """
        leaves, structure = jax.tree.flatten(args)
        signature = (structure, *((x.shape, x.dtype) for x in leaves))
        with self._lock:
            if (program := self._programs.get(signature)) is None:
                _make_room()
                program = self._programs[signature] = self._compile(args, meanwhile)
        with _last_used_lock:  # Last, as another thread may have made room meanwhile.
            _last_used[self] = time.monotonic()
        return program

    def forget(self) -> None:
        """Frees its programs, once no call holds them. The next call compiles again."""
        self._programs.clear()
        self._jitted.clear_cache()  # type: ignore[attr-defined]

    def cost(self, *shapes: Any) -> Cost:
        """What one call would take, whether or not it fits. Nothing is allocated."""
        traced = self._jitted.trace(*shapes)
        program = self._built(traced.lower())
        memory = program.memory_analysis()
        inputs = memory.argument_size_in_bytes - memory.alias_size_in_bytes if memory else 0
        counts = launches.count(program.as_text() or "") if jax.default_backend() == "gpu" else None
        return Cost(*_memory(program), flops.count(traced.jaxpr.jaxpr), inputs, counts)

    def _compile(
        self, args: tuple[Any, ...], meanwhile: Callable[[], object]
    ) -> jax.stages.Compiled:
        shardings = (getattr(x, "sharding", None) for x in jax.tree.leaves(args))
        devices = next((x.device_set for x in shardings if x), {None})
        local = max(len(devices) // jax.process_count(), 1)
        with _tracing:
            traced = self._stored_or_own(args).trace(*args)
            # A lower bound that is known without compiling.
            check_fits(trees.num_bytes(traced.out_info) // len(devices), self._what, local)
            lowered = traced.lower()
        meanwhile()
        program = self._built(lowered)
        check_fits(sum(_memory(program)), self._what, local)
        return program

    def _stored_or_own(self, args: tuple[Any, ...]) -> Any:
        """The jitted function, or its StableHLO as a function. The first command takes that too,
        so that JAX's cache holds the program that the next will ask for.
        """
        if self._recipe is None or not memo.is_on():
            return self._jitted
        leaves, structure = jax.tree.flatten(args)

        def export() -> tuple[bytes, Any]:
            outputs = self._jitted.trace(*args).out_tree
            flat = jax.jit(
                lambda *x: jax.tree.leaves(self._jitted(*jax.tree.unflatten(structure, x)))
            )
            return bytes(jax.export.export(flat)(*leaves).serialize()), outputs

        kinds = [(str(jax.typeof(x)), str(getattr(x, "sharding", None))) for x in leaves]
        name = f"{self._what} {structure} {kinds}"
        try:
            stored, outputs = memo.remembered(self._recipe, name, export)
        except (NotImplementedError, ValueError):  # It calls the host, or a library's own kernel.
            return self._jitted
        call = jax.export.deserialize(bytearray(stored)).call

        @functools.wraps(self._jitted, assigned=["__name__"], updated=[])
        def stand_in(*args: Any) -> Any:
            return outputs.unflatten(call(*jax.tree.leaves(args)))

        return jax.jit(stand_in, donate_argnums=self._donate)

    def _built(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        if jax.default_backend() == "gpu":
            return lowered.compile(cards.compiler_options())
        return lowered.compile(cpu.compiler_options(self._lifetimes, self._threaded))


def _make_room() -> None:
    """Forgets the quarter of the programs that were used longest ago, if mappings are scarce."""
    if len(_last_used) < _FEW_PROGRAMS or share_of_mappings() < _MOST_MAPPINGS_SHARE:
        return
    with _last_used_lock:
        for compiled in sorted(_last_used, key=_last_used.__getitem__)[: len(_last_used) // 4]:
            del _last_used[compiled]
            compiled.forget()
    gc.collect()


def _memory(program: jax.stages.Compiled) -> tuple[int, int]:
    memory = program.memory_analysis()
    return (memory.output_size_in_bytes, memory.temp_size_in_bytes) if memory else (0, 0)


def prepare_process(cache: Path | None) -> None:
    """Settings for the whole process, to be made before JAX first computes. The user's own win."""
    allocator.keep_freed_memory()
    host.hold(cache)
    cpu.prepare_process(num_cores())
