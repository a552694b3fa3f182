"""Runs past the time limit of a real Slurm, and compares each end with that of a run left alone.

A sweep of a discovery, a sweep of an evaluation, and the sbatch script of docs/long_runs.md each
get two minutes at a time. A fourth job's sweep is interrupted. All four run at once.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kills
import local_slurm
import pytest
import tiny

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
DISCO = [sys.executable, "-m", "disco"]
DISCOVERY = [
    f"--config={tiny.__file__}",
    "--config.rule.kind=slow_on_slurm:SlowOnSlurm",
    "--config.meta_steps=12",
    "--config.population.size=2",
    "--config.validation.envs=catch/3x3",
    "--config.validation.every=100",
    "--config.validation.seeds=1",
    "--config.validation.steps=4800",
    "--writers=none",
]
EVALUATION = ["--env=catch/3x3", "--steps=11200", "--seeds=1", "--allow_import", "--writers=none"]


def batch_script(directory):
    """That of the docs, for one task of our discovery."""
    page = (ROOT / "docs" / "long_runs.md").read_text(encoding="utf-8")
    [script] = re.findall(r"#!/bin/bash\n.*?(?=```)", page, re.DOTALL)
    script = re.sub(r"--nodes=.*", f"--output={directory}/log.txt", script)
    script = script.replace("24:00:00", "2").replace("@300", "@20")
    ours = shlex.join([*DISCO, "meta_train", *DISCOVERY, f"--workdir={directory}"])
    return re.sub(r"(?<=srun ).*", lambda _: ours, script)


def outcome(directory):
    if (results := directory / "results.json").exists():
        return [record | {"seconds": None} for record in json.loads(results.read_text())]
    return kills.outcome(directory)


def log(directory):
    return (directory / "log.txt").read_text() if (directory / "log.txt").exists() else ""


def run_jobs(folder, environment, stack):
    """Each job has a directory in `folder`, as have the two runs without Slurm."""

    def start(*arguments):
        process = subprocess.Popen([*DISCO, *arguments], cwd=ROOT, env=environment)
        stack.callback(stack.enter_context(process).terminate)
        return process

    def sweep(name, flags, limit="00:02:00"):
        where = f"--slurm=time={limit}", f"--workdir={folder / name}"
        return start("sweep", *flags, "--sweep=seed=0", *where)

    evaluation = [f"--rule={folder}/meta_train/rule.npz", *EVALUATION]
    for name, flags in {"meta_train": DISCOVERY, "evaluate": evaluation}.items():
        assert start(name, *flags, f"--workdir={folder / name}").wait() == 0
    sweeps = [sweep("discovery", DISCOVERY), sweep("evaluation", evaluation)]
    (folder / "script").mkdir()
    script = batch_script(folder / "script")
    subprocess.run(["sbatch"], input=script.encode(), cwd=ROOT, env=environment, check=True)

    interrupted = sweep("interrupted", evaluation, "10")
    point = folder / "interrupted" / "seed=0"
    while not re.search(r"Evaluating +[1-9]", log(point)) and interrupted.poll() is None:
        time.sleep(1)
    interrupted.send_signal(signal.SIGINT)
    interrupted.wait()
    assert [process.wait() for process in sweeps] == [0, 0]
    while subprocess.check_output(["squeue", "--noheader"], env=environment):
        time.sleep(2)


def test_requeued_jobs_end_as_runs_left_alone_do_and_an_interrupted_one_saves():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="disco-slurm-")))
        environment = stack.enter_context(local_slurm.running(folder, cpus=4))
        environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
        run_jobs(folder, environment, stack)

        assert list(folder.glob("interrupted/seed=0/lifetimes/*.npz"))
        alone = {
            "discovery/seed=0": "meta_train",
            "evaluation/seed=0": "evaluate",
            "script": "meta_train",
        }
        for name, reference in alone.items():
            assert "Stopped." in log(folder / name)
            assert outcome(folder / name) == outcome(folder / reference), log(folder / name)
