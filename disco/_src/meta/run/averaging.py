"""Discoveries that differ only in their seed, and the mean of their rules.

They start from one rule, and their noise is independent, so the mean has less of it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from disco._src.core.errors import InputError, check_known
from disco._src.core.trees import digest
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.rules.controller.network import coefficient_names
from disco._src.rules.controller.rule import Controller
from disco._src.runs import workdir
from disco._src.runs.directory import WAYS_OUT
from disco._src.runs.rule_file import StoredRule, load_rule, save_rule
from disco._src.runtime.devices import is_leader, wait_for_all_processes
from disco._src.runtime.progress import say

_FOLDER = "seed_{}"


def average(
    run: DiscoveryRun,
    directory: Path,
    overwrite: bool,
    complete: Callable[[DiscoveryRun, Path], None],
) -> None:
    """Has `complete` finish each discovery in a folder of its own, and saves their mean."""
    _check_can_average(run)
    if overwrite:
        _clear(run, directory)
    else:
        _check_holds_no_other_run(directory, run.config.seed)
    config = run.config
    seeds = range(config.seed, config.seed + (config.averaging.seeds or 1))
    found = []
    for number, seed in enumerate(seeds, start=1):
        say(f"Discovery {number} of {len(seeds)}, with seed {seed}.")
        folder = directory / _FOLDER.format(seed)
        complete(run.with_seed(seed, folder), folder)
        found.append(load_rule(folder / workdir.RULE, run.import_paths))
    if is_leader():
        first = directory / _FOLDER.format(seeds[0]) / workdir.UNTRAINED_RULE
        workdir.write_config(directory, config.model_dump())
        save_rule(directory / workdir.UNTRAINED_RULE, load_rule(first, run.import_paths))
        mean = mean_rule(found, config.averaging.reset, config.averaging.tuned_on)
        save_rule(directory / workdir.RULE, mean)


def mean_rule(
    rules: Sequence[StoredRule], reset: Sequence[str], tuned_on: Sequence[str]
) -> StoredRule:
    """The first of `rules`, with the mean of their meta-parameters."""
    first = rules[0]
    params = jax.tree.map(lambda *x: np.mean(x, axis=0), *(x.params for x in rules))
    if isinstance(first.rule, Controller):
        params = first.rule.without(params, reset)
    provenance = {
        **first.provenance,
        "validation_envs": [*first.provenance["validation_envs"], *tuned_on],
        "mean_of_seeds": [x.provenance["seed"] for x in rules],
    }
    return dataclasses.replace(first, params=params, provenance=provenance)


def _check_can_average(run: DiscoveryRun) -> None:
    rule = run.rule
    if reset := run.config.averaging.reset:
        if not isinstance(rule, Controller):
            raise InputError(f"averaging.reset is for a controller, and rule.kind is {run.kind}")
        check_known("coefficient in averaging.reset", reset, coefficient_names(rule.settings))
    if run.config.init_rule is None and run.fork is None:
        starts = {digest(rule.init_params(jax.random.key(seed))) for seed in (0, 1)}
        if len(starts) > 1:
            raise InputError(
                "this rule starts from other random weights with each seed, so their mean would "
                "be no rule; give the discoveries one init_rule, or leave averaging.seeds out"
            )


def _check_holds_no_other_run(directory: Path, seed: int) -> None:
    """With the same first `seed`, that discovery's own folder checks all the other settings."""
    path = directory / workdir.CONFIG
    stored = workdir.read_config(path) if path.exists() else {}
    if stored.get("averaging", {}).get("seeds"):
        if stored.get("seed") != seed:
            raise InputError(f"{directory} holds a mean that starts at another seed; {WAYS_OUT}")
        return
    names = (*workdir.DISCOVERY_FILES, workdir.EARLIER_STAGE)
    if taken := [name for name in names if (directory / name).exists()]:
        raise InputError(
            f"{directory} already holds {', '.join(taken)}; {WAYS_OUT}. To resume a single "
            "discovery there, pass --config.averaging.seeds=None"
        )


def _clear(run: DiscoveryRun, directory: Path) -> None:
    """Compiling may yet refuse the sizes, so nothing is deleted before that."""
    folders = list(directory.glob(_FOLDER.format("[0-9]*/")))
    for folder in folders:
        run.check_spares_init_rule(folder)
    for stage in run.stages:
        stage.discovery.compile()
    wait_for_all_processes()
    if is_leader():
        for folder in (directory, *folders):
            workdir.remove(folder, workdir.RUN_FILES)
    wait_for_all_processes()
