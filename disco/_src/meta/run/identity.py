"""The identities of a discovery's parts: all that its config does not say."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from disco._src.agents.agent import Agent
from disco._src.agents.settings import AgentSettings
from disco._src.core import identity
from disco._src.core.fingerprint import fingerprint
from disco._src.core.imports import import_object
from disco._src.core.paths import without_folder
from disco._src.core.settings import flatten
from disco._src.core.trees import digest
from disco._src.envs.base import AnyEnvironment
from disco._src.envs.identity import env_identity
from disco._src.evaluation.identity import agent_identity, own_code, users_code
from disco._src.meta.settings import DiscoverySettings
from disco._src.rules.base import Rule
from disco._src.runs.objects import game_of
from disco._src.runs.rule_file import StoredRule


def of_environments(
    role: str, given: Mapping[str, Any], made: Mapping[str, AnyEnvironment]
) -> dict[str, str]:
    """`given` is what `as_env` takes, and may hold a suite file's entries."""
    games = (game_of(env).model_dump(exclude_defaults=True) for env in given.values())
    entries = [{key: without_folder(str(x)) for key, x in flatten(game).items()} for game in games]
    listed = identity.of_host(fingerprint(list(given), entries))
    each = {f"the {role} environment {name}": env_identity(env) for name, env in made.items()}
    return {f"the suite of {role} environments": listed} | each


def of_learning(
    rule: Rule,
    settings: AgentSettings,
    envs: Mapping[str, AnyEnvironment],
    parent: StoredRule | None,
) -> dict[str, str]:
    """All of a user's rule counts, since the outer loop calls parts that a step does not."""
    agents = [Agent(env, rule, settings) for env in envs.values()]
    code = users_code(agents[0])
    programs = list(map(agent_identity, agents))
    first = identity.program_digest(rule.init_params, jax.random.key(0))
    return {
        "the code of the rule, or of its agent,": identity.of_program(code, code, first, programs),
        "the content of init_rule": identity.of_host(digest(parent and parent.params)),
    }


def with_recipe(
    stored: StoredRule, config: Mapping[str, Any], identities: Mapping[str, str], which: int | str
) -> StoredRule:
    """With a digest of all that made it but the seed. `which` is its meta-step, or "best"."""
    digest = fingerprint(flatten({**config, "seed": None}), dict(identities), which)
    return dataclasses.replace(stored, provenance={**stored.provenance, "recipe_digest": digest})


def of_outer_loop(settings: DiscoverySettings) -> dict[str, str]:
    users = fingerprint([import_object(path) for path in settings.import_paths])
    return {
        "the outer loop's code": identity.of_program(
            users, users, own_code("meta/*.py", "meta/evolution/*.py", "meta/machine/*.py")
        )
    }
