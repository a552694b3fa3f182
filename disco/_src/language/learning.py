"""Updates a language model by any rule, through `Trainer`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from disco._src.agents.learner import LearnerState
from disco._src.agents.trainer import Trainer
from disco._src.core.errors import InputError
from disco._src.core.types import Array, Heads, Tree
from disco._src.language.choices import NUM_CHOICES, log_probs_of
from disco._src.language.episodes import Episode
from disco._src.language.forest import padded_size
from disco._src.language.model import LanguageModel
from disco._src.maths.groups import with_groups
from disco._src.maths.optimizers import agent_optimizer
from disco._src.rules.base import Rule
from disco._src.traces.trace import padded_batch

HEADS = "heads"  # Among the parameters: the rule's own outputs, such as a value.
_with_groups = jax.jit(with_groups)


def check_suits(rule: Rule) -> None:
    if any(head.per_action for head in rule.heads(NUM_CHOICES + 1).values()):
        raise InputError(
            f"{type(rule).__name__} predicts something for each action, so it cannot train a "
            "language model; choose a rule such as grpo, dapo or ppo"
        )


class LanguageLearner:
    """An update is not one compiled program: the model's parts are, each for all its layers."""

    def __init__(
        self,
        model: LanguageModel,
        rule: Rule,
        rule_params: Tree,
        learning_rate: float,
        max_gradient_norm: float | None,
        temperature: float,
    ):
        check_suits(rule)
        self._model, self._temperature = model, temperature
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

        Their rollout is padded to `length` steps, which some rules divide by.
        """
        length = length or padded_size(max(len(episode.nodes) for episode in episodes), 32)
        batch = padded_batch([episode.rollout() for episode in episodes], length, len(episodes))
        trees = list(dict.fromkeys(episode.tree for episode in episodes))
        groups = _with_groups(batch, np.array([trees.index(x.tree) for x in episodes])).extras
        trainer = self._trainer(lambda params, *_: self.outputs(params, episodes, length))
        batch = jax.tree.map(jnp.asarray, dataclasses.replace(batch, extras=groups))
        state, metrics = trainer.update_with_metrics(state, batch, rate_share)
        return state, {name: float(x) for name, x in metrics.items()}

    def outputs(self, params: Tree, episodes: Sequence[Episode], length: int) -> Heads:
        """[length + 1, B, ...]. Logits are computed only where the model spoke, and once there."""
        model, trees = self._model, list(dict.fromkeys(episode.tree for episode in episodes))
        starts = dict(zip(trees, itertools.accumulate(map(len, trees), initial=0), strict=False))
        distinct: dict[tuple[int, ...], int] = {}
        index = np.zeros((length + 1, len(episodes)), np.int32)
        for column, episode in enumerate(episodes):
            for step, (node, choice) in enumerate(zip(episode.nodes, episode.choices, strict=True)):
                key = starts[episode.tree] + node, *choice.tokens.tolist()
                index[step, column] = distinct.setdefault(key, len(distinct))
        steps = np.array(list(distinct), np.int32)
        steps = np.pad(steps, ((0, padded_size(len(steps), 64) - len(steps)), (0, 0)), "edge")

        hidden = _take(model.read(params, trees), steps[:, 0])
        output = model.part(params, "output"), model.architecture
        found = {"logits": log_probs_of(*output, hidden, steps[:, 1:], self._temperature)}
        found |= {name: _read_head(hidden, x) for name, x in params.get(HEADS, {}).items()}
        return {name: _take(x, index) for name, x in found.items()}


@jax.jit
def _take(x: Array, index: Array) -> Array:
    return x[index]


@jax.jit
def _read_head(hidden: Array, weight: Array) -> Array:
    """[S, ...]. A new head's errors would wreck the model, so they stop here."""
    features = jax.nn.standardize(jax.lax.stop_gradient(hidden)) * hidden.shape[1] ** -0.5
    return jnp.tensordot(features, weight, 1)
