"""Runs GRPO, its students and a discovery on the tool tasks, and writes their tables.

    python -m benchmarks.tool_use [PART...]

The parts are `learning` (GRPO, and learning from its traces) and `comparison`. Results are kept
under runs/tool_use, and a second call does only what is missing. With parts named it runs just
those, and leaves the page alone.
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

import disco
from benchmarks import pages
from disco._src.cli import evaluate, meta_train, train_offline
from disco._src.core.errors import unknown_name
from disco._src.evaluation.lifetimes.scoring import score_episodes
from disco._src.evaluation.results import read_results

WORKDIR = Path("runs/tool_use")
FIRST, SEEN, UNSEEN = (
    "tools/longest_file",
    ("tools/longest_file", "tools/find_word"),
    "tools/follow_chain",
)
STUDENT_SEEDS, SCORED_EPISODES = range(3), 10_000

EPISODES, TURNS = 32_768, 7
RATES = (1e-3, 3e-3, 1e-2)
SAME_AGENT = {
    "network.torso": (128, 64),
    "network.layer_norm": True,
    "network.memory_size": 32,
    "group_size": 8,
    "num_envs": 32,
    "rollout_length": TURNS,
}
# Every method takes two steps of its optimiser on each rollout.
_EPOCHS = ("--config.agent.epochs=2", "--config.agent.minibatches=1")
METHODS = {
    "grpo": ("--rule=grpo", *_EPOCHS),
    "ppo": ("--rule=ppo", *_EPOCHS),
    "disco103": (
        "--rule=disco103",
        *("--config.agent.batch_size=None", "--config.agent.fresh_share=1"),
        *("--config.agent.replay_warmup=0", "--config.agent.updates_per_rollout=2"),
        *("--config.rule.num_bins=11", "--config.rule.value_limit=5"),
    ),
    "discovered": (f"--rule={WORKDIR / 'discovery' / 'rule.npz'}",),
}


def _call(command: Callable[[Sequence[str]], int], *flags: object) -> None:
    if status := command(list(map(str, flags))):
        sys.exit(status)


def _teacher() -> Path:
    return next((WORKDIR / "traces").glob("*_seed_0-*"))


def _students() -> dict[str, tuple[str, int, tuple[str, ...]]]:
    """By title: the method, the training step of its traces, and further flags."""
    _, early, half, last = sorted({trace.training_step for trace in disco.read_traces(_teacher())})
    return {
        "Imitation": ("imitation", last, ()),
        "Distillation": ("distillation", last, ()),
        "Offline RL, half way": ("awr", half, ()),
        "Offline RL, early": ("awr", early, ()),
        "Imitation of rewarded episodes, early": ("imitation", early, ("--rewarded_only",)),
    }


def _student_file(method: str, step: int, seed: int) -> Path:
    return WORKDIR / "students" / f"{method}-{step}-{seed}.npz"


def learning() -> None:
    grpo = ("--config=grpo", "--rule=grpo", f"--workdir={WORKDIR / 'first_task'}")
    _call(evaluate.main, *grpo, f"--env={FIRST}", "--seeds=1", f"--save_traces={WORKDIR}/traces")
    _call(evaluate.main, *grpo, f"--env={FIRST}", f"--env={FIRST}:disable=wc")
    for method, step, flags in _students().values():
        for seed in STUDENT_SEEDS:
            if not (output := _student_file(method, step, seed)).exists():
                chosen = f"--method={method}", f"--training_step={step}", f"--config.seed={seed}"
                _call(train_offline.main, _teacher(), *chosen, *flags, f"--output={output}")


def _evaluate(method: str, rate: float, directory: Path, *flags: str) -> None:
    agent = (f"--config.agent.{k}={v}" for k, v in (SAME_AGENT | {"learning_rate": rate}).items())
    budget = f"--steps={EPISODES * TURNS}", f"--workdir={directory}"
    _call(evaluate.main, *METHODS[method], *agent, *budget, *flags)


def _merit(method: str, rate: float) -> float:
    runs = read_results(WORKDIR / "search" / f"{method}-{rate}")
    return float(np.mean(np.nan_to_num([run["score"] for run in runs])))


def _best_rate(method: str) -> float:
    return max(RATES, key=lambda rate: _merit(method, rate))


def comparison() -> None:
    _call(meta_train.main, "--config=tool_use", f"--workdir={WORKDIR / 'discovery'}")
    for method in METHODS:
        for rate in RATES:
            seen = *(f"--env={env}" for env in SEEN), "--seeds=1", "--config.seed=100"
            _evaluate(method, rate, WORKDIR / "search" / f"{method}-{rate}", *seen)
        _evaluate(method, _best_rate(method), WORKDIR / method, f"--env={UNSEEN}", "--seeds=3")


def _scores(scores: Sequence[float]) -> str:
    return f"**{np.mean(scores):.3f}** ({', '.join(f'{x:.3f}' for x in scores)})"


def _student_rows() -> list[dict[str, str]]:
    def score(path: Path) -> float:
        agent, env, key = disco.load_agent(path), disco.make_env(FIRST), jax.random.key(0)
        memory = agent.initial_memory(SCORED_EPISODES)
        return float(
            score_episodes(env, None, agent.policy, memory, SCORED_EPISODES, TURNS, key)[0]
        )

    rewards = [(trace.training_step, trace.reward) for trace in disco.read_traces(_teacher())]
    return [
        {
            "method": title,
            "traces from step": f"{step:,}",
            "their maker's score": f"{np.mean(np.array([r for s, r in rewards if s == step])):.3f}",
            "the new agents'": _scores(
                [score(_student_file(method, step, s)) for s in STUDENT_SEEDS]
            ),
        }
        for title, (method, step, _) in _students().items()
    ]


def _comparison_row(method: str) -> dict[str, str]:
    runs = read_results(WORKDIR / method)
    return {
        "rule": f"`{method}`",
        "search, at each rate": ", ".join(f"{_merit(method, rate):.2f}" for rate in RATES),
        "score": _scores([run["score"] for run in runs]),
        "seconds a seed": f"{np.median([run['seconds'] for run in runs]):.0f}",
    }


def main(*names: str) -> int:
    parts = {part.__name__: part for part in (learning, comparison)}
    for name in set(names) - parts.keys():
        sys.exit(f"error: {unknown_name('part', name, parts)}")
    for name in names or parts:
        parts[name]()
    if not names:
        grpo = [run | {"method": "grpo"} for run in read_results(WORKDIR / "first_task")]
        blocks = {
            "grpo": pages.score_table(grpo),
            "students": pages.markdown(_student_rows()),
            "third task": pages.markdown([_comparison_row(method) for method in METHODS]),
        }
        pages.save(WORKDIR, blocks)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
