"""`--profile` writes a trace whose operations are named by their scopes."""

import gzip
import json

import pytest
import tiny

from experiments import evaluate, meta_train

pytestmark = pytest.mark.usefixtures("shared_runs")


def read_profile(directory):
    """The scopes of the timed operations, and the names of the processes."""
    trace = json.loads(gzip.decompress((directory / "profile.json.gz").read_bytes()))
    assert trace["otherData"] == {"format_version": 1}
    events = trace["traceEvents"]
    timed = [e for e in events if e["ph"] == "X" and "origin" in e.get("args", {})]
    processes = [e["args"]["name"] for e in events if e["name"] == "process_name"]
    return {event["name"].partition(":")[0] for event in timed}, processes


def test_a_discovery_is_profiled_by_scope(tmp_path):
    flags = [f"--config={tiny.__file__}", f"--workdir={tmp_path}"]
    assert meta_train.main([*flags, "--profile"]) == 0
    scopes, _ = read_profile(tmp_path)
    assert {"act", "update/gradient", "update/optimizer", "critic", "meta_optimizer"} <= scopes
    assert any(scope.startswith("update_backward") for scope in scopes)

    assert meta_train.main([*flags, "--overwrite"]) == 0
    assert not (tmp_path / "profile.json.gz").exists()


def test_each_match_of_an_evaluation_is_profiled(tmp_path):
    flags = ["--rule=actor_critic", "--env=catch/3x3", "--steps=1", "--seeds=1", "--profile"]
    assert evaluate.main([*flags, f"--workdir={tmp_path}"]) == 0
    scopes, processes = read_profile(tmp_path)
    assert {"act", "update/rule"} <= scopes
    assert all(name.startswith("actor_critic on catch/3x3 ") for name in processes)
    assert processes
