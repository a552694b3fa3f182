"""Runs `q_lambda` beside PQN's own code on MinAtar, and rewrites the table in docs/results.md.

    python -m benchmarks.pqn --peer=PATH

PATH is a checkout of mttga/purejaxql, which also needs `pip install hydra-core`. Results are kept
under runs/pqn, and a second call does only what is missing.
"""

import functools
import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import yaml
from absl import app, flags
from gymnax.wrappers import LegacyStepAPIWrapper, LogWrapper

import disco
from benchmarks import pages
from disco._src.runs.process import prepare_process
from disco._src.storage.files import write_json

_PEER = flags.DEFINE_string("peer", None, "A checkout of mttga/purejaxql.", required=True)
_GAMES = flags.DEFINE_list("games", ["SpaceInvaders"], "MinAtar games.")
_SEEDS = flags.DEFINE_integer("seeds", 1, "Runs of each.")
WORKDIR, STEPS, POINTS = Path("runs/pqn"), 1_000_000, 4


def peer_curve(config: dict[str, Any], game: str, seed: int) -> list[float]:
    """[POINTS]: the mean return of the episodes that ended in each part of a run."""
    path = WORKDIR / f"peer_{game}_{seed}.json"
    if not path.exists():
        sys.path.insert(0, str(Path(_PEER.value, "purejaxql")))
        peer: Any = importlib.import_module("pqn_minatar")

        class Logged(LegacyStepAPIWrapper):
            """It was written for gymnax's earlier interface, with one flag for both endings."""

            def step(self, *arguments: Any) -> Any:
                *rest, info = super().step(*arguments)
                ended = info["returned_episode"]
                return *rest, {"ended": ended, "total": ended * info["returned_episode_returns"]}

        peer.nn.Conv = functools.partial(peer.nn.Conv, conv_general_dilated=_convolve)
        peer.LogWrapper = lambda env: Logged(LogWrapper(env))
        run = {"ENV_NAME": f"{game}-MinAtar", "WANDB_MODE": "disabled", "TEST_DURING_TRAINING": 0}
        run |= dict.fromkeys(("TOTAL_TIMESTEPS", "TOTAL_TIMESTEPS_DECAY"), STEPS)
        train = peer.make_train(config | run)
        metrics = jax.jit(lambda key: train(key)["metrics"])(jax.random.PRNGKey(seed))
        parts = np.array_split(np.stack([metrics["total"], metrics["ended"]], axis=1), POINTS)
        write_json(path, [float(x[:, 0].sum() / x[:, 1].sum()) for x in parts])
    return json.loads(path.read_text(encoding="utf-8"))


def _convolve(x: jax.Array, w: jax.Array, *_: Any, **__: Any) -> jax.Array:
    """The peer's one convolution, of `x` [N, 10, 10, C] by `w` [3, 3, C, 16], as a product.

    XLA's own takes a CPU several times as long.
    """
    shifted = [x[:, i : i + 8, j : j + 8] for i in range(3) for j in range(3)]
    return jnp.concatenate(shifted, axis=-1) @ w.reshape(-1, w.shape[-1])


def as_overrides(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "agent.network.image_encoder": "conv",
        "agent.network.torso": (128,),
        "agent.num_envs": config["NUM_ENVS"],
        "agent.rollout_length": config["NUM_STEPS"],
        "agent.epochs": config["NUM_EPOCHS"],
        "agent.minibatches": config["NUM_MINIBATCHES"],
        "agent.learning_rate": config["LR"],
        "rule.trace_decay": config["LAMBDA"],
    }


def main(_: Sequence[str]) -> None:
    prepare_process()
    WORKDIR.mkdir(parents=True, exist_ok=True)
    text = Path(_PEER.value, "purejaxql/config/alg/pqn_minatar.yaml").read_text(encoding="utf-8")
    config, seeds, rows = yaml.safe_load(text), _SEEDS.value, []
    for game in _GAMES.value:
        curves = {"PQN's code": [peer_curve(config, game, seed) for seed in range(seeds)]}
        variants = {"with PQN's settings": as_overrides(config), "with its defaults": {}}
        for number, (name, overrides) in enumerate(variants.items()):
            options: dict[str, Any] = {
                "overrides": overrides,
                "workdir": WORKDIR / f"ours_{number}",
            }
            runs = disco.evaluate(
                "q_lambda", f"gymnax/{game}-MinAtar", steps=STEPS, seeds=seeds, **options
            )
            curves[f"`q_lambda` {name}"] = [
                [np.nanmean(part) for part in np.array_split(run["curve_returns"], POINTS)]
                for run in runs.records
            ]
        for name, by_seed in curves.items():
            cells = (", ".join(f"{x:.1f}" for x in point) for point in np.transpose(by_seed))
            quarters = {f"quarter {number}": cell for number, cell in enumerate(cells, start=1)}
            rows.append({"game": game, "learner": name, **quarters})
    print(table := pages.markdown(rows))
    pages.rewrite(pages.RESULTS, {"pqn": table})


if __name__ == "__main__":
    app.run(main)
