"""A rule from a plain function: a hand-written rule with another loss."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import pydantic
from jax.typing import ArrayLike

from disco._src.core.errors import InputError, check_known, shown, unknown_name
from disco._src.core.imports import blaming
from disco._src.core.settings import Idle, Real, Settings
from disco._src.core.types import Array, Heads, Key, Outputs, Rollout, Tree
from disco._src.maths.ranges import Range, parse_range
from disco._src.rules import loss_inputs
from disco._src.rules.base import Rule
from disco._src.rules.table import BASELINES, KINDS, NAMED

_NUMBERS = "numbers"
_SPAN = 4.0  # Without a range, a number is searched from its value over this to its value times it.
_DEVIATION = 0.3  # Of evolution's noise: about a tenth of such a range.
_NO_DEFAULT = inspect.Parameter.empty


class FunctionRule(Rule):
    """`loss_for` makes a subclass of this and of the base.

    Each number is a setting, which `tune` searches. Its meta-parameter, which starts at 0, moves it
    from there along its range's scale.
    """

    function: ClassVar[Callable[..., Array]]
    ranges: ClassVar[Mapping[str, Range]]  # Of the numbers that are searched and evolved.
    bounded: ClassVar[frozenset[str]]  # Those whose range evolution keeps to.
    with_defaults: ClassVar[frozenset[str]]  # The settings that the function gives a value.
    unread: ClassVar[frozenset[str]]  # Those that only the base's own loss would read.
    held: ClassVar[frozenset[str]]  # Those whose range is None.

    @classmethod
    def inherited_settings(cls) -> set[str]:
        """Those that take the base's value on each suite."""
        return cls.settings_type.model_fields.keys() - cls.with_defaults - cls.unread

    def search_space(self) -> Mapping[str, str | None]:
        left_out = {f"rule.{name}" for name in self.unread | self.held}
        of_base = {key: x for key, x in super().search_space().items() if key not in left_out}
        return of_base | {f"rule.{name}": str(x) for name, x in self.ranges.items()}

    def evolution_space(self) -> tuple[Sequence[str], float] | None:
        return (("*",), _DEVIATION) if self.ranges else None

    def init_params(self, key: Key) -> Tree:
        return {_NUMBERS: {name: jnp.zeros(()) for name in self.ranges}} if self.ranges else {}

    def numbers(self, params: Tree) -> dict[str, Array]:
        """[]: each number that evolution moves, as the function gets it."""
        return {name: self._moved(name, x) for name, x in params.get(_NUMBERS, {}).items()}

    def targets(
        self, params: Tree, state: Tree, rollout: Rollout, outputs: Outputs
    ) -> tuple[Tree, Tree]:
        as_base: Any = super(FunctionRule, self._with_numbers(params))
        return as_base.targets({}, state, rollout, outputs)

    def loss(self, params: Tree, targets: Tree, rollout: Rollout, heads: Heads) -> Array:
        rule = self._with_numbers(params)
        function = type(self).function
        steps = loss_inputs.Steps(super(FunctionRule, rule), targets, rollout, heads)
        settings = dict(rule.settings)
        arguments = {
            name: settings[name] if name in settings else getattr(steps, name)
            for name in inspect.signature(function).parameters
        }
        with blaming(name := type(self).__name__):
            loss = function(**arguments)
        is_array = isinstance(loss, Array) and jnp.issubdtype(loss.dtype, jnp.floating)
        if not is_array or jnp.shape(loss) != rollout.valid.shape:
            is_shaped = isinstance(loss, Array)
            given = f"{loss.dtype}{list(loss.shape)}" if is_shaped else f"{loss!r:.40}"
            raise InputError(
                f"{name} must give one float for each step, in the shape of its inputs, here "
                f"{list(rollout.valid.shape)}, and gave {given}. The agent takes the mean"
            )
        return loss

    def logged_scalars(
        self, params: Tree, targets: Tree, rollout: Rollout, outputs: Outputs
    ) -> Mapping[str, ArrayLike]:
        return self.numbers(params)

    def _with_numbers(self, params: Tree) -> Self:
        rule = copy.copy(self)
        rule.settings = self.settings.model_copy(update=self.numbers(params))
        return rule

    def _moved(self, name: str, shift: Array) -> Array:
        """[]: exactly the setting, where `shift` [] is 0."""
        start, span = getattr(self.settings, name), self.ranges[name]
        if span.scale == "log":
            x = start * jnp.exp(shift)
        elif span.scale == "logit":
            x = start * jnp.exp(shift) / (1 + start * jnp.expm1(shift))
        else:
            x = start + shift * (span.high - span.low) / (2 * math.log(_SPAN))
        if name not in self.bounded:
            return x
        return jnp.clip(x, jnp.minimum(span.low, start), jnp.maximum(span.high, start))


def loss_for(base: str, /, **ranges: str | None) -> Callable[[Callable[..., Array]], type[Rule]]:
    """A decorator that makes a function into a rule: `base`, with that loss in place of its own.

    The rule has the base's targets, agent and search space. The function gives one number for each
    step. Each of its arguments is an input such as `ratio` or `advantage`, a setting of the base,
    or a number of your own, which has a default. `tune` searches the numbers, and `meta_train`
    evolves them.

    Args:
        base: A rule without meta-parameters, such as `ppo` or `grpo`.
        ranges: By a number's name, as in `"log 0.01..10"`, or None to hold it fixed. By default it
            is the base's, or runs from a quarter of the number to four times it.
    """
    base_type = _base_type(base)

    def decorate(function: Callable[..., Array]) -> type[Rule]:
        if not inspect.isfunction(inspect.unwrap(function)):
            raise InputError(f"loss_for takes a function, and not {shown(function)}")
        try:
            members = _members(function, base, base_type, ranges)
        except InputError as error:
            raise InputError(f"in {function.__name__}: {error}") from error
        return type(function.__name__, (FunctionRule, base_type), members)

    return decorate


