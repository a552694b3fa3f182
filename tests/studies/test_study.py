"""Studies: discoveries with several seeds, their held-out scores, and how they resume."""

import csv
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import documented
import numpy as np
import pytest
import tiny
from local_slurm import FAKE_SLURM

import disco
from disco.__main__ import main
from disco._src.evaluation.results import read_results
from disco._src.meta.run.config import load_discovery_config
from disco._src.report.pooling import pool
from disco._src.report.runs import find_runs
from disco._src.runs.checkpoints import latest_step
from disco._src.search.sweeps import calls, launchers
from disco._src.search.sweeps.calls import Plan
from disco._src.search.sweeps.points import parse_axes
from disco._src.search.sweeps.study_file import read_study
from disco._src.studies.design import make_design

pytestmark = pytest.mark.usefixtures("shared_runs")
ROOT = Path(__file__).parents[2]
CONFIG = tiny.get_config() | {"meta_steps": 2, "population": {"size": 2, "lifetimes": 128}}
TINY = [f"--config={tiny.__file__}", "--config.population.size=2", "--writers=none"]
TEST_ENV = "generated/test/bandit"
TEST = [f"--test_env={TEST_ENV}", "--test_steps=64", "--test_seeds=1"]
HELD_OUT = Path("w/held_out")
SUITE = 'steps = 64\nseeds = 3\ntrain = ["catch/3x3"]\ntest = ["catch/4x3"]\n'


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.toml").write_text(SUITE)


@pytest.fixture
def started(monkeypatch):
    """The jobs' directories. Each runs from its command line, but in this process."""
    names = []

    def run_here(jobs, slots):
        for job in jobs:
            names.append(job.directory.name)
            main(job.arguments)
            yield job

    monkeypatch.setattr(launchers, "run_locally", run_here)
    monkeypatch.setattr(launchers, "_find_devices", lambda: ("cpu", 1))
    return names


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("disco._src.studies.sweep.report", lambda *_: None)
    monkeypatch.setattr("disco._src.evaluation.summary.plots.save_curves", lambda *_: None)


def design(axes, overrides=None, samples=None, discoveries=None):
    plan = Plan(CONFIG, overrides or {})
    return make_design(plan, parse_axes(axes), samples, 0, discoveries, TEST_ENV).points


@pytest.mark.slow
def test_the_guides_command_gives_the_figure(started, capsys):
    text = (ROOT / "docs" / "guides" / "study.md").read_text(encoding="utf-8")
    [command] = documented.commands(text)
    sizes = ",".join(f"catch/{rows}x2" for rows in range(2, 10))
    command = [x for x in command if not x.startswith("--config.envs=")]
    command = [x.replace("graded/test", "graded/test/maze") for x in command]
    small = [f"--config={tiny.__file__}", "--config.meta_steps=1", f"--config.envs={sizes}"]
    assert main([*command, *small, "--test_steps=64", "--test_seeds=1", "--writers=none"]) == 0

    assert len(started) == 4 * 3 + 1
    for count in (1, 2, 4, 8):
        for seed in range(3):
            rule = disco.load_rule(
                f"runs/envs/num_training_envs={count},seed={seed}/rule.npz", True
            )
            assert rule.provenance["training_envs"] == sizes.split(",")[:count]
            assert rule.provenance["seed"] == seed
    rows = list(
        csv.DictReader(Path("runs/envs/figures/held_out_score.csv").read_text().split("\n"))
    )
    labels = [f"num_training_envs={count}" for count in (1, 2, 4, 8)]
    assert [(x["method"], x["discoveries"]) for x in rows] == [
        *((label, "3") for label in labels),
        ("ppo", ""),
    ]
    assert all(float(x["low"]) < float(x["score"]) < float(x["high"]) for x in rows)
    assert Path("runs/envs/figures/held_out_score.pdf").read_bytes().startswith(b"%PDF")
    assert "<h2>Held-out score</h2>" in Path("runs/envs/report.html").read_text("utf-8")
    assert "Clear differences:" in capsys.readouterr().out


