"""What it takes to go on from the work directory of an earlier release."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from disco._src.agents.settings import AgentSettings
from disco._src.core import identity
from disco._src.core.paths import user_path
from disco._src.core.settings import Settings, flatten, nested
from disco._src.core.trees import num_bytes
from disco._src.envs.base import AnyEnvironment
from disco._src.envs.suite_file import SuiteFile
from disco._src.migrations.agents import AUTO_IN_0_1
from disco._src.migrations.environments import differs_from_0_2

_Config = TypeVar("_Config", bound=Settings)
_ENCODERS = ("agent.network.image_encoder", "meta_gradient.critic.image_encoder")


def suite_digest(suite: SuiteFile) -> str:
    """Of what the suite says. A discovery of 0.2.0 recorded this, and no identity."""
    return hashlib.sha256(repr(suite.splits).encode()).hexdigest()[:16]


def unrecorded_env_identity(name: str, env: AnyEnvironment) -> str | None:
    """For a record that has none: one that matches nothing, if `name` has changed since 0.2.0."""
    return identity.of_host("0.2.0") if differs_from_0_2(name, env) else None


def with_recorded_encoder(agent: AgentSettings, records: Iterable[dict[str, Any]]) -> AgentSettings:
    """`agent`, with the encoder of its `records` on a large image.

    Records of 0.1.0 call their encoder "auto", and are changed in place to name it.
    """
    for record in records:
        network = record["agent"].get("network", {})
        if network.get("image_encoder") == "auto" and "large_image" not in record:
            network["image_encoder"] = AUTO_IN_0_1
        if network.get("image_encoder") == AUTO_IN_0_1:
            agent = agent.updated({"network": {"image_encoder": AUTO_IN_0_1}})
    return agent


def without_patches(config: _Config) -> _Config:
    """With the networks of a discovery's checkpoint of 0.1.0. They differ only on large images."""
    values = flatten(config.model_dump(include={"agent", "meta_gradient"}))
    return config.updated(nested({key: AUTO_IN_0_1 for key in _ENCODERS if values[key] == "auto"}))


def agent_begun_with(
    versions: Mapping[str, str], stored_config: Mapping[str, Any], init_rule: str
) -> AgentSettings | None:
    """Of a discovery from `init_rule` that 0.1.0 began, which did not take that rule's agent."""
    if versions.get("disco") != "0.1.0":
        return None
    agent = AgentSettings.from_dict(stored_config.get("agent", {}), "agent.")
    return None if agent.import_paths or stored_config.get("init_rule") != init_rule else agent


def best_rule_is_untrained(scores: Sequence[float]) -> bool:
    """Until a validation beat the first of `scores`, 0.1.0 kept the untrained rule as the best."""
    return not any(score > scores[0] for score in scores)


def with_units(arrays: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays of a lifetimes' checkpoint, with the bytes of those leaves of `state` that
    version 1 lacked. It corrected no units, and zeros correct none.
    """
    units = {name: x for name, x in state.items() if "/beside/" in name}
    return {name: np.zeros(num_bytes(x), np.uint8) for name, x in units.items()} | dict(arrays)


def changed_input_file(digests: Mapping[str, str], in_folder: str) -> str | None:
    """For each input of `train_lm` that was one file, 0.2.0 kept the start of a SHA-256.

    Where the input is a folder, that file is the one named `in_folder`.
    """
    for name, digest in digests.items():
        path = user_path(name)
        path = path / in_folder if path.is_dir() else path
        if path.is_file():
            with path.open("rb") as file:
                if not hashlib.file_digest(file, "sha256").hexdigest().startswith(digest):
                    return name
    return None
