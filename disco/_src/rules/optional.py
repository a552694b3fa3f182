"""The optional members of a Rule, in groups by what calls them. Each default does nothing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike

from disco._src.core.layers import Layers
from disco._src.core.spaces import ActionKind
from disco._src.core.types import Array, Heads, Outputs, Rollout, Tree


class Advantages(NamedTuple):
    """A rule's own estimates, on the scale that it uses them."""

    taken: Array  # [T, B]: of the action taken, from what followed it.
    per_action: Array | None = None  # [T, B, A]: of every action, from action values.


class StepInputs(NamedTuple):
    """What a rule may shape a step from. The first three are trees like the agent's parameters."""

    step: Tree  # The optimiser's, with the learning rate and its schedule applied.
    gradient: Tree
    params: Tree  # The agent's.
    step_state: Tree  # The rule's own, from `init_step_state` or its last `shape_step`.
    rule_state: Tree  # As `targets` has just left it.
    rate_share: ArrayLike  # []: the fraction of the initial learning rate that this step has.
    layers: Callable[[], Layers]  # Finds which parameters are the heads, and the first layers.


class Needs:
    """What a rule can learn from. An agent that does not fit is refused."""

    needs_groups: ClassVar[bool] = False  # Whether it learns only from groups of whole episodes.
    reads_whole_episodes: ClassVar[bool] = False  # Whether a minibatch must not part their steps.
    # The kinds of action whose policy it reads, through `policy_distribution`.
    action_kinds: ClassVar[tuple[ActionKind, ...]] = ("discrete",)
    # Whether it trains any other kind too, as a discrete choice among a few sampled actions.
    samples_actions: ClassVar[bool] = False

    @property
    def ignores_reward_scale(self) -> bool:
        """Whether it normalises rewards itself, so that `agent.reward_scale` cannot act."""
        return False


class Memory:
    """What a rule keeps from update to update."""

    @property
    def target_decay(self) -> float | None:
        """How much of itself the target network keeps at each update, or None to have none."""
        return None

    def init_state(self) -> Tree:
        """The state when an agent is initialised."""
        return None


class Acting:
    """How the agent acts, where that is not by draws from its policy."""

    greedy: ClassVar[bool] = False  # Whether the final policy is scored by its likeliest action.

    def behaviour(self, logits: Array, legal: Array | None, age: ArrayLike) -> Array:
        """[B, A]: the logits that a learning agent acts by, from its network's masked `logits`.

        `legal` is [B, A] bool, and `age` [] the fraction of the agent's lifetime gone by.
        """
        return logits


class StepShaping:
    """A say in the optimiser's step."""

    @property
    def shapes_step(self) -> bool:
        """Whether it has a `shape_step` of its own. Only then is a step state kept."""
        return type(self).shape_step is not StepShaping.shape_step

    def init_step_state(self, agent_params: Tree) -> Tree:
        """Optional: what `shape_step` carries from step to step, such as momenta."""
        return None

    def shape_step(self, params: Tree, inputs: StepInputs) -> tuple[Tree, Tree]:
        """Optional: scales or replaces the optimiser's step, as in OPEN (Goldie et al. 2024).

        Returns:
            What is added to the agent's parameters, and the next step state.
        """
        return inputs.step, inputs.step_state


class Tuning:
    """For `tune`."""

    # Whether its float settings may be tracers, so that a new value compiles nothing. The rule must
    # then read them from `self.settings` at each use, and never branch on them. Not inherited.
    traced_settings: ClassVar[bool] = False

    def fixed_settings(self) -> Collection[str]:
        """The keys, such as `rule.kl_cost`, that `traced_settings` does not extend to."""
        return ()

    def search_space(self) -> Mapping[str, str | None]:
        """What `tune` searches, by key: "0.5..1", "log 1e-4..0.01", "logit 0.9..0.99" or "4, 8".

        `agent.learning_rate` is searched even if an override leaves it out. None switches it off.
        """
        return {"agent.learning_rate": "log 2e-4..2e-2"}

    def evolution_space(self) -> tuple[Sequence[str], float] | None:
        """What `tune` may evolve: patterns of meta-parameters' names, and a σ that suits them."""
        return None


class MetaLearning:
    """For the outer loop."""

    def constants(self, state: Tree, rollout: Rollout, outputs: Outputs) -> Tree:
        """Optional: work for `targets` that no meta-gradient passes through, with a small result.

        `targets` finds it in `outputs.constants`. A meta-step records it, so that its backward
        pass need not compute it again, nor any head that it alone reads.
        """
        return None

    def update_penalty(self, targets: Tree, rollout: Rollout, outputs: Outputs) -> Array:
        """[]: a term of the meta-loss, on what the rule made of one update's batch."""
        return jnp.zeros(())

    def validation_penalty(self, rollout: Rollout, heads: Heads) -> Array:
        """[]: a term of the meta-loss, on the updated agent's `heads`, given as in `loss`."""
        return jnp.zeros(())

    def effective_noise(self, noise: Tree, state: Tree) -> Tree:
        """Optional: the part of evolution's `noise` that acted on a lifetime that led to `state`.

        The rest adds only variance to evolution's estimate. `noise` is like the meta-parameters.
        """
        return noise


class Reporting:
    """For logs, and for `analyze`."""

    @property
    def logs_scalars(self) -> bool:
        """Whether it has a `logged_scalars` of its own."""
        return type(self).logged_scalars is not Reporting.logged_scalars

    def logged_scalars(
        self, params: Tree, targets: Tree, rollout: Rollout, outputs: Outputs
    ) -> Mapping[str, ArrayLike]:
        """Optional: numbers [] about one update, which runs log as `rule/NAME`."""
        return {}

    def advantages(self, targets: Tree) -> Advantages | None:
        """Optional: what `analyze` explains the policy's update by. Else it takes plain returns."""
        return None
