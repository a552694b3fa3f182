"""Pages and exports replace what the same command wrote, and never a user's file."""

import hashlib
import json
from pathlib import Path

import pytest
from records import record, write_run

from experiments import report, view

OLD_HEAD = (
    '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
    '<meta name="generator" content="disco report">\n'
)
OLD_RESULTS = '"run","method","rule","env","seed","steps","score","normalized_score","seen"\r\n'


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_run(Path("evaluation"), [record("r", "e", 0, 1)])
    write_run(Path("idle"), [])
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<h2>Runs</h2>"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": chat}))
    Path("out").mkdir()


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(command, *arguments):
    before = snapshot()
    assert command.main(list(arguments)) == 2
    assert snapshot() == before


@pytest.mark.parametrize(
    ("source", "name", "text"),
    [
        ("idle", "report.html", "Notes on the disco report"),
        ("idle", "report.html", '"run","score"\n'),
        ("idle", "out/runs.csv", '"run","state"\r\n"mine","good"\r\n'),
        ("evaluation", "out/results.csv", '"run","score"\r\n"mine",1\r\n'),
        ("evaluation", "out/iqm.pdf", "%PDF-1.4 On the disco report"),
    ],
)
def test_a_users_file_that_looks_like_ours_is_left_alone(source, name, text):
    Path(name).write_bytes(text.encode())
    assert_refused(report, source, "--export=out")


def test_a_page_is_replaced_only_by_the_command_that_wrote_it(capsys):
    for flags in ([], ["--groups=1"]):
        assert view.main(["chats.jsonl", *flags]) == 0
        Path("chats.jsonl").write_text(Path("chats.jsonl").read_text().replace("Hi", "Ho"))
    assert report.main(["evaluation"]) == report.main(["idle"]) == 0
    assert_refused(view, "chats.jsonl", "--output=report.html")
    assert "report.html is a page of the command report" in capsys.readouterr().err
    assert_refused(report, "idle", "--output=rollouts.html")


@pytest.mark.parametrize("name", ["report.html", "out/runs.csv"])
def test_a_file_that_the_user_has_edited_is_theirs(name):
    assert report.main(["idle", "--export=out"]) == 0
    with Path(name).open("a") as file:
        file.write("My remark")
    assert_refused(report, "idle", "--export=out")


def test_an_export_of_the_same_runs_replaces_its_files_and_removes_none(capsys):
    assert report.main(["evaluation", "--export=out"]) == 0
    names = set(Path("out").iterdir())
    Path("evaluation/results.json").write_text("[]")
    assert report.main(["idle", "evaluation", "--export=out"]) == 0
    assert set(Path("out").iterdir()) == names
    assert '"idle"' in Path("out/runs.csv").read_text()
    assert "of an earlier export, and are kept: areas_and_seconds.csv," in capsys.readouterr().err


def test_an_export_of_other_runs_leaves_the_first_as_it_is(capsys):
    for name in ("a/run", "b/run"):
        write_run(Path(name), [record(name, "e", 0, 2)])
    assert report.main(["evaluation", "--export=out"]) == 0
    first = {path: path.read_bytes() for path in Path("out").iterdir()}
    for source in ("idle", "a/run", "b/run", "a/run"):
        assert report.main([source, "--export=out"]) == 0
    assert {path: path.read_bytes() for path in Path("out").iterdir() if path.is_file()} == first
    assert {path.name for path in Path("out").iterdir() if path.is_dir()} == {
        "idle",
        "run",
        "run_2",
    }
    assert '"a/run"' in Path("out/run/results.csv").read_text()
    assert '"b/run"' in Path("out/run_2/results.csv").read_text()
    assert "PDF files in out/run_2" in capsys.readouterr().err


def test_a_manifest_of_version_1_is_read():
    Path("out/runs.csv").write_text("old")
    entry = {"name": "runs.csv", "sha256": hashlib.sha256(b"old").hexdigest()}
    Path("out/.disco-export.json").write_text(json.dumps({"format_version": 1, "files": [entry]}))
    assert report.main(["idle", "--export=out"]) == 0
    assert '"idle"' in Path("out/runs.csv").read_text()


def test_a_page_or_an_export_without_a_checksum_is_left_alone():
    Path("out/results.csv").write_bytes(OLD_RESULTS.encode())
    Path("out/iqm.pdf").write_bytes(b"%PDF-1.4 << /Creator (disco report) >>")
    assert_refused(report, "evaluation", "--export=out")
    Path("report.html").write_bytes(f"{OLD_HEAD}<h2>Runs</h2></html>".encode())
    assert_refused(report, "evaluation")
