"""Discover reinforcement-learning update rules, and train agents with them.

The names below are the public API, which docs/api.md describes. `disco._src` is private.
"""

import importlib as _importlib
import typing as _typing

from disco._src.runtime.gpu.compiler import keep_asleep as _keep_gpu_compiler_asleep
from disco._src.runtime.importing import importing as _importing

_keep_gpu_compiler_asleep()

with _importing():
    from disco._src.agents.agent import Agent
    from disco._src.agents.lifetime import train_lifetime
    from disco._src.agents.rollout import collect_groups
    from disco._src.agents.settings import AgentSettings
    from disco._src.agents.trainer import Trainer
    from disco._src.core.conventions import Convention, LoggedSteps, from_convention, to_convention
    from disco._src.core.conversation import Call, Conversation, Message
    from disco._src.core.errors import InputError
    from disco._src.core.settings import Settings
    from disco._src.core.spaces import Box, Mixed, MultiDiscrete
    from disco._src.core.types import Head, Outputs, Rollout
    from disco._src.core.version import __version__
    from disco._src.envs.base import Environment, ReferenceScores, Step
    from disco._src.envs.loading import make_env
    from disco._src.envs.tools.tool_use import ToolUse
    from disco._src.evaluation.evaluate import evaluate
    from disco._src.evaluation.lifetimes.evaluator import Evaluator
    from disco._src.evaluation.lifetimes.programs import ScoringSettings
    from disco._src.evaluation.playback.agent_file import load_agent
    from disco._src.maths.categorical import mask_logits
    from disco._src.maths.distributions import policy_distribution
    from disco._src.maths.returns import lambda_returns
    from disco._src.meta.discovery import Discovery
    from disco._src.meta.estimator import Estimate, Estimator
    from disco._src.meta.evolution.estimator import Evolution
    from disco._src.meta.objective import Objective
    from disco._src.meta.settings import DiscoverySettings
    from disco._src.meta.step import MetaGradient
    from disco._src.own_loop.coach import Coach
    from disco._src.rules.base import Rule
    from disco._src.rules.broad.rule import BroadRule
    from disco._src.rules.disco.encoder import MetaInputs
    from disco._src.rules.disco.rule import DiscoRule
    from disco._src.rules.functions import loss_for
    from disco._src.rules.loading import make_rule
    from disco._src.rules.optional import Advantages
    from disco._src.runs.process import prepare_process
    from disco._src.runs.rule_file import StoredRule, load_rule, save_rule
    from disco._src.traces.store import read_traces

if _typing.TYPE_CHECKING:
    from disco._src.language.run.train_lm import train_lm
    from disco._src.meta.run.discover import discover
    from disco._src.search.tuning.tune import tune
    from disco._src.studies.sweep import sweep

# Each has much code that nothing else needs, and so is imported on first use.
_RUNS = {
    "discover": "meta.run.discover",
    "sweep": "studies.sweep",
    "train_lm": "language.run.train_lm",
    "tune": "search.tuning.tune",
}

__all__ = [
    "Advantages",
    "Agent",
    "AgentSettings",
    "Box",
    "BroadRule",
    "Call",
    "Coach",
    "Convention",
    "Conversation",
    "DiscoRule",
    "Discovery",
    "DiscoverySettings",
    "Environment",
    "Estimate",
    "Estimator",
    "Evaluator",
    "Evolution",
    "Head",
    "InputError",
    "LoggedSteps",
    "Message",
    "MetaGradient",
    "MetaInputs",
    "Mixed",
    "MultiDiscrete",
    "Objective",
    "Outputs",
    "ReferenceScores",
    "Rollout",
    "Rule",
    "ScoringSettings",
    "Settings",
    "Step",
    "StoredRule",
    "ToolUse",
    "Trainer",
    "__version__",
    "collect_groups",
    "discover",
    "evaluate",
    "from_convention",
    "lambda_returns",
    "load_agent",
    "load_rule",
    "loss_for",
    "make_env",
    "make_rule",
    "mask_logits",
    "policy_distribution",
    "prepare_process",
    "read_traces",
    "save_rule",
    "sweep",
    "to_convention",
    "train_lifetime",
    "train_lm",
    "tune",
]


def __dir__() -> list[str]:
    return __all__


if not _typing.TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        if name not in _RUNS:
            raise AttributeError(f"module 'disco' has no attribute {name!r}")
        with _importing():
            module = _importlib.import_module(f"disco._src.{_RUNS[name]}")
        return globals().setdefault(name, getattr(module, name))
