"""The values that a hyperparameter may take in a search, and the choice of the next to try."""

import dataclasses
import logging
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from disco._src.core.errors import InputError
from disco._src.core.settings import parse_value, split_values
from disco._src.maths.ranges import Range, parse_range
from disco._src.runtime.host import log_level

_RANDOM_TRIALS = 8  # Before the first that is modelled on those so far.


@dataclasses.dataclass(frozen=True)
class Choices:
    choices: tuple[Any, ...]

    def __str__(self) -> str:
        return ", ".join(map(str, self.choices))

    @property
    def extremes(self) -> tuple[Any, ...]:
        return self.choices

    def value(self, position: int) -> Any:
        return self.choices[position]

    def position(self, value: Any) -> int | None:
        return self.choices.index(value) if value in self.choices else None


Dimension: TypeAlias = Range | Choices
Space: TypeAlias = Mapping[str, Dimension]  # By dotted key.
Tried: TypeAlias = Sequence[tuple[Mapping[str, Any], float]]  # Settings, and their merits.


def parse_dimension(given: Any, whole: bool = False) -> Dimension:
    """From a range such as "0.5..1", or from choices: "4, 8" or a list."""
    if isinstance(given, str):
        if found := parse_range(given, whole):
            return found
        if ".." in given and ".py:" not in given:
            raise InputError("write a range as 0.5..1, log 1e-4..1e-2 or logit 0.9..0.999")
        given = [parse_value(part) for part in split_values(given)]
    elif isinstance(given, tuple):
        raise InputError('a tuple is ambiguous: write a range as "0.5..1", or choices as a list')
    values = [_as_json(x) for x in (given if isinstance(given, list) else [given])]
    if not values:
        raise InputError("it has no values")
    return Choices(tuple(x for place, x in enumerate(values) if x not in values[:place]))


def _as_json(value: Any) -> Any:
    """So that a choice equals its stored self."""
    return np.asarray(value).tolist() if isinstance(value, tuple | np.generic) else value


def suggest(space: Space, tried: Tried, count: int, seed: int) -> list[dict[str, Any]]:
    """The next `count` settings, by Optuna's TPE (Bergstra et al. 2011).

    It depends on its arguments alone, so a search that resumes goes on as it would have.
    """
    study, distributions = _study(space, tried, seed)
    asked = [study.ask(distributions).params for _ in range(count)]
    return [{key: x.value(positions[key]) for key, x in space.items()} for positions in asked]


def importances(space: Space, tried: Tried) -> dict[str, float]:
    """Each key's share in telling the best trials from the rest (Watanabe et al. 2023).

    Empty if the trials are too few, or all alike.
    """
    import optuna

    study, _ = _study(space, tried, seed=0)
    if len(tried) < _RANDOM_TRIALS or len({trial.value for trial in study.trials}) < 2:
        return {}
    with warnings.catch_warnings(action="ignore"):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _study(space: Space, tried: Tried, seed: int) -> tuple[Any, dict[str, Any]]:
    """Optuna sees positions, so that any scale and any kind of choice will do."""
    import optuna  # It takes half a second.

    distributions: dict[str, Any] = {
        key: optuna.distributions.FloatDistribution(0, 1)
        if isinstance(x, Range)
        else optuna.distributions.CategoricalDistribution(range(len(x.choices)))
        for key, x in space.items()
    }
    trials = []
    for values, merit in tried:
        positions = {key: x.position(values[key]) for key, x in space.items() if key in values}
        inside = {key: x for key, x in positions.items() if x is not None}
        if len(inside) == len(space):
            trials += [optuna.create_trial(params=inside, distributions=distributions, value=merit)]
    # Defaults that lie outside the space must not cost their rule a further random round.
    random_trials = _RANDOM_TRIALS - (len(tried) - len(trials))
    sampler = optuna.samplers.TPESampler(n_startup_trials=random_trials, seed=seed)
    with log_level("optuna", logging.WARNING):
        study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials(trials)
    return study, distributions
