"""The real `main` of each command, from flags to files."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import matplotlib.image
import numpy as np
import pytest
import tiny
from builders import assert_identical

from disco import AgentSettings, StoredRule, load_rule, save_rule
from disco._src.cli import quickstart as quickstart_module
from disco._src.evaluation import comparison
from disco._src.evaluation.lifetimes.executor import execute_by_batch
from disco._src.evaluation.summary.scores import group_by
from disco._src.meta.run.discovery_run import DiscoveryRun
from experiments import evaluate, meta_train, quickstart

pytestmark = pytest.mark.usefixtures("shared_runs")
ROOT = Path(__file__).parents[2]
SMOKE = f"--config={ROOT / 'configs' / 'smoke.py'}"
NO_VALIDATION = "--config.validation.envs=()"


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def read_json(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def discovered(tmp_path_factory):
    """The work directory of a smoke run, with every awkward kind of override."""
    base = tmp_path_factory.mktemp("a run")
    (base / "flags").write_text("--config.seed=1\n\n# A comment.\n--config.validation.every=4\n")
    status = meta_train.main(
        [
            SMOKE,
            f"--workdir={base / 'work'}",
            f"--flagfile={base / 'flags'}",
            "--config.agent.batch_size=None",
            "--config.validation.max_episode_steps=1e6",
            "--config.evaluation_agent.network.torso=(64,)",
        ]
    )
    assert status == 0
    return base / "work"


def test_the_saved_config_holds_the_overrides_and_every_default(discovered):
    config = read_json(discovered / "config.json")
    assert (config["format_version"], config["seed"], config["validation"]["every"]) == (2, 1, 4)
    assert config["agent"]["batch_size"] is None
    assert repr(config["validation"]["max_episode_steps"]) == "1000000"
    assert config["evaluation_agent"] == {"network": {"torso": [64]}}
    assert config["rule"]["trace_decay"] == 0.95


@pytest.mark.slow
def test_the_best_rule_is_the_one_that_validated_highest(tmp_path, monkeypatch):
    def scripted(self, params, step, *others):
        return {"validation_score/catch": [0.1, 0.7, 0.4][step // 3]}

    monkeypatch.setattr(DiscoveryRun, "validate", scripted)
    for steps in (3, 6):  # The best so far must survive a resume.
        flags = [f"--config={tiny.__file__}", f"--config.meta_steps={steps}"]
        assert meta_train.main([*flags, f"--workdir={tmp_path}"]) == 0
    assert load_rule(tmp_path / "best_rule.npz", allow_import=True).provenance["meta_steps"] == 3


def test_metrics_hold_each_step_once_with_the_gradients_health(discovered):
    rows = read_metrics(discovered)
    assert [row["step"] for row in rows] == list(range(7))
    validated = [row["step"] for row in rows if "validation_score/generated/validation" in row]
    assert validated == [0, 4, 6]
    assert sum(row["rebirths"] for row in rows[1:]) > 0
    for row in rows[1:]:
        assert row["format_version"] == 1
        assert 0 < row["policy_entropy"] <= np.log(4) + 1e-5
        assert -1 <= row["gradient_agreement"] <= 1
        norms = [v for key, v in row.items() if key.startswith("gradient_norm/generated/train/")]
        assert len(norms) == 8
        assert max(norm or 0 for norm in norms) >= row["gradient_norm"] > 0


def test_the_rule_file_has_moved_and_carries_its_agent(discovered):
    rule, untrained = (load_rule(discovered / f) for f in ("rule.npz", "untrained_rule.npz"))
    assert (rule.params["policy_target"]["w"] != untrained.params["policy_target"]["w"]).any()
    assert rule.agent.network.torso == (64,)
    assert rule.provenance["meta_steps"] == 6
    assert rule.provenance["training_envs"] == ["generated/train"]


@pytest.mark.slow
def test_a_saved_config_repeats_its_run_bit_for_bit_across_a_stop(discovered, tmp_path):
    arguments = [f"--config={discovered / 'config.json'}", f"--workdir={tmp_path}", NO_VALIDATION]
    assert meta_train.main([*arguments, "--config.meta_steps=3"]) == 0
    assert meta_train.main(arguments) == 0
    assert_identical(*(load_rule(path / "rule.npz").params for path in (tmp_path, discovered)))
    assert [row["step"] for row in read_metrics(tmp_path)] == list(range(7))


def test_evaluate_writes_a_record_for_each_run_and_prints_their_means(discovered, tmp_path, capsys):
    rules, envs = [str(discovered / "rule.npz"), "actor_critic"], ["catch/3x3", "games:CuedBandit"]
    arguments = [f"--rule={rule}" for rule in rules] + [f"--env={env}" for env in envs]
    arguments += ["--steps=1e3", "--seeds=2", "--config.seed=7", f"--workdir={tmp_path}"]
    assert evaluate.main([*arguments, "--config.agent.rollout_length=6"]) == 0

    records = read_json(tmp_path / "results.json")
    assert [(r["rule"], r["env"], r["seed"]) for r in records] == [
        (rule, env, seed) for rule in rules for env in envs for seed in (7, 8)
    ]
    lines = capsys.readouterr().out.splitlines()
    for first, second in zip(records[::2], records[1::2], strict=True):
        per_rollout = 6 * first["agent"]["num_envs"]
        assert first["steps"] == -(-1000 // per_rollout) * per_rollout > 1000
        assert (first["episodes"], first["format_version"]) == (100, 1)
        [line] = [x for x in lines if x.startswith(first["env"]) and first["rule"] in x]
        printed = float(line.partition(" ± ")[0].split()[-1])
        assert printed == pytest.approx((first["score"] + second["score"]) / 2, rel=5e-3)
    assert records[0]["agent"]["network"]["torso"] == [64]
    assert matplotlib.image.imread(tmp_path / "curves.png").std() > 0.05


@pytest.mark.slow
def test_the_quickstart_discovers_compares_and_plots(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(quickstart_module, "ENVS", {"gymnax/CartPole-v1": 500})
    monkeypatch.chdir(tmp_path)
    assert quickstart.main([SMOKE]) == 0
    [directory] = (tmp_path / "runs").iterdir()
    rules = [record["rule"] for record in read_json(directory / "results.json")]
    assert rules == ["discovered"] * 4 + ["ppo"] * 4 + ["untrained"] * 4
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    for rule, runs in group_by(read_json(directory / "results.json"), "rule").items():
        mean = sum(run["score"] for run in runs) / 4
        assert float(rows[rule].split()[1]) == pytest.approx(mean, abs=0.051)
    assert "†" in rows["ppo"]
    assert "†" not in rows["discovered"]
    assert matplotlib.image.imread(directory / "curves.png").std() > 0.05


def test_results_are_replaced_only_on_request(tmp_path, capsys):
    for name in ("rule.npz", "results.json"):
        (tmp_path / name).write_text("precious")
    for command in (meta_train, quickstart):
        assert command.main([SMOKE, f"--workdir={tmp_path}"]) == 2
        assert "already holds rule.npz" in capsys.readouterr().err

    arguments = ["--rule=actor_critic", "--env=catch/3x3", "--steps=1", f"--workdir={tmp_path}"]
    assert evaluate.main(arguments) == 2
    assert "cannot add to the results" in capsys.readouterr().err
    assert evaluate.main([*arguments, "--env=cach", "--overwrite"]) == 2
    assert (tmp_path / "results.json").read_text() == "precious"
    assert evaluate.main([*arguments, "--overwrite"]) == 0
    assert len(read_json(tmp_path / "results.json")) == 4
    assert (tmp_path / "rule.npz").read_text() == "precious"


def test_evaluate_does_only_the_runs_that_are_missing(tmp_path, capsys):
    def save(weight):
        params = {"weight": np.float32(weight), "offset": np.float32(0)}
        agent = AgentSettings().updated(tiny.get_config()["agent"])
        save_rule(tmp_path / "rule.npz", StoredRule(tiny.RULE, tiny.Reinforce(), params, agent))

    def run(*flags):
        common = [f"--rule={tmp_path / 'rule.npz'}", "--allow_import", "--env=catch/3x3"]
        with mock.patch.object(comparison, "execute_by_batch", side_effect=execute_by_batch) as spy:
            status = evaluate.main([*common, "--steps=64", f"--workdir={tmp_path}", *flags])
        work = [runs for call in spy.call_args_list for runs in call.args[0]]
        return status, sorted(seed for runs in work for seed in runs.seeds)

    save(1.0)
    assert run("--seeds=2") == (0, [0, 1])
    path, first_two = tmp_path / "results.json", read_json(tmp_path / "results.json")
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert run("--seeds=4") == (0, [2, 3])
    assert run("--seeds=3") == (0, [])
    assert read_json(path)[:2] == first_two
    assert [record["seed"] for record in read_json(path)] == [0, 1, 2, 3]
    # A setting that did not exist when a record was written counts as its default.
    path.write_text(path.read_text().replace('"overlap": false,', ""))
    assert "overlap" not in path.read_text()
    assert run("--seeds=4") == (0, [])

    capsys.readouterr()
    assert run("--steps=128", "--config.agent.learning_rate=1") == (2, [])
    assert (
        "agent.learning_rate (0.1 there, 1.0 here), steps (64 there, 128 here)"
        in capsys.readouterr().err
    )
    save(2.0)
    assert run() == (2, [])
    assert "differs in rule_digest" in capsys.readouterr().err


def test_a_mistake_in_a_real_process_is_one_line_and_a_failing_status(tmp_path):
    command = [sys.executable, "-m", "experiments.evaluate", "--rule=actor_critic", "--env=catsh"]
    done = subprocess.run(
        [*command, f"--workdir={tmp_path}"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 2
    last_line = "error: unknown environment 'catsh'; did you mean 'catch'?\n"
    # An accelerator's driver may have its say first.
    assert done.stderr == last_line or jax.default_backend() != "cpu"
    assert done.stderr.endswith(last_line)
