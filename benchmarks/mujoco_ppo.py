"""Runs `ppo` beside Stable-Baselines3's on MuJoCo, and rewrites the table in docs/results.md.

    taskset -c 0 python -m benchmarks.mujoco_ppo --peer=PYTHON

PYTHON has `pip install stable-baselines3 "gymnasium[mujoco]"`. Seconds are each process's
time on the processor. A second call does only what runs/mujoco_ppo lacks.
"""

import functools
import json
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags

import disco
from benchmarks import pages
from disco._src.storage.files import write_json

_PEER = flags.DEFINE_string("peer", None, "A Python with Stable-Baselines3.", required=True)
_GAMES = flags.DEFINE_list("games", ["HalfCheetah", "Hopper", "Walker2d"], "MuJoCo games.")
_STEPS = flags.DEFINE_integer("steps", 1_000_000, "Of each run.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "Runs of each side on each game.")
WORKDIR, NUM_ENVS, EPISODES = Path("runs/mujoco_ppo"), 8, 32
# The peer's defaults, with its 2,048 steps of a rollout shared among the environments.
PPO: dict[str, Any] = {
    "learning_rate": 3e-4,
    "n_steps": 2048 // NUM_ENVS,
    "batch_size": 64,
    "n_epochs": 10,
    "gamma": 0.99,
    "gae_lambda": 0.95,
    "clip_range": 0.2,
    "ent_coef": 0.0,
    "vf_coef": 0.5,
    "max_grad_norm": 0.5,
}
SAME_AS_PEER = {
    "agent": {
        "network": {
            "torso": (64, 64),
            "activation": "tanh",
            "layer_norm": False,
            "separate_policy": True,
            "normalize_observations": True,
            "normalize_rewards": True,
            "initial_std": 1.0,
        },
        "learning_rate": PPO["learning_rate"],
        "final_rate_share": 1.0,
        "reward_scale": 0.05,  # The peer divides by the size of returns, where ours takes rewards'.
        "adam_epsilon": 1e-5,
        "max_gradient_norm": PPO["max_grad_norm"],
        "num_envs": NUM_ENVS,
        "rollout_length": PPO["n_steps"],
        "epochs": PPO["n_epochs"],
        "minibatches": NUM_ENVS * PPO["n_steps"] // PPO["batch_size"],
    },
    "rule": {
        "discount": PPO["gamma"],
        "trace_decay": PPO["gae_lambda"],
        "clip": PPO["clip_range"],
        "entropy_cost": PPO["ent_coef"],
        "value_cost": 2 * PPO["vf_coef"],  # Ours weighs half the squared error.
    },
    "episodes": EPISODES,
}


def ours(env: str, seed: int) -> dict[str, Any]:
    started, config = time.process_time(), SAME_AS_PEER | {"seed": seed}
    result = disco.evaluate(
        "ppo", f"gymnasium/{env}", steps=_STEPS.value, seeds=1, config=config, writers=()
    )
    return {"score": result.records[0]["score"], "seconds": time.process_time() - started}


def peer(env: str, seed: int) -> dict[str, Any]:
    run = {"env": env, "seed": seed, "steps": _STEPS.value, "num_envs": NUM_ENVS}
    script = str(Path(__file__).parent / "sides" / "sb3_ppo.py")
    command = [_PEER.value, "-P", script, json.dumps(run | {"episodes": EPISODES, "ppo": PPO})]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def _kept(side: Callable[[str, int], Any], env: str, seed: int) -> dict[str, Any]:
    path = WORKDIR / f"{side.__name__}_{env}_{_STEPS.value}_{seed}.json"
    if not path.exists():
        write_json(path, side(env, seed))
    return json.loads(path.read_text(encoding="utf-8"))


def main(_: Sequence[str]) -> None:
    WORKDIR.mkdir(parents=True, exist_ok=True)
    rows = []
    for env in (f"{game}-v5" for game in _GAMES.value):
        run = functools.partial(_kept, env=env)
        turns = [(run(ours, seed=seed), run(peer, seed=seed)) for seed in range(_SEEDS.value)]
        sides = dict(zip(("ours", "the peer's"), zip(*turns, strict=True), strict=True))
        seconds = {side: np.mean([x["seconds"] for x in runs]) for side, runs in sides.items()}
        for side, runs in sides.items():
            scores = [x["score"] for x in runs]
            rows.append(
                {
                    "game": env,
                    "PPO": side,
                    "score": f"**{np.mean(scores):,.0f}**",
                    "each seed": ", ".join(f"{x:.0f}" for x in scores),
                    "seconds a seed": f"{seconds[side]:.0f}",
                    "of the peer's time": "{:.2f}".format(seconds[side] / seconds["the peer's"]),
                }
            )
    print(table := f"{pages.markdown(rows)}\n\n{turns[0][1]['version']}. {pages.processor()}")
    pages.rewrite(pages.RESULTS, {"beside the peer": table})


if __name__ == "__main__":
    app.run(main)
