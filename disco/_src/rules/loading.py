"""Makes a rule from the name of its kind."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from disco._src.core.errors import InputError, describe, unknown_name
from disco._src.core.imports import import_object, is_import_path
from disco._src.rules.base import Rule
from disco._src.rules.table import KINDS


def make_rule(kind: str, settings: Mapping[str, Any] | None = None) -> Rule:
    """Makes a rule, without meta-parameters.

    Args:
        kind: disco, broad, control, controller, disco_controller, lpg, lpo, group_objective, a
            baseline's name, or the import path of a Rule or of a function under `loss_for`.
        settings: Changes to its default hyperparameters.

    Returns:
        The rule. Its `init_params` draws meta-parameters.
    """
    rule_type = rule_type_of(kind)
    if kind in KINDS:
        _check_keys(kind, settings or {})
    checked = rule_type.settings_type.from_dict(settings or {}, prefix="rule.")
    try:
        return rule_type(checked)
    except TypeError as error:
        raise InputError(f"cannot make the rule {kind}: {describe(error)}") from error


def rule_type_of(kind: str) -> type[Rule]:
    if kind in KINDS:
        return KINDS[kind]
    if not is_import_path(kind):
        raise unknown_name("kind of rule", kind, KINDS)
    found = import_object(kind)
    if not (isinstance(found, type) and issubclass(found, Rule)):
        raise InputError(f"{kind} is not a subclass of disco.Rule{function_hint(found)}")
    return found


def function_hint(given: Any) -> str:
    """The end of a message that refuses what was `given` as a rule."""
    hint = '; to make a rule of a function, put @disco.loss_for("ppo") above it'
    return hint if inspect.isfunction(given) else ""


def _check_keys(kind: str, keys: Iterable[str]) -> None:
    """Refuses a key that belongs to a kind which extends this one, and names that kind."""
    own = KINDS[kind].settings_type.model_fields
    for key in (key for key in keys if key not in own):
        for other, extended in KINDS.items():
            if issubclass(extended, KINDS[kind]) and key in extended.settings_type.model_fields:
                hint = f"rule.kind={other} has it"
                raise InputError(f"unknown config key 'rule.{key}' for {kind}; {hint}")
