"""What a user does on the first day with an accelerator. Each part yields rows as it measures."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import disco
from benchmarks import command
from benchmarks.sides import language, parity, peer, process
from benchmarks.sides.lifetimes import SMALL_AGENT, Job, OurLifetimes, RejaxLifetimes, Timed
from benchmarks.sides.ours import Ours
from disco._src.core.errors import InputError
from disco._src.core.types import Tree
from disco._src.language.run.language_run import LanguageRun
from disco._src.runs.checkpoints import Checkpoints

# Of a gradient's length: in float32, and with disco's own precision, which may be TF32.
_TOLERANCES = {"highest": 1e-3, None: 5e-2}
_MIXTURE = ("generated/train", "gymnax/Acrobot-v1", "gymnax/Breakout-MinAtar")
_TINY_AGENT: dict[str, Any] = {"network": {"torso": ()}, "num_envs": 4, "rollout_length": 16}
_REPEATS = 3

Row = tuple[str, str]  # What was done, and what was measured.


class Setting(NamedTuple):
    agents: int  # The unit of every population.
    steps: int  # Of a lifetime.
    is_tiny: bool  # With the least networks and environments, as a rehearsal.
    peer: Path | None  # A checkout of the release.
    model: str | None  # In place of the language model of configs/shell.py.


def accuracy(setting: Setting) -> Iterator[Row]:
    for precision, tolerance in _TOLERANCES.items():
        if precision is None and jax.default_backend() == "cpu":
            break  # It is the same there.
        errors = parity.errors(_rule(setting), precision)
        listed = " and ".join(f"{error:.0e} in the {name}" for name, error in errors.items())
        if not all(error < tolerance for error in errors.values()):
            raise InputError(f"this device differs from float64 on the CPU by {listed}")
        yield f"Error against float64, {'in float32' if precision else 'by default'}", listed


def mixture(setting: Setting) -> Iterator[Row]:
    """Meta-gradients on several environments, and then a checkpoint of that population."""
    names = ("catch/3x3", "catch/4x4") if setting.is_tiny else _MIXTURE
    size = len(names) * setting.agents
    discovery, state, seconds = _meta_steps(setting, "meta_gradient", names, size)
    yield f"A meta-step of {size:,} agents on {len(names)} environments", _seconds(seconds)

    shapes = discovery.saved(discovery.state_shapes())
    with tempfile.TemporaryDirectory() as folder:
        with Checkpoints(Path(folder), shapes) as checkpoints:
            started = time.perf_counter()
            checkpoints.save(1, discovery.saved(state))
            pause = time.perf_counter() - started
        written = time.perf_counter() - started
        megabytes = sum(x.stat().st_size for x in Path(folder).rglob("*") if x.is_file()) / 1e6
        with Checkpoints(Path(folder), shapes) as checkpoints:
            read = Timed(lambda: discovery.resumed(checkpoints.restore(1))).run()
    times = f"a pause of {_seconds(pause)}, written in {_seconds(written)}"
    yield f"Its first checkpoint, of {megabytes:,.1f} MB", f"{times}, read in {_seconds(read)}"


def evolution(setting: Setting) -> Iterator[Row]:
    names = ("catch/3x3",) if setting.is_tiny else _MIXTURE[:1]
    lifetimes = 4 * setting.agents
    *_, seconds = _meta_steps(setting, "evolution", names, lifetimes // 2)
    yield (
        f"A generation of {lifetimes:,} lifetimes of {_generation(setting):,} steps",
        _seconds(seconds),
    )


def tuning(setting: Setting) -> Iterator[Row]:
    """With settings of one shape, so that its trials share a program."""
    env = "catch/3x3" if setting.is_tiny else "gymnax/Breakout-MinAtar"
    trials = min(setting.agents, 32)
    space = dict.fromkeys(["agent.num_envs", "agent.rollout_length"])
    options: dict[str, Any] = {"config": _config(setting), "writers": (), "test_seeds": 0}
    started = time.perf_counter()
    found = disco.tune("ppo", env, trials=trials, steps=setting.steps, space=space, **options)
    wall = time.perf_counter() - started
    _check_finite([run.score for run in found.searches[0].trials[0].runs])
    what = f"`tune` of PPO on {env}, {trials} trials of {setting.steps:,} steps"
    yield what, f"{_seconds(wall)}, with compiling"


def host(setting: Setting) -> Iterator[Row]:
    env = "gymnasium/CartPole-v1"
    seeds = min(setting.agents, 8)
    steps = max(setting.steps // 8, 64)
    options: dict[str, Any] = {"config": _config(setting), "writers": ()}
    started = time.perf_counter()
    records = disco.evaluate("ppo", env, steps=steps, seeds=seeds, **options).records
    wall = time.perf_counter() - started
    _check_finite([record["score"] for record in records])
    what = f"`evaluate` of PPO on {env}, {seeds} seeds of {steps:,} steps"
    yield what, f"{_seconds(wall)}, with compiling"


def language_model(setting: Setting) -> Iterator[Row]:
    tokens = 2 if setting.is_tiny else 24
    changes = language.one_turn(tokens) | ({"model.name": setting.model} if setting.model else {})
    changes |= {"num_groups": 1, "group_size": 2} if setting.is_tiny else {}
    run = LanguageRun("shell", changes, False)
    run.load()
    step = Timed(language.our_step(run, language.tasks_of(run), tokens))
    (seconds,) = process.alternate([step], repeats=1)  # The first two steps compile.
    what = f"{run.config.num_groups * run.config.group_size} answers of {tokens} tokens"
    yield f"A GRPO step of {Path(run.config.model.name).name}, {what}", _seconds(seconds[0])


def rejax(setting: Setting) -> Iterator[Row]:
    """One run, and a population, which rejax takes under `vmap`. Both sides have two MLPs."""
    game, torso = ("CartPole-v1", (8,)) if setting.is_tiny else ("Breakout-MinAtar", (128, 128))
    job = Job(game, torso, 32, setting.steps, 1, separate_policy=True)
    jobs = [job._replace(lifetimes=setting.agents), job][: 1 if setting.is_tiny else 2]
    # One side after the other, since a TPU serves one process at a time.
    with process.started(OurLifetimes, ours=True) as side:
        ours = [_median(side, "ppo", job) for job in jobs]
    with process.started(RejaxLifetimes, ours=False) as side:
        for job, seconds in zip(jobs, ours, strict=True):
            theirs = _median(side, "ppo", job, job.lifetimes > 1)
            what = f"PPO on {game}, {job.lifetimes:,} × {job.steps:,} steps"
            yield what, _beside(seconds, "rejax", theirs)


def release(setting: Setting) -> Iterator[Row]:
    what = "A meta-step of the release's notebook"
    if setting.peer is None:
        yield what, "not run, as there is no `--peer`"
        return
    with process.started(Ours, setting.peer / peer.WEIGHTS, ours=True) as side:
        weights = side.call("agent_weights", "meta_step")
        ours = _median(side, "meta_step", weights)
    with process.started(peer.Peer, setting.peer, False, ours=False) as side:
        yield what, _beside(ours, "the release", _median(side, "meta_step", weights))


class Part(NamedTuple):
    measure: Callable[[Setting], Iterator[Row]]
    share: int  # Of the time, most of which goes to compiling.
    has_sides: bool = False  # Then it leaves the device to processes of its own.


PARTS = {
    "accuracy": Part(accuracy, 5),
    "mixture": Part(mixture, 9),
    "evolution": Part(evolution, 4),
    "tuning": Part(tuning, 4),
    "host": Part(host, 4),
    "language_model": Part(language_model, 7),
    "rejax": Part(rejax, 7, has_sides=True),
    "release": Part(release, 9, has_sides=True),
}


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


def _rule(setting: Setting) -> disco.StoredRule:
    if not setting.is_tiny:
        return disco.load_rule("minidisco").updated({}, SMALL_AGENT)
    agent = disco.AgentSettings.from_dict(_TINY_AGENT)
    return disco.StoredRule("tiny", _Tiny(), {"weight": np.float32(1)}, agent)


def _config(setting: Setting) -> dict[str, Any]:
    return {"episodes": 4} | ({"agent": _TINY_AGENT} if setting.is_tiny else {})


def _generation(setting: Setting) -> int:
    """The steps of a lifetime in a discovery."""
    return min(setting.steps, 12_288)


def _meta_steps(
    setting: Setting, estimator: str, names: tuple[str, ...], size: int
) -> tuple[disco.Discovery, Tree, float]:
    """A discovery, its state after a few meta-steps, and the median seconds of one."""
    stored = _rule(setting)
    population = {"size": size, "lifetimes": _generation(setting)}
    settings = disco.DiscoverySettings.from_dict({"estimator": estimator, "population": population})
    envs = {name: disco.make_env(name) for name in names}
    discovery = disco.Discovery(stored.rule, envs, stored.agent, settings)
    state = discovery.init(jax.random.key(0), stored.params)

    def step() -> None:
        nonlocal state
        state, metrics = discovery.step(state)
        if metrics["non_finite_agents"] == size:
            raise InputError("no agent gave a finite gradient")

    (seconds,) = process.alternate([Timed(step)], _REPEATS, warm_up=1)
    return discovery, state, statistics.median(seconds)


def _median(side: process.Side, work: str, *arguments: Any) -> float:
    side.prepare(work, *arguments)
    return statistics.median(process.alternate([side], _REPEATS, warm_up=1)[0])


def _check_finite(scores: list[Any]) -> None:
    if not np.isfinite(np.array(scores, float)).all():
        raise InputError("a score is not finite")


def _beside(ours: float, name: str, theirs: float) -> str:
    return f"{_seconds(ours)}, and {name} {_seconds(theirs)}: {theirs / ours:.1f}×"


def _seconds(seconds: float) -> str:
    return f"{command.spread([seconds])} s"
