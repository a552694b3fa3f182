"""A discovery in stages, and a tuning that spends some of its budget on evolution."""

import json

import pytest
import tiny
from builders import assert_identical

import disco
from disco._src.runs.metrics_log import read_metrics

pytestmark = pytest.mark.usefixtures("shared_runs")
EVOLUTION = {"estimator": "evolution", "meta_steps": 2, "evolution": {"deviation": 0.3}}
STAGED = tiny.get_config() | EVOLUTION
STAGED["earlier_stage"] = {
    "estimator": "meta_gradient",
    "meta_steps": 6,
    "evolution": {"deviation": 0.03},
}


def test_two_stages_are_two_discoveries_of_which_one_goes_on_from_the_other(tmp_path):
    first = disco.discover(tiny.get_config(), writers=())
    second = disco.discover(tiny.get_config() | EVOLUTION | {"init_rule": first.rule}, writers=())
    staged = disco.discover(STAGED, tmp_path, writers=())
    assert_identical(staged.untrained_rule.params, first.rule.params)
    assert_identical(staged.rule.params, second.rule.params)
    assert staged.rule.provenance["init_rule"]["meta_steps"] == 6

    longer = disco.discover(STAGED, tmp_path, overrides={"meta_steps": 3}, writers=())
    assert [len(longer.records), len(read_metrics(tmp_path / "earlier_stage"))] == [4, 7]
    with pytest.raises(disco.InputError, match=r"differs in earlier_stage\.meta_steps"):
        disco.discover(STAGED, tmp_path, overrides={"earlier_stage.meta_steps": 7})
    own_start = {"init_rule": str(tmp_path / "earlier_stage" / "rule.npz")}
    with pytest.raises(disco.InputError, match="would replace its own init_rule"):
        disco.discover(STAGED | own_start, tmp_path, overwrite=True, allow_import=True)
    assert (tmp_path / "rule.npz").exists()
    disco.discover(tiny.get_config(), tmp_path, overwrite=True, writers=())
    assert not (tmp_path / "earlier_stage").exists()


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"meta_stepz": 1}, "in earlier_stage: .*did you mean 'meta_steps'"),
        ({"rule": {"kind": "lpo"}}, "meta-parameters of other shapes"),
        ({"envs": [disco.make_env]}, "give names, and not objects"),
        ({"init_rule": "minidisco"}, "set it outside earlier_stage"),
        ({"envs": "transfer/test/short", "tuned_on": ()}, "in earlier_stage: .*test"),
    ],
)
def test_a_faulty_earlier_stage_is_refused_before_anything_is_written(tmp_path, stage, message):
    with pytest.raises(disco.InputError, match=message):
        disco.discover(
            tiny.get_config() | {"earlier_stage": {"meta_steps": 1} | stage}, tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


class Evolvable(tiny.Reinforce):
    def evolution_space(self):
        return ["weight"], 1.0


def tune(workdir, rules=None, **options):
    rule, agent = Evolvable(), disco.AgentSettings.from_dict(tiny.get_config()["agent"])
    start = disco.StoredRule(f"{__file__}:Evolvable", rule, rule.init_params(None), agent)
    options = {"trials": 50, "evolve": 48, "seeds": 2, "test_seeds": 0, "writers": ()} | options
    return disco.tune(rules or {"mine": start}, "catch/3x3", steps=1024, workdir=workdir, **options)


@pytest.mark.slow
def test_evolution_spends_the_steps_of_its_trials_and_mends_a_rule_that_no_search_can(tmp_path):
    found = tune(tmp_path)
    [search], rule = found.searches, disco.load_rule(tmp_path / "mine.npz", allow_import=True)
    config = json.loads((tmp_path / "evolution" / "mine" / "config.json").read_text())
    assert 2 * config["population"]["size"] * config["meta_steps"] == 48 * 2
    assert (config["population"]["env_lifetimes"], len(search.trials)) == ([1024], 2)
    assert rule.params["weight"] > 0  # It began with the wrong sign.
    assert rule.params["offset"] == 0
    assert rule.has_seen("catch/3x3") == "training"
    assert "after 48 spent on evolution" in repr(found)

    more = tune(tmp_path, trials=51)
    assert len(more.searches[0].trials) == 3
    assert_identical(more.rules["mine"].params, rule.params)
    with pytest.raises(disco.InputError, match="differs in evolved"):
        tune(tmp_path, evolve=40)
    inside = {"mine": tmp_path / "evolution" / "mine" / "rule.npz"}
    with pytest.raises(disco.InputError, match="tuning would replace"):
        tune(tmp_path, inside, overwrite=True, allow_import=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"evolve": 50}, "leave at least one"),
        ({"evolve": 3}, "gives 6,144 steps, and one step of evolution takes 8,192"),
        ({"seconds": 5}, "budget of --trials alone"),
    ],
)
def test_a_budget_that_evolution_cannot_use_is_refused(tmp_path, options, message):
    with pytest.raises(disco.InputError, match=message):
        tune(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_evolution_is_refused_if_no_rule_has_anything_to_evolve():
    with pytest.raises(disco.InputError, match="needs a rule with meta-parameters to evolve"):
        tune(None, "actor_critic", trials=2, evolve=1)
