"""Times each command from its start to its exit, with an empty cache and with a full one.

  python -m benchmarks.waiting
  python -m benchmarks.waiting --beside=../disco-0.2.0 --repeats=3

The first writes its table into docs/performance.md. The second times the first rows in another
checkout too, in turns.
"""

import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from absl import flags

from benchmarks import command, pages
from disco._src.core.errors import InputError, check_known

_ROOT = Path(__file__).parents[1]
_BESIDE = flags.DEFINE_string("beside", None, "Another checkout, to run in turns with this one.")
_ONLY = flags.DEFINE_list("only", None, "The commands to time. Their table is only printed.")
_REPEATS = flags.DEFINE_integer("repeats", 1, "Runs of each.", lower_bound=1)


class Job(NamedTuple):
    """In `flags`, OUT is a new folder, and IN holds what `_INPUTS` made."""

    command: str
    size: str
    flags: str
    python: str = ""  # The same work as a call, if the command has a function.


_SMALL = "--rule=ppo --env=catch --steps=2000 --seeds=2"
_LARGE = "--rule=ppo --env=minatar --steps=20000 --seeds=4"
_INPUTS = {"small": _SMALL, "large": _LARGE}
_BRIEF_SHELL = {"steps": 1, "warmup.steps": 1, "num_groups": 2, "tasks.test_size": 1}

JOBS = [
    Job("evaluate", "`--help`", "--help"),
    Job(
        "evaluate",
        "2 rules on Acrobot, 4,000 steps, 2 seeds",
        "--rule=ppo --rule=minidisco2 --env=gymnax/Acrobot-v1 --steps=4000 --seeds=2 --workdir=OUT",
        "evaluate(['ppo', 'minidisco2'], 'gymnax/Acrobot-v1', steps=4000, seeds=2, workdir='OUT')",
    ),
    Job("meta_train", "`smoke`", "--config=smoke --workdir=OUT", "discover('smoke', 'OUT')"),
    Job(
        "evaluate",
        "`ppo` on MinAtar, 20,000 steps, 4 seeds",
        f"{_LARGE} --workdir=OUT",
        "evaluate('ppo', 'minatar', steps=20_000, seeds=4, workdir='OUT')",
    ),
    Job(
        "meta_train",
        "`continuous`, 2 meta-steps",
        "--config=continuous --config.meta_steps=2 --workdir=OUT",
        "discover('continuous', 'OUT', overrides={'meta_steps': 2})",
    ),
    *(
        Job(
            "tune",
            f"{trials} trials of {steps:,} steps",
            f"--rule=ppo --env=gymnax/CartPole-v1 --trials={trials} --steps={steps} --workdir=OUT",
            f"tune('ppo', 'gymnax/CartPole-v1', trials={trials}, steps={steps}, workdir='OUT')",
        )
        for trials, steps in [(4, 2000), (32, 20_000)]
    ),
    Job("sweep", "2 evaluations", f"{_SMALL} --sweep=rule.clip=0.1,0.2 --workdir=OUT"),
    Job("sweep", "4 discoveries", "--config=smoke --sweep=seed=0,1,2,3 --workdir=OUT"),
    *(
        Job("analyze", f"{steps:,} steps", f"--rule=minidisco --env=catch {budget} --workdir=OUT")
        for steps, budget in [(2000, "--steps=2000"), (100_000, "--steps=100000")]
    ),
    Job(
        "train_lm",
        "`shell`, 1 step of 2 groups",
        "".join(f"--config.{key}={x} " for key, x in _BRIEF_SHELL.items()) + "--workdir=OUT",
        f"train_lm('shell', 'OUT', overrides={_BRIEF_SHELL})",
    ),
    *(
        Job(name, f"a {size} evaluation's files", arguments.replace("IN", f"IN/{size}"))
        for name, arguments in [
            ("report", "IN/run --output=OUT/report.html"),
            ("view", "IN/traces --output=OUT/rollouts.html"),
            ("play", "IN/agent.npz"),
        ]
        for size in _INPUTS
    ),
    Job("train_offline", "its traces", "IN/small/traces --method=imitation --output=OUT/agent.npz"),
]
_COMPARED = 3  # The first jobs.


