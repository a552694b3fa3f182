"""Discoveries with several seeds, and the mean of their rules."""

import json

import jax
import numpy as np
import pytest
import tiny
from builders import KEY, assert_close

import disco
from disco._src.meta.run.averaging import mean_rule
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.rules.controller import network

CONFIG = tiny.get_config() | {"meta_steps": 2, "seed": 4, "population": {"size": 2}}


def test_the_config_of_minidisco2_states_all_of_the_shipped_file_but_its_weights(tmp_path):
    run = DiscoveryRun("minidisco2")
    averaging = run.config.averaging
    found = run.stored(run.rule.init_params(KEY), run.config.meta_steps)
    seeds = [
        disco.StoredRule(**vars(found) | {"provenance": found.provenance | {"seed": seed}})
        for seed in range(averaging.seeds)
    ]
    made = mean_rule(seeds, averaging.reset, averaging.tuned_on)
    shipped = disco.load_rule("minidisco2")
    assert (made.kind, made.agent) == (shipped.kind, shipped.agent)
    assert made.rule.settings == shipped.rule.settings
    provenance = json.loads(json.dumps(made.provenance))
    provenance["init_rule"]["name"] = shipped.provenance["init_rule"]["name"]
    assert provenance == shipped.provenance

    names = np.array(network.coefficient_names(shipped.rule.settings))
    is_reset = ~network.linear_map(shipped.params["controller"]).any(axis=0)
    assert set(names[is_reset]) == set(averaging.reset)


def test_a_reset_coefficient_has_no_weights_in_the_mean():
    start = disco.load_rule("control2")

    def found(seed):
        params = jax.tree.map(lambda x: x + seed, start.params)
        provenance = {"seed": seed, "validation_envs": []}
        return disco.StoredRule(start.kind, start.rule, params, start.agent, provenance)

    mean = mean_rule([found(1), found(2), found(6)], ["bonus"], ["catch"])
    names = network.coefficient_names(start.rule.settings)
    expected = [0 if name == "bonus" else 3 for name in names]
    assert (network.linear_map(mean.params["controller"]) == np.array(expected)).all()
    assert mean.has_seen("catch") == "tuning"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rule.kind": "lpg"}, "other random weights"),
        ({"averaging.reset": "bonus"}, "is for a controller"),
        ({"rule.kind": "controller", "averaging.reset": "gamma"}, "unknown coefficient"),
        ({"averaging.seeds": None, "averaging.reset": "bonus"}, "averaging.seeds is not set"),
        ({"earlier_stage": {"meta_steps": 1, "averaging.seeds": 2}}, "outside earlier_stage"),
    ],
)
def test_what_cannot_be_averaged_is_refused_before_any_run(changes, message, tmp_path):
    with pytest.raises(disco.InputError, match=message):
        disco.discover(CONFIG, tmp_path, overrides={"averaging.seeds": 2} | changes)
    assert not list(tmp_path.glob("seed_*"))


def test_a_single_discovery_is_not_replaced(tmp_path):
    (tmp_path / "rule.npz").write_bytes(b"mine")
    with pytest.raises(disco.InputError, match=r"averaging\.seeds=None"):
        disco.discover(CONFIG, tmp_path, overrides={"averaging.seeds": 2})
    assert (tmp_path / "rule.npz").read_bytes() == b"mine"


@pytest.mark.slow
def test_the_rule_is_the_mean_of_ordinary_discoveries_and_more_can_be_added(tmp_path, capsys):
    def averaged(seeds, **options):
        changes = {"averaging.seeds": seeds}
        return disco.discover(CONFIG, tmp_path, overrides=changes, writers=(), **options).rule

    first = averaged(1)
    second = disco.discover(CONFIG | {"seed": 5}, writers=()).rule
    both = averaged(2)
    assert "seed_4 already holds all" in capsys.readouterr().err
    assert first.params["weight"] != second.params["weight"]
    assert_close(both.params, jax.tree.map(lambda a, b: (a + b) / 2, first.params, second.params))
    assert both.provenance["mean_of_seeds"] == [4, 5]

    with pytest.raises(disco.InputError, match="another seed"):
        disco.discover(CONFIG, tmp_path, overrides={"averaging.seeds": 2, "seed": 9})
    assert_close(averaged(1, overwrite=True).params, first.params)
    assert not (tmp_path / "seed_5" / "rule.npz").exists()
