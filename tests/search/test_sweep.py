"""Sweeps: their points, their processes, and their ranking."""

import json
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
import tiny
from local_slurm import FAKE_SLURM

from disco import InputError
from disco.__main__ import main
from disco._src.runs.checkpoints import latest_step
from disco._src.search.sweeps import launchers
from disco._src.search.sweeps import points as grids
from disco._src.search.sweeps.sweep_file import PointStatus, read_sweep
from disco._src.search.sweeps.table import sweep_table
from experiments import report, sweep

pytestmark = pytest.mark.usefixtures("shared_runs")
ROOT = Path(__file__).parents[2]
TINY = f"--config={tiny.__file__}"


def make_points(axes, samples=None, seed=0):
    return grids.make_points(grids.parse_axes(axes), samples, seed)


def test_a_grid_has_every_combination_and_values_may_be_tuples():
    points = make_points(["seed=0,1", "config.agent.network.torso=(64,), (64, 32),()"])
    assert [tuple(point.values.values()) for point in points] == [
        (seed, torso) for seed in "01" for torso in ("(64,)", "(64, 32)", "()")
    ]
    assert list(points[0].values) == ["seed", "agent.network.torso"]


def test_an_environments_options_stay_with_it():
    points = make_points(["env=catch:rows=3,columns=4,catch/8x8"])
    assert [point.values["env"] for point in points] == ["catch:rows=3,columns=4", "catch/8x8"]


def test_names_are_safe_distinct_and_the_same_however_the_point_is_written():
    awkward = ["a/b", "a_b", "../..", "a b", "é", "x" * 300, "x" * 301]
    names = [point.name for point in make_points(["rule=" + ",".join(awkward)])]
    assert len(set(names)) == len(awkward)
    assert all(Path(name).name == name and name.isascii() and len(name) < 120 for name in names)
    [a], [b] = make_points(["rate=1e-3,0.001", "seed=1"]), make_points(["seed=1", "rate=0.001"])
    assert a.name == b.name == "rate=0.001,seed=1"


def test_a_random_search_covers_its_ranges_and_can_grow():
    axes = ["a=loguniform(1e-4,1)", "b=uniform(2,4)", "c=x,y"]
    points = make_points(axes, samples=1000)
    a, b = np.array([[point.values[key] for key in "ab"] for point in points], float).T
    np.testing.assert_allclose(np.quantile(np.log10(a), [0, 0.5, 1]), [-4, -2, 0], atol=0.2)
    np.testing.assert_allclose(np.quantile(b, [0, 0.5, 1]), [2, 3, 4], atol=0.1)
    assert abs(np.corrcoef(np.log(a), b)[0, 1]) < 0.1
    assert {point.values["c"] for point in points} == {"x", "y"}
    assert make_points(axes, samples=5) == points[:5] != make_points(axes, samples=5, seed=1)


@pytest.mark.parametrize(
    "axes", [["a=loguniform(1e-4,1)", "b=uniform(-2, 4)"], ["a=log:1e-4..1", "b=-2..4"]]
)
def test_either_spelling_of_a_range_draws_the_points_that_name_stored_sweeps(axes):
    for i, point in enumerate(make_points(axes, samples=200, seed=3)):
        a, b = (np.random.default_rng([3, i, zlib.crc32(key)]) for key in (b"a", b"b"))
        drawn = {"a": np.exp(a.uniform(np.log(1e-4), 0)), "b": b.uniform(-2, 4)}
        assert point.values == {key: f"{x:.4g}" for key, x in drawn.items()}


def test_a_logit_draw_keeps_its_distance_from_one_and_a_path_is_no_range():
    points = make_points(["a=logit:0.99999..0.9999999"], samples=20)
    assert len(points) == 20 and all(0.99999 <= float(x.values["a"]) < 1 for x in points)
    for path in ("../../rule.npz", "1/../2", "a..b"):
        assert make_points([f"rule={path}"])[0].values == {"rule": path}
    assert len(make_points(["a=uniform(0,1),uniform(1,2)"])) == 2


