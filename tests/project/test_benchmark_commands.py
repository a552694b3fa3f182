"""Runs each benchmark that the manual names, in a copy of the project, with its sizes cut down.

These compile much that no other test does, so they run only with `./run.sh test -m benchmarks`.
"""

import csv
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from builders import pages
from tiny_models import needs_sandbox, write_model

ROOT = Path(__file__).parents[2]
benchmark = pytest.mark.benchmarks
_BLOCK = r"(<!-- (?!end)([\w ]+) -->\n)(.*?)(?=<!-- end -->)"
_HELPERS = """
import disco

def force(module, name, **fixed):
    function = getattr(module, name)
    def call(*arguments, **options):
        return function(*arguments, **options | fixed)
    setattr(module, name, call)
"""


def blocks(root):
    """The generated tables of the docs that are not empty."""
    found = (x for page in pages(root) for x in re.findall(_BLOCK, page.read_text("utf-8"), re.S))
    return {name: text for _, name, text in found if text}


def rows(text):
    """The first cell of each row of its tables."""
    return re.findall(r"^\| *`?(.*?)`? *\|", re.sub(r".*\n\|[-|]+\n", "", text), re.MULTILINE)


@pytest.fixture
def run(tmp_path, request):
    """Runs the benchmark that the test is named for, after `cuts`, and gives what it printed."""
    for folder in ("benchmarks", "configs", "docs", "experiments"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for page in pages(tmp_path):
        page.write_text(re.sub(_BLOCK, r"\1", page.read_text("utf-8"), flags=re.S), "utf-8")
    name = re.sub(
        "^(transfer|discovery|minidisco3)_", r"\1.", request.node.name.removeprefix("test_")
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}

    def start(*arguments, cuts=""):
        source, last = tmp_path / f"benchmarks/{name.replace('.', '/')}.py", "if __name__ =="
        text = source.read_text("utf-8").replace(last, f"{_HELPERS}{cuts}\n{last}")
        source.write_text(text, "utf-8")
        command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    return start


def test_every_benchmark_that_the_docs_name_has_a_test():
    text = "".join(page.read_text("utf-8") for page in pages(ROOT))
    named = {x.replace(".", "_") for x in re.findall(r"[` ]benchmarks\.([\w.]*\w)", text)}
    elsewhere = {"accelerator", "release"}  # In test_benchmarks.py.
    assert {x for x in named if f"test_{x}" not in globals()} == elsewhere


@benchmark
def test_transfer_page(run, tmp_path):
    run()
    assert {"overview", "by environment"} < blocks(tmp_path).keys()
    assert blocks(tmp_path).items() < blocks(ROOT).items()


@benchmark
def test_minidisco3_coefficients(run, tmp_path):
    (figure := tmp_path / "docs/minidisco3.png").unlink()
    run(cuts="CONTRASTING = CONTRASTING[:1]")
    assert figure.read_bytes().startswith(b"\x89PNG")


@benchmark
def test_minidisco3_bsuite(run, tmp_path):
    run("bandit/0", "ppo", cuts="STORED.write_text('run')")
    assert {*rows(blocks(tmp_path)["bsuite"])} == {
        "ppo`, bandit/0",
        "DreamerV3, published",
        "Boot DQN, published",
    }


@benchmark
def test_minidisco3_mechanisms(run, tmp_path):
    run(cuts="FAMILIES, GAMES = {}, {'Catch': 'catch/3x3'}\nSTEPS, GAME_SEEDS = 512, 1")
    assert rows(blocks(tmp_path)["mechanisms"]) == rows(blocks(ROOT)["mechanisms"])


@benchmark
def test_minidisco3_constants(run, tmp_path):
    import disco

    few = "{'meta_steps': 1, 'envs': 'catch/3x3', 'population': {'shares': (), 'size': 1, "
    few += "'env_lifetimes': ((512,),)}}"
    cuts = "whole = disco.discover\n"
    cuts += f"disco.discover = lambda *x, overrides, **_: whole(*x, overrides=overrides | {few})"
    (stored := tmp_path / "benchmarks/minidisco3/results/constants.npz").unlink()
    run(cuts=cuts)
    weights = disco.load_rule(stored).params["controller"]
    assert [name for name, x in weights.items() if x.any()] == ["constants"]


@benchmark
def test_minidisco3_zoo(run, tmp_path):
    run("mujoco", cuts="ON_MUJOCO |= {'steps': 256, 'seeds': 1}")
    assert blocks(tmp_path)["zoo"] == blocks(ROOT)["zoo"]
    assert rows(blocks(tmp_path)["mujoco"]) == rows(blocks(ROOT)["mujoco"])
    assert "," not in blocks(tmp_path)["mujoco"]  # One seed.


@benchmark
def test_transfer_optima(run):
    from benchmarks.transfer.games import CANDIDATES

    held = [x.optimum for x in CANDIDATES if "FrozenLake" in x.env or "MiniGrid" in x.env]
    assert [float(line.split()[-1]) for line in run().splitlines()] == held


@benchmark
def test_transfer_games(run):
    cuts = "CANDIDATES = [Candidate('catch', 512, 512, 8)]\n"
    cuts += "PANEL, PANEL_SEEDS, LONG_SEEDS = ('ppo', 'q_lambda'), 2, 1"
    assert re.fullmatch(r"catch \S+ \{'steps': 512, .*'long_scores': \{'.*\n", run(cuts=cuts))


@benchmark
def test_transfer_scores(run, tmp_path):
    from disco._src.evaluation.results import read_results

    run("ppo", cuts="force(disco, 'evaluate', steps=256, seeds=1)")
    records = read_results(tmp_path / "benchmarks/transfer/results/test/ppo")
    assert [x["steps"] for x in records] == [256] * 21


@pytest.mark.slow
def test_discovery_page(run, tmp_path):
    (figure := tmp_path / "docs/discovery.png").unlink()
    run()
    assert blocks(tmp_path) == {x: blocks(ROOT)[x] for x in ("discovery", "quickstart")}
    assert figure.read_bytes().startswith(b"\x89PNG")


@benchmark
def test_discovery_scores(run, tmp_path):
    cuts = "SEEDS, _UNWATCHED['meta_steps'] = [5], 2\n"
    run("meta_gradients", cuts=cuts + "force(disco, 'evaluate', envs='catch', steps=256, seeds=2)")
    stored = tmp_path / "benchmarks/discovery/results/held_out/meta_gradients.csv"
    with stored.open(encoding="utf-8", newline="") as file:
        runs = [(x["discovery_seed"], x["seed"], x["steps"]) for x in csv.DictReader(file)]
    assert runs == [("5", "0", "256"), ("5", "1", "256")]


@benchmark
def test_coverage(run, tmp_path):
    cuts = "SEEDS = DISCOVERIES = RATIOS = (3,)\n"
    run(cuts=cuts + "_POPULATION, TRIALS, _SCREENING_TRIALS = 200, 4, 4")
    for name in ("coverage", "study coverage"):
        assert rows(blocks(tmp_path)[name]) == rows(blocks(ROOT)[name])


@benchmark
def test_own_loop(run, tmp_path):
    run(cuts="STEPS, SEEDS = 256, 1")
    assert rows(blocks(tmp_path)["own loop"]) == rows(blocks(ROOT)["own loop"])


@benchmark
def test_waiting(run):
    cuts = "JOBS = [JOBS[0], *(x for x in JOBS if x.command == 'play')]\n_INPUTS['large'] = _SMALL"
    assert rows(run(cuts=cuts)) == ["evaluate", "play", "play"]


@benchmark
def test_random_scores(run):
    measured, held = map(float, re.findall(r"(\S+) (?:measured|held)", run("gymnax/CartPole-v1")))
    assert measured == pytest.approx(held, abs=1)


@benchmark
def test_bsuite_package(run):
    pytest.importorskip("bsuite")
    row = run("--rule=actor_critic", "--setting=bandit_noise/0", "--seeds=2").splitlines()[2]
    ours, theirs, *_ = map(float, re.findall(r"(\S+) ±", row))
    assert ours == pytest.approx(theirs, abs=0.15) and ours > 0.6


def _tiny_shell(folder):
    small = {"model.name": str(write_model(folder)), "tasks.test_size": 1, "num_groups": 3}
    return small | {"warmup.batch_size": 2, "episodes.max_turn_tokens": 2}


@benchmark
def test_sums(run, tmp_path):
    pytest.importorskip("reasoning_gym")
    small = {"model.name": str(write_model(tmp_path / "tiny")), "tasks.test_size": 2, "steps": 1}
    run(cuts=f"SEEDS = (0,)\nforce(disco, 'train_lm', overrides={small})")
    assert rows(blocks(tmp_path)["sums"]) == ["start", "grpo"]


@benchmark
@needs_sandbox
def test_shell(run, tmp_path):
    cuts = f"""
SEEDS, train_lm = (0,), disco.train_lm
def briefly(config, workdir, overrides):
    overrides = {{"steps": 1, "warmup.steps": 1}} | overrides | {_tiny_shell(tmp_path / "tiny")}
    return train_lm(config, workdir, overrides=overrides)
disco.train_lm = briefly
"""
    run(cuts=cuts)
    found = blocks(tmp_path)
    assert "perfect teacher scores 0.00" in found["shell control"]
    assert rows(found["shell seeds"]) == rows(blocks(ROOT)["shell seeds"])


@benchmark
@needs_sandbox
def test_trl_step(run, tmp_path):
    cuts = f"_Run, _UNTIMED, small = LanguageRun, 0, {_tiny_shell(tmp_path / 'tiny')}\n"
    cuts += "BATCHES = ((2, 2),)\n"
    cuts += "LanguageRun = lambda name, changes, trust: _Run(name, small | changes, trust)"
    run("--repeats=1", "--dtypes=float32", cuts=cuts)
    assert rows(blocks(tmp_path)["trl"]) == ["float32"]


@benchmark
def test_lifetimes(run):
    cuts = "GAMES, POPULATION = GAMES[:1], POPULATION._replace(steps=1024, lifetimes=2)"
    measured = rows(run("--repeats=1", cuts=cuts))
    assert measured == ["ppo_equal", "population", "meta_step", "evolution"]
