"""Whole programs, compiled for H100s and lowered for a TPU. None of them is run."""

import re

import jax
import pytest
import tiny

from disco._src.evaluation.evaluate import EvaluationRun
from disco._src.meta.machine.launches import serial_launches
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.runtime.gpu import cards, compiler
from experiments import evaluate, meta_train, tune

needs_compiler = pytest.mark.skipif(not compiler.is_installed(), reason="needs the extra cards")
SMALL = {
    "smoke": ("smoke", {"population.size": 8}),
    "evolution": (tiny.get_config(), {"estimator": "evolution", "population.size": 16}),
}
CATCH = ["--rule=actor_critic", "--env=catch/3x3", "--steps=4096"]
LINEAR = [f"--config.agent.{x}" for x in ("network.torso=()", "num_envs=4", "rollout_length=8")]


def printed(command, arguments, capsys):
    """The text, and the cells of each row by its name."""
    assert command.main([*arguments, "--dry_run"]) == 0
    text = capsys.readouterr().out
    rows = (re.split(r"\s\s+", line.strip()) for line in text.splitlines())
    return text, {name: cells for name, *cells in rows}


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("name", SMALL)
def test_a_meta_step_compiles_for_one_h100_and_eight_and_waits_in_no_rollout(name):
    costs = {}
    for count in (1, 8):
        with cards.absent("h100", count) as target:
            discovery = DiscoveryRun(*SMALL[name]).discovery
            costs[count] = cost = discovery.step_cost()
        assert cost.total_bytes < target.card.usable_bytes
        assert cost.launches.kernels > 100
        assert cost.launches.num_waits_in_rollouts == 0
        if name == "evolution":  # A lifetime has 8 rollouts, and the program shows only one.
            one = max(wait.launches for wait in cost.launches.waits if wait.kind == "loop")
            assert (
                serial_launches(discovery.layout, cost.launches) == cost.launches.kernels + 7 * one
            )
    assert costs[8].total_bytes < costs[1].total_bytes


@pytest.mark.parametrize("name", SMALL)
def test_a_meta_step_lowers_for_a_tpu(name):
    with cards.tracing_for("tpu"):
        discovery = DiscoveryRun(*SMALL[name]).discovery
        export = jax.export.export(jax.jit(discovery.meta_step), platforms=["tpu"])
        text = export(discovery.state_shapes()).mlir_module()
    assert "dot_general" in text
    assert "lapack" not in text


def test_a_lifetime_lowers_for_a_tpu():
    with cards.tracing_for("tpu"):
        [batch] = EvaluationRun("minidisco2", "catch/3x3", 4096, 2).comparison.batches()
        for call in batch.calls():
            traced = call.program._jitted.trace(*call.arguments)
            assert "lapack" not in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.slow
@needs_compiler
def test_32_trials_are_one_batch_on_eight_h100s(capsys):
    flags = [*CATCH, *LINEAR, "--trials=32", "--card=h100", "--num_cards=8"]
    text, rows = printed(tune, flags, capsys)
    assert "64 lifetimes of 128 rollouts, in 1 batch of 64 on 8 devices" in text
    assert rows["devices"] == ["8 × H100, compiled for and not run on"]
    assert rows["of those, inside a rollout"] == ["0"] * 3
    assert rows["fits"] == ["yes, in 63,675.00 MB"] * 3  # Three quarters of 84.9 GB.


@pytest.mark.slow
@needs_compiler
def test_a_host_environment_waits_at_each_step_of_a_rollout(capsys):
    flags = ["--rule=actor_critic", "--env=gymnasium/CartPole-v1", "--seeds=3", "--card=l4"]
    _, rows = printed(evaluate, [*flags, *LINEAR], capsys)
    assert rows["of those, inside a rollout"][1] == "8"


def test_an_evaluation_lists_its_batches_without_a_card_and_writes_nothing(tmp_path, capsys):
    flags = [*CATCH, *LINEAR, "--seeds=3", f"--workdir={tmp_path / 'work'}"]
    text, rows = printed(evaluate, flags, capsys)
    assert "actor_critic on catch/3x3\n3 lifetimes of 128 rollouts, in " in text
    assert float(rows["FLOPs"][1]) > 4 * 8 * 2 * 9 * 3  # Acting alone.
    assert not (tmp_path / "work").exists()


@pytest.mark.parametrize("command", [meta_train, evaluate, tune])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--card=h100"], "--card needs --dry_run"),
        (["--dry_run", "--num_cards=8"], "--num_cards needs --card"),
        (["--dry_run", "--card=h100", "--num_cards=0"], "num_cards"),
        (["--dry_run", "--card=tpu"], "is not one of a100"),
        (["--dry_run", "--card=h100"], "pip install '.[cards]'"),
    ],
)
def test_what_cannot_be_compiled_for_is_refused(command, flags, message, capsys, monkeypatch):
    monkeypatch.setattr(compiler, "_installed_plugin", lambda: None)
    assert command.main(flags) == 2
    assert message in capsys.readouterr().err
