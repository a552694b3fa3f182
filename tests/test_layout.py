"""Imports point down, and the wheel claims no top-level name but its own."""

import ast
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# From the bottom up. A module may import from its own package and from earlier lines.
LAYERS = [
    {"types", "errors"},
    {"trees", "settings", "imports", "limits"},
    {"maths", "compilation"},
    {"envs", "networks", "rules"},
    {"rollout", "replay", "conventions", "learner"},
    {"agent"},
    {"evaluation"},
    {"meta"},
    {"storage"},
    {"report"},
    {"cli"},
]


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "disco")


def test_imports_point_down():
    height = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    edges = {
        (path.relative_to(ROOT / "disco").parts[0].removesuffix(".py"), part)
        for path in (ROOT / "disco").rglob("*.py")
        if path != ROOT / "disco" / "__init__.py"
        for part in imported_parts(path)
    }
    assert ("agent", "replay") in edges
    assert not {(a, b) for a, b in edges if a != b and height[b] >= height[a]}


def test_the_wheel_runs_its_bundled_configs_from_anywhere(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert [p.name for p in (tmp_path / "site").iterdir() if "dist-info" not in p.name] == ["disco"]

    # A key that is wrong only for the smoke config's rule shows that the config was found and read.
    command = [sys.executable, "-m", "disco.cli.meta_train", "--config=smoke", "--workdir=w"]
    done = subprocess.run(
        [*command, "--config.rule.kind=actor_critic"],
        cwd=tmp_path / "site",
        capture_output=True,
        text=True,
    )
    assert "error: unknown config key 'rule." in done.stderr
