"""The suite file that a command names, and the part of it that the command takes."""

import dataclasses
import functools
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from disco._src.agents.settings import AgentSettings
from disco._src.core.errors import InputError, check_known, unknown_name
from disco._src.core.paths import shortest, user_path
from disco._src.envs import suites
from disco._src.envs.bsuite import names as bsuite
from disco._src.envs.bsuite.experiments import EXPERIMENTS
from disco._src.envs.names import split_options
from disco._src.envs.suite_file import SPLITS, Game, Split, SuiteFile, read_suite_file

BUNDLED = {name: suites.FOLDER / f"{name}.toml" for name in ("transfer", "zoo")}


@dataclasses.dataclass(frozen=True)
class SuiteGame:
    game: Game
    suite: SuiteFile


def find_games(name: str, splits: Iterable[Split]) -> list[SuiteGame] | None:
    """Of `SUITE[/SPLIT[/TAG]]`, or None if `name` is no such thing.

    Where it names no split, it stands for the first of `splits` that the suite has.
    """
    if bsuite.is_bsuite(name):
        return [SuiteGame(Game(env=setting), _bsuite()) for setting in bsuite.expand(name)]
    pattern = rf"({'|'.join(BUNDLED)}|.*\.(?i:toml))(?:[/:](\w+)(?:/([\w-]+))?)?/?"
    if split_options(name)[1] or not (match := re.fullmatch(pattern, name.strip())):
        return None
    source, asked, tag = match.groups()
    suite = read_suite(source)
    check_known(f"split of {source}", [asked] if asked else [], SPLITS)
    wanted: list[Any] = [asked] if asked else list(splits)
    if not (games := next(filter(None, map(suite.splits.get, wanted)), None)):
        raise InputError(f"{source} has no {' or '.join(wanted)} split")
    if tag and tag not in (tags := dict.fromkeys(x for game in games for x in game.tags)):
        raise unknown_name("tag", tag, tags)
    return [SuiteGame(game, suite) for game in games if not tag or tag in game.tags]


@functools.cache
def _bsuite() -> SuiteFile:
    """All of it is a test split. It takes one seed, as it repeats its own settings."""
    games = [Game(env=x) for name in EXPERIMENTS for x in bsuite.expand(f"bsuite/{name}")]
    return SuiteFile(
        bsuite.ALL, 1, {"train": [], "validation": [], "test": games}, Game(env=""), None
    )


def read_suite(source: str) -> SuiteFile:
    """`source` is a path, or a bundled suite's name."""
    if not (path := BUNDLED.get(source) or user_path(source)).is_file():
        raise InputError(f"the suite file {source} does not exist")
    suite = read_suite_file(path, source, functools.partial(_resolved, path.parent))
    if suite.covers is not None:
        raise InputError(f"cannot use the suite {source}: only a built-in suite may set covers")
    return suite


def _resolved(folder: Path, entry: Game) -> list[Game]:
    """A built-in suite's name stands for its environments, and code is found from `folder`."""
    AgentSettings().updated(entry.agent, "agent.")
    agent = _with_code_beside(folder, entry.agent)
    place = shortest(folder)  # So that an environment has one name, by whatever path it came.
    names = [_beside(place, name.strip()) for name in suites.expand([entry.env])]
    if len(names) > 1 and entry.references:
        raise InputError(f"{entry.env} is several environments, with other scores each")
    return [entry.model_copy(update={"env": name, "agent": agent}) for name in names]


def _with_code_beside(folder: Path, settings: Any) -> Any:
    if isinstance(settings, dict):
        return {key: _with_code_beside(folder, value) for key, value in settings.items()}
    return _beside(folder, settings) if isinstance(settings, str) else settings


def _beside(folder: Path, name: str) -> str:
    """A file of code is found from the suite's folder, wherever the command is given."""
    match = re.fullmatch(r"(.+?\.py)(:.*)", name)
    if match is None or split_options(match[1])[1]:  # The file is an option's value.
        return name
    return f"{folder / user_path(match[1])}{match[2]}"
