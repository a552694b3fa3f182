"""Pages and exports replace what the same command wrote, and never a user's file."""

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


def test_an_export_removes_what_is_left_of_the_last_and_nothing_else():
    assert report.main(["evaluation", "--export=out", "--output=out/first.html"]) == 0
    Path("out/figure_1.pdf").write_bytes(Path("out/iqm.pdf").read_bytes())
    Path("out/results.csv").write_text("edited")
    assert report.main(["idle", "--export=out"]) == 0
    left = {path.name for path in Path("out").glob("[!.]*")}
    assert left == {"first.html", "figure_1.pdf", "results.csv", "runs.csv"}


def test_what_the_first_release_wrote_is_recognised():
    Path("report.html").write_bytes(f"{OLD_HEAD}<h2>Runs</h2></html>".encode())
    Path("analysis.html").write_bytes(f"{OLD_HEAD}<h2>Analysis</h2></html>".encode())
    Path("out/results.csv").write_bytes(OLD_RESULTS.encode())
    for name in ("discovery_curves", "my_copy"):
        Path(f"out/{name}.pdf").write_bytes(b"%PDF-1.4 << /Creator (disco report) >>")
    assert_refused(view, "chats.jsonl", "--output=report.html")
    assert_refused(report, "idle", "--output=analysis.html")
    assert report.main(["evaluation", "--export=out"]) == 0
    assert not Path("out/discovery_curves.pdf").exists()
    assert Path("out/my_copy.pdf").exists()
