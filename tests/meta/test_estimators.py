"""Each estimator, on a problem whose true gradient is known, and the curriculum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY, assert_close
from games import Counter
from scipy.special import expit
from tiny import Reinforce

from disco import (
    Agent,
    AgentSettings,
    Discovery,
    DiscoverySettings,
    Environment,
    Estimate,
    Estimator,
    InputError,
    Objective,
    ReferenceScores,
    Rule,
    Step,
)
from disco._src.core.settings import merge
from disco._src.meta.curriculum import Curriculum, Regrets, remember
from disco._src.meta.evolution.estimator import Evolution
from disco._src.meta.metrics import summarize
from disco._src.meta.settings import CurriculumSettings, EvolutionSettings

PUSH, ROLLOUTS = 0.2, 4
AGENT = AgentSettings().updated(
    {
        "network": {"torso": (), "head_deviation": 0.0},
        "optimizer": "sgd",
        "learning_rate": 1.0,
        "num_envs": 8,
        "rollout_length": 2,
    }
)


class TwoArms(Environment):
    """The second arm pays the task, which is 3 unless a subclass draws it."""

    num_actions = 2

    def sample_task(self, key):
        return jnp.array(3.0)

    def reset(self, task, key):
        return 0, jnp.zeros(1)

    def step(self, task, state, action, key):
        return Step(state, jnp.zeros(1), task * action, True)

    def reference_scores(self, task):
        return ReferenceScores(0.0, 3.0)


class Push(Rule):
    """After k updates, the second arm's logit leads by 2 k (push + extra), whatever happened."""

    def heads(self, num_actions):
        return {}

    def init_params(self, key):
        return {"extra": jnp.array(0.0), "push": jnp.array(PUSH)}

    def targets(self, params, state, rollout, outputs):
        return params["push"] + params["extra"], state

    def loss(self, params, targets, rollout, heads):
        return -targets * (heads["logits"][..., 1] - heads["logits"][..., 0])


def gradients(changes, steps=1, rule=Push):
    """[steps, 2]: the population's mean gradient by `extra` and `push`, for a rule that stays."""
    fixed = {
        "population": {"size": 1, "lifetimes": ROLLOUTS * AGENT.steps_per_rollout},
        "meta_optimizer": {"per_agent": "none", "learning_rate": 0.0},
        "meta_gradient": {"rollouts": 2, "validation_length": 8, "critic": {"torso": ()}},
    }
    settings = DiscoverySettings.from_dict(merge(fixed, changes))
    discovery = Discovery(rule(), {"arms": TwoArms()}, AGENT, settings)
    step, state, found = jax.jit(discovery.meta_step), discovery.init(KEY), []
    for _ in range(steps):
        state, report = step(state)
        found.append(report.gradient.vector)
    return np.array(found)


def true_gradient(lateness):
    """Of minus the fitness. Rollout k earns the chance of the second arm, of the score's range."""
    k = np.arange(ROLLOUTS)
    weights = np.diff((np.arange(ROLLOUTS + 1) / ROLLOUTS) ** (lateness + 1))
    chance = expit(2 * k * PUSH)
    return -np.sum(weights * chance * (1 - chance) * 2 * k)


MANY_PAIRS = {"estimator": "evolution", "population": {"size": 8192, "agents_at_once": 8192}}


def test_evolution_on_whole_lives_finds_the_true_gradient_of_the_named_parameters():
    [(extra, push)] = gradients(MANY_PAIRS | {"trained": "pu*", "evolution": {"lateness": 2.0}})
    assert push == pytest.approx(true_gradient(lateness=2.0), rel=0.06)
    assert extra == 0


def test_persistent_evolution_adds_up_to_it_over_a_life():
    # A rollout comes before its update, so all of this gradient is owed to earlier noise.
    found = gradients(MANY_PAIRS | {"evolution": {"rollouts": 1, "lateness": 0.0}}, 2 * ROLLOUTS)
    after_the_short_first_lives = found[ROLLOUTS:].sum(axis=0)
    assert after_the_short_first_lives == pytest.approx([true_gradient(0.0)] * 2, rel=0.08)


def test_twins_share_every_random_number():
    tiny_noise = {"estimator": "evolution", "evolution": {"deviation": 1e-7}}
    assert not gradients(tiny_noise | {"population": {"size": 16}}).any()


def test_a_bootstrapped_gradient_pulls_toward_the_later_policy():
    [found] = gradients({"meta_gradient": {"bootstrap_rollouts": 3, "bootstrap_step": 1e-9}})
    # The KL's slope by the lead is the gap in chances, and the lead is 2 * 2 * push.
    assert_close(found, np.full(2, (expit(4 * PUSH) - expit(10 * PUSH)) * 4))


