"""Flags and config files: the forms that people type, and one clear line for each mistake."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from disco._src.cli.command import Command
from disco._src.cli.flags import Flags
from disco._src.meta.run.config import MetaTrainConfig
from disco._src.runs.config import load_config
from experiments import evaluate, meta_train, quickstart, sweep

EVALUATE = ["--rule=actor_critic", "--env=catch"]


@pytest.fixture
def error_of(tmp_path, monkeypatch, capsys):
    """Runs a command that must fail with one line, and leave no results."""
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments):
        assert command.main(["--workdir=work", *arguments]) != 0
        out, err = capsys.readouterr()
        [line] = [line for line in err.splitlines() if line.startswith("error: ")]
        assert err.endswith(line + "\n")
        assert (out, list(tmp_path.glob("work/[!.]*"))) == ("", [])
        return line

    return run


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--wrokdir=x", "unknown flag '--wrokdir'; did you mean '--workdir'?"),
        ("--zzz=x", "unknown flag '--zzz'; --help lists them"),
        ("--meta_steps=3", "did you mean '--config.meta_steps'?"),
        ("smoke", "unexpected argument 'smoke'"),
        ("--workdir=", "--workdir is required"),
        ("--config=smok", "unknown config file 'smok'; did you mean 'smoke'?"),
        ("--config=configs/quikstart.py", "did you mean 'configs/quickstart.py'?"),
        ("--config=paper:disco58", "disco58"),
        ("--config.meta_step=3", "unknown config key 'meta_step'; did you mean 'meta_steps'?"),
        ("--config.agent.lerning_rate=1", "did you mean 'agent.learning_rate'?"),
        ("--config.rule.discont=1", "did you mean 'rule.discount'?"),
        ("--config.evaluation_agent.num_env=1", "did you mean 'evaluation_agent.num_envs'?"),
        ("--config.meta_steps", "--config.meta_steps needs a value"),
        ("--config.meta_steps=2.5", "meta_steps = 2.5: should be a valid integer"),
        ("--config.meta_steps=True", "meta_steps = True: should be a number"),
        ("--config.agent.learning_rate=0,001", "agent.learning_rate = '0,001'"),
        ("--config.agent.learning_rate=nan", "should be a finite number"),
        ("--config.agent=3", "agent is a group of settings"),
        ("--config.population.size=1e9", "should be less than or equal to 1048576"),
        ("--config.rule.trajectory_size=1e6", "GB, and the device has"),
        ("--config.meta_gradient.rollouts=1e6 --config.agent.num_envs=1e6", "one meta-gradient"),
        ("--config.agent.rollout_length=1e6 --config.agent.num_envs=1e6", "limit is 268,435,456"),
        ("--config.envs=generated/trian", "did you mean 'generated/train'?"),
        ("--config.envs=gymnax/CartPole-v1:squash=True", "squash is for real-valued actions"),
        ("--config.validation.envs=catsh", "did you mean 'catch'?"),
        ("--coordinator=127.0.0.1:1", "--num_processes and --process_id go together"),
        ("--checkpoint_seconds=soon", "--checkpoint_seconds=soon"),
        ("--config.init_rule=actor_critic", "has no parameters to discover"),
        ("--flagfile=missing.txt", "missing.txt: No such file"),
    ],
)
def test_a_mistake_in_meta_train(error_of, argument, message):
    assert message in error_of(meta_train, "--config=smoke", *argument.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--env=catch"], "--rule is required"),
        (["--rule=actor_critic"], "--env is required"),
        ([*EVALUATE, "--rule=actorcritic"], "did you mean 'actor_critic'?"),
        ([*EVALUATE, "--rule=gone.npz"], "the rule file gone.npz does not exist"),
        ([*EVALUATE, "--rule=disco103"], "cannot download"),
        ([*EVALUATE, "--env=gymnax/Cartpole-v1"], "did you mean 'gymnax/CartPole-v1'?"),
        ([*EVALUATE, "--steps=lots"], "--steps = 'lots': should be a valid integer"),
        ([*EVALUATE, "--steps=-1"], "--steps = -1: should be greater than or equal to 0"),
        ([*EVALUATE, "--seeds=0"], "--seeds = 0"),
        ([*EVALUATE, "--config.episode=5"], "did you mean 'episodes'?"),
        ([*EVALUATE, "--config.agent.num_env=5"], "did you mean 'agent.num_envs'?"),
        ([*EVALUATE, "--config=quickstart"], "that is a config for meta_train"),
    ],
)
def test_a_mistake_in_evaluate(error_of, arguments, message):
    assert message in error_of(evaluate, *arguments)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.json", b'{"seed": 1,}', "c.json is not valid JSON"),
        ("c.json", b"[]", "should hold one JSON object"),
        ("c.json", b'{"seed": 1, "seed": 2}', "gives 'seed' twice"),
        ("c.json", b'{"format_version": 3}', "from a newer version"),
        ("c.json", b'{"envs": "caf\xe9"}', "is not UTF-8 text"),
        ("c.json", b" " * 2**21, "larger than the limit of 1 MiB"),
        ("c.yaml", b"seed: 1", "c.yaml is not a config"),
        ("c.py", b"def get_config(:", "cannot import c.py: SyntaxError"),
        ("c.py", b"def get_conifg(): pass", "did you mean 'get_conifg'?"),
        ("c.py", b"def get_config(): return 1 / 0", "failed: ZeroDivisionError"),
        ("c.py", b"def get_config(): pass", "must return a ConfigDict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_file(error_of, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in error_of(meta_train, f"--config={name}")


def test_a_work_directory_that_is_a_file(error_of, tmp_path):
    (tmp_path / "file").touch()
    assert "is a file" in error_of(evaluate, *EVALUATE, "--workdir=file")


def test_flag_files_that_include_each_other(error_of, tmp_path):
    (tmp_path / "flags").write_text("--flagfile=flags")
    assert "in a loop" in error_of(meta_train, "--flagfile=flags")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_as_clean_ones(error_of, tmp_path, encoding):
    (tmp_path / "flags").write_bytes("--config=c.json \r\n\r\n--config.seed=2\r\n".encode(encoding))
    (tmp_path / "c.json").write_bytes(
        json.dumps({"envs": "café"}, ensure_ascii=False).encode(encoding)
    )
    assert "unknown environment 'café'" in error_of(meta_train, "--flagfile=flags")


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("meta_steps", "1e6", 1_000_000),
        ("meta_steps", "1_000", 1000),
        ("agent.learning_rate", "1", 1.0),
        ("agent.network.memory_size", "None", None),
        ("agent.network.memory_size", "32", 32),
        ("agent.network.layer_norm", "true", True),
        ("agent.network.torso", "(64,)", (64,)),
        ("agent.network.torso", "64", (64,)),
        ("agent.network.torso", "[64, 32]", (64, 32)),
        ("agent.network.torso", "64,32", (64, 32)),
        ("envs", "catch", ("catch",)),
        ("envs", "('catch', 'catch/8x8')", ("catch", "catch/8x8")),
        ("envs", "catch,catch/8x8", ("catch", "catch/8x8")),
        ("envs", "(catch, catch:rows=3,columns=4)", ("catch", "catch:rows=3,columns=4")),
    ],
)
def test_overrides_as_people_type_them(key, text, expected):
    value = MetaTrainConfig.from_dict(load_config("smoke", {key: text}))
    for part in key.split("."):
        value = getattr(value, part)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize("command", [meta_train, evaluate, quickstart, sweep])
def test_help_gives_an_example_and_helpfull_every_key(command, capsys):
    assert command.main(["--help"]) == 0
    short = capsys.readouterr().out
    assert f"python -m {command.__name__}" in short
    assert "--workdir" in short
    assert len(short.splitlines()) < 75
    assert command.main(["--helpfull"]) == 0
    assert "--config.agent.network.torso=(64, 64)\n      Widths" in capsys.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_that_lands_in_a_finaliser_still_stops_the_command(number, capsys):
    class Interrupted:
        def __del__(self):
            signal.raise_signal(number)

    def run(call):
        Interrupted()
        time.sleep(10)

    assert Command("", Flags, {}, run)([]) == 128 + number
    assert capsys.readouterr().err.startswith("Stopped.")


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("--workdir=runs/a --config.meta_steps=3", "has several flags"),
        ("--config.meta_steps=3 --overwrite", "has several flags"),
        ("--workdir=runs/a \\", "ends in a backslash"),
        ("--workdir=runs/a # mine", "ends in a comment"),
        ('--workdir="runs/a b"', "has quotes"),
        ("--workdir runs/a", "has a space after"),
        ("--workdir=$HOME/a", "has a shell variable"),
    ],
)
def test_a_flag_files_line_that_was_meant_for_a_shell(error_of, tmp_path, line, fault):
    (tmp_path / "flags").write_text(f"# Fine.\n--config.seed=1 # Also fine.\n{line}\n")
    error = error_of(meta_train, "--config=smoke", "--config.envs=catsh", "--flagfile=flags")
    assert f"line 3 of flags, `{line}`, {fault}" in error


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits the address space.")
def test_running_out_of_memory_is_one_line(tmp_path):
    replay = "--config.agent.fresh_share=0.5 --config.agent.replay_capacity=1.5e6"  # 10 GB
    flags = f"{' '.join(EVALUATE)} --steps=512 --seeds=1 {replay}"
    script = f'ulimit -v 8000000; exec "$0" -m disco evaluate {flags} --workdir="$1"'
    done = subprocess.run(
        ["bash", "-c", script, sys.executable, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert "Traceback" not in done.stderr
    # A machine with less than 10 GB refuses before it tries.
    assert re.match("error: (out of memory|.* would take at least)", done.stderr.splitlines()[-1])
