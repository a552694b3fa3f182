"""Which records a report takes for one method or one environment, and what it says differs."""

import csv
import html
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from records import record, write_run

from disco._src.report.pooling import pool
from disco._src.report.runs import find_runs
from disco._src.search.tuning.search import Search, Trial, TrialRun
from disco._src.search.tuning.space import parse_dimension
from disco._src.search.tuning.tables import winners_table
from disco._src.search.tuning.tuning_file import write_searches
from experiments import report


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)  # Drawing takes all the time.


def write(name, records, *codes):
    """With a start for each of `codes`, the digests of the user's files."""
    write_run(Path(name), [{"changes": {}} | x for x in records])
    start = {"time": "", "arguments": [], "versions": {}, "commit": None, "devices": []}
    starts = [start | {"processes": 1, "code": code} for code in codes]
    Path(name, "run.json").write_text(json.dumps({"format_version": 1, "starts": starts}))


def page_of(*names):
    assert report.main(list(names)) == 0
    return Path("report.html").read_text("utf-8")


def pooled(*names):
    """Each record's run, method, environment and seed, as they are exported."""
    page_of(*names, "--export=out")
    rows = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    return [" | ".join(row[key] for key in ("run", "method", "env", "seed")) for row in rows]


def table(page, title):
    section = page.partition(f"<h2>{title}</h2>")[2].partition("</section>")[0]
    cells = [re.findall("<t[dh]>(.*?)</t[dh]>", row) for row in section.split("<tr>")]
    return [[html.unescape(cell) for cell in row] for row in cells if row]


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize(
    ("change", "codes", "reason"),
    [
        ({"score": 2}, [], "what one seed scored"),
        ({"curve_returns": [0, 1]}, [], "what one seed scored"),
        ({"seed": 1}, [{"r.py": "old"}, {"r.py": "new"}], "the files that hold their code"),
        ({"seed": 1, "identity": "t-c-new"}, [], "what they compute"),
        ({"seed": 1, "identity": "other_jax-new-p"}, [], "their code, and in what they compute"),
    ],
)
def test_one_name_for_other_code_is_two_methods(order, change, codes, reason, capsys):
    first = record("r.py:R", "e", 0, 1) | ({"identity": "t-c-old"} if "identity" in change else {})
    write("a", [first], *codes[:1])
    write("b", [first | change], *codes[1:])
    seed = change.get("seed", 0)
    assert pooled(*order) == ["a | r.py:R (a) | e | 0", f"b | r.py:R (b) | e | {seed}"]
    remark = f"r.py:R names 2 methods, which differ in {reason}: r.py:R (a), r.py:R (b)."
    assert remark in capsys.readouterr().err
    assert remark in Path("report.html").read_text("utf-8")


def test_two_versions_of_a_rule_are_two_methods_on_separate_environments_too():
    for name, env, code in ("aeo", "bfn"):
        write(name, [record("r", env, 0, 1, identity=f"t-{code}-{env}")])
    assert pooled("a", "b") == ["a | r (a) | e | 0", "b | r (b) | f | 0"]


def test_one_code_that_another_jax_traced_is_one_method():
    for seed, name in enumerate("ab"):
        write(name, [record("r", "e", seed, 1, identity=f"{name}-c-{name}")])
    assert pooled("a", "b") == ["a | r | e | 0", "b | r | e | 1"]


def test_an_edit_parts_only_the_rules_that_it_may_have_changed():
    for seed, name in enumerate("ab"):
        rules = ("ppo", "labelled", "kept.py:R")
        write(name, [record(x, "e", seed, 1) for x in rules], {"mine.py": name, "kept.py": "same"})
    methods = {row.split(" | ")[1] for row in pooled("a", "b")}
    assert methods >= {"ppo", "labelled (a)", "labelled (b)"}


def test_an_edited_comment_parts_nothing_where_the_identities_agree():
    for seed, name in enumerate("ab"):
        known = {"identity": "t-c-p", "env_identity": "t-c-e"}
        write(name, [record("r.py:R", "r.py:E", seed, 1, **known)], {"r.py": name})
    assert pooled("a", "b") == ["a | r.py:R | r.py:E | 0", "b | r.py:R | r.py:E | 1"]


@pytest.mark.parametrize(
    "of", [lambda x: {"env_identity": f"t-c-{x}"}, lambda x: {"reference_scores": [0, ord(x)]}]
)
def test_two_environments_with_one_name_are_never_compared(of):
    write("a", [record("r", "e", 0, 1, **of("a"))])
    write("b", [record("s", "e", 0, 100, **of("b"))])
    assert pooled("b", "a") == ["a | r | e (a) | 0", "b | s | e (b) | 0"]
    assert "Probability of improvement" not in page_of("a", "b")


def test_a_game_that_an_earlier_release_played_otherwise_is_another_environment():
    write("new", [record("r", x, 0, 1, env_identity="t-c-p") for x in ("atari/pong", "e")])
    write("old", [record("s", x, 0, 1) for x in ("atari/pong", "e")])
    envs = [row.split(" | ")[2] for row in pooled("new", "old")]
    assert envs == ["atari/pong (new)", "e", "atari/pong (old)", "e"]


def test_a_rule_on_an_edited_environment_has_no_iqm_over_both_versions():
    for seed, name in enumerate("ab"):
        write(name, [record("ppo", "e.py:E", seed, 1)], {"e.py": name})
    assert pooled("a", "b") == ["a | ppo (a) | e.py:E (a) | 0", "b | ppo (b) | e.py:E (b) | 1"]


