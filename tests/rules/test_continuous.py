"""Agents learn real-valued and multi-part actions, and every stored form keeps those."""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from builders import KEY, MORE_RULES, RULES, assert_close, assert_identical, initial_params
from controls import BEST, PARTS, Combination, Endless, Quadratic

import disco
from disco._src.analysis.analysis_file import read_analyses
from disco._src.core.packing import unpacked
from disco._src.maths.transforms import unsquash
from disco._src.storage import archives
from disco._src.traces.viewer.data import rollout_data
from experiments import analyze, convert, play, train_offline

SETTINGS = disco.AgentSettings().updated(
    {
        "network": {"torso": (16,)},
        "learning_rate": 0.02,
        "final_rate_share": 0.0,
        "num_envs": 16,
        "rollout_length": 4,
    }
)
SAMPLING = SETTINGS.updated({"network": {"action_lstm_size": 32}, "fresh_share": 0.5})
LEARNERS = {
    # Four updates a rollout at the full rate throw one seed in eight out of the box for good.
    "ppo": (RULES["ppo"], SETTINGS.updated({"epochs": 2, "minibatches": 2, "learning_rate": 5e-3})),
    "dpo": (MORE_RULES["dpo"], SETTINGS),
    "actor_critic": (RULES["actor_critic"], SETTINGS),
    "controller": (disco.make_rule("controller"), SAMPLING),
}


def trained(env, rule, settings, rollouts=600):
    """The agent, its last state, and all its rollouts [N, T, B, ...]."""
    agent = disco.Agent(env, rule, settings)

    @jax.jit
    def live(params, key):
        def step(state, number):
            step_key, age = jax.random.fold_in(key, number), number / rollouts
            state, experience = agent.step(params, None, state, step_key, age)
            return state, experience.rollout

        return jax.lax.scan(step, agent.init(None, key), jnp.arange(rollouts))

    return agent, *live(initial_params(rule), KEY)


def mode(agent, state, observation):
    logits, _ = agent.policy(state.learner.params)(
        observation, np.ones(len(observation), bool), None
    )
    mask = agent.env.action_mask(None, None)
    return disco.policy_distribution({"logits": logits}, mask, agent.env.action_space).mode()


@pytest.mark.parametrize("name", LEARNERS)
def test_the_mean_goes_to_the_best_action_of_each_state(name):
    agent, state, _ = trained(Quadratic(-np.full(2, 3.0), 4, signed=True), *LEARNERS[name])
    found = mode(agent, state, np.float32([[1], [-1]]))
    np.testing.assert_allclose(found, [BEST, -BEST], atol=0.3)


def test_a_best_action_beyond_the_box_is_met_at_its_bound():
    env = disco.make_env(functools.partial(Quadratic, -1, (1, 1)), squash=True)
    agent, state, seen = trained(env, *LEARNERS["actor_critic"])
    assert env.action_space.holds(np.asarray(seen.action))
    np.testing.assert_allclose(mode(agent, state, np.ones((1, 1))), [[1, BEST[1]]], atol=0.1)


@pytest.mark.parametrize("name", ["ppo", "controller"])
def test_each_part_goes_to_its_best_legal_choice(name):
    agent, state, seen = trained(Combination(), *LEARNERS[name], 200)
    assert mode(agent, state, np.ones((1, 1))).tolist() == [PARTS.tolist()]
    assert [np.unique(seen.action[..., part]).tolist() for part in (1, 2)] == [[1, 2, 3], [0]]


@pytest.mark.parametrize(("terminal", "expected"), [(False, 5), (True, 1.4)])
def test_a_time_limit_bootstraps(terminal, expected):
    env = disco.make_env(Endless, terminal_time_limit=terminal)
    rule = disco.make_rule("ppo", {"discount": 0.8, "trace_decay": 1.0})
    agent, state, _ = trained(env, rule, SETTINGS)
    heads = agent.network.unroll(
        state.learner.params, np.ones((1, 1, 1)), np.ones((1, 1), bool), None
    )
    assert unsquash(heads["value"]).item() == pytest.approx(expected, abs=0.06)


def test_normalisation_keeps_the_statistics_of_all_that_was_seen():
    changes = {"network": {"normalize_observations": True, "normalize_rewards": True}}
    settings = SETTINGS.updated(changes | {"weight_decay": 1.0})
    _, state, seen = trained(Quadratic(signed=True), RULES["ppo"], settings, 5)
    kept = unpacked(state.learner.params)["statistics"]
    for name, x in (("observation_0", seen.observation[:, :-1]), ("reward", seen.reward)):
        assert_close(kept[name].ravel(), np.array([x.size, x.mean(), x.var()]), 1e-4)