def test_without_further_rollouts_it_is_the_plain_gradient_times_a_known_factor():
    [plain] = gradients({})
    [found] = gradients({"meta_gradient": {"bootstrap_rollouts": 0, "bootstrap_step": 0.01}})
    slope, lead = plain / 4, 4 * PUSH
    assert (slope < -0.1).all()
    assert_close(found, (expit(lead) - expit(lead - 2 * 0.01 * slope)) * 4)


def test_a_pattern_that_names_no_parameter_is_refused():
    with pytest.raises(InputError, match="'pusj'; did you mean 'push'"):
        gradients({"trained": ("extra", "pusj")})


def regrets(*pairs):
    tasks, values = zip(*pairs, strict=True)
    return Regrets(jnp.array([[0, task] for task in tasks], jnp.uint32), jnp.array(values))


def test_the_curriculum_keeps_each_tasks_latest_regret_and_drops_the_lowest():
    known = regrets((1, 0.5), (2, 0.3), (0, -np.inf))
    latest = regrets((3, 0.2), (4, 0.1), (1, 0.0), (2, -np.inf), (5, 0.05))
    assert_close(remember(known, latest), regrets((5, 0.05), (2, 0.3), (3, 0.2)))


def test_the_curriculum_draws_by_rank():
    settings = CurriculumSettings(baseline="actor_critic", new_share=0.45)
    curriculum = Curriculum(Agent(Counter(), Reinforce(), AGENT), settings, lambda task: 1.0)

    def draw(known):
        keys = jax.vmap(lambda key: curriculum.draw(known, key))(jax.random.split(KEY, 8000))
        return np.asarray(jax.random.key_data(keys)[:, 1])

    drawn = draw(regrets((1, 0.1), (2, 0.9), (3, -np.inf), (4, 0.5)))
    shares = [np.mean(drawn == task) for task in (2, 4, 1, 3)]
    assert shares == pytest.approx([0.3, 0.15, 0.1, 0], abs=0.02)
    assert len(set(draw(curriculum.empty()))) == 8000


class EitherArm(TwoArms):
    """Family 1 punishes the arm that Push always moves toward, and family 0 rewards it."""

    families = ("easy", "hard")

    def sample_task(self, key):
        return jnp.where(jax.random.uniform(key) < 0.2, -3.0, 3.0)

    def family(self, task):
        return (task < 0).astype(int)


def test_the_curriculum_comes_to_favour_the_tasks_where_the_baseline_wins():
    settings = {
        "estimator": "evolution",
        "population": {"size": 64, "lifetimes": 16 * AGENT.steps_per_rollout},
        "curriculum": {"baseline": "actor_critic", "size": 8, "new_share": 0.25},
        "meta_optimizer": {"learning_rate": 0.0},
    }
    discovery = Discovery(Push(), {"arms": EitherArm()}, AGENT, DiscoverySettings(**settings))
    step, state, shares = jax.jit(discovery.meta_step), discovery.init(KEY), []
    for _ in range(3):
        state, report = step(state)
        keys = jax.random.wrap_key_data(report.agents[0].regret.key_data)
        shares.append(np.mean(jax.vmap(EitherArm().sample_task)(keys) < 0))
    metrics = summarize({"arms": EitherArm()}, jax.device_get(report))
    assert shares[0] < 0.35
    assert shares[-1] == pytest.approx(0.75 + 0.25 * 0.2, abs=0.15)
    # There the rule loses the whole range of scores, and the baseline has learned most of it.
    assert 0.6 < min(state.regrets[0].regret) <= max(state.regrets[0].regret) <= 1
    assert 0.3 < metrics["regret/arms"] < shares[-1]


class ScaledPush(Push):
    """`extra` now scales the step, so the lead after k updates is 2 k push exp(extra)."""

    def targets(self, params, state, rollout, outputs):
        return params["push"], state

    def shape_step(self, params, inputs):
        return jax.tree.map(lambda x: jnp.exp(params["extra"]) * x, inputs.step), None


def test_evolution_gives_a_step_size_its_true_gradient():
    [(extra, _)] = gradients(
        MANY_PAIRS | {"trained": "extra", "evolution": {"deviation": 0.1}}, rule=ScaledPush
    )
    assert extra == pytest.approx(PUSH * true_gradient(lateness=1.0), rel=0.06)


@pytest.mark.slow
def test_a_bootstrapped_gradient_goes_through_a_step_size():
    changes = {"meta_gradient": {"bootstrap_rollouts": 3, "bootstrap_step": 1e-9}}
    [found] = gradients(changes, rule=ScaledPush)
    assert_close(found, (expit(4 * PUSH) - expit(10 * PUSH)) * 4 * np.array([PUSH, 1]))


def test_ranks_span_the_whole_population_and_leave_out_its_non_finite_members():
    settings = EvolutionSettings(fitness_shaping="ranks", deviation=0.5)
    estimator = Evolution(
        Agent(TwoArms(), Push(), AGENT), DiscoverySettings(evolution=settings), None
    )
    fitness = jnp.array([[1e6, 0.0], [np.nan, -9.0], [1.0, 2.0], [-1.0, -1.0]])
    weights = estimator.weights(fitness, jnp.array([True, False, True, True]))
    assert_close(weights, np.array([3 - 6, 0, 5 - 4, 0]) / 5 / (2 * 0.5**2))


