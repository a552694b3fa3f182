"""A discovery that starts from another's checkpoint, and the rules that a discovery keeps."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
from builders import assert_identical
from kills import outcome

import disco
from disco._src.runs.checkpoints import kept_steps
from disco._src.runs.metrics_log import read_metrics
from experiments import meta_train

pytestmark = pytest.mark.usefixtures("shared_runs")
RELEASE = Path(__file__).parents[1] / "released" / "0.2.0"


def fork(source, directory, *flags):
    return meta_train.main([f"--fork={source}", f"--workdir={directory}", *flags])


def weights(path):
    with np.load(path) as file:
        return {name: x.tobytes() for name, x in file.items() if name != "metadata"}


def agents_in(checkpoint):
    return {path.name: weights(path) for path in checkpoint.glob("rows/*.npz")}


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent")
    flags = [f"--config={tiny.__file__}", "--config.validation.envs=catch/3x3"]
    flags += ["--config.meta_steps=9", "--config.validation.keep_checkpoints=True"]
    assert meta_train.main([*flags, f"--workdir={directory}"]) == 0
    return directory


def test_every_validation_keeps_its_rule_and_if_asked_its_checkpoint(parent):
    assert kept_steps(parent) == [0, 3, 6, 9]
    history = {x.name: weights(x) for x in (parent / "rule_history").iterdir()}
    assert history.keys() == {f"step_{step}.npz" for step in (0, 3, 6, 9)}
    assert history["step_0.npz"] == weights(parent / "untrained_rule.npz")
    assert history["step_9.npz"] == weights(parent / "rule.npz") != history["step_6.npz"]


@pytest.mark.parametrize("step", [0, 3, 9])
def test_a_fork_with_no_change_is_the_same_run_bit_for_bit(parent, tmp_path, step):
    before = contents(parent)
    assert fork(parent / "checkpoints" / str(step), tmp_path) == 0
    assert outcome(tmp_path)[1] == outcome(parent)[1]
    rules = sorted(x.relative_to(parent) for x in [*parent.glob("*.npz"), *parent.glob("r*/*.npz")])
    assert len(rules) >= 6
    assert [weights(tmp_path / x) for x in rules] == [weights(parent / x) for x in rules]
    assert agents_in(tmp_path / "checkpoints/9") == agents_in(parent / "checkpoints/9") != {}
    assert contents(parent) == before


def test_the_record_names_the_source_and_a_fork_outlives_it(parent, tmp_path):
    source, child = shutil.copytree(parent, tmp_path / "source"), tmp_path / "child"
    shutil.rmtree(source / "checkpoints/9")
    assert fork(source, child, "--config.meta_steps=7") == 0
    assert json.loads((child / "config.json").read_text())["fork"] == str(source / "checkpoints/6")
    shutil.rmtree(source / "checkpoints")
    assert fork(source, child) == 0  # The same command, once that checkpoint is gone.
    assert weights(child / "rule.npz") == weights(parent / "rule.npz")
    origin = disco.load_rule(child / "rule.npz", allow_import=True).provenance["init_rule"]
    assert (origin["name"], origin["meta_steps"]) == (str(source / "checkpoints/6"), 6)


def test_another_seed_gives_another_future_from_the_same_past(parent):
    result = disco.discover(fork=parent / "checkpoints/3", overrides={"seed": 1})
    ours, theirs = ([x.get("meta_loss") for x in r] for r in (result.records, read_metrics(parent)))
    assert ours[:4] == theirs[:4]
    assert all(a != b for a, b in zip(ours[4:], theirs[4:], strict=True))
    assert list(result.rule_history) == [0, 3, 6, 9]
    assert_identical(result.rule_history[9].params, result.rule.params)


@pytest.mark.slow
def test_a_fork_may_change_rates_environments_and_the_population(parent, tmp_path):
    changes = {"envs": ("catch/4x3", "catch/3x3"), "population.size": 6, "validation.envs": ()}
    changes |= {"meta_optimizer.learning_rate": 0.0, "meta_steps": 4, "meta_gradient.rollouts": 3}
    result = disco.discover(None, tmp_path, overrides=changes, fork=parent / "checkpoints/3")
    assert weights(tmp_path / "rule.npz") == weights(parent / "rule_history/step_3.npz")
    assert not [key for row in result.records for key in row if key.startswith("validation")]

    before, taken = (agents_in(x / "checkpoints/3") for x in (parent, tmp_path))
    assert taken.keys() == {f"members.1.{number}.npz" for number in range(3)}
    for number in range(3):
        assert before[f"members.0.{number}.npz"].items() <= taken[f"members.1.{number}.npz"].items()
    after = [np.load(x) for x in sorted(tmp_path.glob("checkpoints/4/rows/*.npz"))]
    # The first three are new. The others began again after 1, 2 and 2 meta-steps.
    assert [int(x["births"]) for x in after] == [1, 1, 1, 2, 2, 2]
    assert int(after[-1]["clock.lifetime"]) == 2 + 3 + 3
    for file in after:
        file.close()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.agent.num_envs=2"], "members.0.agent.actor"),
        (["--config.meta_optimizer.kind=sgd"], "optimizer_state"),
        (["--config.meta_steps=2"], "is past meta_steps, which is 2"),
    ],
)
def test_a_fork_that_cannot_go_on_is_refused_at_once(parent, tmp_path, capsys, flags, message):
    assert fork(parent, tmp_path, *flags) == 2
    error = capsys.readouterr().err
    assert message in error
    assert "Compiling" not in error
    assert not (tmp_path / "config.json").exists()


def test_a_wrong_source_is_named(parent, tmp_path, capsys):
    before = contents(parent)
    for source, directory, flags, message in [
        (
            parent / "checkpoints/4",
            tmp_path,
            [],
            "no checkpoint at meta-step 4, only at 0, 3, 6, 9",
        ),
        (tmp_path / "nothing", tmp_path, [], "there is no discovery to fork at"),
        (parent, parent, ["--overwrite"], "would replace its own fork"),
    ]:
        assert fork(source, directory, *flags) == 2
        assert message in capsys.readouterr().err
    assert contents(parent) == before


@pytest.mark.parametrize("name", ["evolution", pytest.param("lpg", marks=pytest.mark.slow)])
def test_a_fork_of_a_released_run_goes_on_as_that_run_does(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "release"))
    assert fork(name, "fork", "--config.meta_steps=3") == 0
    flags = [f"--config={name}/config.json", "--config.meta_steps=3", f"--workdir={name}"]
    assert meta_train.main(flags) == 0
    assert weights("fork/rule.npz") == weights(f"{name}/rule.npz")
    assert outcome(Path("fork"))[1] == outcome(Path(name))[1]
