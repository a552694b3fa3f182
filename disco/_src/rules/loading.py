"""Makes a rule from the name of its kind."""

from collections.abc import Iterable, Mapping
from typing import Any

from disco._src.core.errors import InputError, describe, unknown_name
from disco._src.core.imports import import_object, is_import_path
from disco._src.rules.base import Rule
from disco._src.rules.table import KINDS


def make_rule(kind: str, settings: Mapping[str, Any] | None = None) -> Rule:
    """Makes a rule, without meta-parameters.

    Args:
        kind: disco, control, controller, disco_controller, lpg, lpo, group_objective, a baseline's
            name, or a Rule's import path.
        settings: Changes to its default hyperparameters.

    Returns:
        The rule. Its `init_params` draws meta-parameters.
    """
    if kind in KINDS:
        rule_type = KINDS[kind]
    elif is_import_path(kind):
        rule_type = import_object(kind)
    else:
        raise unknown_name("kind of rule", kind, KINDS)
    if not (isinstance(rule_type, type) and issubclass(rule_type, Rule)):
        raise InputError(f"{kind} is not a subclass of disco.Rule")
    if kind in KINDS:
        _check_keys(kind, settings or {})
    checked = rule_type.settings_type.from_dict(settings or {}, prefix="rule.")
    try:
        return rule_type(checked)
    except TypeError as error:
        raise InputError(f"cannot make the rule {kind}: {describe(error)}") from error


def _check_keys(kind: str, keys: Iterable[str]) -> None:
    """Refuses a key that belongs to a kind which extends this one, and names that kind."""
    own = KINDS[kind].settings_type.model_fields
    for key in (key for key in keys if key not in own):
        for other, extended in KINDS.items():
            if issubclass(extended, KINDS[kind]) and key in extended.settings_type.model_fields:
                hint = f"rule.kind={other} has it"
                raise InputError(f"unknown config key 'rule.{key}' for {kind}; {hint}")