def test_pair_ranks_count_a_wide_gap_as_one_and_a_near_tie_as_little():
    settings = EvolutionSettings(fitness_shaping="pair_ranks", deviation=0.5, tie_width=0.1)
    estimator = Evolution(
        Agent(TwoArms(), Push(), AGENT), DiscoverySettings(evolution=settings), None
    )
    weights = estimator.weights(
        jnp.array([[1e6, 0.0], [0.0, 3.0], [5.0, 5.001]]), jnp.ones(3, bool)
    )
    assert_close(weights, np.array([-1, 1, 0.01]) / (2 * 0.5**2), 1e-3)


class KnowsItsNoise(Push):
    def effective_noise(self, noise, state):
        return {"extra": 0 * noise["extra"], "push": noise["push"]}


@pytest.mark.slow
def test_evolution_credits_only_the_noise_that_the_rule_calls_effective():
    few = {"estimator": "evolution", "population": {"size": 64}, "evolution": {"deviation": 0.2}}
    [(extra, push)], [kept] = gradients(few), gradients(few, rule=KnowsItsNoise)
    assert extra != 0
    assert_close(kept, np.array([0, push]))


@pytest.mark.slow
def test_each_environment_can_have_its_own_share_and_lifetime():
    def discovery(**population):
        settings = DiscoverySettings(estimator="evolution", population={"size": 4} | population)
        return Discovery(Push(), {"a": TwoArms(), "b": TwoArms()}, AGENT, settings)

    both = discovery(shares=(3, 1), env_lifetimes=((32, 32), 80))
    _, report = jax.jit(both.meta_step)(both.init(KEY))
    assert [(x.played // 2).tolist() for x in report.agents] == [[2, 2, 2], [5]]
    with pytest.raises(InputError, match="shares has 3 entries, for 2 environments"):
        discovery(shares=(1, 1, 1))
    with pytest.raises(InputError, match="leave an environment none"):
        discovery(shares=(1, 9))


class Unscaled(TwoArms):
    def __init__(self, prize):
        self.prize = prize

    def sample_task(self, key):
        return jnp.array(self.prize)

    def reference_scores(self, task):
        return None


def test_without_reference_scores_evolution_learns_from_rewards_in_any_unit():
    evolution = {"fitness_shaping": "pair_ranks", "deviation": 0.2}
    settings = {"estimator": "evolution", "evolution": evolution, "trained": "push"}
    settings |= {"population": {"size": 256, "lifetimes": ROLLOUTS * AGENT.steps_per_rollout}}
    settings |= {"meta_optimizer": {"per_agent": "none"}}

    def gradient(prize):
        discovery = Discovery(Push(), {"a": Unscaled(prize)}, AGENT, DiscoverySettings(**settings))
        return jax.jit(discovery.meta_step)(discovery.init(KEY))[1].gradient.vector[1]

    ordinary = gradient(1.0)
    assert ordinary < -0.1
    assert gradient(1e-6) == pytest.approx(ordinary, rel=0.5)


class Halfway(Estimator):
    """Its direction is the gradient of half the squared distance from 1."""

    def estimate(self, rule_params, task, agent, state, clock, key):
        agent, seen = self.agent.step(rule_params, task, agent, key, clock.age)
        direction = jax.tree.map(lambda x: x - 1, rule_params)
        return Estimate(agent, 1, direction, jnp.zeros(()), seen.episodes)


@pytest.mark.parametrize("estimator", [Halfway, f"{__name__}:Halfway"])
def test_a_users_estimator_gives_the_gradient(estimator):
    assert_close(gradients({"estimator": estimator}), np.array([[-1, PUSH - 1]]))


class Doubled(Objective):
    def weights(self, num_updates):
        return [2 * x for x in super().weights(num_updates)]


def test_a_users_objective_is_the_one_that_is_differentiated():
    assert_close(gradients({"meta_gradient": {"objective": Doubled}}), 2 * gradients({}))


class Averaged(Objective):
    def loss(self, heads, rollout, advantage):
        return super().loss(heads, rollout, advantage).mean()


class Short(Objective):
    def weights(self, num_updates):
        return [1.0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"estimator": "evolve"}, "should be 'meta_gradient', 'evolution', or an import path"),
        ({"estimator": Push}, r"is not a subclass of disco\.Estimator"),
        ({"estimator": Estimator}, "must define estimate"),
        ({"meta_gradient": {"objective": Averaged}}, "one number for each step"),
        ({"meta_gradient": {"objective": Short}}, "must give 2 finite numbers"),
    ],
)
def test_a_mistake_in_an_estimator_or_objective_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        gradients(changes)