def test_a_run_that_could_be_of_either_version_joins_neither():
    for name, seed, score in (("a", 0, 1), ("b", 0, 2), ("c", 1, 1)):
        write(name, [record("r", "e", seed, score)])
    assert [row.split(" | ")[1] for row in pooled(*"cba")] == ["r (a)", "r (b)", "r (c)"]


def test_one_seed_twice_in_one_file_is_not_dropped():
    write("a", [record("r", "e", 0, 1), record("r", "e", 0, 2)])
    assert pooled("a") == ["a | r (a) | e | 0", "a | r (a, 2) | e | 0"]


def test_a_copy_counts_once_and_a_run_of_mixed_code_says_so():
    write("a", [record("r", "e", 0, 1 / 3)], {"r.py": "old"}, {"r.py": "new"})
    write("b", [record("r", "e", 0, 0.3333333)])
    assert pooled("b", "a") == ["a | r | e | 0"]
    page = page_of("a", "b")
    assert "1 of the records in b repeat those in a, and count once." in page
    assert "r.py was edited between the starts of a" in page


def test_a_setting_that_an_earlier_release_did_not_store_is_no_difference():
    write("a", [record("r", "e", 0, 1, agent={"rate": 1})])
    write("b", [record("r", "e", 1, 1, agent={"rate": 1, "candidates": 8})])
    assert pooled("a", "b") == ["a | r | e | 0", "b | r | e | 1"]


def test_no_order_of_the_runs_changes_a_method_or_loses_a_score():
    rng = np.random.default_rng(0)
    for trial in range(20):
        given = {}
        for name in (f"{trial}/{x}" for x in "abc"):
            cells = [x for x in itertools.product("ef", range(2)) if rng.random() < 0.6]
            given[name] = [record("r", env, seed, int(rng.integers(2))) for env, seed in cells]
            write(name, given[name])
        orders = itertools.permutations(map(Path, given))
        first, *others = (pool(find_runs(order)) for order in orders)
        assert {repr(x) for x in others} == {repr(first)}
        kept = {(x["env"], x["seed"], x["score"]) for x in first.records}
        assert kept == {(x["env"], x["seed"], x["score"]) for its in given.values() for x in its}


def test_settings_are_rows_with_weights_and_keys_that_one_method_lacks():
    def method(name, **more):
        caps = {"e": 100, "f": 2500}
        return [record(name, env, 0, 1, max_episode_steps=x, **more) for env, x in caps.items()]

    settings = {"rule_settings": {"clip": 0.2}}
    write("a", [*method("x", **settings), *method("y"), *method("z", rule_digest="other")])
    assert table(page_of("a"), "Settings that differ between methods") == [
        ["setting", "x", "y", "z"],
        ["weights", "d", "d", "other"],
        ["rule.clip", "0.2", "–", "–"],
    ]


def test_a_setting_that_differs_on_one_environment_names_it():
    widths = {"x e": 64, "x f": 64, "x g": 64, "y e": 64, "y f": 64, "y g": 128}
    write("a", [record(*key.split(), 0, 1, agent={"width": x}) for key, x in widths.items()])
    rows = table(page_of("a"), "Settings that differ between methods")
    assert rows[1:] == [["agent.width", "64", "64; 128 on g"]]


def test_a_sweeps_many_methods_are_rows_and_its_one_setting_a_column():
    write("a", [record(f"r{i}", "e", 0, 1, agent={"rate": i}) for i in range(12)])
    rows = table(page_of("a"), "Settings that differ between methods")
    assert rows == [["", "agent.rate"], *([f"r{i}", str(i)] for i in range(12))]


def test_a_key_that_only_one_discovery_has_is_shown():
    for name, config in (("a", {"seed": 0}), ("b", {"seed": 0, "rule": {"bonus": 1}})):
        write_run(Path(name), None, [{"step": 0}], config)
    rows = table(page_of("a", "b"), "Settings that differ between runs")
    assert rows[1:] == [["rule.bonus", "–", "1"]]


def test_a_tuning_shows_the_settings_that_its_rules_do_not_share():
    def search(rule, torso, epochs, rate):
        run = TrialRun(env="e", seed=0, score=1, area=1, normalized=True, seconds=1)
        fixed = {"agent.network.torso": torso, "agent.epochs": epochs, "agent.num_envs": 8}
        values = {"agent.learning_rate": rate} | ({"agent.num_envs": 9} if rule == "ppo" else {})
        return Search(
            rule=rule,
            envs=["e"],
            seeds=[0],
            space=dict.fromkeys(values, parse_dimension("0..9", False)),
            objective="score",
            trials_at_once=1,
            fixed={"e": fixed | {"agent.learning_rate": 1, f"rule.{rule}": 1, "kind": rule}},
            trials=[Trial(values=values, runs=[run])],
        )

    searches = [search("mine", [128], 1, 0.1), search("ppo", [64, 64], 4, 0.2)]
    expected = [
        ["setting", "mine", "ppo"],
        ["agent.network.torso", "[128]", "[64, 64]"],
        ["agent.epochs", "1", "4"],
        ["agent.num_envs", "8", "9 (tuned)"],
    ]
    printed = [re.split(r"  +", line) for line in winners_table(searches).splitlines()]
    assert printed[-3:] == expected[1:]
    Path("a").mkdir()
    write_searches(Path("a"), searches)
    assert table(page_of("a"), "Settings of the best trials") == expected


def test_a_directory_under_an_unknown_home_is_refused(capsys):
    assert report.main(["~nobody_has_this_name/runs"]) == 2
    assert "no user's home directory" in capsys.readouterr().err
