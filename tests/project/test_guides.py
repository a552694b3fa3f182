"""Each guide's files are saved and its commands run, with budgets cut down to seconds."""

import csv
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import documented
import numpy as np
import pytest
import tiny
from tiny_models import needs_sandbox, write_model

import disco
from disco.__main__ import main
from disco._src.analysis.analysis_file import read_analyses
from disco._src.cli import quickstart
from disco._src.language.shell.families import FAMILIES
from disco._src.runs.metrics_log import read_metrics

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(guide):
    """Saves the guide's files, and gives the arguments of its commands."""
    text = (ROOT / "docs" / "guides" / guide).read_text(encoding="utf-8")
    assert all(len(code.splitlines()) < 60 for _, code in documented.blocks(text))
    assert not documented.save_files(text)  # Each Python block is a file.
    return documented.commands(text)


@pytest.mark.slow
def test_a_student_discovers_a_rule_and_examines_it(monkeypatch, capsys):
    monkeypatch.setattr(quickstart, "ENVS", {"catch/3x3": 256})
    monkeypatch.setattr(quickstart, "SEEDS", range(1))
    monkeypatch.setattr(quickstart, "EVOLUTION", tiny.EVOLUTION)
    small = ["--config.meta_steps=2", "--config.envs=catch", "--config.validation.envs=()"]
    cuts = {"quickstart": small, "meta_train": small}
    cuts |= dict.fromkeys(("evaluate", "analyze"), ("--steps=1280",))
    for command in follow("first_rule.md"):
        assert main([*command, *cuts.get(command[0], ())]) == 0, command
    printed = capsys.readouterr().out
    for word in ("evolved", "untrained", "policy_gradient", "q_values", "target_pull"):
        assert word in printed
    before, after = (disco.load_rule(f"runs/{x}/rule.npz") for x in ("first", "first/evolution"))
    moved = {
        k for k, x in before.params.items() if any((x[j] != after.params[k][j]).any() for j in x)
    }
    assert moved == {"coefficients"}
    assert before.agent == after.agent
    assert (after.has_seen("catch"), after.has_seen("catch/3x3")) == ("training",) * 2
    for name in ("first/curves.png", "first/analysis.html", "rollouts.html"):
        assert Path("runs", name).is_file()
    report = Path("runs/report.html").read_text(encoding="utf-8")
    assert "rule.action_values" in report
    assert "Probability of improvement" in report


def test_a_user_trains_plays_and_distils_an_agent_by_the_shipped_rule(capsys):
    evaluate, (play, agents), offline = follow("use_rule.md")
    assert main([*evaluate, "--steps=512"]) == 0
    assert main([play, *map(str, Path().glob(agents))]) == 0
    assert main([*offline, "--config.updates=2"]) == 0
    assert disco.load_agent("runs/student.npz").design.origin.env == "catch"


@pytest.mark.slow
@needs_sandbox
def test_a_user_trains_a_language_model_on_each_kind_of_task_and_distils_it(tmp_path):
    train, view, questions, counter, student = follow("language_model.md")
    small = {"model.name": write_model(tmp_path / "tiny"), "tasks.test_size": 1}
    small |= {"warmup.steps": 1, "warmup.batch_size": 2, "episodes.max_turn_tokens": 2}
    flags = [f"--config.{key}={x}" for key, x in small.items()]
    steps = ["--config.steps=1", "--config.num_groups=1"]
    tasks = Path("tasks.jsonl").read_text()
    Path("held_out.jsonl").write_text(tasks.replace('"prompt": "', '"prompt": "Please. '))
    for name in ("train", "test"):
        Path(f"{name}.jsonl").write_text(json.dumps({"question": f"{name}?", "answer": "xyz"}))
    model = f"--config.model.name={small['model.name']}"
    own = ["train_lm", "--config.tasks.train=tasks.jsonl", "--config.tasks.test=held_out.jsonl"]
    own += ["--workdir=runs/mine", model, "--config.warmup.steps=1", *steps]
    own += ["--config.episodes.max_turn_tokens=12"]
    for command in (questions, counter):
        command += [model, *steps, "--config.episodes.max_turn_tokens=2"]
    commands = [*train, *flags, *steps], view, questions, counter, own, [*student, *flags]
    for command in commands:
        assert main(command) == 0, command

    def keys(run):
        records = json.loads(Path("runs", run, "results.json").read_text())
        return [(x["rule"], x["env"].rpartition("/")[2]) for x in records]

    assert keys("shell") == [(rule, x) for rule in ("imitation", "grpo") for x in FAMILIES]
    assert keys("mine") == [(rule, x) for rule in ("imitation", "grpo") for x in ("tasks", "make")]
    assert keys("questions") == [("start", "tasks"), ("dapo", "tasks")]
    assert keys("counter") == [("start", "episodes"), ("grpo", "episodes")]
    assert keys("student") == [("distillation", x) for x in FAMILIES]


