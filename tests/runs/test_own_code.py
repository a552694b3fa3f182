"""Mistakes and edits in users' own rules and environments."""

import sys
from pathlib import Path

import games
import jax
import jax.numpy as jnp
import pytest
import tiny
from builders import KEY

import disco
from disco.__main__ import main
from disco._src.search.sweeps.launchers import Job


@pytest.mark.parametrize("spoil", [jnp.mean, lambda loss: loss[..., None] - loss, lambda x: x[0]])
@pytest.mark.parametrize("minibatches", [1, 2])
def test_a_loss_of_the_wrong_shape_is_refused(spoil, minibatches):
    class Careless(tiny.Reinforce):
        def loss(self, *arguments):
            return spoil(super().loss(*arguments))

    rule, settings = Careless(), disco.AgentSettings(minibatches=minibatches)
    agent = disco.Agent(disco.make_env("catch"), rule, settings)
    with pytest.raises(
        disco.InputError, match=r"Careless\.loss must give one number for each step"
    ):
        jax.eval_shape(lambda: agent.step(rule.init_params(KEY), None, agent.init(None, KEY), KEY))


def test_a_gymnasium_class_becomes_an_environment_and_an_instance_is_told_how():
    env = disco.make_env(games.HostCounter, truncate_at=2, terminal_time_limit=True)
    assert (env.num_actions, env.terminal_time_limit) == (games.HostCounter.action_space.n, True)
    with pytest.raises(disco.InputError, match="from the class of a gymnasium"):
        disco.Evaluator(games.HostCounter(), tiny.Reinforce(), disco.AgentSettings())
    with pytest.raises(disco.InputError, match="a name, a class or a function"):
        disco.make_env(games.HostCounter())


def test_a_file_imports_its_neighbour_from_the_current_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    Path("neighbour.py").write_text("import disco\nENV = disco.make_env('catch/3x3')\n")
    command = ["evaluate", "--rule=actor_critic", "--env=mine.py:make", "--steps=0", "--workdir=w"]
    Path("mine.py").write_text("from neighbour import ENV\nmake = lambda: ENV\n")
    assert main([*command, "--seeds=1"]) == 0


def test_a_sweep_reports_the_exception_and_not_the_note_that_jax_adds(tmp_path):
    note = "\n--------------------\nFor simplicity, JAX has removed its internal frames.\n"
    (tmp_path / "log.txt").write_text(f"Traceback:\nKeyError: 'value'{note}")
    assert Job([], tmp_path).last_words().startswith("KeyError: 'value' (see ")
