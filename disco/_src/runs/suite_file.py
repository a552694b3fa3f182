"""Suite files: environments with their budgets and reference scores, in three splits."""

import collections
import dataclasses
import hashlib
import re
import tomllib
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

import pydantic

from disco._src.agents.settings import AgentSettings
from disco._src.core.errors import InputError, check_known, unknown_name
from disco._src.core.paths import shortest, user_path
from disco._src.core.settings import ONE_OR_MORE, PositiveCount, Real, Settings, Size, merge, nested
from disco._src.envs import suites
from disco._src.envs.names import is_generated, lineage, name_key, same_environment, split_options
from disco._src.storage import files

FORMAT_VERSION = 1
MAX_GAMES = 1000
Split: TypeAlias = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
BUNDLED = {"transfer": Path(__file__).parents[1] / "envs" / "transfer.toml"}


class _Protocol(Settings):
    """What the top of a file sets for all games, and a game for itself."""

    steps: PositiveCount | None = None
    episodes: Size | None = None
    max_episode_steps: PositiveCount | None = None
    deterministic: bool | None = pydantic.Field(None, repr=False)  # Not in `SuiteFile.digest`.
    agent: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)


class Game(_Protocol):
    """One environment of a suite."""

    env: str
    random: Real | None = None
    reference: Real | None = None
    tags: Annotated[tuple[str, ...], ONE_OR_MORE] = ()

    @property
    def references(self) -> tuple[float, float] | None:
        """The scores that count as 0 and as 1."""
        return None if None in (both := (self.random, self.reference)) else both  # type: ignore[return-value]

    @property
    def scoring(self) -> dict[str, Any]:
        return self.model_dump(
            include={"episodes", "max_episode_steps", "deterministic"}, exclude_none=True
        )

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if (self.random is None) != (self.reference is None):
            raise ValueError("give both random and reference, or neither")
        if self.references and self.references[1] <= self.references[0]:
            raise ValueError("reference must be higher than random")
        return self


class _File(_Protocol):
    seeds: Size | None = None
    train: Annotated[tuple[Any, ...], ONE_OR_MORE] = ()
    validation: Annotated[tuple[Any, ...], ONE_OR_MORE] = ()
    test: Annotated[tuple[Any, ...], ONE_OR_MORE] = ()


@dataclasses.dataclass(frozen=True)
class SuiteFile:
    name: str
    seeds: int | None
    splits: dict[Split, list[Game]]

    @property
    def digest(self) -> str:
        """Of what it says, as releases before 0.3.0 recorded it."""
        return hashlib.sha256(repr(self.splits).encode()).hexdigest()[:16]

    def check_held_out(self, envs: Iterable[str], purpose: str) -> None:
        """Refuses a test game. So too another size of one, unless the file itself lists that."""
        listed = {name_key(game.env) for game in self.splits["train"] + self.splits["validation"]}
        by_name = {name_key(game.env): [game] for game in self.splits["test"]}
        by_lineage = collections.defaultdict(list)
        for game in self.splits["test"]:
            by_lineage[lineage(game.env)[0]].append(game)
        for env in envs:
            # Generated tasks have no other sizes: a family of a split is a part of it.
            is_listed = name_key(env) in listed and not is_generated(env)
            near = by_name.get(name_key(env), []) if is_listed else by_lineage[lineage(env)[0]]
            for game in (x for x in near if same_environment(env, x.env)):
                as_what = "" if env == game.env else f", as {game.env}"
                raise InputError(
                    f"{env} is in the test split of {self.name}{as_what}, so it cannot be used "
                    f"for {purpose}"
                )


@dataclasses.dataclass(frozen=True)
class SuiteGame:
    game: Game
    suite: SuiteFile


def find_games(name: str, splits: Iterable[Split]) -> list[SuiteGame] | None:
    """Of `SUITE[/SPLIT[/TAG]]`, or None if `name` is no such thing.

    Where it names no split, it stands for the first of `splits` that the suite has.
    """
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


def read_suite(source: str) -> SuiteFile:
    """`source` is a path, or a bundled suite's name."""
    if not (path := BUNDLED.get(source) or user_path(source)).is_file():
        raise InputError(f"the suite file {source} does not exist")
    text = files.read_text(path)
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid TOML: {files.parsing_fault(error)}") from error
    values = files.without_version(nested(values), FORMAT_VERSION, source)
    try:
        content = _File.from_dict(values)
        if sum(len(getattr(content, split)) for split in SPLITS) > MAX_GAMES:
            raise InputError(f"it has more environments than the limit of {MAX_GAMES:,}")
        splits = {split: _games(content, split, path.parent) for split in SPLITS}
        suite = SuiteFile(source, content.seeds, splits)
        for split in SPLITS[:2]:
            suite.check_held_out((game.env for game in splits[split]), f"its {split} split")
    except InputError as error:
        raise InputError(f"cannot use the suite {source}: {error}") from error
    return suite


def _games(content: _File, split: Split, folder: Path) -> list[Game]:
    shared = content.model_dump(include=set(_Protocol.model_fields))
    games: dict[Hashable, Game] = {}
    place = shortest(folder)  # So that an environment has one name, by whatever path it came.
    for number, entry in enumerate(getattr(content, split), start=1):
        try:
            own = nested(entry) if isinstance(entry, dict) else {"env": entry}
            if "env" not in own:
                raise InputError('it needs a name, as in env = "gymnax/CartPole-v1"')
            # TOML gives a key to the table above it, which is easy to overlook.
            for key in own.keys() & _File.model_fields.keys() - Game.model_fields.keys():
                raise InputError(f"{key} must stand at the top of the file, before any [table]")
            game = Game.from_dict(merge(shared, own))
            AgentSettings().updated(game.agent, "agent.")
            agent = _with_code_beside(folder, game.agent)
            names = [_beside(place, name.strip()) for name in suites.expand([game.env])]
            if len(names) > 1 and game.references:
                raise InputError(f"{game.env} is several environments, with other scores each")
            for name in names:
                if name_key(name) in games:
                    raise InputError(f"{name} is listed twice")
                games[name_key(name)] = game.model_copy(update={"env": name, "agent": agent})
        except InputError as error:
            raise InputError(f"entry {number} of {split}: {error}") from error
    return list(games.values())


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