def _base_type(base: Any) -> type[Rule]:
    usable = ", ".join(BASELINES)
    if not isinstance(base, str):
        raise InputError(f'write @disco.loss_for("ppo"), with the name of one of: {usable}')
    if base in (NAMED.keys() | KINDS.keys()) - BASELINES.keys():
        raise InputError(
            f"{base} has meta-parameters, so its loss cannot be replaced; take {usable}"
        )
    check_known("base rule", [base], BASELINES)
    return BASELINES[base].rule_type


def _members(
    function: Callable[..., Array], base: str, base_type: type[Rule], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Of the new class."""
    of_base = base_type.settings_type.model_fields
    arguments = inspect.signature(function).parameters
    defaults = {name: _default(x) for name, x in arguments.items()}
    defaults = {name: x for name, x in defaults.items() if x is not _NO_DEFAULT}
    inputs = arguments.keys() - defaults.keys() - of_base.keys()
    _check_inputs(inputs, base, base_type)
    unread = loss_inputs.unread_settings(of_base.keys() - arguments.keys(), inputs)
    settings_type = _settings_type(function, base_type.settings_type, defaults, unread)

    values = dict(settings_type.from_dict(defaults))
    numbers = {name: values[name] for name in arguments if isinstance(values.get(name), float)}
    check_known("number", given, numbers)
    searched = base_type().search_space()
    ranges = {}
    for name, x in numbers.items():
        if name in given:
            text = given[name]
        else:
            text = searched.get(f"rule.{name}") if name in of_base else _range_around(name, x)
        if text is not None:
            ranges[name] = _range(name, text, x, settings_type)
    return {
        "__module__": function.__module__,
        "__doc__": function.__doc__,
        "function": function,
        "default_agent": base,
        "settings_type": settings_type,
        "traced_settings": True,
        "ranges": ranges,
        "bounded": frozenset(given),
        "with_defaults": frozenset(defaults),
        "unread": unread,
        "held": frozenset(numbers.keys() - ranges.keys()),
    }


def _default(argument: inspect.Parameter) -> Any:
    """A whole number is a real one, as in `weight=1`, unless it is marked `int`."""
    if argument.kind not in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY):
        raise InputError(f"every argument is passed by its name, so {argument} cannot be one")
    x = argument.default
    if x is not _NO_DEFAULT and not isinstance(x, int | float | str):
        raise InputError(f"{argument.name} = {shown(x)} must be a number, a bool or a string")
    if type(x) is int and argument.annotation in (int, "int"):
        return x
    return float(x) if isinstance(x, int | float) and not isinstance(x, bool) else x


def _check_inputs(inputs: set[str], base: str, base_type: type[Rule]) -> None:
    offered = loss_inputs.offered(base_type)
    for name in sorted(inputs - set(offered)):
        if hasattr(loss_inputs.Steps, name):
            raise InputError(f"{base} has no input {name!r}, and has {', '.join(offered)}")
        known = [*offered, *base_type.settings_type.model_fields]
        raise InputError(
            f"{unknown_name('argument', name, known)} (your own numbers need defaults)"
        )
    for head in ("value", "novelty_value"):
        if head in offered and not inputs & {head, "heads", "base_loss"}:
            raise InputError(
                f"the function is the whole loss, and {base} learns nothing unless that trains "
                f"{head}; add a term such as 0.5 * ({head} - {head}_target) ** 2"
            )


def _settings_type(
    function: Callable[..., Array],
    of_base: type[Settings],
    defaults: Mapping[str, Any],
    unread: frozenset[str],
) -> type[Settings]:
    fields: dict[str, Any] = {}
    for name, x in defaults.items():
        if name == "kind" or name.startswith(("_", "model_")) or hasattr(Settings, name):
            raise InputError(f"a number cannot be called {name!r}; rename it")
        if field := of_base.model_fields.get(name):
            fields[name] = field.rebuild_annotation(), x
        else:
            fields[name] = Real if isinstance(x, float) else type(x), x
    patterns, reason = " ".join(sorted(unread)), f"{function.__name__} does not take it"

    class Switched(of_base):  # type: ignore[valid-type,misc]
        def _idle(self) -> Idle:
            return [(patterns, True, reason), *super()._idle()]

    name, module = f"{function.__name__}_settings", function.__module__
    return pydantic.create_model(name, __base__=Switched, __module__=module, **fields)


def _range_around(name: str, x: float) -> str:
    if x == 0:
        raise InputError(f'{name} is 0, so give loss_for its range, as in {name}="0..1", or None')
    low, high = sorted((x / _SPAN, x * _SPAN))
    return f"{'log ' * (x > 0)}{low:g}..{high:g}"


def _range(name: str, text: Any, x: float, settings_type: type[Settings]) -> Range:
    try:
        if not (isinstance(text, str) and (found := parse_range(text))):
            raise InputError("write it as 0.5..1, log 1e-4..1e-2 or logit 0.9..0.999")
        if found.scale != "linear" and (x < 0 or (found.scale == "logit" and x > 1)):
            raise InputError(f"its scale cannot hold the default, {x:g}")
        for end in found.extremes:
            settings_type.from_dict({name: end})
    except InputError as error:
        raise InputError(f"the range {name}={shown(text)}: {error}") from error
    return found
