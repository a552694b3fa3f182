"""What 0.2.0 stored for a controller opens and goes on.

Its controller is today's disco_controller, so that makes the old files here.
"""

import dataclasses
import json
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
from builders import KEY, assert_close, assert_identical

import disco
from disco._src.core.trees import digest
from disco._src.evaluation.lifetimes import training
from disco._src.evaluation.results import read_results, write_results
from disco._src.migrations.rules import upgraded_config, upgraded_search
from disco._src.migrations.settings import naming_settings
from disco._src.report.pooling import pool
from disco._src.report.runs import Run

STORED = Path(__file__).parents[2] / "benchmarks" / "transfer" / "results" / "test"
OFF = {"trajectory_network": False}
SMALL = {"network": {"torso": (4,)}, "num_envs": 4, "rollout_length": 4}


def relabel(path):
    """Makes a rule file of 0.2.0 from a disco_controller's."""
    with np.load(path) as file:
        contents = dict(file)
    metadata = json.loads(str(contents["metadata"])) | {"kind": "controller", "format_version": 2}
    del metadata["former_digests"]
    np.savez(path, **contents | {"metadata": json.dumps(metadata)})


def old_file(path, settings):
    rule = disco.make_rule("disco_controller", settings)
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(rule.init_params, KEY)
    params = jax.tree.map(lambda x: 0.1 * rng.normal(size=x.shape).astype(x.dtype), shapes)
    suites = {"classic": {"rule": {"y_cost": 0.5, "bonus": 0.1}}}
    agent = disco.AgentSettings.from_dict(SMALL)
    stored = disco.StoredRule("disco_controller", rule, params, agent, {"seed": 3}, suites)
    disco.save_rule(path, stored)
    relabel(path)
    return stored


def test_a_file_loses_only_what_never_acted_and_keeps_its_digest(tmp_path):
    old = old_file(tmp_path / "old.npz", OFF | {"policy_cost": 0.5, "trajectory_size": 3})
    new = disco.load_rule(tmp_path / "old.npz")
    assert (new.kind, new.agent, new.provenance) == ("controller", old.agent, old.provenance)
    assert new.rule.settings.model_dump().items() < old.rule.settings.model_dump().items()
    assert_identical(new.params, {"controller": old.params["controller"]})
    assert new.for_env("gymnax/CartPole-v1").rule.settings.bonus == 0.1

    disco.save_rule(tmp_path / "new.npz", new.updated({"bonus": 0.2}, {}))
    assert disco.load_rule(tmp_path / "new.npz").digest == digest(old.params)
    moved = dataclasses.replace(new, params=jax.tree.map(np.negative, new.params))
    assert moved.digest == digest(moved.params)


@pytest.mark.parametrize("settings", [{}, OFF | {"aux_policy": True}])
def test_a_file_that_used_the_meta_network_keeps_everything(settings, tmp_path):
    old = old_file(tmp_path / "old.npz", settings)
    new = disco.load_rule(tmp_path / "old.npz")
    assert (new.kind, new.suites) == ("disco_controller", old.suites)
    assert new.rule.settings == old.rule.settings
    assert_identical(new.params, old.params)


def test_the_switch_of_0_2_names_the_kind_that_has_it():
    with pytest.raises(disco.InputError, match=r"rule\.kind=disco_controller has it"):
        disco.make_rule("controller", {"trajectory_network": True})


def test_all_stages_of_a_config_take_one_kind():
    def config(first):
        rule = {"kind": "controller", **OFF, "y_cost": 0.1, "bonus": 1}
        return {"rule": rule, "earlier_stage": {"rule": first | {"bonus": 2}}}

    assert upgraded_config(config(OFF)) == {
        "rule": {"kind": "controller", "bonus": 1},
        "earlier_stage": {"rule": {"bonus": 2}},
    }
    rule = upgraded_config(config({"trajectory_network": True}))["rule"]
    assert rule == config({})["rule"] | {"kind": "disco_controller"}


def test_a_search_holds_the_settings_of_todays_kind():
    fixed = {"kind": "controller", "rule.bonus": 1, "rule.y_cost": 0.1, "agent.epochs": 1}
    off = upgraded_search(fixed | {"rule.trajectory_network": False})
    assert off == {"kind": "controller", "rule.bonus": 1, "agent.epochs": 1}
    on = fixed | {"rule.trajectory_network": True}
    assert upgraded_search(on) == on | {"kind": "disco_controller"}