@pytest.mark.parametrize("name", ["ppo", pytest.param("controller", marks=pytest.mark.slow)])
def test_work_and_memory_grow_at_most_linearly_with_the_dimensions(name):
    def costs(size):
        agent = disco.Agent(Endless(size), *LEARNERS[name])
        params = initial_params(agent.learner.rule)
        state = jax.eval_shape(agent.init, None, KEY)
        work = jax.jit(agent.step).lower(params, None, state, KEY).cost_analysis()
        return np.array([work["flops"], work["bytes accessed"]])

    small, middle, large = map(costs, (20, 60, 100))
    assert (large > middle).all()
    assert (large - middle < 1.02 * (middle - small)).all()


def test_a_rule_that_cannot_train_them_says_so_before_any_other_runs(tmp_path):
    with pytest.raises(disco.InputError, match="QLambda cannot train real-valued actions from"):
        disco.evaluate(["ppo", "q_lambda"], Quadratic, workdir=tmp_path)
    assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize("name", ["actor_critic", "controller"])
def test_a_trainer_fits_a_network_of_ones_own(name):
    rule, box = LEARNERS[name][0], disco.Box(-np.inf, np.full(2, np.inf))

    def apply(params, observation, first, memory, actions=None):
        outputs = {"logits": jnp.append(params["mean"], jnp.zeros(2)), "value": params["value"]}
        outputs = {k: jnp.broadcast_to(x, first.shape + x.shape) for k, x in outputs.items()}
        if actions is not None:
            q = params["value"] + jnp.concatenate([actions, actions**2], -1) @ params["q"]
            outputs |= {"q": q[..., None], "novelty": 0 * q}
        return outputs

    trainer = disco.Trainer(rule, rule.init_params(KEY), apply, optax.adam(0.02))

    def update(state, key):
        params, (act_key, key) = state.params, jax.random.split(key)
        action, yes = (
            params["mean"] + jax.random.normal(act_key, (1, 64, 2)),
            jnp.ones((2, 64), bool),
        )
        logits = apply(params, None, yes[:1], None)["logits"]
        reward = -jnp.sum((action - BEST) ** 2, axis=-1)
        steps = jnp.ones((2, 64, 1)), yes, action, reward, yes[:1], ~yes[:1], yes[:1], logits
        return trainer.update(state, disco.Rollout(*steps, action_space=box), key=key), None

    start = trainer.init({"mean": jnp.zeros(2), "value": jnp.zeros(()), "q": jnp.zeros(4)})
    state, _ = jax.lax.scan(update, start, jax.random.split(KEY, 800))
    np.testing.assert_allclose(state.params["mean"], BEST, atol=0.25)


def test_a_host_environment_takes_parts_with_a_mask_for_each():
    name = "controls:HostCombination:factored=True"
    env = disco.make_env(name + ",pay=2")
    assert env.action_space == disco.MultiDiscrete([2, 3])
    *_, seen = trained(env, RULES["ppo"], SETTINGS, 2)
    assert np.unique(seen.reward).tolist() == [120, 124]
    assert_close(seen.reward, 2 * (10 * (5 + seen.action[..., 0]) + seen.action[..., 1]))


@pytest.fixture(scope="module", params=["Quadratic", "Combination"])
def stored(request, tmp_path_factory):
    """A folder with a trained agent and its traces, and that agent's score."""
    folder, env = tmp_path_factory.mktemp("stored"), f"controls:{request.param}"
    agent = SETTINGS.model_dump() | {"epochs": 1, "minibatches": 1}
    agent["network"] |= {"normalize_observations": True}
    if request.param == "Quadratic":
        agent["network"]["initial_std"] = 0.3
    [record] = disco.evaluate(
        "ppo",
        env,
        steps=32_000,
        seeds=1,
        config={"agent": agent, "traces": {"ages": (1.0,), "num_groups": 32}, "episodes": 1000},
        save_traces=folder / "traces",
        save_agents=folder / "agents",
        writers=(),
    ).records
    return folder, disco.make_env(env).action_space, record["score"]


def printed_score(capsys):
    return float(capsys.readouterr().out.rpartition(": ")[2].split()[0])


