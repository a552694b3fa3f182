"""Checks that the device computes what a CPU does, and measures how it scales with a population.

  python -m benchmarks.accelerator [--minutes=9] [--page=docs/performance.md]

It compares one update and its meta-gradient with float64 on the CPU, makes one short run of each
kind, and then grows the population for as long as time and memory last. The table goes into the
page, in place of an earlier one for the same kind of device. A CPU gets small sizes.
"""

import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

import disco
from benchmarks import command, pages
from benchmarks.sides.lifetimes import SMALL_AGENT, Timed
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.packing import Packed, bare, joined, pack
from disco._src.core.types import Tree
from disco._src.meta.gradient import Validation, meta_gradient
from disco._src.runs.process import prepare_process
from disco._src.runtime.precision import full_precision

TOLERANCE = 1e-3  # Of a gradient's length. TF32 gives several times this.
_ENV, _LIFETIME = "generated/train", 12_288
_TINY_AGENT = disco.AgentSettings.from_dict({"network": {"torso": ()}, "rollout_length": 64})
_MARK = "<!-- accelerator -->\n"

_MINUTES = flags.DEFINE_float("minutes", 9, "No population starts that would end later.", 0)
_PAGE = flags.DEFINE_string("page", str(pages.PERFORMANCE), "Where the table goes.")
_TINY = flags.DEFINE_bool("tiny", False, "The least that runs every step. It measures nothing.")


class _Tiny(disco.Rule):
    """REINFORCE on the next reward, which compiles in a second."""

    def heads(self, num_actions: int) -> Tree:
        return {}

    def init_params(self, key: Tree) -> Tree:
        return {"weight": np.float32(1)}

    def targets(self, params: Tree, state: Tree, rollout: Tree, outputs: Tree) -> Tree:
        return params["weight"] * rollout.reward, state

    def loss(self, params: Tree, targets: Tree, rollout: Tree, heads: Tree) -> Tree:
        policy = disco.policy_distribution(heads, rollout.legal_actions)
        return -targets * policy.log_prob(rollout.action)


def parity(stored: disco.StoredRule) -> dict[str, float]:
    """The errors of an update's gradient and of its meta-gradient, relative to their lengths."""
    network = stored.agent.network.updated({"head_deviation": 0.3})
    settings = disco.AgentSettings(network=network, optimizer="sgd", learning_rate=0.1)
    agent, key = disco.Agent(disco.make_env("catch"), stored.rule, settings), jax.random.key(0)

    def start() -> Tree:
        state = agent.init(None, key)
        return state.learner, agent.act(state.learner.params, None, state.actor, key, 0.0)[1]

    @jax.jit
    @full_precision
    def gradients(params: Tree, learner: Tree, batch: disco.Rollout) -> Tree:
        after, _, updates = agent.learn(params, learner, None, batch, jax.random.key(0), 0.0)
        validation = Validation(batch, batch.reward)
        found, _ = meta_gradient(agent, params, updates, after, validation, disco.Objective(0.1))
        first = agent.learner.update(params, learner, trees.index(updates.batch, 0))
        return {"gradient": first.gradient.vector, "meta-gradient": found.vector}

    inputs = jax.device_get((stored.params, *jax.jit(start)()))
    ours = jax.device_get(gradients(*inputs))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = jax.device_get(gradients(*_in_float64(inputs)))
    return {k: float(np.linalg.norm(ours[k] - x) / np.linalg.norm(x)) for k, x in exact.items()}


def _in_float64(tree: Tree) -> Tree:
    def widen(x: Any) -> Any:
        if isinstance(x, Packed):  # It unpacks to the types that it was packed from.
            return joined(pack(_in_float64(bare(x).unpack())), _in_float64(x.beside))
        return x.astype(float) if x.dtype.kind == "f" else x

    return jax.tree.map(widen, tree, is_leaf=lambda x: isinstance(x, Packed))


