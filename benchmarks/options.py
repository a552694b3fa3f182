"""What each choice in docs/performance.md is worth: the same work with it and without it.

python -m benchmarks.options [--only=GROUP]
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import tabulate
from absl import flags

import disco
from benchmarks import command
from benchmarks.sides import process
from benchmarks.sides.discovery import MetaStep
from benchmarks.sides.ours import Ours
from disco._src.runtime import allocator, compilation, cpu


class Variant(NamedTuple):
    label: str
    overrides: dict[str, str] = {}  # noqa: RUF012 (never changed)
    patch: Callable[[], Any] | None = None


def _default_compiler() -> None:
    cpu.OPTIONS.clear()
    mock.patch.object(cpu, "_LOOPS_FLAG", "").start()


def _default_allocator() -> None:
    mock.patch.object(allocator, "_set").start()


def _one_device() -> None:
    jax.config.update("jax_num_cpu_devices", 1)


_BFLOAT16 = {"agent.network.precision": "bfloat16", "rule.precision": "bfloat16"}
_MIXED = {"meta_gradient.mode": "forward_over_reverse"}
_REVERSE = {"meta_gradient.mode": "reverse_over_reverse"}
_MINIBATCHES = {"agent.epochs": "2", "agent.minibatches": "4"}
# By group: the config, and its variants. The first is what the others are compared with.
GROUPS = {
    "notebook": (
        "notebook",
        [
            Variant("as it is"),
            Variant("the allocator left alone", patch=_default_allocator),
            Variant("XLA's default options", patch=_default_compiler),
            Variant("one device", patch=_one_device),
            Variant("bfloat16", _BFLOAT16),
        ],
    ),
    "modes": (
        "notebook",
        [
            Variant("as it is"),
            Variant("forward-over-reverse", _MIXED),
            Variant("reverse-over-reverse", _REVERSE),
        ],
    ),
    "minibatches": (
        "notebook",
        [
            Variant("in minibatches", _MINIBATCHES),
            Variant("in minibatches, forward-over-reverse", _MINIBATCHES | _MIXED),
        ],
    ),
    "quickstart": (
        "quickstart",
        [
            Variant("as it is"),
            Variant("reverse-over-reverse", _REVERSE),
            Variant("XLA's default options", patch=_default_compiler),
            Variant("one device", patch=_one_device),
        ],
    ),
}
# Sizes at which playing and learning take about as long, which is where overlap can gain most.
_HOST_GAME, _HOST_STEPS = "atari/pong:num_threads=1", 10_240
_HOST_AGENT = {
    "network": {"image_encoder": "flat", "torso": (32,)},
    "num_envs": 8,
    "rollout_length": 8,
    "epochs": 4,
    "minibatches": 1,
}
_NAMES = [*GROUPS, "allocator", "overlap"]

_ONLY = flags.DEFINE_multi_enum("only", _NAMES, _NAMES, "The tables to make.")
_REPEATS = flags.DEFINE_integer("repeats", 7, "Timed calls of each variant.", 1)


class Patched(MetaStep):
    def __init__(self, config: str, variant: Variant):
        if variant.patch is not None:
            variant.patch()
        compilation.prepare_process(None)
        super().__init__(config, variant.overrides)


def compare(config: str, variants: list[Variant]) -> str:
    with contextlib.ExitStack() as stack:
        sides, prepared = [], []
        for variant in variants:
            command.say(f"Compiling {config}, {variant.label}")
            starting = process.started(Patched, config, variant, ours=False)
            sides.append(stack.enter_context(starting))
            prepared.append(sides[-1].prepare("meta_step"))
        seconds = process.alternate(sides, _REPEATS.value)
    rows = [
        (
            variant.label,
            command.spread(times),
            command.spread([work.temporary_bytes], 1e-6),
            command.spread([work.compile_seconds]),
        )
        for variant, times, work in zip(variants, seconds, prepared, strict=True)
    ]
    headers = (config, "one meta-step (s)", "temporary (MB)", "compiling (s)")
    return tabulate.tabulate(rows, headers, "github", disable_numparse=True)


class HostTraining:
    def __init__(self, overlap: bool):
        agent = disco.AgentSettings.from_dict(_HOST_AGENT | {"overlap": overlap})
        env, rule = disco.make_env(_HOST_GAME), disco.make_rule("ppo")
        scoring = disco.ScoringSettings(episodes=1, max_episode_steps=1)
        self._evaluator = disco.Evaluator(env, rule, agent, scoring)

    def seconds(self) -> float:
        return self._evaluator.run({}, [0], _HOST_STEPS)[0].seconds


def compare_overlap() -> str:
    with (
        process.started(HostTraining, False, ours=True) as in_turn,
        process.started(HostTraining, True, ours=True) as overlapped,
    ):
        rounds = [[side.call("seconds") for side in (in_turn, overlapped)] for _ in range(3)]
    row = (f"{_HOST_GAME}, {_HOST_STEPS:,} steps", *map(command.spread, zip(*rounds, strict=True)))
    headers = ("ppo", "in turn (s)", "overlapped (s)")
    return tabulate.tabulate([row], headers, "github", disable_numparse=True)


class DefaultAllocator(Ours):
    def __init__(self) -> None:
        _default_allocator()
        compilation.prepare_process(None)
        super().__init__(None)


def compare_allocator() -> str:
    with (
        process.started(Ours, None, ours=True) as kept,
        process.started(DefaultAllocator, ours=False) as returned,
    ):
        for side in (kept, returned):
            side.prepare("learner_step", side.call("agent_weights", "learner_step"))
        seconds = process.alternate([kept, returned], 3 * _REPEATS.value)
    row = ("learner_step", *(command.spread(side, 1e3) for side in seconds))
    headers = ("work", "as it is (ms)", "the allocator left alone (ms)")
    return tabulate.tabulate([row], headers, "github", disable_numparse=True)


def main() -> None:
    others = {"allocator": compare_allocator, "overlap": compare_overlap}
    for name in _ONLY.value:
        print(others[name]() if name in others else compare(*GROUPS[name]), "\n", flush=True)
    print(f"{command.hardware()}.")


if __name__ == "__main__":
    command.run(main)
