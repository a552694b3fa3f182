"""Updates a language model by any rule, through `Trainer`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from disco._src.agents.learner import LearnerState
from disco._src.agents.trainer import Trainer
from disco._src.core.errors import InputError
from disco._src.core.types import Array, Heads, Rollout, Tree
from disco._src.language.choices import NUM_CHOICES, Choice, choices_after, log_probs_of
from disco._src.language.episodes import Episode
from disco._src.language.forest import Forest, Place, padded_size
from disco._src.language.model import LanguageModel
from disco._src.maths.groups import GroupStatistics, with_groups
from disco._src.maths.optimizers import agent_optimizer
from disco._src.rules.base import Rule
from disco._src.traces.trace import padded_batch

HEADS = "heads"  # Among the parameters: the rule's own outputs, such as a value.
_TRL_EPSILON = 1e-4


def check_suits(rule: Rule) -> None:
    if any(head.per_action for head in rule.heads(NUM_CHOICES + 1).values()):
        raise InputError(
            f"{type(rule).__name__} predicts something for each action, so it cannot train a "
            "language model; choose a rule such as grpo, dapo or ppo"
        )


class LanguageLearner:
    """An update is not one compiled program: the model's passes are, and the rule runs between."""

    def __init__(
        self,
        model: LanguageModel,
        rule: Rule,
        rule_params: Tree,
        learning_rate: float,
        max_gradient_norm: float | None,
        temperature: float,
        sample_deviation: bool = False,
    ):
        check_suits(rule)
        self._model, self._temperature = model, temperature
        self._sample_deviation = sample_deviation
        self._heads = {name: x.shape for name, x in rule.heads(NUM_CHOICES + 1).items()}
        adam = agent_optimizer("adam", learning_rate, math.inf, max_gradient_norm=max_gradient_norm)
        optimizer = optax.GradientTransformation(adam.init, jax.jit(adam.update))
        self._trainer = functools.partial(Trainer, rule, rule_params, optimizer=optimizer)

    def init(self, params: Tree) -> LearnerState:
        width = self._model.architecture.hidden_size
        heads = {name: np.zeros((width, *shape)) for name, shape in self._heads.items()}
        state = self._trainer(lambda *_: {}).init(params | self._model.place({HEADS: heads}))

        def placed(x: Array) -> Array:
            everywhere = self._model.on_every_device
            return (
                x
                if isinstance(getattr(x, "sharding", 0), type(everywhere))
                else jax.device_put(x, everywhere)
            )

        return jax.tree.map(placed, state)

    def update(
        self,
        state: LearnerState,
        episodes: Sequence[Episode],
        rate_share: float = 1.0,
        length: int | None = None,
    ) -> tuple[LearnerState, dict[str, float]]:
        """One step of the optimiser. Episodes that share a tree are a group.

        Those with no reward are left out. The rollout is padded to `length` steps, which some rules
        divide by.
        """
        length = length or padded_size(max(len(episode.nodes) for episode in episodes), 32)
        scored = [episode for episode in episodes if episode.reward is not None]
        batch = padded_batch([episode.rollout() for episode in scored], length, len(episodes))
        trees = [episode.tree for episode in scored]
        # Padding stands in for the others, in a group of its own, so that no shape changes.
        numbers = [*map(trees.index, trees), *[len(scored)] * (len(episodes) - len(scored))]
        groups = _groups_of(batch, np.array(numbers), self._sample_deviation)
        outputs = self.outputs(scored, length, len(episodes))
        trainer = self._trainer(lambda params, *_: outputs(params))
        batch = jax.tree.map(jnp.asarray, dataclasses.replace(batch, extras=groups))
        state, metrics = trainer.update_with_metrics(state, batch, rate_share)
        return state, {name: float(x) for name, x in metrics.items()}

    def outputs(
        self, episodes: Sequence[Episode], length: int, width: int
    ) -> Callable[[Tree], Heads]:
        """From the parameters to [length + 1, width, ...].

        The rule sees the whole batch, so parts give the same gradient even if they split a group.
        """
        parts = [self._part(*x, length) for x in forests_of(episodes, self._model)]
        if len(parts) > 1:
            parts = list(map(_recomputed, parts))
        return lambda params: _joined([part(params) for part in parts], width)

    def _part(
        self, forest: Forest, episodes: Sequence[Episode], length: int
    ) -> Callable[[Tree], Heads]:
        """Logits are computed only where the model spoke, and once there."""
        distinct: dict[tuple[int, ...], int] = {}
        index = np.zeros((length + 1, len(episodes)), np.int32)
        for column, episode in enumerate(episodes):
            for step, (node, choice) in enumerate(zip(episode.nodes, episode.choices, strict=True)):
                key = forest.rows[episode.tree, node], *choice.tokens.tolist()
                index[step, column] = distinct.setdefault(key, len(distinct))
        steps = _padded(np.array(list(distinct), np.int32))
        model = self._model
        reading = model.prepare(forest)

        def outputs(params: Tree) -> Heads:
            weights = model.weights(params)
            hidden = _take(model.read(weights, reading), steps[:, 0])
            inputs = weights.output, hidden, steps[:, 1:], self._temperature
            found = {"logits": log_probs_of(model.architecture, *inputs)}
            found |= {name: _read_head(hidden, x) for name, x in params.get(HEADS, {}).items()}
            return {name: _take(x, index) for name, x in found.items()}

        return outputs


