"""A study's discoveries and its held-out environments, checked before anything is written."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from disco._src.core.errors import InputError
from disco._src.core.settings import parse_value
from disco._src.envs.names import same_environment
from disco._src.meta.run.config import LoadedConfig, load_discovery_config
from disco._src.meta.run.fork import Fork
from disco._src.report.runs import MAX_RUNS
from disco._src.runs import objects
from disco._src.runs.rule_file import how_seen
from disco._src.runs.suite_file import SuiteGame
from disco._src.search.sweeps.calls import Plan
from disco._src.search.sweeps.points import Axes, Point, make_points, point_at
from disco._src.search.sweeps.study_file import SEED

DISCOVERIES = 3  # Of each condition, unless the user says.


class Design(NamedTuple):
    points: list[Point]  # Seed by seed, so that every condition has its first discovery early.
    test_envs: Any  # As `evaluate` takes them.


def make_design(
    plan: Plan,
    axes: Axes,
    samples: int | None,
    search_seed: int,
    discoveries: int | None,
    test_envs: Any,
) -> Design:
    """Every condition gets the same seeds: those that `axes` list, or else so many `discoveries`.

    Without `test_envs`, they are the test splits of the suite files that the conditions train on.
    """
    listed = axes.get(SEED)
    if not isinstance(listed, list | None):
        raise InputError("a study gives every condition the same seeds, so list them: seed=0,1,2")
    if listed and (discoveries or SEED in plan.overrides):
        raise InputError("seed is both swept and set; give --sweep=seed or --seeds, but not both")
    conditions = make_points({k: x for k, x in axes.items() if k != SEED}, samples, search_seed)
    if plan.evaluates(conditions[0]):
        raise InputError(
            "--test_env and --baseline are for a sweep of discoveries, and --rule makes one of "
            "evaluations; give a rule to compare with as --baseline"
        )
    count = len(listed) if listed else discoveries or DISCOVERIES
    if count * len(conditions) >= MAX_RUNS:
        raise InputError(
            f"the study has {count * len(conditions):,} discoveries, and its report's limit is "
            f"{MAX_RUNS - 1:,}"
        )

    stages = _stages(plan, conditions)
    every_stage = [stage for its in stages for stage in its]
    test_envs = test_envs or _test_splits(every_stage)
    held_out = objects.named_envs(test_envs)
    for stage in every_stage:
        _check_held_out(held_out, stage)
    seeds = [_seeds(its[0] if its else None, listed, count) for its in stages]
    points = (
        point_at(condition.values | {SEED: seed})
        for row in zip(*seeds, strict=True)
        for condition, seed in zip(conditions, row, strict=True)
    )
    return Design(list({point.name: point for point in points}.values()), test_envs)


def _stages(plan: Plan, conditions: Sequence[Point]) -> list[list[LoadedConfig]]:
    """Each condition's, from its last. One that cannot run has none, and the sweep will say why."""
    found: list[list[LoadedConfig]] = []
    errors = []
    for condition in conditions:
        try:
            found.append(list(_stages_of(plan, condition)))
        except InputError as error:
            found.append([])
            errors.append(error)
    if not any(found):
        raise errors[0]
    return found


def _stages_of(plan: Plan, condition: Point) -> Iterator[LoadedConfig]:
    call = plan.call(condition, Path())
    for back in itertools.count():
        stage = load_discovery_config(call.config, call.overrides, plan.allow_import, None, back)
        yield stage
        if not stage.config.earlier_stage:
            return


def _test_splits(stages: Sequence[LoadedConfig]) -> list[str]:
    suites = objects.suites_of(env for stage in stages for env in stage.envs.values())
    if names := [suite.name for suite in suites if suite.splits["test"]]:
        return names
    raise InputError(
        "--baseline needs environments to be scored on; give --test_env, or discover on a suite "
        "file that has a test split"
    )


def _check_held_out(held_out: Mapping[str, Any], stage: LoadedConfig) -> None:
    """Another size of an environment is held out only where a suite file lists both."""
    for purpose, used in (("discovery", stage.envs), ("validation", stage.validation_envs)):
        objects.check_held_out(used, held_out, purpose)
        plain = {name: env for name, env in held_out.items() if not isinstance(env, SuiteGame)}
        for name, other in itertools.product(plain, used):
            pairs = itertools.product(_names(name, plain[name]), _names(other, used[other]))
            if any(itertools.starmap(same_environment, pairs)):
                as_what = f", as {other}" * (other != name)
                advice = ", or list both in a suite file" * (other != name)
                raise InputError(
                    f"{name} is not held out: a condition uses it for {purpose}{as_what}; "
                    f"choose another test environment{advice}"
                )
    for (start, provenance), name in itertools.product(_starts(stage), held_out):
        if how_seen(provenance, name) == "training":
            raise InputError(
                f"{name} is not held out: {start} was discovered on it; "
                "choose another test environment"
            )


def _starts(stage: LoadedConfig) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """What it goes on from, with the provenance of that."""
    if stage.init_rule:
        yield "init_rule", stage.init_rule.provenance
    if stage.config.fork:
        # If the checkpoint is gone, its points have begun already, or will fail and say why.
        with contextlib.suppress(InputError):
            yield "the run that it forks", Fork(stage.config.fork, None).provenance


def _names(name: str, env: Any) -> list[str]:
    """A dictionary may call an environment anything, so what it holds is named too."""
    return [name] if isinstance(env, SuiteGame) else [name, *objects.env_names([env])]


def _seeds(stage: LoadedConfig | None, listed: Sequence[str] | None, count: int) -> list[str]:
    """A mean of discoveries takes several seeds, which no other mean of its condition may share."""
    stride = (stage and stage.config.averaging.seeds) or 1
    if listed is None:
        first = stage.config.seed if stage else 0
        return [str(first + stride * place) for place in range(count)]
    numbers = sorted({x for x in map(parse_value, listed) if isinstance(x, int)})
    if any(later - earlier < stride for earlier, later in itertools.pairwise(numbers)):
        raise InputError(
            f"with averaging.seeds={stride}, these seeds would share discoveries; "
            f"keep them {stride} apart, or give --seeds in their place"
        )
    return list(listed)
