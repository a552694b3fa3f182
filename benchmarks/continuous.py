"""Measures discovered rules on real-valued actions, and rewrites their tables in the docs.

    python -m benchmarks.continuous [PART...]

The parts are pendulum, mujoco, discovery and dimensions. Results are kept under runs/continuous,
and a second call does only what is missing.
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import disco
from benchmarks import pages
from disco._src.core.errors import check_known
from disco._src.evaluation.summary.scores import group_by
from disco._src.runs.process import prepare_process

WORKDIR = Path("runs/continuous")
PENDULUM, PENDULUM_STEPS = "gymnax/Pendulum-v1", 100_000
# Disco103 costs so much for a step that it has only the short budget.
MUJOCO_STEPS = {50_000: ("ppo", "minidisco2", "disco103"), 1_000_000: ("minidisco2",)}
UNSEEN = (
    "motion/test:continuous=True",
    "physics/test:continuous=True",
    "gymnax/Pendulum-v1",
    "gymnax/Reacher-misc",
    "gymnax/Swimmer-misc",
)
UNSEEN_STEPS, UNSEEN_SEEDS = 16_384, 16
DIMENSIONS = (1, 10, 25, 50, 100)


def _records(part: str, rules: Any, envs: Any, **options: Any) -> list[dict[str, Any]]:
    return disco.evaluate(rules, envs, workdir=WORKDIR / part, writers=(), **options).records


def pendulum() -> str:
    own = _records("pendulum", ["ppo", "dpo", "actor_critic"], PENDULUM)
    sampled = _records("sampled", ["minidisco", "minidisco2"], PENDULUM, steps=PENDULUM_STEPS)
    return pages.score_table([x | {"method": x["rule"]} for x in own + sampled])


def mujoco() -> str:
    runs = (
        _records(f"mujoco_{steps}", list(rules), "mujoco", steps=steps, seeds=1)
        for steps, rules in MUJOCO_STEPS.items()
    )
    rows = [
        {"rule": f"`{rule}`", "steps": f"{its[0]['steps']:,}"}
        | {x["env"].partition("/")[2]: f"{x['score']:,.0f}".replace("-", "−") for x in its}
        | {"seconds a game": f"{np.mean([x['seconds'] for x in its]):.0f}"}
        for records in runs
        for rule, its in group_by(records, "rule").items()
    ]
    return pages.markdown(rows)


def discovery() -> str:
    found = disco.discover("continuous", WORKDIR / "discovery", writers=())
    rules = {"start": found.untrained_rule, "discovered": found.rule}
    records = _records("unseen", rules, UNSEEN, steps=UNSEEN_STEPS, seeds=UNSEEN_SEEDS)
    rows = [_gain(env, group_by(runs, "rule")) for env, runs in group_by(records, "env").items()]
    minutes = found.records[-1]["seconds"] / 60
    return (
        f"{pages.markdown(rows)}\n\nThe discovery took {minutes:.0f} minutes. {pages.processor()}"
    )


def _gain(env: str, by_rule: Any) -> dict[str, str]:
    key = "score" if by_rule["start"][0]["normalized_score"] is None else "normalized_score"
    before, after = (np.array([x[key] for x in by_rule[name]]) for name in ("start", "discovered"))

    def text(x: Any) -> str:
        return f"{x:z.{0 if key == 'score' else 2}f}".replace("-", "−")

    gain = "{} [{}, {}]".format(*map(text, pages.paired_gain(before, after)))
    scores = {"start": text(before.mean()), "discovered": text(after.mean())}
    wins = {"seeds that gain": f"{np.sum(after > before)} of {len(after)}"}
    return {"environment": f"`{env}`", **scores, "gain, with its 95% interval": gain, **wins}


class _Reach(disco.Environment):
    """One step, which pays for nearness to a point. So only the agent takes any time."""

    def __init__(self, size: int):
        self.action_space = disco.Box(-np.ones(size), 1)

    def reset(self, task: None, key: jax.Array) -> tuple[None, jax.Array]:
        return None, jnp.ones(8)

    def step(self, task: None, state: None, action: jax.Array, key: jax.Array) -> disco.Step:
        return disco.Step(None, jnp.ones(8), -jnp.sum((action - 0.5) ** 2), jnp.array(True))


def _cost(name: str, size: int) -> str:
    """Of one rollout and its updates: the fastest of several, and the program's memory."""
    env, key = _Reach(size), jax.random.key(0)
    stored = disco.load_rule(name).for_env("reach", env)
    agent = disco.Agent(env, stored.rule, stored.agent)
    state = jax.jit(agent.init)(None, key)
    step = jax.jit(functools.partial(agent.step, stored.params, None)).lower(state, key).compile()

    def seconds() -> float:
        started = time.process_time()
        jax.block_until_ready(step(state, key))
        return time.process_time() - started

    memory: Any = step.memory_analysis()
    megabytes = (memory.temp_size_in_bytes + memory.argument_size_in_bytes) / 1e6
    microseconds = min(seconds() for _ in range(20)) / stored.agent.steps_per_rollout * 1e6
    return f"{microseconds:.0f} µs, {megabytes:.1f} MB"


def _costs() -> Iterator[dict[str, str]]:
    for name in ("ppo", "minidisco2"):
        yield {"rule": f"`{name}`"} | {f"D = {size}": _cost(name, size) for size in DIMENSIONS}


PARTS: dict[str, Callable[[], str]] = {
    "pendulum": pendulum,
    "mujoco": mujoco,
    "discovery": discovery,
    "dimensions": lambda: pages.markdown(list(_costs())),
}


def main(*names: str) -> None:
    check_known("part", names, PARTS)
    prepare_process()
    for name in names or PARTS:
        print(table := PARTS[name]())
        pages.rewrite(pages.PERFORMANCE if name == "dimensions" else pages.RESULTS, {name: table})


if __name__ == "__main__":
    main(*sys.argv[1:])
