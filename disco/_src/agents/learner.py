"""One update of a network by a rule. It knows nothing of where the batch came from."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from disco._src.agents import minibatches
from disco._src.agents.tape import Tape
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.imports import blaming
from disco._src.core.layers import Layers
from disco._src.core.packing import bare, beside_of, joined, packed_like, unpacked, unpacking_large
from disco._src.core.types import Array, Heads, Key, Outputs, Rollout, Tree
from disco._src.maths.statistics import masked_mean
from disco._src.networks import normalization, units
from disco._src.networks.network import Features, Network
from disco._src.rules.base import Rule
from disco._src.rules.optional import StepInputs
from disco._src.runtime.precision import full_precision


class LearnerState(NamedTuple):
    params: Tree
    target_params: Tree  # None if the rule keeps no target network.
    optimizer_state: Tree
    rule_state: Tree

    def holding(self, statistics: Tree) -> "LearnerState":
        """With these running statistics in both networks."""
        params, target = (normalization.holding(x, statistics) for x in self[:2])
        return self._replace(params=params, target_params=target)

    def calibrated(self, rollout: Rollout, age: ArrayLike = 0.0) -> "LearnerState":
        """With the units of both networks judged by a `rollout`, at an `age` [] from 0 to 1."""
        return self.joined(units.after(self.params, rollout, age))

    def joined(self, beside: Tree) -> "LearnerState":
        """With these layers beside both networks' vectors."""
        return self._replace(
            params=joined(self.params, beside), target_params=joined(self.target_params, beside)
        )

    def bare(self) -> "LearnerState":
        """With only what is learned."""
        return self._replace(params=bare(self.params), target_params=bare(self.target_params))


class Updated(NamedTuple):
    """Under `jit`, the parts that go unused cost nothing."""

    state: LearnerState
    penalty: Array  # []: the rule's term of the meta-loss for this update.
    gradient: Tree  # What the optimiser was given. None if there were minibatches.
    scalars: dict[str, Array]  # []: those that the rule logs, as `rule/NAME`.
    loss: Array  # []: before a plain update, and otherwise NaN.


class _Forward(NamedTuple):
    params: Tree  # By layer.
    features: Features
    heads: Heads  # [T+1, B, ...]
    gradient: Callable[[Tree, Features], Tree]  # From a loss's gradients by those two.


