"""The docs' examples run, and their links lead somewhere."""

import re
from pathlib import Path

import documented
import pytest
from builders import disco103_path, pages

from disco.__main__ import main
from disco._src.evaluation.results import read_results
from disco._src.meta.run.config import load_discovery_config
from disco._src.runs.config import bundled_configs
from docs import make_api, make_reference

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text(encoding="utf-8") for path in pages(ROOT)}
EXAMPLES = [
    pytest.param(code, id=f"{path.name}-{number}")
    for path, text in PAGES.items()
    # test_guides.py and test_python_runs.py run these at a small size.
    if path.parent.name != "guides" and path.name != "README.md"
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs_and_its_assertions_hold(code, monkeypatch):
    assert "assert " in code
    if '"disco103"' in code:
        monkeypatch.setenv("DISCO103_URL", disco103_path().resolve().as_uri())
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize(
    "name",
    ["continuous", "gpu", "group_objective", "laptop", "minidisco", "minidisco2", "minidisco3"],
)
def test_a_long_recipe_is_a_valid_config(name):
    assert load_discovery_config(bundled_configs()[name], {}).config.meta_steps > 1


def test_the_releases_agent_is_a_valid_flag_file(tmp_path):
    flags = [f"--flagfile={ROOT}/benchmarks/release_agent.flags", f"--workdir={tmp_path}"]
    small = ["--config.agent.network.torso=4", "--steps=56", "--seeds=1"]
    assert main(["evaluate", "--rule=minidisco", "--env=catch/3x3", *flags, *small]) == 0
    assert read_results(tmp_path)[0]["agent"]["replay_capacity"] == 1024


def commands_of(page, *cuts):
    """Each of `cuts` is a text to replace, and what takes its place."""
    text = PAGES[ROOT / "docs" / page]
    for old, new in cuts:
        assert old in text
        text = text.replace(old, new)
    return documented.commands(text)


@pytest.mark.benchmarks
def test_the_commands_of_bsuite_and_the_zoo_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = "--env=zoo --steps=256 --seeds=1 --config.episodes=1"
    cuts = ("=bsuite/quick", "=bsuite/bandit/0"), ("--env=zoo ", f"{short} ")
    for command in commands_of("benchmarks.md", *cuts):
        assert main(command) == 0
    assert Path("runs/bsuite/bsuite.png").is_file()
    assert len(read_results(Path("runs/zoo"))) == 11


@pytest.mark.slow
def test_a_report_compares_ones_own_rule_with_the_stored_rivals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = "benchmarks/transfer/results/test"
    for command in commands_of(
        "results.md",
        ("=RULE --env=transfer/test", "=actor_critic --env=gymnax/Pong-misc --steps=256"),
        (f"{stored}/{{control2,ppo}}", f"'{ROOT}/{stored}/control2' '{ROOT}/{stored}/ppo'"),
    ):
        assert main(command) == 0
    [page] = Path().rglob("report.html")
    assert "Probability of improvement" in page.read_text(encoding="utf-8")


def test_the_example_of_ones_own_loop_is_short():
    [code] = [example.values[0] for example in EXAMPLES if example.id.startswith("own_loop")]
    assert len(code.splitlines()) < 30


def test_links_lead_to_files_and_headings():
    links = [
        (page, *link)
        for page, text in PAGES.items()
        for link in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text)
    ]
    assert links
    for page, name, anchor in links:
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), (page, name)
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target].lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_reference_is_current_and_explains_every_key():
    assert PAGES[make_reference.PAGE] == make_reference.render(), (
        "run python -m docs.make_reference"
    )
    assert PAGES[make_api.PAGE] == make_api.render(), "run python -m docs.make_reference"
    assert all(
        x.description for keys in make_reference.config_keys().values() for x in keys.values()
    )


def test_the_index_lists_every_page_and_the_manual_stays_short():
    docs = ROOT / "docs"
    manual = {page for page in PAGES if page.is_relative_to(docs)}
    for page in manual - {docs / "index.md"}:
        assert f"]({page.relative_to(docs).as_posix()})" in PAGES[docs / "index.md"]
    written = manual - {make_api.PAGE, make_reference.PAGE}
    assert sum(len(PAGES[page].split()) for page in written) < 20_000
