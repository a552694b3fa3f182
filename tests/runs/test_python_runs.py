"""Whole runs from Python, with live objects, and with a user's own parts from a file."""

import concurrent.futures
import json
import re
import shutil
import signal
import sys
from pathlib import Path

import games
import jax
import numpy as np
import optax
import own_parts
import pytest
import scipy.stats
import tiny
from builders import assert_identical

import disco
from disco.__main__ import main

pytestmark = pytest.mark.usefixtures("shared_runs")
ROOT = Path(__file__).parents[2]
CELL = """
import tiny
class FromCell(tiny.Reinforce):
    def init_params(self, key):
        return super().init_params(key) | {{"weight": tiny.jnp.array({weight})}}
"""


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_the_tutorial_notebook_runs():
    cells = json.loads((ROOT / "docs" / "tutorial.ipynb").read_text(encoding="utf-8"))["cells"]
    script = "\n".join("".join(x["source"]) for x in cells if x["cell_type"] == "code")
    for full, small in {'"quickstart"': repr(tiny.__file__), 'sys.path.append("..")': ""}.items():
        assert full in script
        script = script.replace(full, small)
    exec(script, names := {"__name__": "notebook"})
    assert [x["score"] > 0.95 for x in names["result"].records if x["rule"] == "ppo"] == [True] * 4
    assert disco.load_rule("my_rule.npz", allow_import=True).params == names["found"].rule.params


def test_the_readmes_script_discovers_compares_and_saves_a_figure(capsys):
    page = (ROOT / "README.md").read_text(encoding="utf-8")
    [script] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert len(script.splitlines()) < 15
    assert "_src" not in script
    cuts = {'"quickstart"': repr(tiny.__file__), "300_000": "64", ', "gymnax/CartPole-v1"': ""}
    for full, small in cuts.items():
        assert full in script
        script = script.replace(full, small)
    exec(script, names := {})
    assert Path("curves.pdf").read_bytes().startswith(b"%PDF")

    found, result = names["found"], names["result"]
    assert [row["step"] for row in found.records] == list(range(7))
    assert found.rule.params["weight"] != found.untrained_rule.params["weight"] == np.float32(-0.3)
    assert found.best_rule is None
    for rule, interval in result.iqm().items():
        scores = [x["normalized_score"] for x in result.records if x["rule"] == rule]
        assert interval.value == pytest.approx(scipy.stats.trim_mean(scores, 0.25))
        assert interval.low < interval.value < interval.high
    assert "each seed" in capsys.readouterr().out
    for figure in (found.figure(), result.figure("iqm"), result.figure("profiles")):
        assert figure.axes[0].lines

    # The command is the same run.
    assert main(["meta_train", f"--config={tiny.__file__}", "--workdir=runs/python"]) == 0
    assert "already holds all 6 meta-steps" in capsys.readouterr().err


def test_a_notebooks_rule_is_discovered_and_resumed_on_a_thread(monkeypatch):
    def run_cell(weight):
        exec(CELL.format(weight=weight), cell := {"__name__": "__main__"})
        monkeypatch.setattr(sys.modules["__main__"], "FromCell", cell["FromCell"], raising=False)
        return cell["FromCell"]

    def discover(rule, meta_steps, workdir):
        changes = {"rule": rule, "envs": disco.make_env("catch/3x3"), "meta_steps": meta_steps}
        changes |= {"validation.envs": {"held out": disco.make_env("catch/3x3")}}
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(
                disco.discover, tiny.get_config(), workdir, overrides=changes
            ).result()

    with monkeypatch.context() as patch:
        patch.setattr(signal, "signal", lambda *_: pytest.fail("A handler was set."))
        assert discover(run_cell(-0.3), 1, "w").rule.kind == "__main__:FromCell"
    resumed, straight = discover(run_cell(-0.3), 2, "w"), discover(run_cell(-0.3), 2, None)
    assert_identical(resumed.rule.params, straight.rule.params)
    assert "validation_score/held out" in resumed.records[-1]
    with pytest.raises(disco.InputError, match="the rule, or of its agent, has changed"):
        discover(run_cell(0.3), 2, "w")


def test_an_interrupt_saves_raises_and_gives_the_handlers_back():
    class Interrupting:
        def write_scalars(self, step, scalars):
            if step == 2:
                signal.raise_signal(signal.SIGINT)

    before = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt):
        disco.discover(tiny.get_config(), "w", writers=Interrupting())
    assert [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)] == before
    assert disco.load_rule("w/rule.npz", allow_import=True).provenance["meta_steps"] == 2


