"""The format of a suite: environments with their budgets and reference scores, in three splits."""

import collections
import dataclasses
import tomllib
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

import pydantic

from disco._src.core.errors import InputError
from disco._src.core.settings import ONE_OR_MORE, PositiveCount, Real, Settings, Size, merge, nested
from disco._src.envs.names import is_generated, lineage, name_key, same_environment
from disco._src.storage import files

FORMAT_VERSION = 1
MAX_GAMES = 1000
Split: TypeAlias = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)


class _Protocol(Settings):
    """What the top of a file sets for all games, and a game for itself."""

    steps: PositiveCount | None = None
    episodes: Size | None = None
    max_episode_steps: PositiveCount | None = None
    deterministic: bool | None = pydantic.Field(default=None, repr=False)  # 0.2.0 digested a repr.
    agent: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)

    @property
    def scoring(self) -> dict[str, Any]:
        return self.model_dump(
            include={"episodes", "max_episode_steps", "deterministic"}, exclude_none=True
        )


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

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if (self.random is None) != (self.reference is None):
            raise ValueError("give both random and reference, or neither")
        if self.references and self.references[1] <= self.references[0]:
            raise ValueError("reference must be higher than random")
        return self


class _File(_Protocol):
    covers: str | None = None
    seeds: Size | None = None
    train: Annotated[tuple[Any, ...], ONE_OR_MORE] = ()
    validation: Annotated[tuple[Any, ...], ONE_OR_MORE] = ()
    test: Annotated[tuple[Any, ...], ONE_OR_MORE] = ()


@dataclasses.dataclass(frozen=True)
class SuiteFile:
    name: str
    seeds: int | None
    splits: dict[Split, list[Game]]
    shared: _Protocol
    covers: str | None  # A built-in suite's pattern of the names that take its `shared` settings.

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


Resolve: TypeAlias = Callable[[Game], list[Game]]


def read_suite_file(path: Path, name: str, resolve: Resolve = lambda game: [game]) -> SuiteFile:
    """`resolve` gives the games that an entry stands for, and may refuse the entry."""
    text = files.read_text(path)
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid TOML: {files.parsing_fault(error)}") from error
    values = files.without_version(nested(values), FORMAT_VERSION, name)
    try:
        content = _File.from_dict(values)
        if sum(len(getattr(content, split)) for split in SPLITS) > MAX_GAMES:
            raise InputError(f"it has more environments than the limit of {MAX_GAMES:,}")
        shared = _Protocol(**content.model_dump(include=set(_Protocol.model_fields)))
        splits = {x: _games(getattr(content, x), shared, x, resolve) for x in SPLITS}
        suite = SuiteFile(name, content.seeds, splits, shared, content.covers)
        for split in SPLITS[:2]:
            suite.check_held_out((game.env for game in splits[split]), f"its {split} split")
    except InputError as error:
        raise InputError(f"cannot use the suite {name}: {error}") from error
    return suite


def _games(entries: Iterable[Any], shared: _Protocol, split: Split, resolve: Resolve) -> list[Game]:
    games: dict[Hashable, Game] = {}
    for number, entry in enumerate(entries, start=1):
        try:
            own = nested(entry) if isinstance(entry, dict) else {"env": entry}
            if "env" not in own:
                raise InputError('it needs a name, as in env = "gymnax/CartPole-v1"')
            # TOML gives a key to the table above it, which is easy to overlook.
            for key in own.keys() & _File.model_fields.keys() - Game.model_fields.keys():
                raise InputError(f"{key} must stand at the top of the file, before any [table]")
            for game in resolve(Game.from_dict(merge(shared.model_dump(), own))):
                if name_key(game.env) in games:
                    raise InputError(f"{game.env} is listed twice")
                games[name_key(game.env)] = game
        except InputError as error:
            raise InputError(f"entry {number} of {split}: {error}") from error
    return list(games.values())