@pytest.mark.slow
def test_a_study_grows_and_does_only_what_is_missing(started, no_report):
    def study(*flags, workdir="w"):
        started.clear()
        suite = "--config.envs=mine.toml", "--test_env=mine.toml", "--test_seeds=1"
        assert main(["sweep", *TINY, *suite, *flags, f"--workdir={workdir}"]) == 0
        return started.copy(), read_results(Path(workdir, "held_out"))

    ran, first = study("--sweep=meta_steps=1", "--seeds=2")
    assert ran == ["meta_steps=1,seed=0", "meta_steps=1,seed=1", "held_out"]
    grown = "--sweep=meta_steps=1,2", "--seeds=2", "--baseline=actor_critic"
    ran, second = study(*grown)
    assert ran == ["meta_steps=2,seed=0", "meta_steps=2,seed=1", "held_out"]
    assert (second[:2], len(second)) == (first, 5)

    Path("w").rename("moved")
    assert study(*grown, workdir="moved") == ([], second)
    ran, third = study("--sweep=meta_steps=1", "--seeds=3", workdir="moved")
    assert (ran, third[:5]) == (["meta_steps=1,seed=2", "held_out"], second)
    [remark] = pool(find_runs([Path("moved")])).remarks
    assert remark.startswith("3 of the records in held_out are left out")


@pytest.mark.slow
def test_python_scores_each_rule_as_evaluate_does_and_again_once_it_has_changed(no_report):
    options = {"baselines": "actor_critic", "seeds": 2, "workdir": "w", "writers": "none"}
    for steps in (1, 2):
        config = CONFIG | {"envs": "mine.toml", "rule": tiny.Reinforce, "meta_steps": steps}
        result = disco.sweep(config, **options)
    rules = {f"seed={x}": f"w/seed={x}/rule.npz" for x in range(2)}
    alone = disco.evaluate(rules, "mine.toml", allow_import=True, writers="none")
    fields = "rule", "env", "seed", "rule_digest", "score"
    ours = [[x[key] for key in fields] for x in result.records if x["method"] == "discovered"]
    assert ours == [[x[key] for key in fields] for x in alone.records]
    iqms = [iqm.value for iqm in alone.iqm().values()]
    assert result.iqm()["discovered"].value == pytest.approx(np.mean(iqms))
    assert len(result.differences()) == len(result.figure().axes) == 1

    # The rules' files say that they differ only in their seed, wherever they are evaluated.
    origins = [x["discovery"] for x in alone.records[::3]]
    assert origins == [{"recipe": origins[0]["recipe"], "seeds": [x]} for x in range(2)]
    untrained = disco.load_rule("w/seed=0/untrained_rule.npz", True)
    assert untrained.provenance["recipe_digest"] != origins[0]["recipe"]


def test_a_condition_that_cannot_run_is_named_before_any_other_starts(monkeypatch, capsys):
    def interrupted(jobs, slots):
        raise KeyboardInterrupt

    monkeypatch.setattr(launchers, "run_locally", interrupted)
    monkeypatch.setattr(launchers, "_find_devices", lambda: ("cpu", 1))
    envs = "--config.envs=catch/2x2,catch/3x2,catch/4x2"
    main(["sweep", *TINY, *TEST, envs, "--sweep=num_training_envs=1,3", "--seeds=9", "--workdir=w"])
    assert "num_training_envs=3,seed=0 will not run: a population of 2" in capsys.readouterr().err


