"""All that a stored rule needs from a training loop, for a loop and a network of the user's own."""

import dataclasses
import functools
import math
import sys
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.agents.agent import network_for
from disco._src.agents.learner import LearnerState
from disco._src.agents.learning import Learning, check_fit
from disco._src.agents.replay import Replay
from disco._src.core import trees
from disco._src.core.errors import InputError, shown
from disco._src.core.imports import Trust
from disco._src.core.packing import joined, unpacked
from disco._src.core.settings import PositiveCount, Settings
from disco._src.core.spaces import ActionSpace, as_space, unless_discrete
from disco._src.core.types import Array, Key, Rollout, Tree
from disco._src.maths.categorical import mask_logits
from disco._src.maths.distributions import policy_distribution
from disco._src.maths.groups import with_groups
from disco._src.own_loop.network import Like, OwnNetwork, Wiring, output_sizes
from disco._src.runs.objects import as_stored_rule


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CoachState:
    learner: LearnerState
    replay: Replay | None
    rollouts: Array  # [] int: so many have been learned from.
    key_data: Array
    wiring: Wiring = dataclasses.field(metadata={"static": True})
    is_masked: bool = dataclasses.field(metadata={"static": True})


class Acted(NamedTuple):
    action: Array  # [B], or [B, D] where actions are not discrete.
    logits: Array  # [B, A]: a row of the rollout's `behaviour_logits`.
    memory: Tree  # [B, ...], or None.


class _Budget(Settings):
    steps: PositiveCount


