"""A discovery that is stopped, killed or starved of disk goes on as if nothing had happened."""

import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from kills import outcome, run_with_kills
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import disco
from disco import Discovery
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.runs import workdir
from disco._src.runs.checkpoints import latest_step
from experiments import meta_train

pytestmark = pytest.mark.usefixtures("shared_runs")
ROOT = Path(__file__).parents[2]
FLAGS = [f"--config={tiny.__file__}", "--config.validation.envs=catch/3x3"]


def train(directory, *flags):
    return meta_train.main([*FLAGS, f"--workdir={directory}", *flags])


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    directory = tmp_path_factory.mktemp("straight")
    assert train(directory) == 0
    return directory


@pytest.fixture(scope="module")
def three_steps(tmp_path_factory):
    directory = tmp_path_factory.mktemp("three")
    assert train(directory, "--config.meta_steps=3") == 0
    return directory


@pytest.fixture
def halfway(three_steps, tmp_path):
    return shutil.copytree(three_steps, tmp_path / "a copy")


def test_three_steps_and_three_more_are_six(straight, halfway, capsys):
    with (halfway / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "meta_loss": 99}\n{"step": 5, "met')  # As a kill leaves it.
    assert train(halfway) == 0
    assert "Resuming from meta-step 3" in capsys.readouterr().err
    assert outcome(halfway) == outcome(straight)
    rows = outcome(halfway)[1]
    assert [row["step"] for row in rows] == list(range(7))
    assert sum(row.get("rebirths", 0) for row in rows[4:]) > 0

    board = EventAccumulator(str(halfway / "tensorboard"), purge_orphaned_data=False).Reload()
    assert [event.step for event in board.Scalars("meta_loss")] == list(range(1, 7))
    values = [event.value for event in board.Scalars("meta_loss")]
    assert values == pytest.approx([row["meta_loss"] for row in rows[1:]])
    assert [event.step for event in board.Scalars("validation_score/catch/3x3")] == [0, 3, 6]

    first, second = json.loads((halfway / "run.json").read_text())["starts"]
    assert "--config.meta_steps=3" in first["arguments"]
    assert (second["versions"]["disco"], second["processes"]) == (disco.__version__, 1)
    assert second["devices"]
    if (ROOT / ".git").exists():
        head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True)
        assert second["commit"].startswith(head.strip())


@pytest.mark.parametrize(
    ("number", "where", "calls", "step"),
    [
        (signal.SIGINT, (Discovery, "step"), 2, 2),
        (signal.SIGTERM, (DiscoveryRun, "validate"), 3, 6),
    ],
    ids=["Ctrl-C in a meta-step", "SIGTERM in the last validation"],
)
def test_a_signal_saves_and_exits(
    straight, tmp_path, monkeypatch, capsys, number, where, calls, step
):
    real, seen = getattr(*where), []

    def interrupted(*args, **options):
        seen.append(None)
        if len(seen) == calls:
            signal.raise_signal(number)
        return real(*args, **options)

    monkeypatch.setattr(*where, interrupted)
    assert train(tmp_path) == 128 + number
    assert f"Saved at meta-step {step}" in capsys.readouterr().err
    assert latest_step(tmp_path) == step
    assert train(tmp_path) == 0
    assert outcome(tmp_path) == outcome(straight)


def train_in_a_process(directory, prelude="", **options):
    script = f"import sys\nfrom experiments.meta_train import main\n{prelude}\nsys.exit(main())"
    command = [sys.executable, "-c", script, *FLAGS, f"--workdir={directory}"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options)


@pytest.mark.slow
def test_a_kill_while_a_checkpoint_is_written_leaves_the_last_whole_one(straight, halfway, capsys):
    die_before_the_rename = (
        "import os\n"
        "def hook(event, args):\n"
        "    if event == 'os.rename' and str(args[1]).endswith('checkpoints/6'):\n"
        "        os.kill(os.getpid(), 9)\n"
        "sys.addaudithook(hook)"
    )
    assert train_in_a_process(halfway, die_before_the_rename).returncode == -signal.SIGKILL
    assert list(halfway.glob("checkpoints/6.*"))
    assert train(halfway) == 0
    assert "Resuming from meta-step 3" in capsys.readouterr().err
    assert outcome(halfway) == outcome(straight)
    assert sorted(path.name for path in halfway.glob("checkpoints/*")) == ["3", "6"]


@pytest.mark.slow
def test_kills_at_random_moments_change_nothing(tmp_path):
    flags = [f"--config={tiny.__file__}", "--config.meta_steps=100", "--config.validation.every=50"]
    assert meta_train.main([*flags, f"--workdir={tmp_path / 'alone'}"]) == 0
    assert run_with_kills(tmp_path / "harried", flags, kills=2, window=3) == 2
    assert outcome(tmp_path / "harried") == outcome(tmp_path / "alone")


