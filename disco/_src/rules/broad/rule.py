"""The broad rule behind the Rule interface."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from disco._src.core.types import Array, Head, Heads, Key, Outputs, Rollout, Tree
from disco._src.maths.categorical import mask_logits
from disco._src.maths.transforms import squash
from disco._src.rules.action_values import target_heads
from disco._src.rules.broad.coefficients import GROUP, Coefficients, neutral
from disco._src.rules.broad.inputs import More, Stream, broad_inputs
from disco._src.rules.broad.settings import BroadSettings
from disco._src.rules.controller.counts import Counts
from disco._src.rules.controller.statistics import Life
from disco._src.rules.controller.steps import shaped
from disco._src.rules.controller.values import combined, estimate
from disco._src.rules.disco.encoder import MetaInputs
from disco._src.rules.disco.rule import DiscoRule, DiscoState
from disco._src.rules.disco.values import Values
from disco._src.rules.optional import StepInputs

_NOVELTY_COST, _HORIZON_COST = 0.2, 0.5  # Beside that of the reward's values.


class BroadRule(DiscoRule):
    """DiscoRL, which also discovers its value target, an intrinsic reward and its step sizes.

    Meta-gradients train the meta-network, and evolution the `Coefficients`. Before either, the
    rule learns Retrace's values with plain Adam, and leaves the policy alone.
    """

    settings_type = BroadSettings
    settings: BroadSettings
    traced_settings = True

    def evolution_space(self) -> tuple[Sequence[str], float]:
        return [f"{GROUP}/*"], 0.3

    def heads(self, num_actions: int) -> Mapping[str, Head]:
        own = self._value_heads() if self.settings.action_values else {}
        return {**super().heads(num_actions), **own}

    def _value_heads(self) -> dict[str, Head]:
        heads = {
            "q": Head((self.settings.num_bins,), per_action=True),
            "novelty": Head(per_action=True),
        }
        if count := len(self.settings.horizons):
            heads["horizons"] = Head((count,), per_action=True)
        return heads

    def inputs(self, rollout: Rollout, values: Values, outputs: Outputs) -> MetaInputs:
        return broad_inputs(rollout, values, outputs)

    def init_params(self, key: Key) -> Tree:
        return super().init_params(key) | {GROUP: neutral()}

    def init_state(self) -> DiscoState:
        return super().init_state()._replace(statistics=(Life.new(), Counts.zero()))

    def constants(self, state: DiscoState, rollout: Rollout, outputs: Outputs) -> None:
        """None, as the values depend on meta-parameters."""

    def _values(
        self, params: Tree, state: DiscoState, rollout: Rollout, outputs: Outputs
    ) -> tuple[Values, Tree]:
        """Retrace's returns G of reward and of novelty, and A = A(reward) + bonus · A(novelty).

        Each advantage is over its running deviation. The bonus falls with the learning rate.
        """
        settings = self.settings
        c = Coefficients.of(params)
        online, target = jax.lax.stop_gradient((outputs.online, target_heads(outputs)))
        if not settings.action_values:
            zero = jnp.zeros_like(online["logits"])
            heads = self._value_heads().items()
            blank = {name: jnp.zeros((*zero.shape, *head.shape)) for name, head in heads}
            online, target = ({**x, **blank} for x in (online, target))
        life, counts = state.statistics
        found, *statistics = estimate(
            settings,
            c.of_values(settings),
            life,
            counts,
            rollout,
            online,
            target,
            settings.horizons,
        )
        if not settings.action_values:  # Or a hand-written return would stand in for them.
            blanks = {x: jnp.zeros_like(getattr(found, x)) for x in ("q", "v", "returns")}
            found = found._replace(**blanks, deviation=jnp.ones_like(found.deviation))

        both = combined(found, c.bonus * outputs.rate_share, rollout)
        novelty, *horizons = (
            Stream(returns, (returns - v[:-1]) / deviation, (q - v[..., None])[:-1] / deviation)
            for q, v, returns, deviation in zip(
                found.q[1:], found.v[1:], found.returns[1:], found.deviation[1:], strict=True
            )
        )
        values = Values(
            reward=found.reward,
            pi=found.pi,
            target_pi=jax.nn.softmax(mask_logits(target["logits"], rollout.action_mask)),
            mu=both.mu,
            v=found.v[0],
            target_q=found.q[0],
            returns=found.returns[0] - found.offset,
            advantage=both.advantage,
            normalized_advantage=both.advantage,
            q_advantage=both.q_advantage,
            normalized_q_advantage=both.q_advantage,
            deviation=jnp.ones(()),
            more=More(c, found.novelty, novelty, tuple(horizons)),
        )
        return values, tuple(statistics)

    def _value_loss(self, values: Values, heads: Heads) -> Array:
        more: More = values.more
        squares = _NOVELTY_COST * (heads["novelty"] - squash(more.novelty.returns)) ** 2
        for place, stream in enumerate(more.horizons):
            squares += _HORIZON_COST * (heads["horizons"][..., place] - squash(stream.returns)) ** 2
        loss = super()._value_loss(values, heads) + squares / 2
        return jnp.exp(more.coefficients.value_gain) * loss

    def shape_step(self, params: Tree, inputs: StepInputs) -> tuple[Tree, Tree]:
        c = Coefficients.of(params)
        step = shaped(inputs.step, inputs.params, jnp.exp(c.step), c.of_steps(), inputs.layers)
        return step, inputs.step_state
