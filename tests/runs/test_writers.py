"""Each writer's own client reads back what a run wrote. Nothing leaves this machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import disco
from disco._src.runs.metrics_log import read_metrics
from disco._src.runs.run_record import record_start
from disco._src.runs.writers import open_writers
from experiments import evaluate, meta_train

# The clients' own deprecations are no concern of ours.
pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("shared_runs"),
]
AWKWARD = "a: b=(1,2)/../c"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())


def train(directory, writers, meta_steps):
    flags = [f"--config={tiny.__file__}", f"--config.meta_steps={meta_steps}"]
    assert meta_train.main([*flags, f"--workdir={directory}", f"--writers={writers}"]) == 0
    return {row["step"]: row["meta_loss"] for row in read_metrics(directory)[1:]}


def wandb_history(path):
    """An offline run's log is LevelDB's format: after 7 bytes, records with 7-byte headers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at = path.read_bytes(), 7
    assert len(content) < 2**15  # Or records would be cut at the ends of blocks.
    while at < len(content):
        end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
        items, at = Record.FromString(content[at + 7 : end]).history.item, end
        yield {x.key or x.nested_key[0]: json.loads(x.value_json) for x in items}


def test_the_trackers_get_a_resumed_discovery_as_one_run(tmp_path):
    mlflow, wandb = pytest.importorskip("mlflow"), pytest.importorskip("wandb")
    try:
        train(tmp_path / "w", "wandb,mlflow", 2)
        losses = train(tmp_path / "w", "wandb,mlflow", 3)
    finally:
        wandb.teardown()
    assert not (tmp_path / "w/tensorboard").exists()

    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("disco").experiment_id])
    assert (run.info.status, run.data.params["agent.num_envs"]) == ("FINISHED", "4")
    history = client.get_metric_history(run.info.run_id, "meta_loss")
    assert [(x.step, x.value) for x in history] == list(losses.items())

    logs = sorted(tmp_path.glob("w/wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in logs}) == 1  # The run's id.
    rows = [row for path in logs for row in wandb_history(path) if "meta_loss" in row]
    assert [(row["step"], row["meta_loss"]) for row in rows] == list(losses.items())


@pytest.mark.slow
def test_an_evaluations_curves_reach_tensorboard_and_mlflow_under_any_name(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    monkeypatch.chdir(tmp_path)
    for seeds in (1, 2):
        options = {"workdir": tmp_path, "writers": ["tensorboard", "mlflow"], "seeds": seeds}
        result = disco.evaluate({AWKWARD: "actor_critic"}, "catch/3x3", steps=512, **options)
    board = EventAccumulator(str(tmp_path / "tensorboard_evaluation")).Reload()
    for record in result.records:
        curve = board.Scalars(f"training_return/catch/3x3/{AWKWARD}/seed_{record['seed']}")
        assert [x.step for x in curve] == [256, 512]
        assert [x.value for x in curve] == pytest.approx(record["curve_returns"])
    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("disco").experiment_id])
    scores = [x for key, x in sorted(run.data.metrics.items()) if key.startswith("score.")]
    assert scores == [record["score"] for record in result.records]


def test_a_tracker_that_fails_does_not_cost_the_run(tmp_path, monkeypatch, capsys):
    mlflow = pytest.importorskip("mlflow")
    flags = ["--rule=actor_critic", "--env=catch/3x3", "--steps=512", "--seeds=1"]
    flags += ["--writers=mlflow", f"--workdir={tmp_path}"]
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", "nonsense://")
        assert evaluate.main(flags) == 2
        assert "error: cannot start the writer mlflow" in capsys.readouterr().err

    def refuse_metrics(self, run_id, metrics=(), params=()):
        if metrics:
            raise ConnectionError("the server is down")

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", refuse_metrics)
    assert evaluate.main(flags) == 0
    assert capsys.readouterr().err.count("the server is down") == 1
    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("disco").experiment_id])
    assert run.info.status == "FAILED"


def test_names_that_mlflow_cannot_spell_stay_apart(tmp_path):
    mlflow = pytest.importorskip("mlflow")
    scalars = {"score/a:b": 1, "score/a=b": 2, "x" + "y" * 300: 3, "z" + "y" * 300: 4, "a/b": 5}
    record_start(tmp_path, {})
    with open_writers("mlflow", tmp_path / "board", {}, []) as write:
        write({"step": 1, **scalars})
    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("disco").experiment_id])
    assert sorted(run.data.metrics.values()) == [1, 2, 3, 4, 5]
    assert run.data.metrics["a.b"] == 5


# It waits, with its imports done, until its input ends.
POINT = """
import pathlib, sys
import mlflow.store.tracking.sqlalchemy_store
from disco._src.runs.writers import open_writers
print(flush=True)
sys.stdin.read()
with open_writers("mlflow", pathlib.Path(sys.argv[1], "board"), {}, []) as write:
    write({"step": 1, "score": int(sys.argv[1])})
"""


@pytest.mark.slow
def test_points_that_start_together_on_a_fresh_store_all_log(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
    monkeypatch.setenv("PYTHONPATH", str(Path(disco.__file__).parents[1]))
    monkeypatch.chdir(tmp_path)
    points = []
    for name in ("1", "2"):
        (tmp_path / name).mkdir()
        record_start(tmp_path / name, {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        points.append(subprocess.Popen([sys.executable, "-c", POINT, name], **pipes))
    for point in points:
        point.stdout.readline()
        point.stdout.close()
    for point in points:
        point.stdin.close()
    assert [point.wait() for point in points] == [0, 0]
    client = mlflow.MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name("disco").experiment_id])
    assert sorted(run.data.metrics["score"] for run in runs) == [1, 2]