@pytest.mark.slow
def test_a_failed_discovery_is_shown_and_tried_again(monkeypatch):
    def fails_once(run, directory, **options):
        if run.config.seed == 1 and not Path("failed").exists():
            Path("failed").touch()
            raise RuntimeError("the node went down")
        complete(run, directory, **options)

    complete = calls.run_discovery
    monkeypatch.setattr(calls, "run_discovery", fails_once)
    config = CONFIG | {"envs": "mine.toml"}
    axes = {"meta_steps": [2, -1]}
    options = {"test_envs": "mine.toml", "seeds": 2, "writers": "none"}
    result = disco.sweep(config, axes, workdir="w", **options)
    assert [x.status for x in result.points] == ["finished", "failed", "failed", "failed"]
    assert np.isnan(result.iqm()["meta_steps=2"].low)
    for text in (repr(result), Path("w/report.html").read_text("utf-8")):
        assert "3 of 4 discoveries failed" in text
        assert "meta_steps=2,seed=1 failed: RuntimeError: the node went down" in text
        assert "One discovery cannot show how discoveries vary" in text
    marks = [x for x in result.figure().axes[0].lines if x.get_label() == "failed discovery"]
    assert [mark.get_xdata()[0] for mark in marks] == [0, 0, 1]

    monkeypatch.setattr("disco._src.studies.sweep.report", lambda *_: None)
    result = disco.sweep(config, {"meta_steps": [2]}, workdir="w", **options)
    assert not result.has_failures
    assert np.isfinite(result.iqm()["meta_steps=2"].low)


@pytest.mark.slow
def test_a_study_that_is_stopped_in_each_stage_ends_as_one_left_alone(no_report):
    """The signal comes in a discovery, and the scoring's own process is killed."""
    flags = [*TINY, "--config.envs=mine.toml", "--config.meta_steps=150", "--seeds=1"]
    flags += ["--test_env=mine.toml", "--test_steps=200000", "--checkpoint_seconds=0"]
    command = [sys.executable, "-m", "disco", "sweep", *flags, "--workdir=w"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=environment) as process:
        while not latest_step(Path("w/seed=0")) and process.poll() is None:
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == 143
    assert [x.status for x in read_study(HELD_OUT).points] == ["unfinished"]

    with pytest.MonkeyPatch.context() as patch:
        start = launchers.Job.start

        def start_and_kill(job, environment):
            process = start(job, environment)
            while job.directory == HELD_OUT and process.poll() is None:
                if any(HELD_OUT.glob("lifetimes/*.npz")):
                    process.send_signal(signal.SIGKILL)
                time.sleep(0.01)
            return process

        patch.setattr(launchers.Job, "start", start_and_kill)
        assert main(["sweep", *flags, "--workdir=w"]) == 1
    assert "Resuming from meta-step" in Path("w/seed=0/log.txt").read_text()
    assert read_study(HELD_OUT).error

    config = tiny.get_config() | {"envs": "mine.toml", "meta_steps": 150}
    options = {"test_envs": "mine.toml", "test_steps": 200_000, "seeds": 1, "writers": "none"}
    options["overrides"] = {"population.size": 2}
    resumed = disco.sweep(config, workdir="w", **options)
    alone = disco.sweep(config, **options)
    assert not resumed.has_failures
    assert len(alone.records) == 3
    for field in ("rule_digest", "curve_returns", "score"):
        assert [x[field] for x in resumed.records] == [x[field] for x in alone.records]


