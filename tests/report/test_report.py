"""The report: what it pools, what it exports, and how it looks to a real browser."""

import base64
import csv
import json
import re

import pytest
from browser import open_browser
from records import record, write_run

from disco._src.evaluation.summary.scores import normalized_scores
from disco._src.report.pooling import pool
from disco._src.report.runs import find_runs
from experiments import report

SCRIPT, FORMULA = "<script>document.title=1", "=1+1"


@pytest.fixture
def runs(tmp_path):
    for name, rate in ((SCRIPT, 0.1), (FORMULA, 0.2)):
        write_run(
            tmp_path / "runs" / name,
            [
                record("$\\oops$", "-env", s, rate * 10 + s - 9, agent={"rate": rate})
                for s in range(4)
            ],
            [
                {"step": s, "validation_score/_v": s * rate, "policy_entropy": None}
                for s in range(3)
            ],
            {"meta_steps": 10, "seed": 0, "agent": {"rate": rate}},
        )
    with (tmp_path / "runs" / FORMULA / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "validation_sc')  # It is still being written.
    return tmp_path / "runs"


def make_page(runs, *flags):
    assert report.main([str(runs), f"--output={runs.parent / 'report.html'}", *flags]) == 0
    return runs.parent / "report.html"


def test_the_page_opens_in_a_browser_alone_and_names_stay_text(runs):
    with open_browser() as chrome:
        page = make_page(runs)
        chrome.get_log("performance")  # The browser's own start page.
        chrome.get(page.as_uri())
        assert chrome.get_log("browser") == []
        events = [
            json.loads(entry["message"])["message"] for entry in chrome.get_log("performance")
        ]
        sent = [e["params"] for e in events if e["method"] == "Network.requestWillBeSent"]
        urls = {x["request"]["url"] for x in sent if x["documentURL"] == page.as_uri()}
        assert {url for url in urls if not url.startswith("data:")} == {page.as_uri()}

        assert (chrome.title, chrome.find_elements("tag name", "script")) == ("disco report", [])
        cells = {cell.text for cell in chrome.find_elements("tag name", "td")}
        assert {SCRIPT, FORMULA, "meta-step 2 of 10; 4 evaluation runs"} <= cells
        assert "meta_steps = 10" not in chrome.find_element("tag name", "body").text
        chrome.find_element("tag name", "summary").click()
        opened = chrome.find_element("tag name", "details").text
        assert "meta_steps = 10" in opened
        assert str(runs / SCRIPT / "config.json") in opened
        widths = [x.get_property("naturalWidth") for x in chrome.find_elements("tag name", "img")]
        assert len(widths) == 5
        assert min(widths) > 300


def test_the_page_has_every_section_and_only_the_settings_that_differ(runs):
    page = make_page(runs).read_text()
    assert re.findall("<h2>(.*)</h2>", page) == [
        "Verdict",
        "IQM",
        "Probability of improvement",
        "Learning curves",
        "Final scores",
        "Performance profiles",
        "Areas and seconds",
        "Discovery curves",
        "Settings that differ between methods",
        "Settings that differ between runs",
        "Runs",
    ]
    assert ">agent.rate</td>" in page
    assert ">seed</td>" not in page
    assert "<script" not in page
    assert "<td>-6.500</td><td>-8.000</td><td>-5.000</td>" in page
    for image in re.findall('base64,([^"]*)', page):
        assert b"<script" not in base64.b64decode(image)


def test_exports_keep_text_as_text_and_numbers_as_numbers(runs, tmp_path):
    make_page(runs, f"--export={tmp_path / 'out'}")
    with (tmp_path / "out" / "results.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["run"] for row in rows} == {SCRIPT, "'" + FORMULA}
    assert (rows[0]["env"], rows[0]["score"], len(rows)) == ("'-env", "-8.0", 8)
    for path in (tmp_path / "out").glob("*.csv"):
        cells = [cell for row in csv.reader(path.read_text().splitlines()) for cell in row]
        assert not [cell for cell in cells if cell.startswith("=")]
    figures = sorted((tmp_path / "out").glob("*.pdf"))
    assert [path.stem for path in figures] == [
        "areas_and_seconds",
        "discovery_curves",
        "iqm",
        "learning_curves",
        "performance_profiles",
    ]
    assert all(path.read_bytes().startswith(b"%PDF") for path in figures)


def test_runs_pool_by_rule_weights_and_settings(tmp_path):
    write_run(tmp_path / "a", [record("r", "e", 0, 1), record("other", "e", 0, 5)])
    write_run(tmp_path / "b", [record("r", "e", 0, 1), record("r", "e", 1, 2)])
    write_run(tmp_path / "c", [record("r", "e", 0, 3, rule_digest="new")])
    methods = [(r["method"], r["seed"]) for r in pool(find_runs([tmp_path])).records]
    assert methods == [("r (a)", 0), ("other", 0), ("r (a)", 1), ("r (c)", 0)]


def test_runs_of_different_lengths_never_pool(tmp_path):
    write_run(tmp_path / "a", [record("r", "e", 0, 1), record("r", "f", 0, 1)])
    write_run(tmp_path / "b", [record("r", "e", 1, 2, steps=200), record("r", "f", 1, 1)])
    methods = [r["method"] for r in pool(find_runs([tmp_path])).records]
    assert methods == ["r (a)", "r (a)", "r (b)", "r (b)"]


def test_rules_whose_steps_round_differently_still_pool_over_environments(tmp_path):
    for env in "ef":
        write_run(tmp_path / env, [record("r", env, 0, 1), record("s", env, 0, 1, steps=112)])
    assert [r["method"] for r in pool(find_runs([tmp_path])).records] == ["r", "s", "r", "s"]


def test_a_rule_with_other_defaults_on_each_suite_is_one_method(tmp_path):
    for name, changes in (("plain", {}), ("changed", {"agent.rate": 9})):
        for env, width in (("e", 64), ("f", 128)):
            fields = {"agent": {"width": width}, "changes": changes, "seen": "tuning"}
            write_run(tmp_path / "runs" / f"{name} {env}", [record("r", env, 0, 1, **fields)])
    methods = [r["method"] for r in pool(find_runs([tmp_path])).records]
    assert methods == ["r (changed e)"] * 2 + ["r (plain e)"] * 2
    page = make_page(tmp_path / "runs").read_text()
    assert ">r (plain e) †<" in page
    assert "Settings that differ" not in page  # On each environment they have one width.


@pytest.mark.parametrize(
    "changes", [({"episodes": 1}, {"episodes": 2}), ({"rule_digest": ""},) * 2]
)
def test_no_record_that_may_be_another_run_is_dropped(tmp_path, changes):
    for name, change in zip("ab", changes, strict=True):
        write_run(tmp_path / name, [record("r", "e", 0, 1, **change)])
    assert [r["method"] for r in pool(find_runs([tmp_path])).records] == ["r (a)", "r (b)"]


def test_normalised_scores_are_of_the_environments_with_references_that_every_method_has(tmp_path):
    records = [
        record("a", "known", 0, 9, normalized_score=0.25),
        record("b", "known", 0, None),
        record("a", "unknown", 0, 10),
        record("a", "unknown", 1, 20),
        record("b", "unknown", 0, 50),
        record("a", "only a", 0, 1),
    ]
    write_run(tmp_path / "run", records)
    scores = normalized_scores(pool(find_runs([tmp_path])).records)
    assert {method: [x.tolist() for x in arrays] for method, arrays in scores.items()} == {
        "a": [[0.25]],
        "b": [[0]],
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_runs(runs, encoding):
    clean = repr(find_runs([runs]))
    for path in (runs / SCRIPT).iterdir():
        path.write_bytes(("\r\n" + path.read_text().replace("\n", "\r\n\r\n")).encode(encoding))
    assert repr(find_runs([runs])) == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("results.json", "[{", "results.json is not valid JSON"),
        ("results.json", "{}", "should hold a list of records"),
        ("results.json", '[{"rule": "r"}]', "record 1 of .*results.json is damaged: env: Field"),
        ("results.json", json.dumps([record("r", "e", 0, 1e308)]), "record 1 .* score beyond 1e"),
        ("results.json", '[{"format_version": 9}]', "from a newer version"),
        ("metrics.jsonl", '{"step": 0}\noops\n{"step": 2}\n', "line 2 of .*metrics.jsonl is not"),
        ("metrics.jsonl", '{"step": 0, "validation_score/x": "high"}\n', "is damaged: validation"),
        ("run.json", '{"starts": 3}', "run.json is damaged: starts"),
    ],
)
def test_a_damaged_file_is_named(runs, capsys, name, content, message):
    (runs / FORMULA / name).write_text(content)
    assert report.main([str(runs), f"--output={runs / 'report.html'}"]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_mistakes_on_the_command_line(runs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    for name in ("thesis.html", "metrics.csv"):
        (tmp_path / name).write_text("precious")
    for arguments, message in [
        ([], "give the directories"),
        (["gone"], "gone does not exist"),
        (["empty"], "holds no metrics.jsonl or results.json"),
        (["runs", "--output=thesis.html"], "thesis.html exists and is not from a report"),
        (["runs", "--export=."], "metrics.csv exists and is not from a report"),
    ]:
        assert report.main(arguments) == 2
        assert message in capsys.readouterr().err
    assert {(tmp_path / name).read_text() for name in ("thesis.html", "metrics.csv")} == {
        "precious"
    }
    assert report.main(["runs", "--export=out"]) == report.main(["runs", "--export=out"]) == 0
