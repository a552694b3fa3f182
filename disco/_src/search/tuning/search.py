"""One rule's search for its hyperparameters: its trials, their merits, and the best."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import pydantic

from disco._src.core.settings import Measured
from disco._src.search.tuning.space import Dimension, suggest

_HOPELESS = 50


class TrialRun(pydantic.BaseModel):
    """One lifetime. Its score and area are normalised if the environment has reference scores."""

    env: str
    seed: int
    score: Measured
    area: Measured
    normalized: bool
    seconds: float


class Trial(pydantic.BaseModel):
    values: dict[str, Any]  # By dotted key. The first trial has the rule's own.
    runs: list[TrialRun] = []
    error: str | None = None  # Why the values do not go together.

    @property
    def seconds(self) -> float:
        return sum(run.seconds for run in self.runs)


class Search(pydantic.BaseModel):
    rule: str
    envs: list[str] = pydantic.Field(min_length=1)
    seeds: list[int] = pydantic.Field(min_length=1)
    space: dict[str, Dimension]
    objective: Literal["score", "area", "both"]
    trials_at_once: pydantic.PositiveInt
    fixed: dict[str, Any]  # By environment, all else that decides a trial's scores.
    identities: dict[str, dict[str, str]] = {}  # By environment, those of the rule's own values.
    max_trials: int | None = None
    max_seconds: float | None = None
    evolved: int = 0  # Further trials, whose steps went to evolving the meta-parameters first.
    trials: list[Trial] = []
    saved: int | None = None  # The trial whose values are in the rule's file.

    def renamed(self, envs: Mapping[str, str]) -> Self:
        """A copy with new names for its environments."""
        copy = self.model_copy(deep=True)
        copy.envs = [envs[name] for name in self.envs]
        copy.fixed = {envs[name]: x for name, x in self.fixed.items()}
        copy.identities = {envs[name]: x for name, x in self.identities.items()}
        for run in (run for trial in copy.trials for run in trial.runs):
            run.env = envs[run.env]
        return copy

    def is_done(self, trial: Trial) -> bool:
        return bool(trial.error) or len(trial.runs) >= len(self.envs) * len(self.seeds)

    @property
    def budget(self) -> tuple[int | None, float | None]:
        return self.max_trials and self.max_trials + self.evolved, self.max_seconds

    @property
    def counted(self) -> list[Trial]:
        """The finished trials within the budget. The first always counts."""
        done = list(itertools.takewhile(self.is_done, self.trials[: self.max_trials]))
        spent = np.cumsum([trial.seconds for trial in done])
        return done[: max(int(np.sum(spent <= (self.max_seconds or math.inf))), 1)]

    @property
    def share_spent(self) -> float:
        runs = [len(x.runs) / len(self.envs) / len(self.seeds) for x in self.trials if not x.error]
        trials = sum(runs) + len(self.trials) - len(runs)
        seconds = sum(trial.seconds for trial in self.trials)
        shares = trials / (self.max_trials or math.inf), seconds / (self.max_seconds or math.inf)
        return min(max(shares), 1)

    @property
    def best(self) -> int:
        """The counted trial with the highest merit. Of equals, the one that learned soonest."""
        trials = self.counted
        merit, area = self.merits(trials), merits(trials, "area")
        sound = [not x.error and all(math.isfinite(run.score) for run in x.runs) for x in trials]
        ranks = list(zip((not x.error for x in trials), merit, sound, area, strict=True))
        return ranks.index(max(ranks))

    def merits(self, trials: Sequence[Trial], among: Sequence[Trial] = ()) -> np.ndarray:
        return merits(trials, self.objective, among)

    def waiting(self, defaults: Mapping[str, Any], drawn: Collection[str] = ()) -> dict[int, Trial]:
        """The unfinished trials, by number. If there are none, it plans the next round.

        The first trial has the `defaults`, but for the keys that are `drawn`.
        """
        size = self.trials_at_once
        while True:
            waiting = self._unfinished()
            if waiting or self.share_spent >= 1 or self._is_exhausted():
                return waiting
            # A round is drawn from its start, so a budget that is raised later changes no trial.
            start = len(self.trials) // size * size
            earlier = self.trials[:start]
            tried = [(x.values, y) for x, y in zip(earlier, self.merits(earlier), strict=True)]
            count = min(size, (self.max_trials or 2**31) - start)
            values = suggest(self.space, tried, count, seed=(self.seeds[0] + start) % 2**32)
            if not start:
                values[0] = {**defaults, **{key: values[0][key] for key in drawn}}
            self.trials += [Trial(values=new) for new in values[len(self.trials) - start :]]

    def _unfinished(self) -> dict[int, Trial]:
        """By number. A repeat would only score the same again, so it takes its original's runs."""
        unfinished = {}
        for number, trial in enumerate(self.trials[: self.max_trials]):
            if self.is_done(trial):
                continue
            original = next(x for x in self.trials if x.values == trial.values)
            if original is trial:
                unfinished[number] = trial
            elif self.is_done(original):
                trial.runs = [run.model_copy(update={"seconds": 0.0}) for run in original.runs]
                trial.error = original.error
        return unfinished

    def _is_exhausted(self) -> bool:
        """Whether a budget of seconds is left to failures and repeats, which never spend it."""
        latest = self.trials[-_HOPELESS:]
        return len(latest) == _HOPELESS and not any(trial.seconds for trial in latest)


def merits(trials: Sequence[Trial], objective: str, among: Sequence[Trial] = ()) -> np.ndarray:
    """[trials]: the mean over environments and seeds.

    Where one of several environments has no reference scores, its worst run `among` all trials
    counts as 0 and its best as 1. A run that failed counts as the worst, or as 0 if that is lower
    on a normalised scale.
    """
    if objective == "both":
        return (merits(trials, "score", among) + merits(trials, "area", among)) / 2
    runs = [run for trial in [*trials, *among] for run in trial.runs]
    envs, total = dict.fromkeys(run.env for run in runs), np.zeros(len(trials))
    for env in envs:
        on_env = [run for run in runs if run.env == env]
        finite = [x for run in on_env if math.isfinite(x := getattr(run, objective))] or [0.0]
        normalized = any(run.normalized for run in on_env)
        worst = min(*finite, 0.0) if normalized else min(finite)
        zero, unit = (0, 1) if normalized or len(envs) == 1 else (worst, np.ptp(finite) or 1)
        for place, trial in enumerate(trials):
            values = [getattr(run, objective) for run in trial.runs if run.env == env] or [worst]
            total[place] += (np.where(np.isfinite(values), values, worst).mean() - zero) / unit
    return total / max(len(envs), 1)
