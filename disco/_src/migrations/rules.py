"""The controllers of 0.1.0 and 0.2.0, which always held DiscoRL's meta-network and its settings.

One that used any of it is now of the kind `disco_controller`, and is otherwise unchanged. One that
did not is a `controller`, without the settings and the weights that never acted.
"""

from collections.abc import Mapping
from typing import Any

from disco._src.core.trees import digest
from disco._src.core.types import Tree

_CONTROLLER = "controller"
_WITH_NETWORK = "disco_controller"
_SWITCHES = ("trajectory_network", "aux_policy")
# The `rule_digest` in those releases' records of the shipped controllers.
FORMER_DIGESTS = {"minidisco2": "35186086d735050a", "control2": "e135787c2405dd43"}
# The settings that a controller no longer has, with the defaults that they had.
_RETIRED = {
    **dict.fromkeys((*_SWITCHES, "lifetime_network", "group_advantage"), False),
    **dict.fromkeys(("residual_policy", "known_terms", "hand_written_policy"), False),
    **dict.fromkeys(("predictions", "action_values", "lifetime_encoder"), True),
    **dict.fromkeys(("prediction_size", "embedding_size", "policy_channels"), 8),
    "action_channels": (8, 4),
    "trajectory_size": 16,
    "lifetime_size": 128,
    "lifetime_input_size": 16,
    "precision": "float32",
    "output_deviation": 0.3,
    "policy_deviation": 0.0,
    "gate_deviation": 1.0,
    "gate_bias": 0.0,
    "y_cost": 0.1,
    "z_cost": 0.1,
    "aux_policy_cost": 1.0,
    "target_mean_penalty": 1e-3,
    "prediction_entropy_bonus": 1e-3,
}


def upgraded_rule(
    kind: str, settings: Mapping[str, Any], arrays: Mapping[str, Any]
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The kind, the settings and the meta-parameters by name that a rule file's are today."""
    if not _is_earlier(kind, settings):
        return kind, dict(settings), dict(arrays)
    if _uses_network(settings):
        return _WITH_NETWORK, dict(settings), dict(arrays)
    own = {name: x for name, x in arrays.items() if name.startswith(f"{_CONTROLLER}/")}
    return kind, _own(settings), own


def upgraded_suites(suites: Mapping[str, Mapping[Any, Any]]) -> dict[str, dict[Any, Any]]:
    """The changes by suite in the file of a controller that has lost its meta-network."""
    return {
        name: {part: _own(x) if part == "rule" else x for part, x in changes.items()}
        for name, changes in suites.items()
    }


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    """A config.json. Its stages share their weights, so they have one kind."""
    rule = config.get("rule")
    if not (isinstance(rule, dict) and _is_earlier(rule.get("kind"), rule)):
        return config
    if any(_uses_network(stage["rule"]) for stage in _stages(config)):
        return config | {"rule": rule | {"kind": _WITH_NETWORK}}
    for stage in _stages(config):
        stage["rule"] = _own(stage["rule"])
    return config


def upgraded_search(fixed: Mapping[str, Any]) -> dict[str, Any]:
    """What a search in tuning.json held fixed on one environment, by dotted key."""
    settings = {key.removeprefix("rule."): x for key, x in fixed.items() if key.startswith("rule.")}
    if not _is_earlier(fixed.get("kind"), settings):
        return dict(fixed)
    if _uses_network(settings):
        return {**fixed, "kind": _WITH_NETWORK}
    retired = {f"rule.{key}" for key in _RETIRED}
    return {key: x for key, x in fixed.items() if key not in retired}


def upgraded_layout(saved: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
    """The arrays of a discovery's checkpoint that are still read, with their layouts.

    A packed vector of meta-parameters starts with the controller's, so it is cut to those.
    """
    of_network = "rule_params.policy_target.w"
    is_controller = f"rule_params.{_CONTROLLER}.constants" in saved
    if not is_controller or of_network not in saved or of_network in wanted:
        return dict(saved)
    layout = {}
    for name, its in saved.items():
        is_weight = name.startswith("rule_params.") and f".{_CONTROLLER}." not in name
        if not (is_weight or ".rule_state.lifetime." in name):
            layout[name] = its
    for name in saved.keys() & wanted.keys():
        if saved[name].startswith(f"{wanted[name]} encoder_block_0/"):
            layout |= {key: wanted[key] for key in (name, f"{name}.vector")}
    return layout


def recorded_digest(params: Tree, former_digests: Mapping[str, str]) -> str:
    """The digest of `params`, or the one that they had beside weights that are now gone."""
    own = digest(params)
    return former_digests.get(own, own)


def with_retired_settings(rule_settings: Mapping[str, Any]) -> dict[str, Any]:
    """A record's `rule_settings`, in the one form in which every release's compare and name files.

    A record does not hold its rule's kind, so a controller is known by a setting of its own.
    """
    if "novelty_discount" in rule_settings and not _uses_network(rule_settings):
        return {**rule_settings, **_RETIRED}
    return dict(rule_settings)


def _is_earlier(kind: Any, settings: Mapping[str, Any]) -> bool:
    return kind == _CONTROLLER and "trajectory_network" in settings


def _uses_network(settings: Mapping[str, Any]) -> bool:
    return any(settings.get(key) for key in _SWITCHES)


def _own(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: x for key, x in settings.items() if key not in _RETIRED}


def _stages(config: Any) -> list[dict[str, Any]]:
    """Those that set the rule, from the last to the first."""
    if not isinstance(config, dict):
        return []
    earlier = _stages(config.get("earlier_stage"))
    return [config, *earlier] if isinstance(config.get("rule"), dict) else earlier
