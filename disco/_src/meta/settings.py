"""The settings of the outer loop."""

from typing import Annotated, Any, Literal, TypeAlias

import pydantic

from disco._src.core.imports import ImportPath, is_import_path, name_of
from disco._src.core.settings import (
    ONE_OR_MORE,
    Count,
    Decay,
    Fraction,
    Idle,
    NonNegative,
    Positive,
    PositiveCount,
    Settings,
    Size,
    Sizes,
)
from disco._src.networks.images import Encoder

Mode: TypeAlias = Literal["auto", "forward_over_reverse", "reverse_over_reverse"]
_Lifetimes: TypeAlias = Annotated[tuple[PositiveCount, ...], pydantic.Field(min_length=1)]


class PopulationSettings(Settings):
    size: Size = 8
    """Agents, shared among the environments. In evolution each is an antithetic pair."""
    lifetimes: Annotated[_Lifetimes, ONE_OR_MORE] = (16_384, 32_768, 49_152, 65_536)
    """Lifetimes in environment steps, drawn in inverse proportion to length."""
    env_lifetimes: Annotated[tuple[PositiveCount | _Lifetimes, ...], ONE_OR_MORE] | None = None
    """For each environment, its own lifetime or tuple of lifetimes, in place of those."""
    lockstep: bool = False
    """Whether all agents go through their lifetimes in one fixed order, short ones together and
    long ones together. In evolution on whole lifetimes, a batch then has no agent that waits."""
    shares: Sizes | None = None
    """For each environment, its share of those agents, as in (2, 1, 1). None means even shares."""
    agents_at_once: Size | None = None
    """The most agents that a device computes together, in parts of equal size. None means one on
    a CPU, or an evolution's pair of small ones, and elsewhere as many as fit."""


def lifetimes_by_env(population: PopulationSettings, num_envs: int) -> list[tuple[int, ...]]:
    own = population.env_lifetimes or [population.lifetimes] * num_envs
    return [x if isinstance(x, tuple) else (x,) for x in own]


class CriticSettings(Settings):
    image_encoder: Encoder = "auto"
    """What reads images before the critic's MLP, as for the agent."""
    torso: Sizes = (32, 32)
    """Widths of the outer critic's MLP."""
    learning_rate: NonNegative = 1e-2
    """The critic's learning rate."""
    discount: Fraction = 0.99
    """The discount of the return that discovery maximises."""
    trace_decay: Fraction = 0.95
    """V-trace's λ."""
    moment_decay: Decay = 0.9
    """Decay of the running standard deviation that advantages are divided by."""


class MetaGradientSettings(Settings):
    rollouts: Size = 3
    """Rollouts, each with its updates, that one meta-gradient looks through."""
    validation_trajectories: Size = 16
    """Trajectories of the validation rollout."""
    validation_length: Size = 32
    """Steps of each."""
    objective: ImportPath | None = None
    """Your own outer objective, as in my_file.py:MyObjective: a subclass of disco.Objective."""
    entropy_cost: NonNegative = 0.06
    """Weight in the meta-loss of the updated policy's entropy."""
    bootstrap_rollouts: Count | None = None
    """For a bootstrapped meta-gradient: further rollouts, which are not differentiated. The policy
    is pulled toward where those and one step down the meta-loss lead."""
    bootstrap_step: Positive = 0.1
    """The rate of that step of gradient descent."""
    mode: Mode = "auto"
    """How updates are differentiated. It changes only time and memory. auto is the fastest,
    reverse_over_reverse keeps no value of the forward pass, and with minibatches
    forward_over_reverse takes the least memory."""
    critic: CriticSettings = CriticSettings()


class EvolutionSettings(Settings):
    deviation: Positive = 0.03
    """σ: the standard deviation of the noise on each of the trained meta-parameters."""
    rollouts: Size | None = None
    """Rollouts of each agent in a meta-step, for persistent evolution. None means a lifetime."""
    lateness: NonNegative = 1.0
    """Fitness is the mean training return over a lifetime, weighted by age to this power."""
    fitness_shaping: Literal["none", "ranks", "pair_ranks"] = "none"
    """With ranks, a fitness counts by its rank in the whole population, so no outlier dominates.
    With pair_ranks it is ranked within its pair, on the same task, so no task does."""
    tie_width: Positive = 0.15
    """For pair_ranks: a pair counts as tanh(gap / this), so that a near tie counts for little."""


class CurriculumSettings(Settings):
    baseline: Literal["actor_critic", "ppo"] | None = None
    """If set, tasks where this rule beats the discovered one are drawn more often. It trains
    beside each agent, with the same settings."""
    size: Size = 64
    """The tasks of highest regret that are remembered, for each environment."""
    new_share: Fraction = 0.5
    """The fraction of new lifetimes whose task is drawn afresh."""


class MetaOptimizerSettings(Settings):
    per_agent: Literal["unit_norm", "adam", "none"] = "unit_norm"
    """How each agent's meta-gradient is normalised before the mean. "adam" is the paper's."""
    kind: Literal["adam", "sgd"] = "adam"
    """The optimiser that takes the mean."""
    learning_rate: NonNegative = 3e-3
    """The meta learning rate at the start."""
    final_rate_share: Fraction = 1.0
    """The rate falls along a cosine to this fraction of itself. At 1 it is constant."""


def _estimator(given: Any) -> Any:
    if callable(given):
        return name_of(given)
    if given not in ("meta_gradient", "evolution") and not is_import_path(str(given)):
        raise ValueError("should be 'meta_gradient', 'evolution', or an import path")
    return given


class DiscoverySettings(Settings):
    """The hyperparameters of the outer loop: the population, the estimator and the optimiser."""

    meta_steps: Count = 600
    """Updates of the rule."""
    estimator: Annotated[str, pydantic.BeforeValidator(_estimator)] = "meta_gradient"
    """How the rule's gradient is found: meta_gradient or evolution, with the settings under that
    name. Or your own, as in my_file.py:MyEstimator: a subclass of disco.Estimator."""
    trained: Annotated[tuple[str, ...], ONE_OR_MORE, pydantic.Field(min_length=1)] = ("*",)
    """The meta-parameters that change, by their names in rule.npz, with * for any text."""
    population: PopulationSettings = PopulationSettings()
    curriculum: CurriculumSettings = CurriculumSettings()
    evolution: EvolutionSettings = EvolutionSettings()
    meta_gradient: MetaGradientSettings = MetaGradientSettings()
    meta_optimizer: MetaOptimizerSettings = MetaOptimizerSettings()

    @property
    def import_paths(self) -> list[str]:
        """The user's own code that these settings name."""
        return list(filter(is_import_path, (self.estimator, self.meta_gradient.objective or "")))

    def _idle(self) -> Idle:
        plain = self.meta_gradient.bootstrap_rollouts is None
        by_sign = self.meta_optimizer.per_agent == "unit_norm"
        by_pairs = self.evolution.fitness_shaping == "pair_ranks"
        return [
            ("evolution.fitness_shaping", by_sign, "meta_optimizer.per_agent is unit_norm"),
            ("evolution.tie_width", not by_pairs, "evolution.fitness_shaping is not pair_ranks"),
            ("evolution.*", self.estimator == "meta_gradient", "estimator is not evolution"),
            ("population.lifetimes", bool(self.population.env_lifetimes), "env_lifetimes is set"),
            ("curriculum.*", not self.curriculum.baseline, "curriculum.baseline is not set"),
            ("meta_gradient.bootstrap_step", plain, "bootstrap_rollouts is not set"),
        ]
