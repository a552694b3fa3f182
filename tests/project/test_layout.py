"""Imports point down, and the wheel claims no top-level name but its own."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from disco.__main__ import main

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "disco" / "_src"
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
ROWS = re.search(r"\| in `disco/_src/`.*?\n\n", PAGE, re.DOTALL)[0].splitlines()[2:-1]
# From the bottom up. A module may import from its own package and from earlier layers.
LAYERS = [re.findall(r"`(\w+)`", row.split("|")[1]) for row in reversed(ROWS)]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            # The public package has no layer, so importing from it fails the test.
            yield from (
                name[2] if name[1:2] == ["_src"] else "" for name in names if name[0] == "disco"
            )


def test_the_page_lists_every_package_and_no_module_lies_loose():
    present = {
        path.relative_to(SOURCE).parts[0].removesuffix(".py") for path in SOURCE.rglob("*.py")
    }
    assert present == {"__init__", *(package for layer in LAYERS for package in layer)}


def test_no_folder_of_the_source_has_more_than_15_files():
    for folder in {path.parent for path in SOURCE.rglob("*.py")}:
        assert len([x for x in folder.glob("*.py") if x.stem != "__init__"]) <= 15, folder


def test_the_tests_lie_in_the_folders_of_the_source():
    folders = {path.parent.name for path in (ROOT / "tests").rglob("test_*.py")}
    assert folders - {"project"} <= {package for layer in LAYERS for package in layer}


@pytest.mark.parametrize("page", ["architecture.md", "method.md"])
def test_the_code_that_a_page_points_to_exists(page):
    lines = (ROOT / "docs" / page).read_text(encoding="utf-8").splitlines()
    pointers = [line for line in lines if re.search(r"in `(?!tests)\w+/.*\.py`", line)]
    assert pointers
    for line in pointers:
        code = "".join((SOURCE / x).read_text("utf-8") for x in re.findall(r"`(\S+\.py)`", line))
        for name in re.findall(r"`(?:\w+\.)?(\w+)`", line):
            assert re.search(rf"(def|class) {name}\b", code)


def test_the_commands_stay_thin():
    lines = sum(len(x.read_text("utf-8").splitlines()) for x in (SOURCE / "cli").glob("*.py"))
    assert lines <= 2114 // 2  # 0.1.0 had 2,114, when `cli` held whole runs.


def test_imports_point_down():
    height = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    edges = {
        (path.relative_to(SOURCE).parts[0].removesuffix(".py"), part)
        for path in SOURCE.rglob("*.py")
        for part in imported_parts(path)
    }
    assert ("agents", "rules") in edges
    assert not {(a, b) for a, b in edges if a != b and height[b] >= height[a]}


@pytest.mark.slow
def test_the_wheel_installs_and_runs_from_an_empty_directory(tmp_path):
    site, empty = tmp_path / "site", tmp_path / "empty"
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
    assert {p.name for p in site.iterdir() if p.suffix != ".dist-info"} == {"disco", "bin"}

    def disco(*arguments):
        command, environment = [site / "bin" / "disco", *arguments], {"PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=empty, env=os.environ | environment, text=True)

    empty.mkdir()
    disco("meta_train", "--config=smoke", "--config.validation.envs=()", "--workdir=run")
    table = disco("evaluate", "--rule=run/rule.npz", "--env=catch", "--steps=64", "--workdir=run")
    assert "run/rule.npz" in table
    short = "--steps=64", "--trials=1", "--seeds=1", "--test_seeds=0"
    disco("tune", "--rule=actor_critic", "--env=catch/3x3", *short, "--workdir=tuned")
    assert (empty / "tuned" / "actor_critic.npz").is_file()
    assert (site / "disco" / "_src" / "rules" / "minidisco.npz").is_file()
    assert (site / "disco" / "_src" / "traces" / "viewer" / "page.js").is_file()
    disco("report", "run")
    assert "meta-step 6 of 6; 4 evaluation runs" in (empty / "report.html").read_text()
    assert json.loads((empty / "run" / "run.json").read_text())["starts"][0]["commit"] is None


def test_the_disco_command_speaks_of_itself(capsys):
    assert main([]) == 0
    assert "\nsweep\n" in capsys.readouterr().out
    assert main(["meta_train", "--help"]) == 0
    assert "disco meta_train --config=quickstart --workdir" in capsys.readouterr().out
    assert main(["meta-train"]) == 2
    assert "did you mean 'meta_train'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_discovery_imports_no_slow_library_that_it_does_not_use(tmp_path):
    script = "import gc, sys, disco.__main__ as x; x.main(); print(gc.isenabled(), *sys.modules)"
    flags = ["meta_train", f"--config={ROOT / 'tests/tiny.py'}", f"--workdir={tmp_path}"]
    printed = subprocess.check_output([sys.executable, "-c", script, *flags], cwd=ROOT, text=True)
    collecting, *modules = printed.splitlines()[-1].split()
    assert (tmp_path / "rule.npz").is_file()
    assert collecting == "True"
    assert not {"gymnax", "matplotlib", "optuna", "scipy.stats", "torch"} & set(modules)
