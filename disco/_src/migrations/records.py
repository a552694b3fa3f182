"""What the result records of an earlier release leave unsaid."""

from collections.abc import Mapping
from typing import Any

from disco._src.envs import suites
from disco._src.migrations.environments import game_of_0_2


def game_played(record: Mapping[str, Any]) -> str:
    """Today's name for the record's environment. Records of 0.2.0 hold no identities."""
    return record["env"] if record.get("env_identity") else game_of_0_2(record["env"])


def normalized_area(record: Mapping[str, Any], area: float) -> Any:
    """Records of 0.1.0 hold none, so theirs comes from the raw `area` under their curve."""
    return record.get("normalized_area", suites.normalize(record["env"], area))
