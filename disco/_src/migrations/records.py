"""What the result records of an earlier release leave unsaid."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from disco._src.core.fingerprint import fingerprint
from disco._src.core.settings import flatten
from disco._src.core.trees import digest
from disco._src.envs import suites
from disco._src.migrations.environments import game_of_0_2
from disco._src.storage import archives


def game_played(record: Mapping[str, Any]) -> str:
    """Today's name for the record's environment. Records of 0.2.0 hold no identities."""
    return record["env"] if record.get("env_identity") else game_of_0_2(record["env"])


def provenance_by_digest(
    rule_file: Path, newest: int, config: Mapping[str, Any], code: Any
) -> dict[str, dict[str, Any]]:
    """By its records' `rule_digest`, the provenance that a rule of 0.2.0 would have today.

    That lacks a `recipe_digest`, so its discovery's `config` and digests of `code` stand in.
    `newest` is the version of the rule format.
    """
    arrays = archives.read_arrays(rule_file)
    provenance = archives.take_metadata(rule_file, arrays, "disco.rule", newest).get("provenance")
    if not isinstance(provenance, dict):
        return {}
    recipe = fingerprint(flatten({**config, "seed": None}), code, provenance.get("meta_steps"))
    return {digest([*arrays.values()]): {"recipe_digest": recipe, **provenance}}


def normalized_area(record: Mapping[str, Any], area: float) -> Any:
    """Records of 0.1.0 hold none, so theirs comes from the raw `area` under their curve."""
    return record.get("normalized_area", suites.normalize(record["env"], area))