@pytest.mark.slow
def test_both_stages_run_through_slurms_commands(tmp_path, monkeypatch, no_report):
    for name, script in FAKE_SLURM.items():
        Path(name).write_text(f"#!/bin/bash\n{script}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    config = CONFIG | {"envs": "mine.toml"}
    options = {"test_envs": "mine.toml", "seeds": 1, "writers": "none"}
    result = disco.sweep(config, slurm="time=5", workdir="w", **options)
    assert [(x["rule"], x["env"]) for x in result.records] == [("seed=0", "catch/4x3")] * 3
    assert "Saved w/held_out/results.json" in (HELD_OUT / "log.txt").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--test_env=catch/3x3"], "catch/3x3 is not held out: a condition uses it for discovery;"),
        (["--test_env=gymnax/Catch-bsuite"], "for discovery, as catch/3x3; .* suite file"),
        (["--test_env=bsuite"], "Catch-bsuite is not held out"),
        (
            ["--test_env=graded/train", "--sweep=envs=catch,graded/train/maze"],
            "graded/train is not held out",
        ),
        (
            ["--test_env=graded/validation", "--config.validation.envs=graded/validation"],
            "uses it for validation",
        ),
        (
            [
                "--test_env=graded/train",
                "--config.earlier_stage={'meta_steps':1,'envs':'graded/train'}",
            ],
            "graded/train is not held out",
        ),
        (
            ["--config=smoke", "--config.init_rule=minidisco2", "--test_env=graded/train"],
            "init_rule was discovered on it",
        ),
        (["--test_env=mine.toml", "--config.envs=catch/4x3"], "in the test split of mine.toml"),
        (["--baseline=ppo"], "give --test_env, or discover on a suite file"),
        (["--baseline=pop", *TEST], "unknown rule 'pop'"),
        (["--test_env=catsh"], "unknown environment 'catsh'"),
        (["--rule=ppo", *TEST], "give a rule to compare with as --baseline"),
        (["--steps=5", *TEST], "--steps is for a sweep of evaluations.* --test_steps"),
        (["--sweep=seed=0,1", "--seeds=2", *TEST], "both swept and set"),
        (["--sweep=seed=0..9", "--samples=2", *TEST], "so list them"),
        (["--sweep=seed=0,1", "--config.averaging.seeds=2", *TEST], "would share discoveries"),
        (["--sweep=num_training_envs=2", *TEST], "num_training_envs is 2, and envs names only 1"),
        (["--seeds=1000", *TEST], "its report's limit is 999"),
        (["--sweep=seed=0", "--test_seeds=2"], "are for a study"),
    ],
)
def test_a_wrong_study_starts_nothing(flags, message, capsys):
    assert main(["sweep", *TINY, *flags, "--workdir=w"]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not Path("w").exists()


def test_python_refuses_a_renamed_training_environment_and_objects_for_processes():
    with pytest.raises(disco.InputError, match="new is not held out"):
        disco.sweep(CONFIG, test_envs={"new": "catch/3x3"})
    with pytest.raises(disco.InputError, match="cannot be given <class"):
        disco.sweep(CONFIG | {"rule": tiny.Reinforce}, {"seed": [0]}, parallel=1)
    with pytest.raises(disco.InputError, match="needs a list of values for seed"):
        disco.sweep(CONFIG, {"seed": 3})


def test_a_fork_has_not_held_out_what_its_source_trained_on():
    disco.discover(CONFIG, "source", writers="none")
    overrides = {"fork": "source", "envs": "generated/train/bandit"}
    with pytest.raises(disco.InputError, match="the run that it forks was discovered on it"):
        disco.sweep(CONFIG, test_envs="catch/3x3", overrides=overrides)


def test_every_condition_has_the_same_seeds_also_in_a_random_search():
    points = design({"agent.learning_rate": "log:1e-3..1"}, samples=4)
    rates = [point.values["agent.learning_rate"] for point in points]
    assert [point.values["seed"] for point in points] == [*"000011112222"]
    assert rates == rates[:4] * 3
    assert len(set(rates)) == 4
    assert design({"seed": np.arange(3), "meta_steps": [5]}) == design(["meta_steps=5"])


def test_means_of_discoveries_share_no_seed():
    points = design({}, {"averaging.seeds": 4, "seed": 1}, discoveries=3)
    assert [point.name for point in points] == ["seed=1", "seed=5", "seed=9"]


def test_fewer_training_environments_keep_the_population_and_their_own_lifetimes():
    population = {"size": 8, "env_lifetimes": (10, 20, 30)}
    config = CONFIG | {"envs": "catch/3x3,catch/4x4,catch/5x5", "population": population}
    loaded = load_discovery_config(config, {"num_training_envs": 2})
    again = load_discovery_config(loaded.config.model_dump())
    for found in (loaded, again):
        assert list(found.envs) == ["catch/3x3", "catch/4x4"]
        assert (found.config.population.size, found.config.population.env_lifetimes) == (
            8,
            (10, 20),
        )
