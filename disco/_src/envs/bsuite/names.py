"""The names under `bsuite/`: one setting, an experiment, a category, `quick` or `all`."""

import re
from typing import Any

import numpy as np

from disco._src.core.errors import InputError, check_known
from disco._src.core.settings import parse_options
from disco._src.envs.bsuite.experiments import CATEGORIES, EXPERIMENTS, MNIST, QUICK
from disco._src.envs.bsuite.game import Setting, Task

ALL = "bsuite/all"
_NAME = re.compile(r"bsuite/([\w-]+)(?:/([\w-]+))?/?(?::\s*(\w+\s*=.*))?")


def is_bsuite(name: str) -> bool:
    """`bsuite` alone is not: that is the suite of gymnax's five games."""
    return bool(_NAME.fullmatch(name.strip()))


def game_name(name: str) -> str:
    """What other libraries call the game of a setting."""
    group = _parts(name)[0]
    return EXPERIMENTS[group].game if group in EXPERIMENTS else name


def expand(name: str) -> list[str]:
    """The names of the settings that it stands for. A wider name lacks MNIST without a folder."""
    group, number, options = _parts(name)
    check_known("part of bsuite", [group], ["all", "quick", *EXPERIMENTS, *CATEGORIES])
    check_known("option of bsuite", parse_options(options), ["mnist"])
    names = []
    for experiment, numbers in _chosen(group, number).items():
        if EXPERIMENTS[experiment].game != MNIST:
            names += [f"bsuite/{experiment}/{x}" for x in numbers]
        elif options or group == experiment:
            names += [f"bsuite/{experiment}/{x}:{options}".removesuffix(":") for x in numbers]
    return names


def make_setting(name: str, /, **options: Any) -> Setting:
    """`name` has no options."""
    group, number, _ = _parts(name)
    first, *_ = expand(name)
    if not number:
        raise InputError(f"it is a suite; name one of its environments, such as {first}")
    experiment = EXPERIMENTS[group]
    row = experiment.rows[int(number)]
    needs_folder = experiment.game == MNIST
    check_known("option", options, ["mnist"] * needs_folder)
    if needs_folder and not options:
        raise InputError("it needs the folder of MNIST's files; add :mnist=FOLDER to the name")
    game, own = experiment.make(str(options["mnist"]) if needs_folder else row.value)
    task = Task(own, np.float32(row.scale), np.float32(row.noise))
    return Setting(f"{group}/{int(number)}", game, task)


def _parts(name: str) -> tuple[str, str, str]:
    """The group, the number and the options. Those that it lacks are empty."""
    match = _NAME.fullmatch(name.strip())
    assert match, name
    return match[1], match[2] or "", match[3] or ""


def _chosen(group: str, number: str) -> dict[str, Any]:
    """The numbers of the settings, by experiment."""
    if number:
        check_known("experiment of bsuite", [group], EXPERIMENTS)
        count = len(EXPERIMENTS[group].rows)
        if number not in map(str, range(count)):
            raise InputError(f"bsuite/{group} has the settings 0 to {count - 1}, and no {number}")
        return {group: [number]}
    if group == "quick":
        return QUICK
    return {
        name: range(len(experiment.rows))
        for name, experiment in EXPERIMENTS.items()
        if group in ("all", name, *experiment.categories)
    }
