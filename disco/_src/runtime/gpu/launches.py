"""Counts a GPU program's kernel launches and its waits for the host, from XLA's final text."""

import collections
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

ROLLOUT = "rollout_steps"  # The `jax.named_scope` of a loop over environment steps.
Kind: TypeAlias = Literal["loop", "branch", "callback"]

_HEADER = re.compile(r"^(ENTRY )?%(\S+) \(.*\{$")
_OPERATION = re.compile(r"^\s+(?:ROOT )?%\S+ = .*? ([a-z][a-z0-9-]*)\((.*)")
_FREE = {"add-dependency", "after-all", "bitcast", "constant", "get-tuple-element", "opt-barrier"}
_FREE |= {"parameter", "tuple"}


class Wait(NamedTuple):
    """A place where the GPU stands idle until the host has read a value and decided."""

    kind: Kind  # A loop of unknown length waits in each round.
    where: str  # JAX's name for the operation, with the scopes around it.
    times: int
    in_rollout: bool
    launches: int  # In one round of the loop, or in the longest arm of the branch.


class Launches(NamedTuple):
    """Of one call, on each device.

    A loop counts by its length, or once if that is unknown when compiling. A branch counts by its
    longest arm. A call to a library, such as cuBLAS, counts as one kernel.
    """

    kernels: int
    waits: tuple[Wait, ...]

    @property
    def num_waits(self) -> int:
        return sum(wait.times for wait in self.waits)

    @property
    def num_waits_in_rollouts(self) -> int:
        return sum(wait.times for wait in self.waits if wait.in_rollout)


def count(text: str) -> Launches:
    """`text` is `as_text()` of a program that was compiled for a GPU."""
    computations = collections.defaultdict(list)
    name = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            name = "" if header[1] else header[2]
        elif operation := _OPERATION.match(line):
            computations[name].append(operation.groups())

    def of_computation(name: str, times: int, in_rollout: bool) -> Launches:
        operations = computations[name]
        return _total(of_operation(code, rest, times, in_rollout) for code, rest in operations)

    def of_operation(code: str, rest: str, times: int, in_rollout: bool) -> Launches:
        if code in _FREE or code.endswith("-done"):
            return Launches(0, ())
        where = _find(r'op_name="([^"]*)"', rest)
        in_rollout = in_rollout or ROLLOUT in where

        def inside(attribute: str, rounds: int = 1) -> Iterator[Launches]:
            for value in re.findall(rf"\b{attribute}=(\{{.*?\}}|%[^\s,]+)", rest):
                for name in re.findall(r"%([^\s,}]+)", value):
                    yield of_computation(name, times * rounds, in_rollout)

        def waiting(kind: Kind, kernels: int, waits: tuple[Wait, ...] = ()) -> Launches:
            wait = Wait(kind, where, times, in_rollout, kernels // times)
            return Launches(kernels, (wait, *waits))

        if code == "while":
            if length := _find(r'"known_trip_count":\{"n":"(\d+)"', rest):
                return _total(inside("body", int(length)))
            return waiting("loop", *_total(inside("(?:condition|body)")))
        if code == "conditional":
            arms = list(inside(r"(?:true|false|branch)_computations?"))
            return waiting("branch", max(arm.kernels for arm in arms), _total(iter(arms)).waits)
        if code == "call":
            return _total(inside("to_apply"))
        if "callback" in _find(r'custom_call_target="([^"]*)"', rest):
            return waiting("callback", 0)
        return Launches(times, ())

    return of_computation("", 1, False)


def _total(parts: Iterator[Launches]) -> Launches:
    kernels = 0
    waits: list[Wait] = []
    for part in parts:
        kernels += part.kernels
        waits += part.waits
    return Launches(kernels, tuple(waits))


def _find(pattern: str, text: str) -> str:
    return found[1] if (found := re.search(pattern, text)) else ""