@pytest.mark.slow
def test_a_disk_that_takes_no_more_is_one_line_and_loses_nothing(straight, halfway):
    # The limit lets the small files through, and stops the checkpoint's.
    largest = max(path.stat().st_size for path in halfway.glob("checkpoints/3/**/*"))
    limit = largest * 3 // 4
    prelude = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, ({limit},) * 2)"
    # It would stop a write to the compilation cache too.
    prelude += "; import jax; jax.config.update('jax_enable_compilation_cache', False)"
    done = train_in_a_process(halfway, prelude)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    [error] = [line for line in done.stderr.splitlines() if "error" in line.lower()]
    assert error.startswith("error: cannot write a checkpoint")
    assert "File too large" in error
    assert latest_step(halfway) == 3
    assert train(halfway) == 0
    assert outcome(halfway) == outcome(straight)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--config.seed=1", "--config.agent.network.torso=(4,)"],
            "differs in seed (0 there, 1 here), agent.network.torso ([] there, [4] here). Only",
        ),
        (["--config.meta_steps=2"], "is already at meta-step 3, past 2"),
    ],
)
def test_another_run_is_refused_and_nothing_changes(halfway, capsys, flags, message):
    before = contents(halfway)
    assert train(halfway, *flags) == 2
    assert message in capsys.readouterr().err
    assert contents(halfway) == before


def test_a_finished_run_is_left_as_it_is_even_without_its_checkpoints(halfway, capsys):
    for _ in range(2):
        before = contents(halfway)
        assert train(halfway, "--config.meta_steps=3") == 0
        assert "already holds all 3 meta-steps" in capsys.readouterr().err
        assert contents(halfway) == before
        shutil.rmtree(halfway / "checkpoints", ignore_errors=True)
    assert train(halfway) == 2
    assert "holds a rule, but no checkpoint to resume" in capsys.readouterr().err


def test_overwrite_starts_afresh(halfway):
    (halfway / "results.json").write_text("[]")  # Those of the rule that is being replaced.
    assert train(halfway, "--overwrite", "--config.meta_steps=1", "--config.seed=5") == 0
    assert [row["step"] for row in outcome(halfway)[1]] == [0, 1]
    assert latest_step(halfway) == 1
    assert not (halfway / "results.json").exists()


def test_a_setting_that_a_stored_config_lacks_counts_as_its_default(halfway, capsys):
    config = json.loads((halfway / "config.json").read_text())
    del config["agent"]["overlap"], config["agent"]["network"]["precision"]
    (halfway / "config.json").write_text(json.dumps(config))
    assert train(halfway, "--config.agent.overlap=True") == 2
    assert "agent.overlap (False there, True here)" in capsys.readouterr().err
    assert train(halfway) == 0


def test_a_second_run_is_kept_out(halfway, capsys):
    with workdir.claim(halfway):
        assert train(halfway) == 2
    assert f"another run is using {halfway}" in capsys.readouterr().err


def test_a_checkpoint_that_cannot_be_used_says_why(halfway, capsys):
    about_path = halfway / "checkpoints" / "3" / "about" / "metadata"
    about = json.loads(about_path.read_text())
    for change, message in [
        ({"format_version": 99}, "is from a newer version of disco"),
        ({"format_version": 2}, "is from before disco's first release"),
        (
            {"arrays": about["arrays"] | {"members.0.agent.learner.params": "head/w[9, 3]"}},
            "head/w[9, 3] there and head_logits/b[3] head_logits/w[9, 3] here",
        ),
        ({"arrays": about["arrays"] | {"step": "int32[9]"}}, "step is int32[9] there and int32[]"),
    ]:
        about_path.write_text(json.dumps(about | change))
        assert train(halfway) == 2
        assert message in capsys.readouterr().err
    about_path.write_text(json.dumps(about))
    for path in halfway.glob("checkpoints/3/state/**/d/*"):
        path.write_bytes(b"")
    assert train(halfway) == 2
    assert "move it away to resume from the one before, at meta-step 0" in capsys.readouterr().err


def test_one_flipped_bit_is_named_and_the_checkpoint_before_resumes(straight, halfway, capsys):
    path = max(halfway.glob("checkpoints/3/state/**/d/*"), key=lambda x: x.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert train(halfway) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert "checkpoints/3 is damaged" in error
    assert path.name in error
    assert error.endswith("move it away to resume from the one before, at meta-step 0")
    (halfway / "checkpoints/3").rename(halfway / "damaged")
    assert train(halfway) == 0
    assert outcome(halfway) == outcome(straight)