def test_the_stored_benchmark_names_and_pools_as_todays_control2_does():
    old = read_results(STORED / "control2")[0]
    stored = disco.load_rule("control2")
    own = {"rule_settings": stored.rule.settings.model_dump(), "rule_digest": stored.digest}
    new = old | own | {"seed": 1000}
    assert len(old["rule_settings"]) > len(new["rule_settings"])
    assert json.dumps(naming_settings(new | {"seed": old["seed"]}), sort_keys=True) == json.dumps(
        naming_settings(old), sort_keys=True
    )
    runs = [Run(name, STORED, {}, [], [x], [], [], None) for name, x in (("a", old), ("b", new))]
    assert [x["method"] for x in pool(runs).records] == ["control2", "control2"]


@pytest.mark.slow
def test_old_records_are_extended_unless_the_meta_network_acted(tmp_path):
    old = old_file(tmp_path / "old.npz", OFF)
    options = {"envs": "catch/3x3", "steps": 16, "workdir": tmp_path / "run", "writers": ()}
    (first,) = disco.evaluate({"mine": old}, seeds=1, **options).records
    del first["identity"]
    acted = first | {"rule_settings": first["rule_settings"] | {"trajectory_network": True}}
    write_results(tmp_path / "run", [acted])
    with pytest.raises(disco.InputError, match="trajectory_network"):
        disco.evaluate({"mine": tmp_path / "old.npz"}, seeds=2, **options)

    write_results(tmp_path / "run", [first])
    kept, added = disco.evaluate({"mine": tmp_path / "old.npz"}, seeds=2, **options).records
    assert kept["seconds"] == first["seconds"]
    assert added["rule_digest"] == first["rule_digest"]


@pytest.mark.slow
def test_a_discovery_goes_on_as_it_would_have(tmp_path):
    config = {
        "envs": "catch/3x3",
        "agent": SMALL | {"learning_rate": 0.1},
        "estimator": "evolution",
        "trained": "controller/*",
        "population": {"size": 2, "lifetimes": 256},
        "evolution": {"deviation": 0.5, "rollouts": 6},
        "validation": {"envs": ()},
    }
    was = config | {"rule": {"kind": "disco_controller", **OFF}}
    begun = disco.discover(was | {"meta_steps": 2}, tmp_path / "whole", writers=()).rule
    old = shutil.copytree(tmp_path / "whole", tmp_path / "old")
    expected = disco.discover(was | {"meta_steps": 4}, tmp_path / "whole", writers=()).rule

    (old / "run.json").unlink()
    text = (old / "config.json").read_text(encoding="utf-8")
    (old / "config.json").write_text(text.replace("disco_controller", "controller"), "utf-8")
    for path in old.glob("*.npz"):
        relabel(path)
    now = config | {"rule": {"kind": "controller"}, "meta_steps": 4}
    found = disco.discover(now, old, writers=()).rule
    assert digest(begun.params) != digest(expected.params)
    assert_close(found.params, {"controller": expected.params["controller"]})


@pytest.mark.slow
def test_a_stopped_lifetime_goes_on_from_where_it_was(tmp_path, monkeypatch):
    old = old_file(tmp_path / "old.npz", OFF)
    options = {"envs": "catch/3x3", "steps": 320, "seeds": 1, "writers": ()}
    (expected,) = disco.evaluate({"mine": old}, **options).records
    starts = []
    advance = training.Training.advance

    def stopping_once(self, algorithms, specs, states, span, *rest):
        if not starts:
            signal.raise_signal(signal.SIGTERM)
        starts.append(span[0])
        return advance(self, algorithms, specs, states, span, *rest)

    monkeypatch.setattr(training.Training, "advance", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        disco.evaluate({"mine": old}, workdir=tmp_path / "run", **options)
    (path,) = (tmp_path / "run").glob("lifetimes/*.npz")
    with np.load(path) as file:
        metadata = json.loads(file["metadata"].item())
        anonymous = {key: metadata[key] for key in ("format", "format_version")}
        contents = dict(file) | {"metadata": json.dumps(anonymous)}
    np.savez(path, **contents)

    rules = {"mine": tmp_path / "old.npz"}
    (found,) = disco.evaluate(rules, workdir=tmp_path / "run", **options).records
    assert starts.count(0) == 1
    assert found["score"] == pytest.approx(expected["score"])
