"""A library call leaves its process as it found it. A fresh process takes the snapshots."""

import importlib.util
import json
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

import jax
import pytest

from disco._src.runtime import host
from disco._src.runtime.threads import num_cores

TESTS = Path(__file__).parents[1]
TELEMETRY = ("MLFLOW_DISABLE_TELEMETRY", "WANDB_ERROR_REPORTING", "HF_HUB_DISABLE_TELEMETRY")
# Each statement runs in turn, and what it changed is printed with what it left in `found`.
PROGRAM = """
import json, os, sys
import jax
from host_snapshot import changes, snapshot
report = []
for statement in sys.argv[1:]:
    before, found = snapshot(), None
    exec(statement)
    report.append([changes(before), found])
print(json.dumps(report))
"""
IMPORT = "import disco, tiny"
EVALUATE = """
class Spy:
    def write_scalars(self, step, scalars):
        global during
        during = [jax.config.jax_compilation_cache_dir, *map(os.environ.get, %r)]
result = disco.evaluate("actor_critic", "catch/3x3", steps=512, seeds=1, writers=[Spy()])
found = {"during": during, "score": result.records[0]["score"]}
""" % (TELEMETRY,)  # noqa: UP031 (the text has braces)


def run(*statements):
    ours = ("JAX_", "XLA_", "MALLOC_", "OPENBLAS_", "PYGAME_", *TELEMETRY)
    plain = {name: x for name, x in os.environ.items() if not name.startswith(ours)}
    plain["PYTHONPATH"] = os.pathsep.join(map(str, (TESTS.parent, TESTS)))
    plain["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # It compiles sooner.
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, *statements], env=plain)
    return json.loads(printed.splitlines()[-1])


def test_importing_and_evaluating_change_nothing_but_borrow_the_cache(tmp_path):
    imported, evaluated, devices = run(IMPORT, EVALUATE, "found = jax.device_count()")
    assert (imported[0], evaluated[0], devices[1]) == ({}, {}, 1)
    assert evaluated[1]["during"] == [str(tmp_path / "cache" / "jax"), "true", "false", "1"]


@pytest.mark.slow
def test_no_whole_run_changes_its_host_even_if_it_fails():
    calls = [
        "disco.discover(tiny.get_config(), overrides={'meta_steps': 1})",
        "disco.tune('actor_critic', 'catch/3x3', trials=2, steps=512, seeds=1, test_seeds=1)",
        "disco.evaluate('actor_critic', 'gymnasium/CartPole-v1', steps=512, seeds=1).figure()",
        "try: disco.train_lm('shell', overrides={'model.name': '/nowhere'})\n"
        "except disco.InputError: pass",
    ]
    assert [changed for changed, _ in run(IMPORT, *calls)] == [{}] * 5


@pytest.mark.slow
def test_the_trackers_change_nothing(tmp_path, monkeypatch):
    for name in ("mlflow", "wandb"):
        if not importlib.util.find_spec(name):
            pytest.skip(f"needs {name}")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    monkeypatch.chdir(tmp_path)
    quiet = f"os.environ.update({TELEMETRY[0]}='true', {TELEMETRY[1]}='false')"  # Whatever fails.
    call = "disco.evaluate('actor_critic', 'catch/3x3', steps=512, seeds=1, writers='wandb,mlflow')"
    assert [changed for changed, _ in run(quiet, IMPORT, call, call)[1:]] == [{}] * 3


@pytest.mark.slow
def test_a_prepared_process_has_every_core_and_the_same_score():
    _, plain = run(IMPORT, EVALUATE)
    _, _, prepared, devices = run(
        IMPORT, "disco.prepare_process()", EVALUATE, "found = jax.device_count()"
    )
    assert devices[1] == num_cores()
    assert prepared == plain


def test_of_overlapping_calls_the_last_to_end_puts_the_settings_back(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "_holders", 0)  # The tests' own process is prepared.
    monkeypatch.setattr(host, "_undo", type(host._undo)())
    monkeypatch.delenv(TELEMETRY[0], raising=False)
    before = logging.getLogger("asyncio").level, sys.unraisablehook, dict(jax.config.values)
    first, second = host.borrowed(tmp_path), host.borrowed(tmp_path)
    first.__enter__()
    thread = threading.Thread(target=second.__enter__)
    thread.start()
    thread.join()
    first.__exit__(None, None, None)
    assert os.environ[TELEMETRY[0]] == "true"
    second.__exit__(None, None, None)
    assert TELEMETRY[0] not in os.environ
    assert (logging.getLogger("asyncio").level, sys.unraisablehook, jax.config.values) == before
