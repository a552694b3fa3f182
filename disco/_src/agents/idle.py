"""The settings that cannot act, because of the rule, the environment or one another.

A rule brings an agent to every environment, so some of what it brings is idle on most. That is no
mistake, unless the user asks for it.
"""

import math

import jax

from disco._src.agents import rollout
from disco._src.agents.settings import AgentSettings
from disco._src.core.settings import Idle
from disco._src.core.spaces import ActionSpace
from disco._src.envs.base import AnyEnvironment, action_space_of
from disco._src.networks import images
from disco._src.networks.network import least_std
from disco._src.rules.base import Rule, needs_candidates
from disco._src.rules.controller.steps import MAX_WHITENED_INPUTS
from disco._src.rules.disco.control import Control
from disco._src.rules.disco.rule import DiscoRule
from disco._src.rules.disco.settings import DiscoSettings
from disco._src.rules.disco_controller import DiscoController
from disco._src.rules.table import KINDS

_OF_DISCOVERY = "*_deviation gate_bias *_penalty prediction_entropy_bonus"
_OF_META_NETWORK = "lifetime_* gate_* *_deviation predictions precision target_mean_penalty"


def idle_settings(
    env: AnyEnvironment, rule: Rule, settings: AgentSettings, discovering: bool = False
) -> dict[str, str]:
    """The agent's and the rule's settings that cannot act here, as `Settings.idle` gives them.

    When `discovering`, the rule's own learning has settings that act, and the agent is stored with
    the rule for other environments than this one.
    """
    of_agent = [*_of_network(settings), *([] if discovering else _here(env, rule, settings))]
    found = settings.idle("agent.", of_agent)
    if type(rule) in KINDS.values():  # A subclass may read any setting in a way of its own.
        of_rule = [*_of_disco(rule), *([] if discovering else _once_fixed(env, settings))]
        found |= rule.settings.idle("rule.", of_rule)
    return found | misfits(action_space_of(env), rule, settings)


def misfits(space: ActionSpace, rule: Rule, settings: AgentSettings) -> dict[str, str]:
    """Those idle settings that are a mistake, whoever chose them."""
    name = type(rule).__name__
    heads = rule.heads(space.policy_size)
    per_state_only = not any(head.per_action for head in heads.values())
    floor = least_std(settings.network, heads)
    too_low = f"the floor network.min_std is {floor}, and network.initial_std is not above that"
    scale_free = rule.ignores_reward_scale and settings.reward_limit is None
    is_listed = settings.network.action_heads == "linear" and not needs_candidates(rule, space)
    of_agent = [
        ("network.dueling network.action_*", per_state_only, f"{name} has no per-action head"),
        ("network.action_lstm_size", is_listed and not per_state_only, "action_heads is linear"),
        ("network.initial_std", settings.network.initial_std < floor, too_low),
        ("network.state_dependent_std", settings.network.initial_std <= floor, too_low),
        ("reward_scale", scale_free, f"{name} normalises rewards itself"),
        ("candidates", not rule.samples_actions, f"{name} samples no actions"),
    ]
    lacks_groups = isinstance(rule.settings, DiscoSettings) and settings.group_size is None
    is_learned = type(rule) is Control and not rule.settings.hand_written_policy
    of_rule = [
        ("group_advantage", lacks_groups, "agent.group_size is not set"),
        ("*_weight", is_learned, "rule.hand_written_policy is off"),
    ]
    return settings.idle("agent.", of_agent) | rule.settings.idle("rule.", of_rule)


def _of_network(settings: AgentSettings) -> Idle:
    network = settings.network
    replaced = "image_encoder channels torso activation activate_torso layer_norm separate_policy"
    activations = len(network.torso) - (not network.activate_torso)
    has_memory = network.memory_size is not None
    rows = [
        (replaced, network.module is not None, "network.module replaces the encoder and the MLP"),
        ("separate_policy", has_memory, "a torso with memory is always shared"),
        ("activation", activations <= 0, "no layer of network.torso is activated"),
        ("activate_torso", not network.torso, "network.torso has no layer"),
        ("layer_norm", not network.torso and network.image_encoder == "flat", "there is no layer"),
    ]
    return _under("network.", rows)


def _here(env: AnyEnvironment, rule: Rule, settings: AgentSettings) -> Idle:
    """The agent's settings that this environment leaves idle."""
    network = settings.network
    space = action_space_of(env)
    sampled = needs_candidates(rule, space)
    shapes = _shapes(env)
    has_image = any(map(images.is_image, shapes))
    has_grid = any(images.is_image((*shape, 1)) for shape in shapes)
    reads_image = has_image or (has_grid and network.image_encoder in images.READ_GRIDS)
    lacks_image = not (has_image or has_grid) and network.image_encoder != "flat"  # As it is read.
    is_choice = space.kind in ("discrete", "multi_discrete")
    rows = [
        ("image_encoder", lacks_image, "the observation holds no image"),
        ("channels", not reads_image, "no part of the observation is read as an image"),
        ("*_std", is_choice, "the actions are not real-valued"),
        ("dueling", sampled, "sampled actions have no linear heads"),
    ]
    unsampled = "candidates", not sampled, f"{type(rule).__name__} need not sample these actions"
    return [*_under("network.", rows), unsampled]


def _once_fixed(env: AnyEnvironment, agent: AgentSettings) -> Idle:
    """A rule's settings that are idle when it only trains this agent, on this environment."""
    network = agent.network
    shapes = _shapes(env)
    is_flat = network.image_encoder == "flat" or all(len(shape) < 2 for shape in shapes)
    is_wide = is_flat and not network.module and sum(map(math.prod, shapes)) > MAX_WHITENED_INPUTS
    steps = agent.updates_per_rollout * agent.epochs * agent.minibatches
    is_on_policy = steps == 1 and not (agent.uses_replay or agent.overlap)
    is_steady = agent.final_rate_share == 1 and agent.rate_warmup_share == 0
    return [
        (_OF_DISCOVERY, True, "only discovery reads it"),
        ("clip clip_high alpha beta", is_on_policy, "one step on a fresh batch has a ratio of 1"),
        ("trace_decay correction", agent.rollout_length == 1, "agent.rollout_length is 1"),
        ("final_entropy_weight", is_steady, "agent.final_rate_share is 1"),
        ("whitening", is_wide, f"the first layer has over {MAX_WHITENED_INPUTS} inputs"),
    ]


def _shapes(env: AnyEnvironment) -> list[tuple[int, ...]]:
    return [x.shape for x in jax.tree.leaves(rollout.observation_shapes(env))]


def _of_disco(rule: Rule) -> Idle:
    if not isinstance(rule, DiscoRule | DiscoController):
        return []
    settings = rule.settings
    rows = [
        ("prediction_size embedding_size", not settings.predictions, "rule.predictions is off"),
        ("num_bins value_limit moment_decay", not settings.action_values, "there are no values"),
        (
            "lifetime_size lifetime_input_size lifetime_encoder gate_*",
            not settings.lifetime_network,
            "rule.lifetime_network is off",
        ),
    ]
    if isinstance(rule, DiscoController):
        is_off = not rule.settings.trajectory_network
        rows += [(f"{_OF_META_NETWORK} group_advantage", is_off, "rule.trajectory_network is off")]
    return rows


def _under(prefix: str, rows: Idle) -> Idle:
    return [(" ".join(prefix + x for x in keys.split()), idle, why) for keys, idle, why in rows]
