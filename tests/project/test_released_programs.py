"""The programs in each release's manual still run, with budgets cut down to seconds."""

import glob
import importlib
import re
from pathlib import Path

import documented
import pytest
import tiny
from builders import disco103_path
from tiny_models import needs_sandbox, write_model

from disco._src.cli import quickstart

ROOT = Path(__file__).parents[2]
TODAY = documented.programs(ROOT)
PAGES = sorted((ROOT / "tests" / "programs").glob("*/*.txt"))

# What is now refused: a command's flags, the message, and the changelog's words on it.
BREAKS = [
    ("train=tasks.jsonl --config.tasks.test=tasks.jsonl", "not be held out", "train on test tasks"),
]
SMALLER = {
    '"quickstart"': repr(tiny.__file__),
    'sys.path.append("..")': "",
    "steps=300_000, seeds=4": "steps=64, seeds=2",
    "steps=20_000, seeds=4": "steps=64, seeds=2",
    "--distributed": "--nodistributed",  # test_cluster.py joins processes.
    "--rule=RULE --env=transfer/test": "--rule=actor_critic --env=catch",
}
_DISCOVERY = "--config.meta_steps=2 --config.validation.envs=() --config.population.size=2"
_SCORING = "--seeds=1 --config.episodes=2"
MORE_FLAGS = {
    "quickstart": f"{_DISCOVERY} --config.envs=catch",
    "meta_train": f"{_DISCOVERY} --config.envs=catch",
    "sweep": f"{_DISCOVERY} --parallel=1",
    "evaluate": f"{_SCORING} --steps=512",
    "analyze": "--steps=1280",
    "tune": f"{_SCORING} --steps=600 --trials=1 --test_seeds=2",
    "train_offline": "--config.updates=2",
    "train_lm": "--config.model.name=tiny --config.warmup.steps=1 --config.warmup.batch_size=2",
}
# For a command that has this flag, after those above.
FLAGS_BESIDE = {
    "--config=paper": "--config.agent.network.torso=4 --dry_run",
    "--evolve=32": "--steps=2048 --trials=5 --evolve=4 --test_seeds=0 "
    "--space=agent.num_envs=off --space=agent.rollout_length=off",
    "--config=shell": "--config.steps=1 --config.num_groups=1 --config.tasks.test_size=1 "
    "--config.episodes.max_turn_tokens=2",
    "--workdir=runs/student": "--config.tasks.test_size=1 --config.episodes.max_turn_tokens=2",
}


def is_run_elsewhere(page):
    """Other tests run all of today's pages but one, and a page that has not changed runs once."""
    text = page.read_text("utf-8")
    earlier = [x.read_text("utf-8") for x in PAGES[: PAGES.index(page)]]
    return text in earlier or (text == TODAY.get(page.stem) and page.stem != "long_runs")


def case(page):
    marks = [needs_sandbox] if "train_lm" in page.read_text("utf-8") else []
    return pytest.param(page, id=f"{page.parent.name}-{page.stem}", marks=marks)


def expanded(word):
    """As a shell would, with braces and stars."""
    if braces := re.fullmatch(r"(.*)\{(.*)\}", word):
        return [braces[1] + choice for choice in braces[2].split(",")]
    return sorted(glob.glob(word)) if "*" in word else [word]


def run(name, *given):
    arguments = [part for word in given for part in expanded(word)]
    arguments += MORE_FLAGS.get(name, "").split()
    arguments += [flag for word in given for flag in FLAGS_BESIDE.get(word, "").split()]
    return importlib.import_module(f"experiments.{name}").main(arguments)


@pytest.fixture
def small_clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("benchmarks").symlink_to(ROOT / "benchmarks")
    monkeypatch.setattr(quickstart, "ENVS", {"catch/3x3": 256})
    monkeypatch.setattr(quickstart, "SEEDS", range(1))
    monkeypatch.setattr(quickstart, "EVOLUTION", tiny.EVOLUTION)


@pytest.mark.slow
@pytest.mark.parametrize("page", [case(page) for page in PAGES if not is_run_elsewhere(page)])
def test_a_page_runs_or_the_changelog_has_its_break(page, small_clone, monkeypatch, capsys):
    text = page.read_text("utf-8")
    for full, small in SMALLER.items():
        text = text.replace(full, small)
    if "disco103" in text:
        monkeypatch.setenv("DISCO103_URL", disco103_path().resolve().as_uri())
    if "train_lm" in text:
        write_model(Path("tiny"))
    names = {"__name__": "example"}
    for script in documented.save_files(text):
        exec(script, names)
    for command in documented.commands(text):
        breaks = [words for flags, *words in BREAKS if flags in " ".join(command)]
        assert run(*command) == (2 if breaks else 0), command
        for message, entry in breaks:
            assert message in capsys.readouterr().err
            assert entry in (ROOT / "CHANGELOG.md").read_text("utf-8")


def test_every_command_in_the_pages_is_found():
    assert PAGES
    for page in PAGES:
        text = page.read_text("utf-8")
        written = re.findall(r"python -m experiments\.|^\./run\.sh(?! install| test)", text, re.M)
        assert len(documented.commands(text)) == len(written), page
