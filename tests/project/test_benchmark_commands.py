"""Runs each benchmark that the manual names, in a copy of the project, with its sizes cut down.

These compile much that no other test does, so they run only with `./run.sh test -m benchmarks`.
"""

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

def force(module, name, overrides={}, **fixed):
    function = getattr(module, name)
    def call(*arguments, **options):
        if overrides:
            options["overrides"] = options.get("overrides", {}) | overrides
        return function(*arguments, **options | fixed)
    setattr(module, name, call)

def add_flags(command, *flags):
    main = command.main
    command.main = lambda given: main([*given, *flags])

BRIEF = {"meta_steps": 1, "validation.envs": ()}
BRIEF_FLAGS = [f"--config.{key}={x}" for key, x in BRIEF.items()]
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
    for folder in ("benchmarks", "configs", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for page in pages(tmp_path):
        page.write_text(re.sub(_BLOCK, r"\1", page.read_text("utf-8"), flags=re.S), "utf-8")
    name = request.node.name.removeprefix("test_").replace("transfer_", "transfer.")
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
    assert len(named) > 20
    elsewhere = {"accelerator", "release"}  # In test_benchmarks.py.
    assert {x for x in named if f"test_{x}" not in globals()} == elsewhere


@benchmark
def test_transfer_page(run, tmp_path):
    run()
    assert {"overview", "by game"} < blocks(tmp_path).keys()
    assert blocks(tmp_path).items() < blocks(ROOT).items()


@benchmark
def test_transfer_card(run, tmp_path):
    run(cuts="CONTRASTING = CONTRASTING[:1]")
    assert {"ladder", "ladder on tasks", "weights"} < blocks(tmp_path).keys()
    assert blocks(tmp_path).items() < blocks(ROOT).items()


@benchmark
def test_transfer_cost(run, tmp_path):
    run(cuts="STEPS, SEEDS = 512, 1")
    assert rows(blocks(tmp_path)["cost"]) == rows(blocks(ROOT)["cost"])


@benchmark
def test_transfer_optima(run):
    from benchmarks.transfer.games import CANDIDATES

    held = [x.optimum for x in CANDIDATES if "FrozenLake" in x.env or "MiniGrid" in x.env]
    assert [float(line.split()[-1]) for line in run().splitlines()] == held


@benchmark
def test_transfer_games(run):
    cuts = "CANDIDATES = [Candidate('catch', 512, 512, 8)]\n"
    cuts += "PANEL = Panel(('ppo', 'actor_critic'), 2, 1)"
    assert re.fullmatch(r"catch \S+ \{'steps': 512, .*'long_scores': \{'.*\n", run(cuts=cuts))


@benchmark
def test_transfer_rivals(run, tmp_path):
    from benchmarks.transfer.rivals import ALL
    from disco._src.search.tuning.tuning_file import read_searches

    names, stored = ("actor_critic", "actor_critic_retuned"), "benchmarks/transfer/results/rivals"
    run(*names, cuts="TRIALS = RETUNED_TRIALS = 1\nforce(disco, 'tune', steps=256)")
    for file in (f"{stored}/{name}.npz" for name in names):
        assert (tmp_path / file).read_bytes() != (ROOT / file).read_bytes()
    is_redone = {x.rule: len(x.trials) == 1 for x in read_searches(tmp_path / stored)}
    assert is_redone == {name: name in names for name in ALL}


@benchmark
def test_transfer_scores(run, tmp_path):
    from disco._src.evaluation.results import read_results

    run("ppo", cuts="force(disco, 'evaluate', steps=256, seeds=1)")
    records = read_results(tmp_path / "benchmarks/transfer/results/test/ppo")
    assert [x["steps"] for x in records] == [256] * 21


@benchmark
def test_transfer_first(run, tmp_path):
    from disco._src.evaluation.results import read_results

    run("actor_critic", cuts="force(disco, 'evaluate', steps=256, seeds=1)")
    records = read_results(tmp_path / "benchmarks/transfer/results/first/actor_critic")
    assert [x["steps"] for x in records] == [256] * 12


@benchmark
def test_transfer_fresh(run, tmp_path):
    from disco._src.evaluation.results import read_results

    run("ppo", cuts="force(disco, 'evaluate', steps=256, seeds=1)")
    records = read_results(tmp_path / "benchmarks/transfer/results/fresh/ppo")
    assert [x["steps"] for x in records] == [256] * 8


@benchmark
def test_transfer_harder(run):
    figures = re.fullmatch(
        r"gymnax/Acrobot-v1, random (\S+), at its steps (\S+), reference (\S+)\n", run("Acrobot")
    )
    random, short, long = map(float, figures.groups())
    assert -500 <= random < short < long


@benchmark
def test_transfer_ladder(run, tmp_path):
    cuts = "force(disco, 'evaluate', steps=256, seeds=1)\n"
    cuts += "force(disco, 'discover', BRIEF | {'population.lifetimes': 256})"
    assert "age-1" in run("age-1", cuts=cuts)
    for name in ("age-1.npz", "validation/age-1/results.json", "tasks/age-1/results.json"):
        assert (tmp_path / "benchmarks/transfer/ladder_results" / name).is_file()


@benchmark
def test_transfer_recipe(run, tmp_path):
    import disco
    from disco._src.rules.controller.network import coefficient_names, linear_map

    cuts = "stage = {'meta_steps': 1, 'envs': ['catch/3x3']}\n"
    cuts += "stage['population'] = {'size': 4, 'shares': None, 'env_lifetimes': [512]}\n"
    run(cuts=cuts + "force(disco, 'discover', stage | {'earlier_stage': stage})")
    found = disco.load_rule(tmp_path / "runs/transfer/recipe/rule.npz")
    is_moved = linear_map(found.params["controller"]).any(axis=0)
    names = zip(coefficient_names(found.rule.settings), is_moved, strict=True)
    assert [name for name, moved in names if not moved] == ["discount", "trace_decay", "correction"]
    assert found.provenance["mean_of_seeds"] == [0, 1, 2]


@benchmark
def test_coverage(run, tmp_path):
    run(cuts="SEEDS, _POPULATION, TRIALS, _SCREENING_TRIALS = (3,), 200, 4, 4")
    assert rows(blocks(tmp_path)["coverage"]) == rows(blocks(ROOT)["coverage"])


@benchmark
def test_random_scores(run):
    measured, held = map(float, re.findall(r"(\S+) (?:measured|held)", run("gymnax/CartPole-v1")))
    assert measured == pytest.approx(held, abs=1)


@benchmark
def test_objectives(run, tmp_path):
    cuts = "HAND_WRITTEN, TRIALS, SEEDS, TEST_SEEDS = ['gspo'], 1, 1, 2\n"
    run(cuts=cuts + "force(disco, 'discover', BRIEF)\nforce(disco, 'tune', steps=448)")
    assert rows(blocks(tmp_path)["objectives"]) == ["gspo", "discovered"]
    assert rows(blocks(tmp_path)["objective weights"]) == ["better", "worse"]


def _tiny_shell(folder):
    small = {"model.name": str(write_model(folder)), "tasks.test_size": 1, "num_groups": 3}
    return small | {"warmup.batch_size": 2, "episodes.max_turn_tokens": 2}


@benchmark
@needs_sandbox
def test_shell(run, tmp_path):
    cuts = f"""
SEEDS, COMPARED["steps"], train_lm = (0,), 1, disco.train_lm
def briefly(config, workdir, overrides):
    overrides = {{"steps": 1, "warmup.steps": 1}} | overrides | {_tiny_shell(tmp_path / "tiny")}
    return train_lm(config, workdir, overrides=overrides)
disco.train_lm = briefly
"""
    run(cuts=cuts)
    found = blocks(tmp_path)
    assert "always right scores 0.00" in found["shell control"]
    for name in ("shell seeds", "shell objectives"):
        assert rows(found[name]) == rows(blocks(ROOT)[name])


@benchmark
@needs_sandbox
def test_trl_step(run, tmp_path):
    cuts = f"_Run, _UNTIMED, small = LanguageRun, 0, {_tiny_shell(tmp_path / 'tiny')}\n"
    cuts += "LanguageRun = lambda name, changes, trust: _Run(name, small | changes, trust)"
    run("--repeats=1", "--tokens=2", "--dtypes=float32", cuts=cuts)
    assert rows(blocks(tmp_path)["trl"]) == ["float32"]


@benchmark
def test_continuous(run, tmp_path):
    cuts = "MUJOCO_STEPS, UNSEEN, DIMENSIONS = {256: ['ppo']}, UNSEEN[2:3], [2]\n"
    cuts += "force(disco, 'evaluate', {'episodes': 2}, steps=256)\n"
    run(cuts=cuts + "force(disco, 'discover', BRIEF | {'population.lifetimes': 256})")
    assert {name: len(rows(text)) for name, text in blocks(tmp_path).items()} == {
        "pendulum": 5,
        "mujoco": 1,
        "discovery": 1,
        "dimensions": 2,
    }


@benchmark
@pytest.mark.skipif("SB3_PYTHON" not in os.environ, reason="SB3_PYTHON does not name the peer")
def test_mujoco_ppo(run, tmp_path):
    run(f"--peer={os.environ['SB3_PYTHON']}", "--games=Hopper", "--steps=2048", "--seeds=1")
    assert rows(blocks(tmp_path)["beside the peer"]) == ["Hopper-v5"] * 2


@benchmark
@pytest.mark.skipif("PQN_CHECKOUT" not in os.environ, reason="PQN_CHECKOUT does not name the peer")
def test_pqn(run, tmp_path):
    run(f"--peer={os.environ['PQN_CHECKOUT']}", cuts="STEPS = 40_960")
    assert rows(blocks(tmp_path)["pqn"]) == ["SpaceInvaders"] * 3


@benchmark
def test_held_out(run):
    cuts = "RATES, TEST_SEEDS = RATES[:1], 2\n"
    cuts += "METHODS = {x: METHODS[x]._replace(reuses=[4]) for x in ('minidisco', 'ppo')}\n"
    cuts += "BOARDS = {'small': Board((8,), ['catch'], 2048, {'catch': 8}, 2048)}"
    assert sorted(rows(run(cuts=cuts).partition("## search")[2])) == ["minidisco", "ppo"]


@benchmark
def test_discoveries(run):
    cuts = """
add_flags(meta_train, *BRIEF_FLAGS)
for name, study in STUDIES.items():
    title, variant = list(study.items())[-1]
    STUDIES[name] = {title: variant._replace(seeds=1, envs=("catch",), steps=256, agent_seeds=2)}
"""
    first, _, *others = rows(run(cuts=cuts).partition("## ablations")[2])
    assert (first, others) == ("No lifetime network", ["lpg", "lpo"])


@benchmark
def test_suites(run):
    cuts = "add_flags(meta_train, *BRIEF_FLAGS)\n"
    cuts += "STAGES = dict.fromkeys(STAGES, [_flags(['ppo'], CLASSIC[:1], 2, '--steps=2048')])\n"
    cuts += "for stage, rule in {'quickstart': QUICKSTART, 'baselines': 'actor_critic'}.items():\n"
    cuts += "    STAGES[stage] = [_flags([rule], CLASSIC[:1], 2, '--steps=2048')]"
    table = run(cuts=cuts).partition("## iqm")[2].partition("##")[0]
    assert sorted(rows(table)) == ["actor_critic", "ppo", "quickstart"]


@benchmark
def test_tool_use(run):
    cuts = "STUDENT_SEEDS, SCORED_EPISODES, EPISODES, RATES = [0], 8, 32, RATES[:1]\n"
    cuts += "del METHODS['disco103']\nadd_flags(evaluate, '--steps=17920')\n"
    cuts += "add_flags(meta_train, *BRIEF_FLAGS)\nadd_flags(train_offline, '--config.updates=2')"
    found = rows(run(cuts=cuts).partition("## students")[2])
    assert (found[:2], found[5:]) == (["Imitation", "Distillation"], ["grpo", "ppo", "discovered"])


@benchmark
def test_lifetimes(run):
    cuts = "GAMES, POPULATION = GAMES[:1], POPULATION._replace(steps=1024, lifetimes=2)"
    assert rows(run("--repeats=1", cuts=cuts)) == rows(
        (ROOT / "docs/performance.md").read_text("utf-8").split("## Beside ")[2]
    )


@benchmark
def test_scaling(run, tmp_path):
    printed = run("--config=smoke", "--axis=updates", "--repeats=1", cuts="FACTORS = (2,)")
    assert rows(printed) == ["meta_gradient.rollouts=2", "meta_gradient.rollouts=4"]
    assert (tmp_path / "scaling.png").is_file()


@benchmark
def test_options(run):
    cuts = "GROUPS['modes'], _HOST_STEPS = ('smoke', GROUPS['modes'][1][::2]), 128"
    printed = run("--only=modes", "--only=overlap", "--repeats=1", cuts=cuts)
    assert rows(printed)[:2] == ["as it is", "reverse-over-reverse"]
    assert "128 steps" in rows(printed)[2]


@benchmark
def test_memory(run):
    cuts = "STEPS, DISCOVERY['meta_steps'] = {'gymnasium/FrozenLake-v1': 4096}, '2'"
    assert len(re.findall(r"\d MB, then [\d,]+ MB\n", run(cuts=cuts))) == 2


@benchmark
def test_second_run(run):
    cuts = "quickstart.ENVS, quickstart.SEEDS = {'catch/3x3': 256}, range(1)\n"
    cuts += "quickstart.LIFETIME_STAGE = quickstart.LifetimeStage({'catch/3x3': 256}, 2048, {})"
    flags = "--config.meta_steps=1", "--config.envs=catch", "--config.validation.envs=()"
    assert re.findall(r"The (\w+) run: \d+ s", run(*flags, cuts=cuts)) == ["first", "second"]