@pytest.mark.parametrize(
    ("axes", "samples", "message"),
    [
        (["seed"], None, "takes KEY=VALUE,VALUE"),
        (["seed=0", "seed=1"], None, "names seed twice"),
        (["a=uniform(0,1)"], None, "pass --samples"),
        (["a=loguniform(0,1)"], 3, "lies above 0"),
        (["a=uniform(2,1)"], 3, "the lower end must come first"),
        (["a=uniform(1)"], 3, "finite numbers"),
        (["a=0..1"], None, "pass --samples"),
        ([f"{key}=0,1,2,3,4,5,6,7,8,9" for key in "abcdefghi"], None, "the limit is 10,000"),
    ],
)
def test_a_wrong_sweep_is_explained(axes, samples, message):
    with pytest.raises(InputError, match=message):
        make_points(axes, samples)


def test_the_ranking_does_not_let_one_environments_scale_decide():
    scores = {"big": (500, 0.1, 0.1), "steady": (20, 0.9, 0.9), "broken": (None, None, None)}
    points = [PointStatus(name="x", values={"k": "failure"}, status="failed", error="why")] + [
        PointStatus(
            name=k, values={"k": k}, status="finished", scores=dict(zip("abc", v, strict=True))
        )
        for k, v in scores.items()
    ]
    lines = sweep_table(points).splitlines()
    assert [line.split()[:2] for line in lines[2:6]] == [
        ["1", "steady"],
        ["2", "big"],
        ["3", "broken"],
        ["failure", "failed"],
    ]
    assert lines[-1] == "x failed: why"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sweep=sead=0,1"], "unknown config key 'sead'; did you mean 'seed'?"),
        (["--sweep=seed=0,1", "--config.seed=3"], "seed is both swept and set"),
        (["--sweep=seed=0", "--slurm=partion=gpu"], "did you mean 'partition'?"),
        (["--sweep=seed=0", "--slurm="], "needs Slurm's sbatch"),
        ([], "--sweep is required"),
    ],
)
def test_a_mistake_that_every_point_shares_starts_nothing(
    tmp_path, monkeypatch, capsys, flags, message
):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sweep.main([TINY, f"--workdir={tmp_path / 'sweep'}", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_bad_points_stop_nothing_and_a_second_sweep_does_only_what_is_missing(tmp_path, capsys):
    # This environment passes every check, and then fails in its own process while a file exists.
    (tmp_path / "trap").touch()
    (tmp_path / "flaky.py").write_text(
        "import os\n"
        "from disco._src.envs.catch import Catch\n"
        "def Flaky():\n"
        f"    if os.getpid() != {os.getpid()} and os.path.exists({str(tmp_path / 'trap')!r}):\n"
        "        raise RuntimeError('the trap')\n"
        "    return Catch(3, 3)\n"
    )
    directory = tmp_path / "sweep"
    envs = f"--sweep=env=catsh,catch/3x3,{tmp_path / 'flaky.py'}:Flaky"
    flags = ["--rule=actor_critic", "--steps=3000", "--seeds=2", envs, f"--workdir={directory}"]
    assert sweep.main(flags) == 1
    out, err = capsys.readouterr()
    assert err.index("env=catsh will not run: unknown environment") < err.index("2 of 3 points")
    assert "RuntimeError: the trap" in out
    misspelt, good, flaky = read_sweep(directory)
    assert [p.status for p in (misspelt, good, flaky)] == ["failed", "finished", "failed"]
    records = json.loads((directory / good.name / "results.json").read_text())
    assert good.scores == {"catch/3x3": np.mean([r["normalized_score"] for r in records])}
    assert report.main([str(directory), f"--output={tmp_path / 'report.html'}"]) == 0
    assert "the trap" in (tmp_path / "report.html").read_text()

    (tmp_path / "trap").unlink()
    log = (directory / good.name / "log.txt").read_text()
    assert sweep.main(flags) == 1
    assert "1 of 3 points to run" in capsys.readouterr().err
    assert [p.status for p in read_sweep(directory)] == ["failed", "finished", "finished"]
    assert (directory / good.name / "log.txt").read_text() == log


def test_overwrite_clears_once_and_each_swept_seed_runs_alone(tmp_path, monkeypatch):
    (tmp_path / "seed=0").mkdir()
    (tmp_path / "seed=0" / "results.json").write_text("stale")
    started = []
    monkeypatch.setattr(
        launchers, "run_locally", lambda jobs, _: (started.append(j) or j for j in jobs)
    )
    flags = ["--rule=actor_critic", "--env=catch", "--sweep=seed=0,1", f"--workdir={tmp_path}"]
    assert sweep.main([*flags, "--overwrite"]) == 1  # Nothing really ran.
    assert not (tmp_path / "seed=0" / "results.json").exists()
    assert [("--overwrite" in j.arguments, "--seeds=1" in j.arguments) for j in started] == [
        (False, True)
    ] * 2


@pytest.mark.slow
def test_sigterm_lets_the_running_points_save(tmp_path):
    command = [sys.executable, "-m", "experiments.sweep", TINY, "--config.meta_steps=1e6"]
    command += ["--sweep=seed=0,1", "--parallel=1", f"--workdir={tmp_path}"]
    with subprocess.Popen(command, cwd=ROOT) as process:
        while latest_step(tmp_path / "seed=0") is None and process.poll() is None:
            time.sleep(0.1)
        process.terminate()
    assert process.returncode == 143
    assert "Saved at meta-step" in (tmp_path / "seed=0" / "log.txt").read_text()
    assert [point.status for point in read_sweep(tmp_path)] == ["unfinished"] * 2
    assert not (tmp_path / "seed=1").exists()


@pytest.mark.slow
def test_a_sweep_of_discoveries_runs_through_slurms_commands(tmp_path, monkeypatch, capsys):
    for name, script in FAKE_SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    flags = [TINY, "--config.validation.envs=catch/3x3", "--sweep=seed=0,1", "--parallel=2"]
    assert sweep.main([*flags, "--slurm=partition=gpu,time=5", f"--workdir={tmp_path / 's'}"]) == 0

    submitted = (tmp_path / "submitted").read_text()
    assert all(f"#SBATCH --{x}\n" in submitted for x in ("partition=gpu", "time=5", "array=0-1%2"))
    for seed, point in enumerate(read_sweep(tmp_path / "s")):
        directory = tmp_path / "s" / f"seed={seed}"
        assert json.loads((directory / "config.json").read_text())["seed"] == seed
        last = json.loads((directory / "metrics.jsonl").read_text().splitlines()[-1])
        assert point.scores == {"catch/3x3": last["validation_score/catch/3x3"]}
    assert capsys.readouterr().out.startswith("rank")


@pytest.mark.slow
def test_ten_thousand_points_start_after_a_few_checks(tmp_path):
    """Each check makes the environment, and so does the first point, which stops the sweep."""
    (tmp_path / "counted.py").write_text(
        "import os, disco\n"
        "def make():\n"
        "    if 'sweep' not in os.sys.argv:\n"
        "        os.kill(os.getppid(), 15)\n"
        "    elif open('checks', 'a').write('x') and os.path.getsize('checks') > 8:\n"
        "        os._exit(3)\n"
        "    return disco.make_env('catch/3x3')\n"
    )
    hundred = ",".join(map(str, range(1, 101)))
    command = [sys.executable, "-m", "disco", "sweep", "--rule=actor_critic", "--parallel=1"]
    command += ["--env=counted.py:make", f"--sweep=seed={hundred}", f"--sweep=episodes={hundred}"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([*command, "--workdir=w"], cwd=tmp_path, env=environment)
    assert done.returncode == 143
    assert len(read_sweep(tmp_path / "w")) == 10_000
    assert [path.parent.name for path in tmp_path.glob("w/*/log.txt")] == ["episodes=1,seed=1"]


def test_a_large_sweep_skips_finished_points_and_refuses_a_shared_mistake(
    tmp_path, monkeypatch, capsys
):
    started = []

    def run_here(jobs, parallel):
        for job in jobs:
            started.append(job.directory.name)
            main(job.arguments)
            yield job

    monkeypatch.setattr(launchers, "run_locally", run_here)
    monkeypatch.setattr("disco._src.search.sweeps.sweep._CHECKED_IN_FULL", 1)
    flags = ["--rule=actor_critic", "--env=catch/3x3", "--steps=0", f"--workdir={tmp_path}"]
    assert sweep.main([*flags, "--sweep=sead=0,1,2"]) == 2
    assert sweep.main([*flags, "--sweep=seed=0,1"]) == 0
    assert sweep.main([*flags, "--sweep=seed=0,1,2"]) == 0
    assert started == ["seed=0", "seed=1", "seed=2"]
    assert [point.status for point in read_sweep(tmp_path)] == ["finished"] * 3