@pytest.mark.slow
def test_live_rules_environments_networks_and_optimisers_are_evaluated():
    rule = disco.make_rule("actor_critic", {"entropy_cost": 0.5})
    parts = {"agent.network.module": own_parts.Attention, "agent.optimizer": lambda x: optax.sgd(x)}
    result = disco.evaluate(
        rule,
        games.CuedBandit,
        steps=256,
        seeds=1,
        overrides=parts,
        save_agents="a",
        save_traces="t",
    )
    [record] = result.records
    assert (record["rule"], record["env"]) == ("actor_critic", "games:CuedBandit")
    assert record["rule_settings"]["entropy_cost"] == 0.5
    [path] = Path("a").iterdir()
    assert "position" in str(disco.load_agent(path, allow_import=True).params)
    assert list(disco.read_traces("t"))


class Adjustable(tiny.Reinforce):
    def __init__(self, settings=None, gain=1.0):
        super().__init__(settings)
        self.gain = gain


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rules": [disco.make_rule("ppo"), disco.make_rule("ppo")]}, "two rules are called ppo"),
        ({"rules": Adjustable(gain=2.0)}, "Adjustable.gain would be lost"),
        ({"rules": tiny.Reinforce}, "has parameters: discover them"),
        ({"rules": disco.make_rule("lpg")}, "has parameters: discover them"),
        ({"rules": 3}, "a rule is a name, a file, a disco.Rule or its class, not 3"),
        ({"envs": []}, "at least one rule and one environment"),
        ({"envs": games.HostCounter()}, "lambda: MyEnv()"),
        ({"steps": {"cach": 1}}, "did you mean 'catch'"),
        ({"seeds": 0}, "seeds = 0"),
        ({"writers": "tensorbord"}, "did you mean 'tensorboard'"),
        ({"config": 3}, "a config is a name, a file or a dictionary"),
    ],
)
def test_a_mistake_raises_and_writes_nothing(changes, message):
    with pytest.raises(disco.InputError, match=re.escape(message)):
        disco.evaluate(**{"rules": "ppo", "envs": "catch", "workdir": "w"} | changes)
    assert not Path("w").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tiny:Reinforce", "mine.py:LearnedStepSize"])
def test_a_users_file_goes_through_every_command(kind, capsys):
    shutil.copy(own_parts.__file__, "mine.py")
    agent = ["network.module=mine.py:Attention", "optimizer=mine.py:lion", "learning_rate=0.1"]
    discover = ["meta_train", f"--config={tiny.__file__}", f"--config.rule.kind={kind}"]
    discover += ["--config.meta_steps=2", "--config.population.size=1", "--workdir=w"]
    if kind.startswith("tiny"):  # Lion steps by a sign, which has no derivative.
        discover += [f"--config.agent.{x}" for x in agent]
        discover += ["--config.estimator=evolution", "--config.evolution.deviation=1"]
    assert main(discover) == 0
    before, after = (disco.load_rule(f"w/{x}rule.npz", True).params for x in ("untrained_", ""))
    assert all(jax.tree.leaves(jax.tree.map(np.not_equal, before, after)))

    common = ["--rule=w/rule.npz", "--env=catch/3x3", "--steps=64", "--workdir=w"]
    evaluate = ["evaluate", *common, "--seeds=1", "--save_agents=agents"]
    assert main(evaluate) == 2
    assert main([*evaluate, "--allow_import"]) == 0
    assert main(["analyze", *common, "--config.snapshots=2", "--allow_import"]) == 0
    for start in json.loads(Path("w/run.json").read_text())["starts"]:
        assert list(start["code"]) == ["mine.py"]

    [path] = Path("agents").iterdir()
    saved = disco.load_agent(path, allow_import=True)
    logits, _ = saved.policy(np.zeros((2, 3, 3), np.float32), np.ones(2, bool), None)
    assert logits.shape == (2, 3)
    if kind.startswith("tiny"):
        assert saved.design.optimizer == "mine.py:lion"
        capsys.readouterr()
        assert main(["play", str(path)]) == 2
        assert "needs the code 'mine.py:Attention'" in capsys.readouterr().err
        assert main(["play", str(path), "--allow_import", "--config.episodes=4"]) == 0
        with open("mine.py", "a") as file:
            file.write("# An edit.\n")
        assert main(discover) == 0
        assert "already holds all 2 meta-steps" in capsys.readouterr().err
