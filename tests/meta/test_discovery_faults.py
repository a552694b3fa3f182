"""A discovery starts from what it was given, and says so when it learns nothing."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import tiny

import disco
from experiments import evaluate, meta_train

TINY = f"--config={tiny.__file__}"
SMALL = ["--config.population.size=1", "--config.population.lifetimes=32"]
HERE = Path(__file__)


class Endless(disco.Environment):
    num_actions = 2

    def __init__(self, reward=1.0, ends=False):
        self.reward, self.ends = float(reward), ends

    def reset(self, task, key):
        return jnp.zeros(()), jnp.ones(1)

    def step(self, task, state, action, key):
        return disco.Step(state, jnp.ones(1), self.reward * action, self.ends)


class Deaf(tiny.Reinforce):
    def targets(self, params, state, rollout, outputs):
        return super().targets(jax.lax.stop_gradient(params), state, rollout, outputs)


ENDLESS, ALL_NAN = f"{HERE}:Endless", f"{HERE}:Endless:reward=nan,ends=True"


@pytest.mark.parametrize(
    ("env", "estimator", "cause"),
    [
        (ENDLESS, "evolution", "no returns to compare: no episode of"),
        (ALL_NAN, "evolution", "NaN or infinite rewards"),
        (ALL_NAN, "meta_gradient", "NaN or infinite rewards"),
    ],
    ids=["endless", "NaN in evolution", "NaN"],
)
def test_with_nothing_to_learn_from_it_fails_and_leaves_no_rule(
    tmp_path, capsys, env, estimator, cause
):
    flags = [TINY, *SMALL, f"--config.envs={env}", f"--config.estimator={estimator}"]
    assert meta_train.main([*flags, f"--workdir={tmp_path}"]) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]
    assert [path.name for path in tmp_path.glob("*.npz")] == ["untrained_rule.npz"]


def test_a_gradient_of_zero_is_reported_and_no_rule_is_best(tmp_path, capsys):
    flags = [TINY, *SMALL, f"--config.rule.kind={HERE}:Deaf", "--config.validation.envs=catch/3x3"]
    assert meta_train.main([*flags, f"--workdir={tmp_path}"]) == 0
    assert not (tmp_path / "best_rule.npz").exists()  # Each validation repeats the first.
    assert capsys.readouterr().err.count("warning: the rule's gradient has been exactly zero") == 1


def test_evaluate_warns_of_no_finite_reward_and_of_no_finished_episode(tmp_path, capsys):
    flags = ["--rule=actor_critic", f"--env={ENDLESS}", f"--env={ALL_NAN}", "--steps=256"]
    flags += ["--seeds=1", "--config.max_episode_steps=4", f"--workdir={tmp_path}"]
    assert evaluate.main(flags) == 0
    first, second = (x for x in capsys.readouterr().err.splitlines() if x.startswith("warning"))
    assert f"no episode of {ENDLESS} ended" in first
    assert f"no agent on {ALL_NAN} has a finite score" in second


@pytest.fixture
def config_of(tmp_path, monkeypatch):
    """The config that a command settles on. It stops before anything is compiled."""

    def run(*flags):
        seen = []

        def note(self, rule, envs, agent, settings):
            seen.append({"agent": agent, "discount": rule.settings.discount})
            raise disco.InputError("enough")

        monkeypatch.setattr(disco.Discovery, "__init__", note)
        assert meta_train.main([*flags, f"--workdir={tmp_path / 'work'}"]) == 2
        return seen[0]

    return run


FINETUNE = ["--config=finetune", "--config.init_rule=minidisco"]


def test_fine_tuning_uses_the_rules_own_agent_unless_it_is_changed(config_of, tmp_path):
    own = disco.load_rule("minidisco").agent
    assert config_of(*FINETUNE)["agent"] == own
    changed = own.updated({"learning_rate": 0.5})
    assert config_of(*FINETUNE, "--config.agent.learning_rate=0.5")["agent"] == changed
    (tmp_path / "c.json").write_text('{"init_rule": "minidisco", "agent": {"learning_rate": 0.5}}')
    assert config_of(f"--config={tmp_path / 'c.json'}")["agent"] == changed


def test_a_fine_tuning_that_began_with_another_agent_keeps_it(config_of, tmp_path, capsys):
    agent = disco.AgentSettings(num_envs=8)  # As 0.1.0's finetune.py had it.
    (tmp_path / "work").mkdir()
    earlier = {"init_rule": "minidisco", "agent": agent.model_dump()}
    (tmp_path / "work/config.json").write_text(json.dumps(earlier))
    assert config_of(*FINETUNE)["agent"] != agent
    shutil.copy(Path(__file__).parents[1] / "released/0.1.0/run.json", tmp_path / "work")
    assert config_of(*FINETUNE)["agent"] == agent
    assert "keeps the agent that it began with" in capsys.readouterr().err
    assert config_of(*FINETUNE, "--overwrite")["agent"] != agent


def test_a_files_rule_settings_act_wherever_init_rule_is_given(config_of, tmp_path, capsys):
    path = tmp_path / "c.json"
    path.write_text('{"rule": {"discount": 0.5}, "init_rule": "minidisco"}')
    assert config_of(f"--config={path}")["discount"] == 0.5
    path.write_text('{"rule": {"discount": 0.5}}')
    assert config_of(f"--config={path}", "--config.init_rule=minidisco")["discount"] == 0.5
    path.write_text('{"rule": {"discount": 0.5, "trajectory_size": 3}}')
    flags = [f"--config={path}", "--config.init_rule=minidisco", f"--workdir={tmp_path}"]
    assert meta_train.main(flags) == 2
    assert "rule settings do not fit init_rule" in capsys.readouterr().err