def seconds(arguments: list[str], checkout: Path, scratch: Path, cold: bool = False) -> float:
    """Of one new Python process. Each checkout has a cache of its own."""
    cache = scratch / ("cache" if checkout == _ROOT else "other cache")
    if cold:
        shutil.rmtree(cache, ignore_errors=True)
    variables = {name: x for name, x in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    variables["DISCO_CACHE_DIR"] = str(cache)
    with tempfile.TemporaryDirectory(dir=scratch) as out:
        placed = [x.replace("OUT", out).replace("IN/", f"{scratch}/") for x in arguments]
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *placed], cwd=checkout, env=variables, capture_output=True, text=True
        )
        taken = time.perf_counter() - started
    if done.returncode:
        raise InputError(f"python {shlex.join(placed)} failed: {done.stderr[-500:]}")
    return taken


def _as_command(job: Job) -> list[str]:
    return ["-m", f"experiments.{job.command}", *job.flags.split()]


def _make_inputs(scratch: Path) -> None:
    for size, given in _INPUTS.items():
        kept = f"--workdir=IN/{size}/run --save_traces=IN/{size}/traces --save_agents=IN/{size}"
        seconds(_as_command(Job("evaluate", size, f"{given} {kept}")), _ROOT, scratch)
        shutil.copy(min((scratch / size).glob("*.npz")), scratch / size / "agent.npz")


def measure(job: Job, scratch: Path) -> dict[str, str]:
    command.say(f"Timing {job.command}: {job.size}")
    program = ["-c", f"import disco; disco.prepare_process(); disco.{job.python}"]
    samples: dict[str, list[float]] = {"cold": [], "warm": [], "from Python, warm": []}
    for _ in range(_REPEATS.value):
        samples["cold"].append(seconds(_as_command(job), _ROOT, scratch, cold=True))
        samples["warm"].append(seconds(_as_command(job), _ROOT, scratch))
        if job.python:
            seconds(program, _ROOT, scratch)  # It compiles programs of its own.
            samples["from Python, warm"].append(seconds(program, _ROOT, scratch))
    medians = {name: f"{statistics.median(x):.1f}" if x else "" for name, x in samples.items()}
    return {"command": f"`{job.command}`", "input": job.size, **medians}


def compare(job: Job, other: Path, scratch: Path) -> dict[str, str]:
    command.say(f"Timing {job.command} in both: {job.size}")
    samples: dict[tuple[bool, Path], list[float]] = {}
    for _ in range(_REPEATS.value):
        for checkout in (_ROOT, other):
            for cold in (True, False):
                taken = seconds(_as_command(job), checkout, scratch, cold)
                samples.setdefault((cold, checkout), []).append(taken)
    row = {"command": f"`{job.command}`", "input": job.size}
    for name, cold in (("cold", True), ("warm", False)):
        ours, theirs = (statistics.median(samples[cold, x]) for x in (_ROOT, other))
        row[name] = f"{ours:.2f} / {theirs:.2f} = {ours / theirs:.2f}"
    return row


def main() -> None:
    check_known("command", _ONLY.value or (), {job.command for job in JOBS})
    jobs = JOBS[:_COMPARED] if _BESIDE.value else JOBS
    jobs = [job for job in jobs if job.command in (_ONLY.value or [job.command])]
    other = Path(_BESIDE.value or _ROOT).expanduser().resolve()
    if not (other / "experiments" / "evaluate.py").is_file():
        raise InputError(f"{other} is no checkout of disco")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for checkout in {_ROOT, other}:  # Python compiles its modules once.
            seconds(_as_command(JOBS[0]), checkout, scratch)
        if any("IN/" in job.flags for job in jobs):
            _make_inputs(scratch)
        rows = [compare(x, other, scratch) if _BESIDE.value else measure(x, scratch) for x in jobs]
    table = f"{pages.markdown(rows)}\n\nSeconds, on {command.hardware()}."
    print(table)
    if not (_ONLY.value or _BESIDE.value):
        pages.rewrite(pages.PERFORMANCE, {"waiting": table})


if __name__ == "__main__":
    command.run(main)