def short_runs() -> Iterator[str]:
    """What the scaling below leaves out. Each yields its name once it has given finite scores."""
    kinds = {
        "a host environment": ("actor_critic", "gymnasium/CartPole-v1"),
        "a convolution": ("ppo", "gymnax/Pong-misc"),
        "groups with memory": ("grpo", "tools/longest_file"),
    }
    for kind, (rule, env) in list(kinds.items())[: 1 if _TINY.value else None]:
        found = disco.evaluate(rule, env, steps=2048, seeds=2, config={"episodes": 4}, writers=())
        if not np.isfinite([record["score"] for record in found.records]).all():
            raise InputError(f"{rule} on {env} gave a score that is not finite")
        yield kind


def seconds_of_a_step(stored: disco.StoredRule, estimator: str, size: int) -> float:
    """One meta-step of `size` agents, or of `size` lifetimes in antithetic pairs."""
    population = {"size": size // 2 if estimator == "evolution" else size, "lifetimes": _LIFETIME}
    settings = disco.DiscoverySettings.from_dict({"estimator": estimator, "population": population})
    run = disco.Discovery(stored.rule, {_ENV: disco.make_env(_ENV)}, stored.agent, settings)
    states = [run.init(jax.random.key(0), stored.params)]

    def step() -> None:
        states[0], metrics = run.step(states[0])
        if metrics["non_finite_agents"] == population["size"]:
            raise InputError(f"{estimator} with {size} agents gave no finite gradient")

    return statistics.median([Timed(step).run() for _ in range(4)][1:])


def growing(measure: Callable[[int], dict[str, str]], sizes: list[int], deadline: float) -> Tree:
    """Rows for the first of `sizes`, and for each later one that time and memory allow."""
    rows, taken = list[dict[str, str]](), 0.0
    for size in sizes:
        if rows and time.monotonic() + 2 * taken > deadline:
            break
        command.say(f"Measuring a population of {size:,}")
        started = time.monotonic()
        try:
            rows.append(measure(size))
        except (InputError, jax.errors.JaxRuntimeError) as error:
            if not rows or not re.search("would take at least|RESOURCE_EXHAUSTED", str(error)):
                raise
            break
        taken = time.monotonic() - started
    return rows


def write(page: Path, device: str, section: str) -> None:
    """Keeps the sections of other kinds of device."""
    old = page.read_text(encoding="utf-8").partition(_MARK)[2].partition("<!-- end -->")[0]
    others = [
        x for x in re.split(r"(?m)^(?=### )", old) if x and not x.startswith(f"### {device}\n")
    ]
    pages.rewrite(page, {"accelerator": "".join([*others, f"### {device}\n\n{section}\n"])})


def main() -> None:
    deadline, page = time.monotonic() + 60 * _MINUTES.value, Path(_PAGE.value).expanduser()
    if _MARK not in page.read_text(encoding="utf-8"):
        raise InputError(f"{page} has no line {_MARK.strip()} to write after")
    prepare_process()
    stored = disco.load_rule("minidisco").updated({}, SMALL_AGENT)
    if _TINY.value:
        stored = disco.StoredRule("tiny", _Tiny(), {"weight": np.float32(1)}, _TINY_AGENT)
    command.say("Checking parity")
    errors = parity(stored)
    listed = " and ".join(f"{error:.0e} in the {name}" for name, error in errors.items())
    if not all(error < TOLERANCE for error in errors.values()):
        raise InputError(f"this device differs from float64 on the CPU by {listed}")
    ran = ", ".join(short_runs())

    def measure(size: int) -> dict[str, str]:
        meta_step, generation = (
            seconds_of_a_step(stored, estimator, size)
            for estimator in ("meta_gradient", "evolution")
        )
        return {
            "agents": f"{size:,}",
            "meta-steps a second": command.spread([1 / meta_step]),
            "agents' meta-gradients a second": command.spread([size / meta_step]),
            "lifetimes a second": command.spread([size / generation]),
        }

    device = jax.devices()[0]
    sizes = [4, 16] if device.platform == "cpu" else [16, 256, 4096, 16_384]
    rows = growing(measure, sizes[:1] if _TINY.value else sizes, deadline)
    section = (
        f"{pages.markdown(rows)}\n\n{command.hardware()}. The error against float64 is {listed}. "
        f"Short runs passed with {ran}."
    )
    write(page, "CPU" if device.platform == "cpu" else device.device_kind, section)
    print(f"{section}\nSaved in {page}.")


if __name__ == "__main__":
    command.run(main)