def forests_of(
    episodes: Sequence[Episode], model: LanguageModel
) -> list[tuple[Forest, list[Episode]]]:
    """The episodes in order, in parts that each fit in memory."""
    parts: list[tuple[Forest, list[Episode]]] = []
    most = model.learned_at_once
    for episode in episodes:
        end = Place(episode.tree, episode.nodes[-1])
        if not parts or parts[-1][0].size_with(end) > most:
            model.check_learns_from(episode.tree.positions[end.node] + 1)
            parts.append((Forest(), []))
        parts[-1][0].add(end)
        parts[-1][1].append(episode)
    return parts


def label(
    model: LanguageModel, params: Tree, episodes: Sequence[Episode], temperature: float
) -> None:
    """Gives every step this model's probabilities."""
    weights = model.weights(params)
    for forest, its in forests_of(episodes, model):
        rows = [forest.rows[episode.tree, node] for episode in its for node in episode.nodes]
        taken = [choice.tokens[0] for episode in its for choice in episode.choices]
        steps = _padded(np.array([rows, taken], np.int32).T)
        hidden = _take(model.read(weights, model.prepare(forest)), steps[:, 0])
        found = choices_after(model.architecture, weights.output, hidden, steps[:, 1], temperature)
        choices = map(Choice, *jax.device_get(found))
        for episode in its:
            episode.choices = list(itertools.islice(choices, len(episode.nodes)))


def _padded(steps: np.ndarray) -> np.ndarray:
    return np.pad(steps, ((0, padded_size(len(steps), 64) - len(steps)), (0, 0)), "edge")


def _recomputed(part: Callable[[Tree], Tree]) -> Callable[[Tree], Heads]:
    """It keeps nothing for its backward pass, and waits, so only one part takes memory."""

    def forward(params: Tree) -> tuple[Heads, Tree]:
        return jax.block_until_ready(part(params)), params

    def backward(params: Tree, by_outputs: Heads) -> Tree:
        return jax.block_until_ready(jax.vjp(part, params)[1](by_outputs))

    wrapped = jax.custom_vjp(part)
    wrapped.defvjp(forward, backward)
    return wrapped


@functools.partial(jax.jit, static_argnums=1)
def _joined(parts: Sequence[Heads], width: int) -> Heads:
    """[T, width, ...]. The last episode's outputs fill the columns that are left."""

    def join(*columns: Array) -> Array:
        x = jnp.concatenate(columns, axis=1)
        return x[:, np.minimum(np.arange(width), x.shape[1] - 1)]

    return jax.tree.map(join, *parts)


@functools.partial(jax.jit, static_argnums=2)
def _groups_of(batch: Rollout, numbers: Array, sample_deviation: bool) -> GroupStatistics:
    groups = with_groups(batch, numbers).extras
    if not sample_deviation:
        return groups
    deviation = groups.deviation * jnp.sqrt(groups.size / jnp.maximum(groups.size - 1, 1))
    return groups._replace(deviation=jnp.where(deviation > 0, deviation + _TRL_EPSILON, 0))


@jax.jit
def _take(x: Array, index: Array) -> Array:
    return x[index]


@jax.jit
def _read_head(hidden: Array, weight: Array) -> Array:
    """[S, ...]. A new head's errors would wreck the model, so they stop here."""
    features = jax.nn.standardize(jax.lax.stop_gradient(hidden)) * hidden.shape[1] ** -0.5
    return jnp.tensordot(features, weight, 1)