class Learner:
    def __init__(self, network: Network, rule: Rule, optimizer: optax.GradientTransformation):
        self.network, self.rule, self.optimizer = network, rule, optimizer

    def init(self, key: Key, observation: Tree) -> LearnerState:
        """A fresh learner for observations like `observation` [B, ...]."""
        params = self.network.init(key, observation)
        return self.start(joined(params, self.network.fresh_units(observation)))

    def start(self, params: Tree) -> LearnerState:
        target_params = None if self.rule.target_decay is None else params
        optimizer_state = self.optimizer.init(bare(params))
        if self.rule.shapes_step:
            optimizer_state = optimizer_state, self.rule.init_step_state(unpacked(bare(params)))
        return LearnerState(params, target_params, optimizer_state, self.rule.init_state())

    @full_precision
    def update(
        self,
        rule_params: Tree,
        state: LearnerState,
        batch: Rollout,
        rate_share: ArrayLike = 1.0,
        order: Array | None = None,
        *,
        tape: Tape | None = None,
        grad: Callable[..., Callable[..., Tree]] = jax.grad,
    ) -> Updated:
        """One update: θ ← θ + optimiser(∇θ L(θ; targets)), with the rule's targets held fixed.

        The optimiser takes one step on the whole batch, or one on each minibatch of `order`
        [M, N]. `rate_share` [] scales its steps.

        The meta-gradient differentiates this function, so an edit here changes both. What the
        `tape` keeps, its backward pass does not compute again. `grad` differentiates minibatches.
        """
        rule = self.rule
        tape = tape or Tape()
        with jax.named_scope("online_network"):
            forward = self._forward(state.params, batch, tape)
        target = None
        if rule.target_decay is not None:
            with jax.named_scope("target_network"):
                target = self.network.unroll(state.target_params, *batch.network_inputs)
                target = tape.keep_heads(target)

        with jax.named_scope("rule"):
            outputs = Outputs(dict(forward.heads), target, rate_share=rate_share)
            constants = tape.keep(rule.constants(state.rule_state, batch, outputs))
            outputs = outputs.with_constants(jax.lax.stop_gradient(constants), batch)
            targets, rule_state = rule.targets(rule_params, state.rule_state, batch, outputs)
        after = state._replace(rule_state=rule_state)

        if order is None:
            loss, gradient = self._gradient(rule_params, forward, targets, batch, tape)
            after = self.descend(rule_params, after, gradient, rate_share, batch)
        else:
            loss = jnp.full((), jnp.nan)
            gradient = None
            after = self._in_minibatches(
                rule_params, after, targets, batch, rate_share, order, grad
            )

        penalty = rule.update_penalty(targets, batch, outputs)
        logged = rule.logged_scalars(rule_params, targets, batch, outputs)
        scalars = {f"rule/{name}": jnp.mean(x, dtype=float) for name, x in logged.items()}
        return Updated(self.follow(state, after), penalty, gradient, scalars, loss)

    def _forward(self, packed: Tree, batch: Rollout, tape: Tape) -> _Forward:
        """One pass serves both the rule's inputs and the gradient."""
        params, pack_alike = jax.vjp(unpacked, packed)
        inputs = batch.network_inputs
        features, pull_back = jax.vjp(lambda x: self.network.features(x, *inputs), params)

        def gradient(by_params: Tree, by_features: Features) -> Tree:
            return pack_alike(optax.tree.add(by_params, *pull_back(by_features)))[0]

        heads = tape.keep_heads(self.network.read(params, features))
        return _Forward(params, features, heads, gradient)

    @jax.named_scope("gradient")
    def _gradient(
        self, rule_params: Tree, forward: _Forward, targets: Tree, batch: Rollout, tape: Tape
    ) -> tuple[Array, Tree]:
        """The loss [] on the whole batch, and its gradient."""

        def taken(params: Tree, features: Features) -> Heads:
            return self.network.read(params, trees.index(features, slice(-1)), batch.action)

        heads, pull_back = jax.vjp(taken, forward.params, forward.features)
        # The heads that no action changes are on the tape already.
        per_state = {name: forward.heads[name][:-1] for name in forward.features.per_state}
        others = tape.keep_heads({name: x for name, x in heads.items() if name not in per_state})
        differentiate = jax.value_and_grad(
            functools.partial(self.loss, rule_params, targets, batch)
        )
        loss, by_heads = differentiate(per_state | others)
        return loss, tape.keep(forward.gradient(*pull_back(by_heads)))

    def _in_minibatches(
        self,
        rule_params: Tree,
        state: LearnerState,
        targets: Tree,
        batch: Rollout,
        rate_share: ArrayLike,
        order: Array,
        grad: Callable[..., Callable[..., Tree]],
    ) -> LearnerState:
        """One step on each row of `order` [M, N]. They have too many gradients to keep."""
        beside = beside_of(state.params)

        def loss(params: Tree, beside: Tree, rule_params: Tree, part: Rollout, its: Tree) -> Array:
            return self.loss(rule_params, its, part, self.taken_heads(joined(params, beside), part))

        def learn_from(state: LearnerState, chosen: Array) -> tuple[LearnerState, None]:
            with jax.named_scope("gradient"):
                part = minibatches.take(batch, targets, chosen, self.rule.reads_whole_episodes)
                gradient = grad(loss)(state.params, beside, rule_params, *part)
            return self.descend(rule_params, state, gradient, rate_share, batch), None

        after = unpacking_large(lambda x: jax.lax.scan(learn_from, x, order)[0], state.bare())
        return after.joined(beside)

    def loss(self, rule_params: Tree, targets: Tree, batch: Rollout, heads: Heads) -> Array:
        """[]: the mean over real steps, from `heads` [T, B, ...] at the actions taken."""
        loss = self.rule.loss(rule_params, targets, batch, dict(heads))
        if jnp.shape(loss) != batch.valid.shape:  # The mean would broadcast, and hide it.
            raise InputError(
                f"{type(self.rule).__name__}.loss must give one number for each step, of shape "
                f"[T, B] = {list(batch.valid.shape)}, and gave {list(jnp.shape(loss))}"
            )
        return masked_mean(loss, batch.valid)

    @jax.named_scope("optimizer")
    def descend(
        self,
        rule_params: Tree,
        state: LearnerState,
        gradient: Tree,
        rate_share: ArrayLike,
        batch: Rollout | None = None,
    ) -> LearnerState:
        """One step of the optimiser. A rule that shapes it needs the `batch`."""
        beside = beside_of(state.params)
        state = state.bare()
        gradient = bare(gradient)
        kept, step_state = (
            state.optimizer_state if self.rule.shapes_step else (state.optimizer_state, ())
        )

        def find_layers() -> Layers:
            assert batch is not None
            return self.network.layers(unpacked(state.params), *batch.network_inputs)

        step, kept = self.optimizer.update(gradient, kept, state.params)
        step = optax.tree.scale(rate_share, step)
        if self.rule.shapes_step:
            inputs = StepInputs(
                unpacked(step),
                unpacked(gradient),
                unpacked(state.params),
                step_state,
                state.rule_state,
                rate_share,
                jax.tree_util.Partial(find_layers),  # A pytree, as the other fields are.
            )
            with blaming(f"{type(self.rule).__name__}.shape_step"):
                shaped, step_state = self.rule.shape_step(rule_params, inputs)
                if trees.layout(shaped) != trees.layout(inputs.step):
                    raise InputError("it must give a tree like inputs.step, and its next state")
            step, kept = packed_like(step, shaped), (kept, step_state)
        params = optax.apply_updates(state.params, step)
        return state._replace(params=params, optimizer_state=kept).joined(beside)

    def follow(self, before: LearnerState, after: LearnerState) -> LearnerState:
        """`after`, with its target network moved toward the parameters of `before`."""
        if (decay := self.rule.target_decay) is None:
            return after
        moved = optax.incremental_update(bare(before.params), bare(before.target_params), 1 - decay)
        return after._replace(target_params=joined(moved, beside_of(before.target_params)))

    def taken_heads(self, params: Tree, rollout: Rollout) -> Heads:
        """[T, B, ...]: the heads that a loss reads, at the observations that were acted on."""
        timed = rollout.observation, rollout.first, rollout.candidates
        (observation, first, candidates), params = trees.index(timed, slice(-1)), unpacked(params)
        features = self.network.features(params, observation, first, rollout.memory, candidates)
        return self.network.read(params, features, rollout.action)
