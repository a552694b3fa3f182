"""Makes a rule from the name of its kind."""

from collections.abc import Mapping
from typing import Any

from disco._src.core.errors import InputError, describe, unknown_name
from disco._src.core.imports import import_object, is_import_path
from disco._src.rules.base import Rule
from disco._src.rules.baselines.actor_critic import ActorCritic
from disco._src.rules.baselines.ppo import PPO
from disco._src.rules.baselines.ppo_rnd import PPOWithRND
from disco._src.rules.baselines.q_lambda import QLambda
from disco._src.rules.controller.rule import Controller
from disco._src.rules.disco.control import Control
from disco._src.rules.disco.rule import DiscoRule
from disco._src.rules.groups.group_objective import GroupObjective
from disco._src.rules.groups.grpo import CISPO, DAPO, GRPO, GSPO, DrGRPO
from disco._src.rules.lpg import LPG
from disco._src.rules.lpo import DPO, LPO

BASELINES: dict[str, type[Rule]] = {
    "ppo": PPO,
    "ppo_rnd": PPOWithRND,
    "dpo": DPO,
    "grpo": GRPO,
    "dr_grpo": DrGRPO,
    "dapo": DAPO,
    "cispo": CISPO,
    "gspo": GSPO,
    "actor_critic": ActorCritic,
    "q_lambda": QLambda,
}
KINDS: dict[str, type[Rule]] = {
    "disco": DiscoRule,
    "control": Control,
    "controller": Controller,
    "lpg": LPG,
    "lpo": LPO,
    "group_objective": GroupObjective,
    **BASELINES,
}


def make_rule(kind: str, settings: Mapping[str, Any] | None = None) -> Rule:
    """Makes a rule, without meta-parameters.

    Args:
        kind: disco, control, controller, lpg, lpo, group_objective, a baseline's name, or a Rule's
            import path.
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
    checked = rule_type.settings_type.from_dict(settings or {}, prefix="rule.")
    try:
        return rule_type(checked)
    except TypeError as error:
        raise InputError(f"cannot make the rule {kind}: {describe(error)}") from error
