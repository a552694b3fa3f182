"""Resident memory a tenth of the way through long runs, and at their end.

python -m benchmarks.memory
"""

import jax
import psutil

import disco
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.runtime import compilation
from disco._src.storage.download import cache_dir

# Ten times the classic suite's budget, and what a laptop has patience for on the host.
STEPS = {"gymnax/CartPole-v1": 5_000_000, "gymnasium/FrozenLake-v1": 500_000, "atari/pong": 20_480}
DISCOVERY = {"envs": "gymnax/CartPole-v1,gymnasium/FrozenLake-v1", "meta_steps": "600"}


def megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def during_evaluation(env: str, steps: int) -> list[float]:
    stored, samples = disco.load_rule("ppo"), []
    # No encoder, since it is the emulator that could leak.
    agent = stored.agent.updated({"network": {"image_encoder": "flat"}})
    scoring = disco.ScoringSettings(episodes=1)
    evaluator = disco.Evaluator(disco.make_env(env), stored.rule, agent, scoring)
    evaluator.run(stored.params, [0], steps, lambda updates: samples.append(megabytes()))
    return samples


def during_discovery() -> list[float]:
    run, samples = DiscoveryRun("smoke", DISCOVERY), []
    state = run.discovery.init(jax.random.key(0))
    for _ in range(run.config.meta_steps):
        state, _ = run.discovery.step(state)
        samples.append(megabytes())
    return samples


def report(name: str, samples: list[float]) -> None:
    print(f"{name}: {samples[len(samples) // 10]:,.0f} MB, then {samples[-1]:,.0f} MB", flush=True)


def main() -> None:
    compilation.prepare_process(cache_dir() / "jax")
    for env, steps in STEPS.items():
        report(f"ppo on {env}, {steps:,} steps", during_evaluation(env, steps))
    report(f"smoke discovery with {DISCOVERY}", during_discovery())


if __name__ == "__main__":
    main()
