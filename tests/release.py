"""Writes small files of every stored format into tests/released/VERSION, and the manual's programs
into tests/programs/VERSION.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

import documented
from tiny_models import write_model

import disco
from disco.__main__ import main
from disco._src.core.settings import merge
from disco._src.evaluation.lifetimes import training
from disco._src.runs import checkpoints
from disco._src.runs.config import load_config
from disco._src.storage.files import write_json

_SMALL = {
    "meta_steps": 2,
    "envs": "catch/3x3",
    "agent": {"network": {"torso": (4,)}, "num_envs": 2, "rollout_length": 4},
    "population": {"size": 2, "lifetimes": 32},
    "meta_gradient": {"critic": {"torso": (4,)}},
    "validation": {"envs": ()},
}
# Between them they hold each optional part of an agent's and of a discovery's state.
_RUNS = {
    "meta_gradient": {
        "rule": load_config("smoke", {})["rule"] | {"known_terms": True},
        "agent": {"fresh_share": 0.5, "replay_capacity": 4},
        "meta_optimizer": {"per_agent": "adam"},
        "curriculum": {"baseline": "actor_critic", "size": 2},
    },
    "evolution": {"rule": {"kind": "lpo", "hidden_size": 4}, "estimator": "evolution"},
    "lpg": {
        "rule": {"kind": "lpg", "trajectory_size": 4},
        "agent": {"overlap": True, "network": {"memory_size": 2}},
    },
    "controller": {
        "init_rule": "minidisco3",
        "agent": {"batch_size": 2, "fresh_share": 0.5, "replay_capacity": 4},
        "estimator": "evolution",
        "evolution": {"rollouts": 1},
        "meta_gradient": None,
        "validation": {"envs": "catch/4x3", "every": 2, "steps": 32, "seeds": 1, "episodes": 2},
    },
}
# Mixed actions, and a wrapper with running statistics.
_HOST_ENV = """
import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, Tuple

class Dial(gymnasium.Env):
    observation_space, action_space = Box(-1, 1, (2,)), Tuple([Discrete(2), Box(-1, 1, (1,))])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        return self.np_random.random(2, np.float32), action[0] * action[1].item(), True, False, {}

def make():
    return gymnasium.wrappers.NormalizeObservation(Dial())
"""

_STUDY = {key: x for key, x in merge(_SMALL, _RUNS["evolution"]).items() if key != "meta_gradient"}
_STUDY_FLAGS = (
    "--sweep=meta_steps=1 --seeds=1 --parallel=1 --baseline=actor_critic "
    "--test_env=gymnax/CartPole-v1 --test_steps=64 --test_seeds=1"
)
_SUITE = 'format_version = 1\nsteps = 64\nvalidation = ["catch/3x3"]\ntest = ["catch/4x3"]\n'
_TASK = {"prompt": "Read a.", "files": {"a": "x"}, "check": {"answer": "x"}, "solution": ["x"]}
_LANGUAGE = {
    "model": {"name": "pretrained", "lora_rank": 2},
    "tasks": {"train": "tasks.jsonl", "test": "held_out.jsonl"},
    "episodes": {"system": "", "max_turns": 1, "max_turn_tokens": 2},
    "warmup": {"steps": 1, "batch_size": 1},
    "steps": 1,
    "num_groups": 1,
    "group_size": 2,
}


def _run(line, status=0):
    assert main(line.split()) == status


def _stop_halfway(line):
    advance = training.Training.advance

    def stopping(self, algorithm, lives, states, span, so_far, should_pause):
        def tell(rollouts):
            signal.raise_signal(signal.SIGTERM)
            return should_pause(rollouts)

        return advance(self, algorithm, lives, states, span, so_far, tell)

    with mock.patch.object(training.Training, "advance", stopping):
        _run(line, 128 + signal.SIGTERM)
    Path("stopped/command.txt").write_text(line + "\n")


def _write_language_model():
    Path("language").mkdir()
    with contextlib.chdir("language"):
        write_model("pretrained", num_hidden_layers=1, tie_word_embeddings=True)
        Path("tasks.jsonl").write_text(json.dumps(_TASK) + "\n")
        Path("held_out.jsonl").write_text(json.dumps(_TASK | {"prompt": "Show a."}) + "\n")
        disco.train_lm(_LANGUAGE, "run")


def _write_files():
    for name, changes in _RUNS.items():
        config = {key: x for key, x in merge(_SMALL, changes).items() if x is not None}
        Path("given.json").write_text(json.dumps(config))
        _run(f"meta_train --config=given.json --workdir={name}")
    short = "--steps=64 --seeds=1 --config.agent.network.torso=4"
    kept = "--save_traces=traces --save_agents=agents --config.traces.ages=()"
    few = "--config.traces.num_groups=1 --config.traces.group_size=2"
    rule = "--rule=meta_gradient/rule.npz"
    _run(f"evaluate {rule} --env=catch/3x3 --env=tools/find_word {short} {kept} {few} --workdir=.")
    _run(f"analyze {rule} --env=catch/3x3 --steps=64 --config.snapshots=2 --workdir=.")
    _run(f"sweep --rule=actor_critic --env=catch/3x3 {short} --sweep=seed=0 --workdir=sweep")
    Path("given.py").write_text(_HOST_ENV)
    for name, flags in {
        "box": f"--rule=ppo --env=gymnax/Pendulum-v1 {short}",
        "mixed": f"--rule=ppo --env=given.py:make {short}",
        "bsuite": "--rule=minidisco3 --env=bsuite/memory_len/1 --config.agent.network.torso=4",
    }.items():
        its = kept.replace("=traces", f"={name}/traces").replace("=agents", f"={name}/agents")
        _run(f"evaluate {flags} {its} {few} --workdir={name}")
    _run(f"evaluate --rule=actor_critic --env=catch/3x3 {short} --profile --workdir=profile")
    Path("study_config.json").write_text(json.dumps(_STUDY))
    _run(line := f"sweep --config=study_config.json {_STUDY_FLAGS} --workdir=study")
    Path("study/command.txt").write_text(line + "\n")
    Path("suite.toml").write_text(_SUITE)
    _run(f"tune --rule=actor_critic --env=catch/3x3 {short} --trials=1 --per_env --workdir=tuning")
    longer = short.replace("64", "65536")
    _stop_halfway(f"evaluate --rule=actor_critic --env=catch/3x3 {longer} --workdir=stopped")
    _write_language_model()


def _write_programs():
    folder = Path(__file__).parent / "programs" / disco.__version__
    os.makedirs(folder)
    for name, text in documented.programs(Path(__file__).parents[1]).items():
        (folder / f"{name}.txt").write_text(text, encoding="utf-8")


def _tidy():
    # These are made again from the rest, or are no format of ours.
    made_again = "*.png", "*.pdf", "*.html", "log.txt", ".lock", "tensorboard*", "__pycache__"
    for pattern in ("given.*", "0", *made_again):
        for path in list(Path().rglob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for marker in Path().rglob("commit_success.txt"):
        marker.write_text("")  # Orbax puts the absolute path there, and never reads it.
    for path in Path().rglob("checksums.json"):
        stored, found = json.loads(path.read_text()), checkpoints._checksums(path.parent)
        write_json(path, {name: found.get(name, x) for name, x in stored.items()})


if __name__ == "__main__":
    folder = Path(__file__).parent / "released" / disco.__version__
    os.makedirs(folder)
    _write_programs()
    with contextlib.chdir(folder):
        _write_files()
        _tidy()
