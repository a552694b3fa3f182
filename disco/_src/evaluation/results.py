"""results.json: one record for each rule, environment and seed."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic

from disco._src.core.errors import InputError
from disco._src.envs.bsuite.experiments import SETTINGS
from disco._src.envs.bsuite.game import logged_episodes
from disco._src.evaluation.comparison import Record
from disco._src.runs import workdir
from disco._src.storage import files

FORMAT_VERSION = 1

# Null and the infinities both mean that an agent turned non-finite.
_Score = Annotated[
    float,
    pydantic.BeforeValidator(lambda x: math.nan if x is None else x),
    pydantic.AfterValidator(lambda x: x if math.isfinite(x) else math.nan),
]
_Identity = Annotated[str | None, pydantic.Field(exclude_if=lambda x: x is None)]


class Origin(pydantic.BaseModel):
    """The discovery that made a rule. Rules of one recipe differ only in its seed."""

    recipe: str
    seeds: list[int] = pydantic.Field(min_length=1)  # Several, for the mean of discoveries.


def origin_of(provenance: Mapping[str, Any]) -> dict[str, Any] | None:
    """A record's `discovery`, if the rule's file says how it was discovered."""
    if "recipe_digest" not in provenance:
        return None
    seeds = provenance.get("mean_of_seeds") or [provenance.get("seed")]
    fields = {"recipe": provenance["recipe_digest"], "seeds": seeds}
    return files.validated(Origin, fields, "the rule's provenance").model_dump()


class _EpisodeLog(pydantic.BaseModel):
    episodes: list[pydantic.PositiveInt]
    total_return: list[pydantic.FiniteFloat]
    best_return: pydantic.FiniteFloat


class _Record(pydantic.BaseModel, extra="allow"):
    """What readers rely on. With the first five, results from another library can be reported."""

    rule: str
    env: str
    seed: int
    steps: int
    score: _Score
    normalized_score: float | None = None
    task_scores: list[_Score] = []
    normalized_task_scores: list[_Score] | None = None
    curve_steps: list[int] = []
    curve_returns: list[_Score] = []
    curve_episodes: list[pydantic.NonNegativeFloat] = pydantic.Field([], exclude_if=lambda x: not x)
    unfinished_episodes: int = 0
    agent: dict[str, Any] = {}
    rule_settings: dict[str, Any] = {}
    rule_digest: str = ""
    identity: _Identity = None
    env_identity: _Identity = None
    seen: Literal["training", "tuning"] | None = None
    changes: dict[str, Any] | None = None
    discovery: Origin | None = pydantic.Field(None, exclude_if=lambda x: x is None)
    bsuite_id: str | None = pydantic.Field(None, exclude_if=lambda x: x is None)
    episode_log: _EpisodeLog | None = pydantic.Field(None, exclude_if=lambda x: x is None)

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.curve_steps) != len(self.curve_returns):
            raise ValueError("curve_steps and curve_returns differ in length")
        if len(self.curve_episodes) not in (0, len(self.curve_steps)):
            raise ValueError("curve_steps and curve_episodes differ in length")
        if (by_task := self.normalized_task_scores) and len(by_task) != len(self.task_scores):
            raise ValueError("task_scores and normalized_task_scores differ in length")
        if self.bsuite_id is not None:
            _check_log(self.bsuite_id, self.episode_log)
        if math.isnan(self.score):
            self.normalized_score = None
        return self


def _check_log(bsuite_id: str, log: _EpisodeLog | None) -> None:
    if bsuite_id not in SETTINGS:
        raise ValueError(f"bsuite has no setting {bsuite_id!r}")
    wanted = logged_episodes(SETTINGS[bsuite_id].experiment.episodes)
    if log is None or log.episodes != wanted or len(log.total_return) != len(wanted):
        raise ValueError(f"episode_log needs bsuite's {len(wanted)} rows, up to {wanted[-1]:,}")


def read_results(directory: Path) -> list[Record]:
    path = directory / workdir.RESULTS
    if not path.exists():
        return []
    rows = files.parse_json(files.read_text(path, files.MAX_RECORDS_BYTES), path)
    if not isinstance(rows, list):
        raise InputError(f"{path} should hold a list of records")
    records = []
    for number, row in enumerate(rows, start=1):
        source = f"record {number} of {path}"
        row = files.without_version(row, FORMAT_VERSION, source)
        records.append(files.validated(_Record, row, source).model_dump())
    return records


def write_results(directory: Path, records: Sequence[Record]) -> None:
    rows = [{**record, "format_version": FORMAT_VERSION} for record in records]
    files.write_json(directory / workdir.RESULTS, rows)
