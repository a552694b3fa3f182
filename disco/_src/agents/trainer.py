"""A rule as a tool, for a training loop and a network that are the user's own."""

from collections.abc import Callable
from typing import TypeAlias

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from disco._src.agents.candidates import among_candidates
from disco._src.agents.learner import Learner, LearnerState
from disco._src.core.errors import InputError
from disco._src.core.layers import Layers
from disco._src.core.spaces import ActionSpace, Discrete
from disco._src.core.types import Array, Candidates, Heads, Key, Rollout, Tree
from disco._src.maths.distributions import weigh_candidates
from disco._src.networks.network import Features, Network, NetworkSettings
from disco._src.networks.wiring import find_layers
from disco._src.rules.base import Rule, needs_candidates

# (params, observation [T+1, B, ...], first [T+1, B], memory [B, ...]) -> outputs [T+1, B, ...]
Apply: TypeAlias = Callable[..., Heads]


class Trainer:
    """Updates any network by a rule, and keeps the target network and the rule's state for it.

    Every method can be jitted.

    Args:
        rule: Gives the loss.
        rule_params: Its meta-parameters.
        apply: From `(params, observation, first, memory)` to every output [T+1, B, ...] of
            `rule.output_shapes`. If the rule samples actions, a fifth argument holds those,
            [T+1, B, K, D], and each per-action output is theirs: [T+1, B, K, ...].
        optimizer: Takes the loss's gradient.
        candidates: K, for a rule that samples actions that are not discrete.
    """

    def __init__(
        self,
        rule: Rule,
        rule_params: Tree,
        apply: Apply,
        optimizer: optax.GradientTransformation,
        candidates: int = 8,
    ):
        if candidates < 2:
            raise InputError(f"candidates is at least 2, not {candidates}")
        self._rule, self._rule_params = rule, rule_params
        self._apply, self._optimizer, self._candidates = apply, optimizer, candidates

    def init(self, params: Tree) -> LearnerState:
        """The state of a new agent. Its field `params` always holds the network's parameters."""
        return self._learner(Discrete(0)).start(params)

    def update(
        self,
        state: LearnerState,
        batch: Rollout,
        rate_share: ArrayLike = 1.0,
        key: Key | None = None,
    ) -> LearnerState:
        """One step of the optimiser on the rule's loss.

        Args:
            state: From `init` or the last update.
            batch: Fresh, or from a replay.
            rate_share: []: scales the step. Some rules read it as the progress of training.
            key: A new one at each call, if the rule samples actions.
        """
        return self.update_with_metrics(state, batch, rate_share, key)[0]

    def update_with_metrics(
        self,
        state: LearnerState,
        batch: Rollout,
        rate_share: ArrayLike = 1.0,
        key: Key | None = None,
    ) -> tuple[LearnerState, dict[str, Array]]:
        """As `update`, with its `loss`, `gradient_norm` and the rule's scalars, each []."""
        logits = batch.behaviour_logits
        space = batch.action_space or Discrete(0 if logits is None else logits.shape[-1])
        if needs_candidates(self._rule, space):
            if key is None:
                raise InputError(f"this rule samples {space}, so each update needs a key")
            shape = (*batch.first.shape, self._candidates, *space.blank.shape)
            inputs = batch.observation, batch.first, batch.memory
            blanks = jnp.broadcast_to(space.blank, shape)  # The policy does not read them.
            logits = self._apply(state.params, *inputs, blanks)["logits"]
            batch = among_candidates(batch, logits, self._candidates, key)
        done = self._learner(space).update(self._rule_params, state, batch, rate_share)
        metrics = {"loss": done.loss, "gradient_norm": optax.tree.norm(done.gradient)}
        return done.state, metrics | done.scalars

    def _learner(self, space: ActionSpace) -> Learner:
        return Learner(_OwnNetwork(self._apply, self._rule, space), self._rule, self._optimizer)


class _OwnNetwork(Network):
    def __init__(self, apply: Apply, rule: Rule, space: ActionSpace):
        """With a `space` of 0 actions, the network's own logits say how many there are."""
        super().__init__(NetworkSettings(), {}, space)
        self._unroll, self._rule = apply, rule

    def layers(self, params: Tree, *inputs: Tree) -> Layers:
        def unroll(
            params: Tree, observation: Tree, first: Array, memory: Tree, sampled: Tree
        ) -> Heads:
            actions = [] if sampled is None else [sampled.action]
            return dict(self._unroll(params, observation, first, memory, *actions))

        return find_layers(unroll, params, *inputs)

    def features(
        self,
        params: Tree,
        observation: Tree,
        first: Array,
        memory: Tree,
        candidates: Candidates | None = None,
    ) -> Features:
        sampled = [] if candidates is None else [candidates.action]
        outputs = self._unroll(params, observation, first, memory, *sampled)
        size = self.space.policy_size or outputs.get("logits", first).shape[-1]
        choices = sampled[0].shape[2] if sampled else size
        heads = self._rule.heads(choices)
        shapes = self._rule.output_shapes(choices) | {"logits": (size,)}
        for name, shape in shapes.items():
            given = outputs[name].shape if name in outputs else "missing"
            if given != (wanted := first.shape + shape):
                raise InputError(f"the network's output {name!r} must be {wanted}, and is {given}")
        per_action = {name: outputs[name] for name, head in heads.items() if head.per_action}
        per_state = {name: outputs[name] for name in shapes if name not in per_action}
        if candidates is not None:
            per_state["logits"] = weigh_candidates(candidates, outputs["logits"], self.space)
        return Features(per_state, per_action, None)
