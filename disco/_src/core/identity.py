"""The identity of a computation: text that is stored with its results, to tell it from others.

A jitted one is `TRACER-CODE-PROGRAM`. PROGRAM is a digest of what JAX traces, with its constants,
so it is exact. It depends on the TRACER: the versions of disco, JAX and Python, and the back end.
Between two tracers, only the fingerprints of the user's CODE can be compared.

Python that is not traced is `host-DIGEST-DIGEST...`, where a digest that is not known is `?`.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from disco._src.core.fingerprint import fingerprint
from disco._src.core.version import __version__

UNKNOWN = "?"
_HOST = "host"
# Parameters of primitives that hold names, or functions that tracing has already called.
_IDLE_PARAMETERS = {"name", "debug", "jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule"}


def of_program(code: str, *program: Any) -> str:
    versions = __version__, jax.__version__, sys.version_info[:2]
    tracer = fingerprint(versions, jax.default_backend())[:8]
    return f"{tracer}-{code}-{fingerprint(*program)}"


def of_host(*digests: str) -> str:
    return "-".join([_HOST, *digests])


def is_traced(identity: str) -> bool:
    return not identity.startswith(_HOST)


def is_opaque(identity: str) -> bool:
    """Whether it is of Python that was tried out, which may depend on what no trial shows."""
    return not is_traced(identity) and identity.count("-") > 2


def is_exact(one: str, other: str) -> bool:
    """Whether `same` compares traced programs, and so can miss nothing."""
    return is_traced(one) and one.partition("-")[0] == other.partition("-")[0]


def same(one: str, other: str) -> bool:
    """Whether nothing shows the two computations to differ."""
    a = one.split("-")
    b = other.split("-")
    if len(a) != len(b):
        return False
    if not (is_traced(one) and is_traced(other)):
        return all(x == y or UNKNOWN in (x, y) for x, y in zip(a, b, strict=True))
    return a[2:] == b[2:] if is_exact(one, other) else same_code(one, other)


def same_code(one: str, other: str) -> bool:
    return code_of(one) == code_of(other)


def code_of(identity: str) -> str:
    """The fingerprint of the user's code. A rule's is the same on every environment."""
    return "".join(identity.split("-")[1:2])


def program_digest(function: Callable[..., Any], *arguments: Any, effects: bool = True) -> str:
    """Of the operations and constants that `function` traces to, whatever they are called.

    The Python behind a callback that returns nothing does not count. Without `effects`, neither
    does that behind any other with side effects.
    """
    return _Digests(effects).of(jax.make_jaxpr(lambda *x: function(*x))(*arguments))


class _Digests:
    def __init__(self, effects: bool):
        self._effects = effects
        self._known: dict[int, str] = {}  # Many inner programs recur.

    def of(self, program: ClosedJaxpr | Jaxpr) -> str:
        if id(program) not in self._known:
            text = "\n".join(
                self._lines(program.jaxpr if isinstance(program, ClosedJaxpr) else program)
            )
            self._known[id(program)] = fingerprint(text, list(getattr(program, "consts", ())))
        return self._known[id(program)]

    def _lines(self, jaxpr: Jaxpr) -> Iterator[str]:
        numbers: dict[Any, int] = {}

        def operand(x: Any) -> str:
            if isinstance(x, Literal):
                return f"{x.aval}:{_array(x.val)}"
            return str(numbers.setdefault(x, len(numbers)))

        yield str([(operand(x), str(x.aval)) for x in (*jaxpr.constvars, *jaxpr.invars)])
        for equation in jaxpr.eqns:
            names = equation.params.keys() - _IDLE_PARAMETERS
            if equation.effects and not (self._effects and equation.outvars):
                names.discard("callback")
            parameters = [(x, self._parameter(equation.params[x])) for x in sorted(names)]
            operands = [*map(operand, equation.invars), "->", *map(operand, equation.outvars)]
            yield f"{equation.primitive.name} {parameters} {operands}"
        yield str([*map(operand, jaxpr.outvars)])

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, ClosedJaxpr | Jaxpr):
            return self.of(value)
        if isinstance(value, tuple | list):
            return list(map(self._parameter, value))
        if isinstance(value, set | frozenset):
            return sorted(map(str, value))
        if isinstance(value, np.ndarray):
            return _array(value)
        text = repr(value)
        # An address changes with the process. A callback is Python, and counts by its code.
        return fingerprint(value) if " at 0x" in text else text


def _array(value: Any) -> str:
    return np.asarray(value).tobytes().hex()