class Coach:
    """Trains your network, in your loop, as the rule's own agent would be trained.

    It brings the replay, the updates, the optimiser and its schedule, the heads' first weights, the
    layers' roles, and the units of observations and rewards. Its methods compile themselves, and
    may be called under `jit`, `scan` and `vmap` too.

    Args:
        rule: A name, a file, a class, or a `StoredRule`, whose `updated` changes any setting.
        actions: Their number, or a `Box`, a `MultiDiscrete` or a `Mixed`.
        steps: Environment steps of the whole training, which the schedules span.
        env_name: As `--env` has it, to take the rule's settings for that environment or its suite.
        allow_import: As for `load_rule`.
    """

    def __init__(
        self,
        rule: Any,
        actions: int | ActionSpace,
        steps: int,
        *,
        env_name: str = "your environment",
        allow_import: Trust = False,
    ):
        self._space = space = as_space(actions)
        if not isinstance(space, ActionSpace) or space.policy_size < 1:
            raise InputError(
                f"actions is their number, a disco.Box, a disco.MultiDiscrete or a disco.Mixed, "
                f"and not {shown(actions)}"
            )
        with jax.ensure_compile_time_eval():  # A whole training may be under `jit`.
            self._stored = as_stored_rule(rule, allow_import).for_actions(space, env_name)
        self._steps = _Budget.from_dict({"steps": steps}).steps
        check_fit(space, self._stored.rule, self._stored.agent)
        self._built_in = network_for(self._stored.rule, self._stored.agent, space)
        self._compiled_start = jax.jit(self._start, static_argnums=(2, 3, 4))
        self._compiled_act = jax.jit(self._act, static_argnums=6)
        self._compiled_learn = jax.jit(self._learn)
        self._compiled_inputs = jax.jit(self._inputs)

    @property
    def output_sizes(self) -> dict[str, int]:
        """By name, the outputs [N, size] of your network. End each in its own linear layer."""
        return output_sizes(self._built_in, self._stored.agent.network.dueling)

    @property
    def num_envs(self) -> int:
        """B, the environments to play at once."""
        return self._stored.agent.num_envs

    @property
    def rollout_length(self) -> int:
        """T, the steps to take in each between two calls of `learn`."""
        return self._stored.agent.rollout_length

    @property
    def num_rollouts(self) -> int:
        """The calls of `learn` that make up `steps`."""
        return math.ceil(self._steps / self._stored.agent.steps_per_rollout)

    def init(
        self,
        key: Key | int,
        observation: Tree,
        network: Any,
        params: Tree = None,
        *,
        legal: ArrayLike | None = None,
        memory: Tree = None,
        keep_heads: bool = False,
    ) -> CoachState:
        """The state of a new agent, which is a pytree. Keep it for the whole training.

        Args:
            key: A key or a seed.
            observation: [B, ...]: an example.
            network: A PyTorch module, from float observations [N, ...] to a dictionary with the
                `output_sizes`. Or a JAX function that takes `params` first.
            params: Any pytree of floats, for a JAX function. All of them are learned.
            legal: [B, A]: an example, if actions are masked.
            memory: [B, ...]: an example, if the network takes it last, and gives its outputs and
                the next memory. Each episode starts from zeros.
            keep_heads: Leaves the last layers as they are, as a trained network needs. Otherwise
                they start near 0.
        """
        is_torch = "torch" in sys.modules and isinstance(network, sys.modules["torch"].nn.Module)
        if is_torch != (params is None) or not callable(network):
            raise InputError("give a PyTorch module alone, or a JAX function and its params")
        if is_torch:
            from disco._src.own_loop.pytorch import TorchFunction

            network = TorchFunction(network)
            params = network.params()
        wiring = Wiring(network, Like.of(params), Like.of(observation, 1), Like.of(memory, 1))
        for name, x in zip(wiring.names, wiring.params.leaves, strict=True):
            if not jnp.issubdtype(x.dtype, jnp.floating):
                raise InputError(f"all params are learned, so {name!r} cannot be {x.dtype}")
        own = self._network(wiring)
        layers = own.traced_layers()
        if is_torch:
            layers = network.layers(*own.blank_inputs())
        if not (layers.policy_head or keep_heads):
            raise InputError(
                "the last layer of your network's logits cannot be found, to start it near 0; "
                "make it a linear layer that no other layer reads, or pass keep_heads=True"
            )
        wiring = dataclasses.replace(wiring, layers=layers)
        key = jax.random.key(key) if _is_number(key) else key
        return self._compiled_start(key, params, wiring, legal is not None, keep_heads)

    def act(
        self,
        state: CoachState,
        observation: Tree,
        key: Key | int,
        *,
        legal: ArrayLike | None = None,
        first: ArrayLike | None = None,
        memory: Tree = None,
        training: bool = True,
    ) -> Acted:
        """One step of the policy.

        Args:
            state: From `init` or the last `learn`.
            observation: [B, ...], as the environment gives it.
            key: A new one at each call, or a new number, such as the step's.
            legal: [B, A] bool, if actions are masked.
            first: [B] bool: where an episode opens, if the network has memory.
            memory: [B, ...]: the last call's.
            training: False acts as `evaluate` scores: `q_lambda` then no longer explores.

        Returns:
            The `action`, the `logits` that it was drawn from, and the next `memory`.
        """
        return self._compiled_act(state, observation, key, legal, first, memory, training)

    def learn(self, state: CoachState, rollout: Rollout) -> tuple[CoachState, dict[str, Array]]:
        """Stores a rollout, and makes all of its updates.

        Args:
            state: From `init` or the last `learn`.
            rollout: `rollout_length` steps of `num_envs` environments, with their observations and
                rewards as they came. For a rule of groups, neighbouring episodes share a start.

        Returns:
            The next state, and numbers [] to log: `rate_share`, and the rule's own.
        """
        is_known = not isinstance(state.rollouts, jax.core.Tracer)
        if is_known and int(state.rollouts) >= self.num_rollouts:
            raise InputError(
                f"the schedules ended after {self.num_rollouts:,} rollouts; "
                f"to train for longer, give the Coach more than {self._steps:,} steps"
            )
        return self._compiled_learn(state, rollout)

    def params(self, state: CoachState) -> Tree:
        """Your network's parameters as they now are. For PyTorch, its `state_dict`."""
        params = self._network(state.wiring).own_params(state.learner.params)
        export = getattr(state.wiring.apply, "state_dict", None)
        return params if export is None else export(params)

    def inputs(self, state: CoachState, observation: Tree) -> Tree:
        """`observation` [B, ...] in the units that your network was trained in."""
        return self._compiled_inputs(state, observation)

    def _network(self, wiring: Wiring) -> OwnNetwork:
        return OwnNetwork(self._stored.agent.network, self._built_in.heads, self._space, wiring)

    def _learning(self, wiring: Wiring) -> Learning:
        return Learning(self._network(wiring), self._stored.rule, self._stored.agent)

    def _age(self, state: CoachState) -> Array:
        return jnp.minimum(state.rollouts / self.num_rollouts, 1)

    def _start(
        self, key: Key, params: Tree, wiring: Wiring, is_masked: bool, keep_heads: bool
    ) -> CoachState:
        settings = self._stored.agent
        network = self._network(wiring)
        init_key, later_key = jax.random.split(key)
        units = network.fresh_units(wiring.observation.shapes(1))
        packed = joined(network.start(init_key, params, keep_heads), units)
        replay = None
        if settings.uses_replay:
            example = self._completed(wiring, is_masked, self._blank(wiring, is_masked))
            replay = Replay.empty(example, settings.replay_capacity)
        learner = self._learning(wiring).learner.start(packed)
        key_data = jax.random.key_data(later_key)
        return CoachState(learner, replay, jnp.zeros((), int), key_data, wiring, is_masked)

    def _act(
        self,
        state: CoachState,
        observation: Tree,
        key: Any,
        legal: Array | None,
        first: Array | None,
        memory: Tree,
        training: bool,
    ) -> Acted:
        rule, wiring = self._stored.rule, state.wiring
        count = len(jax.tree.leaves(observation)[0])
        _check_like("observation", observation, wiring.observation.shapes(count))
        _check_like("memory", memory, wiring.memory.shapes(count))
        legal = None if legal is None else legal.astype(bool)
        _check_like("legal", legal, self._masks(state.is_masked, count))
        if first is None and memory is not None:
            raise InputError("a network with memory needs `first`, to know where episodes open")
        first = jnp.zeros(count, bool) if first is None else first.astype(bool)
        if _is_number(key):
            key = jax.random.fold_in(_keys(state)[0], key)
        policy = functools.partial(self._network(wiring).policy, unpacked(state.learner.params))
        logits, memory = policy(observation, first, memory)
        logits = mask_logits(logits, legal)
        if training:
            logits = rule.behaviour(logits, legal, self._age(state))
        acting = policy_distribution({"logits": logits}, None, unless_discrete(self._space))
        is_greedy = rule.greedy and not training
        return Acted(acting.mode() if is_greedy else acting.sample(key), logits, memory)

    def _learn(self, state: CoachState, rollout: Rollout) -> tuple[CoachState, dict[str, Array]]:
        fresh = self._completed(state.wiring, state.is_masked, rollout)
        key = jax.random.fold_in(_keys(state)[1], state.rollouts)
        learner, replay, updates = self._learning(state.wiring).learn(
            self._stored.params, state.learner, state.replay, fresh, key, self._age(state)
        )
        metrics = jax.tree.map(jnp.mean, {"rate_share": updates.rate_share} | updates.scalars)
        changes: dict[str, Any] = {"learner": learner, "replay": replay}
        return dataclasses.replace(state, **changes, rollouts=state.rollouts + 1), metrics

    def _inputs(self, state: CoachState, observation: Tree) -> Tree:
        count = len(jax.tree.leaves(observation)[0])
        _check_like("observation", observation, state.wiring.observation.shapes(count))
        return self._network(state.wiring).inputs(state.learner.params, observation)

    def _masks(self, is_masked: bool, *leading: int) -> jax.ShapeDtypeStruct | None:
        shape = (*leading, self._space.policy_size)
        return jax.ShapeDtypeStruct(shape, bool) if is_masked else None

    def _blank(self, wiring: Wiring, is_masked: bool) -> Rollout:
        """A rollout of zeros, with the shapes and types that `Agent` collects."""
        steps = self.rollout_length, self.num_envs
        rows = self.rollout_length + 1, self.num_envs
        action = jnp.asarray(self._space.blank)
        return Rollout(
            observation=trees.zeros(wiring.observation.shapes(*rows)),
            first=jnp.zeros(rows, bool),
            action=trees.zeros(action, *steps),
            reward=jnp.zeros(steps),
            terminated=jnp.zeros(steps, bool),
            truncated=jnp.zeros(steps, bool),
            valid=jnp.zeros(steps, bool),
            behaviour_logits=jnp.zeros((*steps, self._space.policy_size)),
            action_mask=trees.zeros(self._masks(is_masked, *rows)),
            memory=trees.zeros(wiring.memory.shapes(self.num_envs)),
            action_space=unless_discrete(self._space),
        )

    def _completed(self, wiring: Wiring, is_masked: bool, given: Rollout) -> Rollout:
        """A user's rollout, checked, and as `Agent` would have collected it."""
        if not isinstance(given, Rollout):
            raise InputError(f"learn takes a disco.Rollout, and not a {type(given).__name__}")
        blank = self._blank(wiring, is_masked)
        if (steps := jnp.shape(given.reward)) != blank.reward.shape:
            raise InputError(
                f"the rollout's rewards must be [rollout_length, num_envs] = "
                f"{list(blank.reward.shape)}, and are {list(steps)}. For other sizes, change those "
                "settings of the rule's agent with StoredRule.updated"
            )
        fields = {}
        for name, like in vars(blank).items():
            if name in ("extras", "behaviour_log_prob", "action_space", "candidates"):
                continue
            x = getattr(given, name)
            if name not in ("observation", "memory") and like is not None and x is not None:
                x = jnp.asarray(x).astype(like.dtype)
            _check_like(f"the rollout's {name}", x, like)
            fields[name] = x
        valid = fields["valid"]
        fields["reward"] = jnp.where(valid, fields["reward"], 0)
        fields["terminated"] &= valid
        fields["truncated"] &= valid & ~fields["terminated"]
        fresh = dataclasses.replace(blank, **fields)
        if (size := self._stored.agent.group_size) is None:
            return _cut_before_resets(fresh)
        return with_groups(fresh, jnp.arange(self.num_envs) // size)


def _cut_before_resets(rollout: Rollout) -> Rollout:
    """Where a reset took the place of a truncated episode's last observation, that episode is
    truncated one step earlier. Its last step has nothing to bootstrap from, and becomes padding.
    """
    is_lost = rollout.truncated & rollout.first[1:]
    precedes = jnp.concatenate([is_lost[1:], jnp.zeros_like(is_lost[:1])]) & rollout.continues
    return dataclasses.replace(
        rollout,
        reward=jnp.where(is_lost, 0, rollout.reward),
        truncated=(rollout.truncated & ~is_lost) | precedes,
        valid=rollout.valid & ~is_lost,
    )


def _is_number(key: Any) -> bool:
    return jnp.ndim(key) == 0 and jnp.issubdtype(jnp.result_type(key), jnp.integer)


def _keys(state: CoachState) -> Array:
    """[2]: for acting, and for learning."""
    return jax.random.split(jax.random.wrap_key_data(state.key_data))


def _check_like(name: str, given: Tree, wanted: Tree) -> None:
    def text(tree: Tree) -> str:
        return str(jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", tree)).replace("'", "")

    if Like.of(given) != Like.of(wanted):
        raise InputError(
            f"{name} must be {text(wanted)}, by the rule and the examples that init was given, "
            f"and is {text(given)}"
        )
