"""The one table of built-in rules: their names, their kinds and their defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from disco._src.rules import defaults
from disco._src.rules.base import Rule
from disco._src.rules.baselines.actor_critic import ActorCritic
from disco._src.rules.baselines.ppo import PPO
from disco._src.rules.baselines.ppo_rnd import PPOWithRND
from disco._src.rules.baselines.q_lambda import QLambda
from disco._src.rules.broad.rule import BroadRule
from disco._src.rules.controller.rule import Controller
from disco._src.rules.disco.control import Control
from disco._src.rules.disco.rule import DiscoRule
from disco._src.rules.disco_controller import DiscoController
from disco._src.rules.groups.group_objective import GroupObjective
from disco._src.rules.groups.grpo import CISPO, DAPO, GRPO, GSPO, DrGRPO
from disco._src.rules.lpg import LPG
from disco._src.rules.lpo import DPO, LPO


class Baseline(NamedTuple):
    """A rule without meta-parameters. Its name is its kind too."""

    rule_type: type[Rule]
    defaults: defaults.Defaults


class Shipped(NamedTuple):
    """A rule file in the package, or a variant of one."""

    file: Path
    suites: Mapping[str, Any] = defaults.MINIDISCO_SUITES
    kind: str | None = None  # In place of the file's.
    settings: Mapping[str, Any] = {}  # Changes to the file's.
    is_untrained: bool = False  # Whether it has the meta-parameters that discovery began with.


class Published(NamedTuple):
    """Weights that others published, which are downloaded once."""

    kind: str
    defaults: defaults.Defaults
    training_envs: tuple[str, ...]


_MINIDISCO = Path(__file__).with_name("minidisco.npz")
_MINIDISCO2 = Path(__file__).with_name("minidisco2.npz")
_MINIDISCO3 = Path(__file__).with_name("minidisco3.npz")
# It was discovered on ProcGen and DMLab-30 too, which have no adapter here.
DISCO103 = Published("disco", defaults.DISCO103, training_envs=("atari",))

# What `--rule` and `load_rule` take.
NAMED: dict[str, Baseline | Shipped | Published] = {
    "minidisco3": Shipped(_MINIDISCO3, defaults.MINIDISCO3_SUITES),
    "minidisco2": Shipped(_MINIDISCO2),
    "control2": Shipped(_MINIDISCO2, settings={"patience": None}, is_untrained=True),
    "minidisco": Shipped(_MINIDISCO),
    "control": Shipped(_MINIDISCO, kind="control", settings={"hand_written_policy": True}),
    "disco103": DISCO103,
    "ppo": Baseline(PPO, defaults.PPO),
    "ppo_rnd": Baseline(PPOWithRND, defaults.PPO_RND),
    "dpo": Baseline(DPO, defaults.DPO),
    "grpo": Baseline(GRPO, defaults.GRPO),
    "dr_grpo": Baseline(DrGRPO, defaults.GRPO),
    "dapo": Baseline(DAPO, defaults.GRPO),
    "cispo": Baseline(CISPO, defaults.GRPO),
    "gspo": Baseline(GSPO, defaults.GRPO),
    "actor_critic": Baseline(ActorCritic, defaults.ACTOR_CRITIC),
    "q_lambda": Baseline(QLambda, defaults.Q_LAMBDA),
}
BASELINES = {name: row for name, row in NAMED.items() if isinstance(row, Baseline)}

# What `rule.kind` and `make_rule` take.
KINDS: dict[str, type[Rule]] = {
    "disco": DiscoRule,
    "broad": BroadRule,
    "control": Control,
    "controller": Controller,
    "disco_controller": DiscoController,
    "lpg": LPG,
    "lpo": LPO,
    "group_objective": GroupObjective,
    **{name: row.rule_type for name, row in BASELINES.items()},
}
