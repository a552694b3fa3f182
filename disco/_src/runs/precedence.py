"""The one order of settings. Each of these beats those before it:

the library's defaults, the rule's file, the suite file, the config, and the flags or `overrides`.
"""

from collections.abc import Mapping
from typing import Any

from disco._src.core.imports import import_object, is_import_path
from disco._src.rules.loading import KINDS
from disco._src.runtime.progress import say


def rule_settings_for(kind: str, config_rule: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a config's `rule` settings that `kind` has, where a flag has chosen that kind."""
    rule_type = import_object(kind) if is_import_path(kind) else KINDS.get(kind)
    if not hasattr(rule_type, "settings_type"):
        return {}  # `make_rule` will refuse it.
    fields = rule_type.settings_type.model_fields
    given = {key: x for key, x in config_rule.items() if key != "kind"}
    if others := [f"rule.{key}" for key in given if key not in fields]:
        say(f"{kind} has no {', '.join(others)}, so the config's values for them are left out.")
    return {key: x for key, x in given.items() if key in fields}