@pytest.mark.slow
def test_a_saved_agent_scores_as_it_did_and_teaches_another(stored, capsys):
    folder, _, score = stored
    [agent] = (folder / "agents").iterdir()
    assert play.main([str(agent), "--allow_import"]) == 0
    assert printed_score(capsys) == pytest.approx(score, abs=0.05)
    flags = ["--method=imitation", "--config.updates=1500", "--config.network.torso=()"]
    flags += ["--config.learning_rate=0.03", "--config.network.normalize_observations=True"]
    flags += [f"--output={folder / 'pupil.npz'}", "--allow_import"]
    assert train_offline.main([str(folder / "traces"), *flags]) == 0
    assert printed_score(capsys) == pytest.approx(score, abs=0.05)
    assert play.main([str(agent), "--env=gymnax/Pendulum-v1"]) == 2
    assert "has real-valued actions from [-2.] to [2.]" in capsys.readouterr().err


def test_traces_keep_their_space_and_older_readers_refuse_them(stored):
    folder, space, _ = stored
    traces = list(disco.read_traces(folder / "traces"))
    assert {trace.rollout.action_space for trace in traces} == {space}
    for trace in traces:
        action = trace.rollout.action[0, 0]
        paid = -np.sum((action - BEST) ** 2) if space.kind == "box" else np.sum(action == PARTS)
        assert trace.reward == pytest.approx(paid, abs=1e-5)
    [shown] = rollout_data(trace)["arrays"]["action"]
    assert_identical(np.array(shown.split(), action.dtype), action)
    for path, kind in (("traces/*/*.npz", "disco.traces"), ("agents/*.npz", "disco.agent")):
        with pytest.raises(disco.InputError, match="newer"):
            archives.read(next(folder.glob(path)), kind, 2)


@pytest.mark.parametrize(
    ("action", "more", "expected"),
    [
        ([[0.5], [9.0]], {"action_low": -2, "action_high": [2]}, [[0.5], [2]]),
        ([[[0, 9.0]]] * 2, {"action_low": 0, "action_high": np.inf}, [[0, 9]] * 2),
        ([[[1, 2]], [[0, 1]]], {"action_sizes": [2.0, 3.0]}, [[1, 2], [0, 1]]),
        ([[[1, 3]]] * 2, {"action_sizes": [2, 3]}, "lies outside actions in parts of [2, 3]"),
        ([[[1, 3]]] * 2, {"action_sizes": [2]}, "must have the shape [T, B, 1]"),
        ([[np.nan]] * 2, {"action_low": 0, "action_high": 1}, "an action lies outside"),
        ([[0.5]] * 2, {"action_low": 0}, "need the arrays action_low and action_high"),
    ],
)
def test_logged_arrays_are_imported_with_their_space(tmp_path, capsys, action, more, expected):
    steps = {"reward": [[0], [1]], "terminated": [[0], [1]], "truncated": [[0], [0]]}
    np.savez(tmp_path / "log.npz", observation=np.ones((3, 1, 2)), action=action, **steps, **more)
    flags = ["--reward=after_action", "--final_observation=dropped", f"--output={tmp_path / 't'}"]
    status = convert.main([str(tmp_path / "log.npz"), *flags])
    if isinstance(expected, str):
        assert (status, expected in capsys.readouterr().err) == (2, True)
        return
    [trace] = disco.read_traces(tmp_path / "t")
    assert trace.rollout.action[:, 0].tolist() == expected
    layout = disco.Convention("with_observation", "dropped")
    again = disco.from_convention(disco.to_convention(trace.rollout, layout), layout)
    assert_identical(again, dataclasses.replace(trace.rollout, memory=None))


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "least"), [("actor_critic", 0.999), ("minidisco2", 0.3)])
def test_an_analysis_explains_their_updates(tmp_path, rule, least):
    flags = [f"--rule={rule}", "--env=controls:Quadratic", f"--workdir={tmp_path}", "--steps=1024"]
    assert analyze.main([*flags, "--config.snapshots=1", "--config.probe_length=4"]) == 0
    [found] = read_analyses(tmp_path)
    assert found.snapshots[0].terms.explained > least


def test_a_mixture_calls_no_setting_idle_that_its_sampled_actions_use():
    rule, settings = LEARNERS["controller"]
    envs = {"discrete": disco.make_env("catch")}
    with pytest.warns(UserWarning, match="action_lstm_size = 32 has no effect"):
        disco.Discovery(rule, envs, settings, disco.DiscoverySettings())
    envs["box"] = disco.make_env("gymnax/Pendulum-v1")
    with warnings.catch_warnings(action="error"):
        disco.Discovery(rule, envs, settings, disco.DiscoverySettings())
