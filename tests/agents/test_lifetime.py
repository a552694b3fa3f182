"""The lifetime function, traced hyperparameters, and the scalars that a rule logs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import KEY, MORE_RULES, RULES, assert_close, spell
from games import Counter
from own_parts import LearnedStepSize
from tiny import Reinforce

import disco

SMALL = disco.AgentSettings.from_dict(
    {"network": {"torso": (4,)}, "num_envs": 2, "rollout_length": 3}
)
ENV = Counter(terminate_at=2, reward=-0.5, bonus=1.0)


def test_under_vmap_it_is_a_sweep_and_its_parts_make_up_the_whole():
    agent, params = disco.Agent(ENV, Reinforce(), SMALL), {"weight": 1.0, "offset": 0.0}
    train = functools.partial(disco.train_lifetime, agent, params, task=None, key=KEY, rollouts=40)
    rates = {"agent.learning_rate": jnp.array([0.0, 0.1])}
    state, curve, _ = jax.jit(jax.vmap(functools.partial(train, points=4)))(rates)
    assert curve.episodes.number.tolist() == [[30] * 4] * 2
    assert curve.returns[0].mean() == pytest.approx(1, abs=0.3)  # Random: 2 × (1 − 0.5).
    assert curve.returns[1, -1] > 2.8  # The best is 3.

    part = jax.jit(lambda *resume: train({"agent.learning_rate": 0.1}, resume=resume).state)
    start = jax.jit(lambda: train({}, rollouts=0).state)()
    assert_close(
        part(part(start, 0, 7), 7, 40).learner.params.vector, state.learner.params.vector[1], 1e-4
    )


def test_lifetimes_of_unequal_lengths_share_one_bound_and_no_replay_is_chosen_between():
    settings = SMALL.updated({"fresh_share": 0.5, "replay_capacity": 14, "learning_rate": 0.1})
    agent, params = disco.Agent(ENV, Reinforce(), settings), {"weight": 1.0, "offset": 0.0}

    def train(stop):
        """Up to `stop`, and then three rollouts more."""
        part = functools.partial(disco.train_lifetime, agent, params, {}, None, KEY, 20, points=2)
        first = part(resume=(agent.init(None, KEY), 0, stop))
        return first.curve, part(resume=(first.state, stop, stop + 3)).state

    stops, alone = jnp.array([0, 9, 4]), jax.jit(train)
    expected = jax.tree.map(lambda *x: np.stack(x), *map(alone, stops))
    together = jax.jit(jax.vmap(train)).lower(stops)
    assert_close(together.compile()(stops), expected, 1e-4)
    selects = [line for line in together.as_text().splitlines() if "stablehlo.select" in line]
    assert selects
    assert not [line for line in selects if "tensor<3x14x" in line]


@pytest.mark.parametrize(
    "name", ["ppo", "q_lambda", "actor_critic", "disco", "mixed_disco", "lpo", "dpo", "lpg", "grpo"]
)
def test_every_hyperparameter_can_be_traced(name):
    rule = (RULES | MORE_RULES | {"grpo": disco.make_rule("grpo", {"kl_cost": 0.1})})[name]
    changes = {"reward_limit": 1.0, "max_gradient_norm": 1.0, "group_size": 2}
    agent = disco.Agent(ENV, rule, SMALL.updated(changes))
    assert {
        "agent.learning_rate",
        "agent.weight_decay",
        "agent.reward_limit",
    } < agent.hyperparameters.keys()
    floats = {f"rule.{key}" for key, value in rule.settings if isinstance(value, float)}
    assert floats < agent.hyperparameters.keys()

    def train(values):
        return disco.train_lifetime(
            agent, rule.init_params(KEY), values, None, KEY, 2
        ).curve.returns

    assert jax.eval_shape(train, agent.hyperparameters).shape == (20,)


def test_a_new_value_compiles_nothing_and_gives_what_the_setting_gives():
    agent = {
        "learning_rate": 0.05,
        "weight_decay": 0.5,
        "rate_warmup_share": 0.3,
        "reward_scale": 2.0,
    }
    rule = {"discount": 0.5, "entropy_cost": 0.3}
    values = {f"agent.{k}": x for k, x in agent.items()} | {f"rule.{k}": x for k, x in rule.items()}
    evaluator, compiled = disco.Evaluator(ENV, RULES["ppo"], SMALL), []
    [plain] = evaluator.run({}, [0], 240)

    def listen(event, seconds, **_):
        compiled.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    [changed] = evaluator.run({}, [0], 240, hyperparameters=values)
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not [event for event in compiled if "mlir" in event or "backend_compile" in event]
    assert changed.score > plain.score + 0.2

    fixed = disco.Agent(ENV, disco.make_rule("ppo", rule), SMALL.updated(agent))
    traced = disco.Agent(ENV, RULES["ppo"], SMALL)

    @jax.jit
    def both(values):
        runs = (fixed, {}), (traced, values)
        return [
            disco.train_lifetime(a, {}, x, None, KEY, 5).state.learner.params.vector
            for a, x in runs
        ]

    assert_close(*both(values))
    assert evaluator.design == disco.Evaluator(ENV, fixed.learner.rule, fixed.settings).design
    assert (
        evaluator.design != disco.Evaluator(ENV, RULES["ppo"], SMALL.updated({"epochs": 2})).design
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"agent.lerning_rate": 0.1}, "did you mean 'agent.learning_rate'"),
        ({"agent.num_envs": 4}, "unknown traced hyperparameter 'agent.num_envs'"),
        ({"rule.discount": 1.5}, "rule.discount = 1.5: should be less than or equal to 1"),
    ],
)
def test_a_wrong_hyperparameter_is_refused(values, message):
    with pytest.raises(disco.InputError, match=message):
        disco.Evaluator(ENV, RULES["ppo"], SMALL).run({}, [0], 6, hyperparameters=values)


def test_a_rule_that_branches_on_a_setting_is_never_given_a_tracer():
    class Branching(type(RULES["ppo"])):
        def loss(self, *arguments):
            return super().loss(*arguments) * (2 if self.settings.clip > 0.1 else 1)

    assert not [
        key for key in disco.Agent(ENV, Branching(), SMALL).hyperparameters if "rule" in key
    ]


@pytest.mark.slow
def test_a_rules_scalars_reach_results_metrics_and_a_trainer():
    rule, size = LearnedStepSize(), pytest.approx(np.exp(0.2), rel=5e-3)
    params = rule.init_params(KEY)
    [result] = disco.Evaluator(ENV, rule, SMALL).run(params, [0], 12)
    assert result.curve_scalars == {"rule/step_size": [size, size]}
    for estimator in ("meta_gradient", "evolution"):
        settings = {"estimator": estimator, "population": {"size": 1, "lifetimes": 24}}
        settings |= {"meta_gradient": {"critic": {"torso": ()}}}
        discovery = disco.Discovery(rule, {"a": ENV}, SMALL, disco.DiscoverySettings(**settings))
        assert discovery.step(discovery.init(KEY))[1]["rule/step_size"] == size

    trainer = disco.Trainer(rule, params, lambda params, *_: params, optax.sgd(1.0))
    before = trainer.init({"logits": jnp.zeros((2, 1, 2))})
    after, metrics = trainer.update_with_metrics(before, spell("T", reward=10.0))
    # The loss is 3 log π(0), whose gradient by the logits is (1.5, −1.5).
    expected = {
        "loss": -3 * np.log(2),
        "gradient_norm": 1.5 * 2**0.5,
        "rule/step_size": np.exp(0.2),
    }
    assert_close(metrics, expected)
    assert_close(after.params["logits"][0, 0], np.exp(0.2) * np.array([-1.5, 1.5]))
