"""The number of devices and processes changes nothing but rounding. CPU devices stand in."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import devices
import numpy as np
import pytest
import tiny

from disco._src.runs.checkpoints import latest_step

pytestmark = pytest.mark.slow
TESTS = Path(__file__).parents[1]
FLAGS = [
    "meta_train",
    f"--config={tiny.__file__}",
    "--config.meta_steps=3",
    "--config.validation.envs=catch/3x3",
]


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    """What device_probe.py found, in a process with four devices."""
    environment = {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
        "PYTHONPATH": str(TESTS.parent),
    }
    command = [sys.executable, TESTS / "device_probe.py", tmp_path_factory.mktemp("probe")]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def test_two_devices_apply_the_mean_of_their_gradients(probe):
    assert probe["mean on each device"] == [[2, -3], [2, -3]]


@pytest.mark.parametrize("count", ["1", "2"])
def test_a_state_saved_on_four_devices_resumes_on_fewer(probe, count):
    assert probe["loads exactly"][count]
    assert np.linalg.norm(probe["next gradient"]["4"]) > 0.01
    assert probe["next gradient"][count] == pytest.approx(probe["next gradient"]["4"], abs=1e-5)


def test_a_state_saved_on_one_device_resumes_on_four(probe):
    assert probe["back on four"] == pytest.approx(probe["next gradient"]["4"], abs=1e-5)


def test_every_agent_lives_on_four_devices(probe):
    # First lifetimes last 1, 2, 2, 3, 4 and 4 meta-steps, and three have gone by.
    assert probe["births on four"] == [[2, 2, 2], [1, 1, 1]]


def test_a_checkpoint_does_not_depend_on_the_devices_and_leaves_out_an_agent_that_is_due(probe):
    on_one, on_four = probe["agents' files"]
    assert on_one == on_four
    due = on_one.pop("members.1.0.npz")
    assert len(on_one) == 5
    assert due < 300 < 10_000 < min(on_one.values())


def test_memory_per_device_falls_with_their_number(probe):
    one, four = probe["bytes per device"]
    assert one / four == pytest.approx(4, rel=0.1)


def test_evaluation_gives_the_same_scores_on_any_number_of_devices(probe):
    on_one, on_four = probe["task scores"]
    assert len({tuple(scores) for scores in on_one}) == 3
    np.testing.assert_allclose(on_four, on_one, atol=1e-4)


def test_two_processes_discover_the_rule_that_one_device_does(tmp_path):
    one, many = tmp_path / "one", tmp_path / "many"
    devices.run([*FLAGS, f"--workdir={one}"], 1)
    leader, follower = devices.run([*FLAGS, f"--workdir={many}"], 2, processes=2)
    assert "fresh agents score" in leader
    assert not re.search("Compiling|meta-step|Discovering", follower)

    assert np.linalg.norm(devices.movement(one)) > 0.05
    np.testing.assert_allclose(devices.movement(many), devices.movement(one), atol=1e-5)
    for ours, theirs in zip(read_metrics(many), read_metrics(one), strict=True):
        for key in (
            "step",
            "gradient_norm",
            "gradient_noise",
            "rebirths",
            "validation_score/catch/3x3",
        ):
            assert ours.get(key, 0) == pytest.approx(theirs.get(key, 0), rel=1e-3)
    [start] = json.loads((many / "run.json").read_text())["starts"]
    assert (len(start["devices"]), start["processes"]) == (4, 2)

    forked = tmp_path / "forked"
    devices.run(
        ["meta_train", f"--fork={one}/checkpoints/0", f"--workdir={forked}"], 2, processes=2
    )
    np.testing.assert_array_equal(devices.movement(forked), devices.movement(many))


def test_sigterm_to_one_process_stops_all_at_one_step_and_fewer_devices_go_on(tmp_path):
    flags = [*FLAGS[:2], f"--workdir={tmp_path}", "--config.validation.every=1e6"]
    launched = devices.launch([*flags, "--config.meta_steps=1e6"], 2, processes=2)
    try:
        while latest_step(tmp_path) is None and launched[1].poll() is None:
            time.sleep(0.1)
        launched[1].terminate()
        outputs = [process.communicate(timeout=120)[0] for process in launched]
    finally:
        for process in launched:
            process.kill()
    assert [process.returncode for process in launched] == [128 + signal.SIGTERM] * 2, outputs
    step = latest_step(tmp_path)
    assert read_metrics(tmp_path)[-1]["step"] == step > 0

    devices.run([*flags, f"--config.meta_steps={step + 2}"], 1)
    assert [row["step"] for row in read_metrics(tmp_path)] == list(range(step + 3))


def test_two_processes_evaluate_together_and_one_writes(tmp_path):
    flags = ["evaluate", "--rule=actor_critic", "--env=catch/3x3", "--steps=5000", "--seeds=3"]
    leader, follower = devices.run([*flags, f"--workdir={tmp_path}"], 2, processes=2)
    assert ("actor_critic" in leader, "actor_critic" in follower) == (True, False)
    records = json.loads((tmp_path / "results.json").read_text())
    assert [record["seed"] for record in records] == [0, 1, 2]
    assert len({tuple(record["curve_returns"]) for record in records}) == 3