@pytest.mark.slow
def test_a_practitioner_compares_two_rules_on_a_gymnasium_environment():
    short = ["--steps=600", "--config.episodes=2"]
    cuts = {"tune": [*short, "--trials=1", "--test_seeds=2"]}
    cuts["meta_train"] = [f"--config={tiny.__file__}", "--config.meta_steps=1"]
    for command in follow("own_environment.md"):
        assert main([*command, *cuts.get(command[0], ())]) == 0, command
    records = json.loads(Path("runs/shop/results.json").read_text())
    runs = [(rule, seed) for rule in ("minidisco3", "ppo") for seed in (0, 1)]
    assert [(x["rule"], x["seed"]) for x in records] == runs
    assert "Probability of improvement" in Path("runs/shop.html").read_text(encoding="utf-8")
    assert Path("runs/shop/minidisco3.npz").is_file()
    assert disco.load_rule("runs/shop_rule/rule.npz", True).has_seen("shop.py:Shop") == "training"


@pytest.mark.slow
def test_a_user_specialises_the_shipped_rule_and_sees_its_coefficients():
    tune, evaluate, analyze = follow("specialize.md")
    few = ["--steps=2048", "--config.episodes=2", "--seeds=1"]  # With fewer, every pair may tie.
    fixed = ["--space=agent.num_envs=off", "--space=agent.rollout_length=off"]
    assert main([*tune, *few, *fixed, "--trials=5", "--evolve=4", "--test_seeds=0"]) == 0
    assert main([*evaluate, *few]) == main([*analyze, "--steps=1280"]) == 0
    before, after = (
        disco.load_rule(x).params["controller"]
        for x in ("minidisco2", "runs/delayed/minidisco2.npz")
    )
    moved = {name for name in before if (before[name] != after[name]).any()}
    assert moved == {"constants", "age"}
    [found] = read_analyses(Path("runs/delayed_check"))
    ages = [x for snapshot in found.snapshots for x in snapshot.scalars["input/age"]]
    assert ages == pytest.approx(np.tanh((np.arange(5) / 5 - 0.5) / 0.3), abs=1e-5)
    assert "over a lifetime" in Path("runs/delayed_check/analysis.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_researcher_sweeps_is_interrupted_resumes_and_gets_a_figure(monkeypatch):
    sweep, evaluate, report = follow("own_rule.md")
    sweep += ["--config.validation.every=50", "--parallel=1"]
    first = Path("runs/study/seed=0")
    # The points run for longer than they compile, so their programs are optimised.
    environment = os.environ | {"PYTHONPATH": str(ROOT), "XLA_FLAGS": ""}
    command = [sys.executable, "-m", "disco", *sweep]
    with subprocess.Popen(command, env=environment) as running:
        while running.poll() is None and len(read_metrics(first)) < 2:
            time.sleep(0.01)
        running.send_signal(signal.SIGINT)
    assert running.returncode == 128 + signal.SIGINT
    assert not Path("runs/study/seed=2/rule.npz").exists()

    subprocess.run(command, env=environment, check=True)
    assert main([*evaluate, "--seeds=2"]) == main(report) == 0
    with open("runs/figures/metrics.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["step"]) for row in rows] == list(range(101)) * 3
    scores = [float(x) for row in rows if (x := row["validation_score/doors.py:Doors:rooms=3"])]
    assert max(scores[::3]) < 0.1 < 0.7 < min(scores[2::3])  # Before and after each discovery.
    for name in ("discovery_curves", "learning_curves"):
        assert Path(f"runs/figures/{name}.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.slow
def test_a_researcher_tunes_evolves_and_scores_a_loss_of_a_few_lines():
    tune, discover, evaluate = follow("own_loss.md")
    assert len(Path("soft.py").read_text().splitlines()) < 15
    fixed = ["--space=agent.num_envs=off", "--space=agent.rollout_length=off"]
    assert main([*tune, *fixed, "--trials=2", "--steps=1024", "--seeds=1", "--test_seeds=0"]) == 0
    small = ["--config.meta_steps=1", "--config.envs=catch/3x3", "--config.validation.envs=()"]
    small += ["--config.population.size=2", "--config.population.lifetimes=3072"]
    assert main([*discover, *small]) == 0
    assert main([*evaluate, "--steps=1024", "--seeds=1"]) == 0
    evolved = disco.load_rule("runs/soft/rule.npz", allow_import=True)
    assert evolved.agent == disco.load_rule("ppo").agent
    assert evolved.rule.numbers(evolved.params)["penalty"] != 1
    assert "rule/penalty" in read_metrics(Path("runs/soft"))[-1]


def test_a_researcher_changes_the_inputs_the_network_the_objective_and_the_estimator():
    discover, evaluate, _ = follow("change_the_method.md")
    assert "_src" not in Path("method.py").read_text() + Path("estimator.py").read_text()
    small = ["--config.meta_steps=3", "--config.envs=catch/3x3", "--config.validation.envs=()"]
    small += ["--config.population.size=2", "--config.estimator=estimator.py:BetterHalf"]
    assert main([*discover, *small]) == 0
    before, after = (
        disco.load_rule(f"runs/attending/{x}rule.npz", True).params for x in ("untrained_", "")
    )
    assert "trajectory_lstm" not in after
    assert after["embedding"]["w"].shape == (15 + 1 + 2 * 8, 16)
    assert (before["embedding"]["w"][15] != after["embedding"]["w"][15]).any()  # The new input's.
    query = "multi_head_attention/query"
    assert (before[query]["w"] != after[query]["w"]).any()
    assert main([*evaluate, "--steps=256", "--seeds=1"]) == 0
