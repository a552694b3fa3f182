"""Every rule that is ready to use, with its own agent, on games that each isolate one skill."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, disco103_path

from disco import Agent, Environment, Evaluator, Step, load_rule, make_env
from disco._src.maths import transforms

DISCOUNT = 0.75
BANDIT, DELAYED, MASKED, TRUNCATED, TERMINATED = range(5)


class Probes(Environment):
    """Five games in one program. Each episode draws one, and a cue of 0 or 1, and shows both.

    BANDIT: one step, which pays 1 for the action that the cue names.
    DELAYED: the same choice, paid two steps later, when the observation shows only the outcome.
    MASKED: action 1 would pay 10 but is illegal, and action 2 pays 1.
    TRUNCATED and TERMINATED: any action pays 1, and the episode ends in that way at once.
    """

    num_actions = 3

    def reset(self, task, key):
        game, cue = jax.random.randint(key, (2,), 0, jnp.array([5, 2]))
        return (game, cue, 0), self.observe(game, cue, 0)

    def step(self, task, state, action, key):
        game, cue, time = state
        cue = jnp.where((game == DELAYED) & (time == 0), action == cue, cue)
        pays = jnp.array([action == cue, cue * (time == 2), jnp.array([0, 10, 1])[action], 1, 1])
        time += game == DELAYED
        terminated = jnp.where(game == DELAYED, time == 3, game != TRUNCATED)
        observation = self.observe(game, cue, time)
        return Step((game, cue, time), observation, pays[game], terminated, game == TRUNCATED)

    def action_mask(self, task, state):
        return jnp.array([True, state[0] != MASKED, True])

    def observe(self, game, cue, time):
        return jax.nn.one_hot(jnp.where(time > 0, 4 + time, game) * 2 + cue, 16)


@functools.cache
def trained(name):
    """The policy [game, cue, A] and the value [game, cue] at each opening, after a short life."""
    stored = load_rule(disco103_path() if name == "disco103" else name)
    changes = {"discount": DISCOUNT}
    small = {"network": {"torso": (32,)}, "learning_rate": 1e-2, "num_envs": 8, "rollout_length": 8}
    if name == "disco103":
        # At their usual weight the values jostle with y and z, and end up to 0.25 off.
        changes |= {"num_bins": 11, "value_limit": 5.0, "value_cost": 2.0}
        small |= {"batch_size": 8, "fresh_share": 1.0, "replay_warmup": 0}
    stored = stored.updated(changes, small | {"minibatches": min(stored.agent.minibatches, 2)})
    agent, rollouts = Agent(Probes(), stored.rule, stored.agent), 500

    @jax.jit
    def live():
        def step(count, state):
            key = jax.random.fold_in(KEY, count)
            return agent.step(stored.params, None, state, key, count / rollouts)[0]

        params = jax.lax.fori_loop(0, rollouts, step, agent.init(None, KEY)).learner.params
        openings = jnp.eye(16)[:10].reshape(5, 2, 16)
        return agent.network.unroll(params, openings, jnp.ones((5, 2), bool), None)

    heads = live()
    legal = np.ones((5, 2, 3), bool)
    legal[MASKED, :, 1] = False
    logits = np.where(legal, heads["logits"], -np.inf)
    if name == "q_lambda":
        return np.eye(3)[logits.argmax(axis=-1)], logits.max(axis=-1)
    policy = jax.nn.softmax(logits)
    if name == "disco103":
        return policy, np.sum(policy * transforms.value_from_bins(heads["q"], 5.0), axis=-1)
    return policy, transforms.unsquash(heads["value"])


every_rule = pytest.mark.parametrize("name", ["ppo", "actor_critic", "q_lambda", "disco103"])


@every_rule
@pytest.mark.parametrize("game", [BANDIT, DELAYED], ids=["at once", "after a delay"])
def test_the_action_that_pays_is_learned_for_each_cue(name, game):
    policy, _ = trained(name)
    assert min(policy[game, 0, 0], policy[game, 1, 1]) > 0.8


@every_rule
def test_the_best_legal_action_is_learned(name):
    policy, value = trained(name)
    assert policy[MASKED, :, 2].min() > 0.8
    np.testing.assert_allclose(value[MASKED], 1, atol=0.2)


@every_rule
def test_values_are_discounted_and_bootstrap_only_at_a_truncation(name):
    _, value = trained(name)
    np.testing.assert_allclose(value[DELAYED], DISCOUNT**2, atol=0.12)
    np.testing.assert_allclose(value[TERMINATED], 1, atol=0.1)
    np.testing.assert_allclose(value[TRUNCATED], 1 / (1 - DISCOUNT), atol=0.3)


@pytest.mark.slow
def test_only_a_recurrent_agent_solves_memory_chain():
    name = "gymnax/MemoryChain-bsuite"
    stored, env = load_rule("ppo").for_env(name), make_env(name)

    def score(memory_size):
        network = {"torso": 16, "memory_size": memory_size}
        changes = {
            "network": network,
            "rollout_length": 16,
            "minibatches": 2,
            "learning_rate": 1e-2,
        }
        return (
            Evaluator(env, stored.rule, stored.agent.updated(changes)).run({}, [0], 20_000)[0].score
        )

    assert score(16) > 0.95
    assert abs(score(None)) < 0.35
