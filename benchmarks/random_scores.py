"""Measures the random policy on the suites' games, beside the figure that each suite holds.

    python -m benchmarks.random_scores [SUITE_OR_ENVIRONMENT...]

Atari's figures are the standard published ones, so that suite is left out unless it is named.
`zoo` plays uniformly over real-valued actions too, and is left out unless it is named.
"""

import sys

import numpy as np

import disco
from disco._src.envs import suites
from disco._src.runs.suite_file import read_suite
from disco._src.runtime import compilation
from disco._src.storage.download import cache_dir

EPISODES = 2000
ZOO_STEPS = 60_000  # And then to the end of the episode.


def on_the_zoo() -> None:
    for game in read_suite("zoo").splits["test"]:
        returns: list[float] = []
        steps = 0
        with disco.make_env(game.env).build() as env:  # type: ignore[attr-defined]
            env.action_space.seed(0)
            while steps < ZOO_STEPS:
                env.reset(seed=len(returns))
                returns.append(0)
                ended = [False]
                while not any(ended):
                    _, reward, *ended, _ = env.step(env.action_space.sample())
                    returns[-1] += float(reward)
                    steps += 1
        error = f"± {np.std(returns, ddof=1) / len(returns) ** 0.5:.3f}, {len(returns)} episodes"
        print(
            f"{game.env}: {np.mean(returns):.3f} measured ({error}), {game.random} held", flush=True
        )


def main(*names: str) -> None:
    compilation.prepare_process(cache_dir() / "jax")
    # With heads of zero, an agent that has not trained is uniform over the legal actions.
    network = {"image_encoder": "flat", "torso": (), "head_deviation": 0.0}
    agent = disco.AgentSettings().updated({"network": network})
    scoring = disco.ScoringSettings(episodes=EPISODES)
    held = {name: low for suite in suites.SUITES.values() for name, (low, _) in suite.games.items()}
    for name in suites.expand(names or [name for name in suites.SUITES if name != "atari"]):
        if name == "zoo":
            on_the_zoo()
            continue
        evaluator = disco.Evaluator(disco.make_env(name), disco.make_rule("ppo"), agent, scoring)
        [result] = evaluator.run({}, [0], steps=0)
        print(f"{name}: {result.score:.3f} measured, {held.get(name)} held", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
