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
from disco import allocator, compilation, learner
from disco.meta import backward


class Variant(NamedTuple):
    label: str
    overrides: dict[str, str] = {}  # noqa: RUF012 (never changed)
    patch: Callable[[], Any] | None = None


def _redo_updates() -> None:
    def redo(*arguments: Any) -> backward.Pulled:
        return backward.by_redoing(*arguments[:-1])

    mock.patch.object(backward, "by_slope", redo).start()


def _plain_gradient() -> None:
    mock.patch.object(learner, "mixed_mode_grad", jax.grad).start()


def _default_compiler() -> None:
    compilation.CPU_OPTIONS.clear()
    mock.patch.object(compilation, "_LOOPS_FLAG", "").start()


def _default_allocator() -> None:
    mock.patch.object(allocator, "keep_freed_memory").start()


def _device_for_each_core() -> None:
    jax.config.update("jax_num_cpu_devices", command.num_cores())


_BFLOAT16 = {"agent.network.precision": "bfloat16", "rule.precision": "bfloat16"}
_MINIBATCHES = {"agent.epochs": "2", "agent.minibatches": "4"}
# By group: the config, and its variants. The first is what the others are compared with.
GROUPS = {
    "notebook": (
        "notebook",
        [
            Variant("as it is"),
            Variant("reverse-over-reverse", patch=_redo_updates),
            Variant("the allocator left alone", patch=_default_allocator),
            Variant("XLA's default options", patch=_default_compiler),
            Variant("both agents under vmap", {"population.agents_at_once": "2"}),
            Variant("bfloat16", _BFLOAT16),
        ],
    ),
    "minibatches": (
        "notebook",
        [
            Variant("forward-over-reverse", _MINIBATCHES),
            Variant("reverse-over-reverse", _MINIBATCHES, _plain_gradient),
        ],
    ),
    "quickstart": (
        "quickstart",
        [
            Variant("as it is"),
            Variant("reverse-over-reverse", patch=_redo_updates),
            Variant("XLA's default options", patch=_default_compiler),
            Variant("a device for each core", patch=_device_for_each_core),
        ],
    ),
}
_HOST_RUNS = {"atari/pong": 8192, "gymnasium/Acrobot-v1": 40_960}

_ONLY = flags.DEFINE_multi_enum("only", [*GROUPS, "overlap"], [*GROUPS, "overlap"], "Groups.")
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
    """ppo with its default settings for the game."""

    def __init__(self, env: str, overlap: bool):
        stored = disco.load_rule("ppo").for_env(env)
        agent = stored.agent.updated({"overlap": overlap})
        scoring = disco.ScoringSettings(episodes=1, max_episode_steps=1)
        self._evaluator = disco.Evaluator(disco.make_env(env), stored.rule, agent, scoring)

    def seconds(self, steps: int) -> float:
        return self._evaluator.run({}, [0], steps)[0].seconds


def compare_overlap() -> str:
    rows = []
    for env, steps in _HOST_RUNS.items():
        command.say(f"Training on {env}")
        with (
            process.started(HostTraining, env, False, ours=True) as in_turn,
            process.started(HostTraining, env, True, ours=True) as overlapped,
        ):
            rounds = [[s.call("seconds", steps) for s in (in_turn, overlapped)] for _ in range(3)]
        rows.append((f"{env}, {steps:,} steps", *map(command.spread, zip(*rounds, strict=True))))
    headers = ("ppo", "in turn (s)", "overlapped (s)")
    return tabulate.tabulate(rows, headers, "github", disable_numparse=True)


def main() -> None:
    for name in _ONLY.value:
        print(compare_overlap() if name == "overlap" else compare(*GROUPS[name]), "\n", flush=True)
    print(f"{command.hardware()}.")


if __name__ == "__main__":
    command.run(main)
