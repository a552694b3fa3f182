"""The inner loop, on probe environments whose answers are known."""

import functools

import jax
import numpy as np
import optax
import pytest
from builders import KEY, RULES, assert_close, assert_identical, initial_params, taken_heads
from games import ENCODINGS, Counter, CuedBandit

from disco import Agent, AgentSettings, Evaluator, InputError, Outputs
from disco._src.maths.statistics import masked_mean

SMALL = AgentSettings().updated(
    {"network": {"torso": (16,)}, "learning_rate": 1e-2, "num_envs": 8, "rollout_length": 8}
)
ACTOR_CRITIC = RULES["actor_critic"]


def live(env, rule, changes, rollouts):
    """The agent, its rule's parameters, and its state and experience at each rollout."""
    agent = Agent(env, rule, SMALL.updated(changes))

    @jax.jit
    def run(params):
        def step(state, key):
            state, experience = agent.step(params, None, state, key)
            return state, (state, experience)

        keys = jax.random.split(KEY, rollouts)
        return params, *jax.lax.scan(step, agent.init(None, KEY), keys)[1]

    return agent, *jax.device_get(run(initial_params(rule)))


def at(tree, *index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def final_score(env, changes, steps):
    return Evaluator(env, ACTOR_CRITIC, SMALL.updated(changes)).run({}, [0], steps)[0].score


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_best_arm_is_found_from_any_observation_and_integer_rewards(encoding):
    assert final_score(CuedBandit(encoding), {}, 10_000) > 0.9


def test_an_agent_learns_from_replay_alone():
    changes = {"fresh_share": 0.0, "batch_size": 16, "replay_capacity": 64}
    assert final_score(CuedBandit(), changes, 10_000) > 0.9


@functools.cache
def recurrent_life():
    changes = {
        "network": {"memory_size": 5, "head_deviation": 1.0},
        "learning_rate": 0.0,
        "rollout_length": 6,
    }
    return live(Counter(truncate_at=3), ACTOR_CRITIC, changes, 3)


def test_a_recurrent_learner_sees_the_logits_that_the_actor_saw():
    agent, _, states, experience = recurrent_life()
    for index in range(3):
        batch = at(experience.rollout, index)
        inputs = batch.observation, batch.first, batch.memory
        logits = agent.network.unroll(at(states.learner.params, index), *inputs)["logits"]
        assert_close(logits[:-1], batch.behaviour_logits)
    assert experience.rollout.memory[1].any()


def test_memory_reads_the_final_observation_and_never_crosses_into_the_next_episode():
    agent, _, states, experience = recurrent_life()
    # Episodes are alike, and take four rows each: 0, 1, 2 and the final observation.
    logits = experience.rollout.behaviour_logits[:, :, 0].reshape(18, 3)
    assert_close(logits[4:], logits[:-4])
    forgetful = np.full((1, 1, 1), 3.0), np.ones((1, 1), bool), np.zeros((1, 5))
    alone = agent.network.unroll(at(states.learner.params, 0), *forgetful)["logits"]
    assert np.abs(alone[0, 0] - logits[3]).max() > 1e-3


@functools.cache
def disco_life(action_heads):
    network = {"action_heads": action_heads}
    network |= {"action_lstm_size": 5, "action_mlp": 6} if action_heads == "lstm" else {}
    changes = {"network": network, "optimizer": "sgd", "learning_rate": 0.5, "max_update": 1e9}
    return live(Counter(truncate_at=3, bonus=1.0), RULES["disco"], changes, 3)


@pytest.mark.parametrize("action_heads", ["linear", pytest.param("lstm", marks=pytest.mark.slow)])
def test_an_update_is_the_plain_gradient_of_the_loss_with_targets_held(action_heads):
    agent, rule_params, states, experience = disco_life(action_heads)
    rule, (before, batch, *_) = RULES["disco"], at(experience.updates, 2, 0)

    @jax.jit
    def plain_gradient():
        def unroll(params):
            return agent.network.unroll(params, batch.observation, batch.first, None)

        outputs = Outputs(unroll(before.params), unroll(before.target_params))
        targets, _ = rule.targets(rule_params, before.rule_state, batch, outputs)

        def loss(params):
            heads = taken_heads(rule, batch, unroll(params))
            return masked_mean(rule.loss(rule_params, targets, batch, heads), batch.valid)

        return jax.grad(loss)(before.params)

    expected = jax.tree.map(lambda p, g: p - 0.5 * g, before.params, plain_gradient())
    assert_close(at(states.learner.params, 2), expected)


def test_the_target_network_moves_a_tenth_of_the_way_to_the_online_one():
    agent, rule_params, _, experience = disco_life("linear")
    update = at(experience.updates, 0, 0)
    learner = update.learner._replace(
        params=jax.tree.map(np.ones_like, update.learner.params),
        target_params=jax.tree.map(np.zeros_like, update.learner.params),
    )
    after = jax.jit(agent.learner.update)(rule_params, learner, update.batch).state
    assert_close(after.target_params.vector, 0.1 * learner.params.vector)


def test_the_rules_state_is_carried_from_update_to_update():
    _, _, states, experience = disco_life("linear")
    assert_close(states.learner.rule_state.statistics.advantage.weight, 1 - 0.99 ** np.arange(1, 4))
    handed_on = at(experience.updates.learner.rule_state, 2, 0)
    assert_identical(handed_on, at(states.learner.rule_state, 1))
    assert handed_on.lifetime.hidden.any()


def test_updates_wait_for_replay_to_warm_up_and_then_each_takes_a_new_batch():
    changes = {"replay_warmup": 24, "fresh_share": 0.25, "updates_per_rollout": 2}
    _, _, states, experience = live(Counter(bonus=1.0), ACTOR_CRITIC, changes, 4)
    assert states.learner.optimizer_state[0].count.tolist() == [0, 0, 2, 4]
    first, second = experience.updates.batch.observation[3, :, 0, :, 0]  # Each batch's start times.
    assert first[:2].tolist() == second[:2].tolist() == [24, 24]
    assert first.tolist() != second.tolist()
    assert first.min() < 24


def test_the_learning_rate_falls_in_a_line_with_age():
    changes = {"optimizer": "sgd", "learning_rate": 1.0, "final_rate_share": 0.2}
    agent = Agent(CuedBandit(), ACTOR_CRITIC, SMALL.updated(changes))

    @jax.jit
    def step_size(age):
        before = agent.init(None, KEY)
        after, _ = agent.step({}, None, before, KEY, age)
        return optax.tree.norm(after.learner.params.vector - before.learner.params.vector)

    assert step_size(0.5) / step_size(0.0) == pytest.approx(0.6, abs=1e-3)
    assert step_size(1.0) / step_size(0.0) == pytest.approx(0.2, abs=1e-3)


def test_the_rate_can_warm_up_and_fall_along_a_cosine():
    changes = {"rate_schedule": "cosine", "final_rate_share": 0.2, "rate_warmup_share": 0.5}
    shares = SMALL.updated(changes).rate_share(np.array([0, 1 / 3, 2 / 3, 1]))
    assert_close(shares, np.array([0, 0.8 * 2 / 3, 0.4, 0.2]))


def test_the_rule_sees_rewards_scaled_and_then_clipped_and_the_log_sees_them_raw():
    env = Counter(terminate_at=1, reward=-30.0, bonus=35.0)
    _, _, _, experience = live(env, ACTOR_CRITIC, {"reward_scale": 0.1, "reward_limit": 1.0}, 1)
    assert np.unique(experience.updates.batch.reward).tolist() == [-1, 0.5, 1]
    assert np.unique(experience.rollout.reward).tolist() == [-30, 5, 40]
    assert experience.episodes.total_return == experience.rollout.reward.sum()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"minibatches": 65}, "minibatches is 65, but a batch has 64 steps"),
        ({"minibatches": 9, "network": {"memory_size": 4}}, "a batch has 8 trajectories"),
        ({"batch_size": 64}, "ask for 64 fresh trajectories, but num_envs gives only 8"),
        ({"fresh_share": 0.5, "replay_capacity": 4}, "replay_capacity must be at least num_envs"),
        ({"replay_warmup": 2000}, "replay_capacity must be at least"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        SMALL.updated(changes)
