"""Which method is best and how sure that is, as the terminal, the page and Python all give it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import scipy  # It loads `stats`, which is slow, only when that is used.

from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.discoveries import Sample, difference, mean_iqm, sample_of
from disco._src.evaluation.summary.scores import Records, Scores, group_by, listed, with_interval
from disco._src.evaluation.summary.statistics import (
    MIN_RAW_SEEDS,
    MIN_SEEDS,
    Interval,
    interquartile_mean,
    probability_of_improvement,
)

_UNEQUAL_STEPS = 1.2  # A smaller ratio may come from rounding up to whole rollouts.
_FEW_RUNS = 10
_MAX_METHODS_PAIRED = 11
_MAX_DIFFERENCES_NAMED = 6


@dataclasses.dataclass(frozen=True)
class Standing:
    """Some methods, on environments that all of them have run on.

    A method's IQM comes from its own runs alone, so no other method's presence changes it.
    """

    envs: list[str]
    runs: Mapping[str, Records]  # By method.

    @functools.cached_property
    def scaled(self) -> list[str]:
        """The environments that have reference scores."""
        return max(map(self._scaled_for, self.runs), key=len)

    @functools.cached_property
    def scores(self) -> Scores:
        """What the IQMs are of: the `scaled` environments, or a lone one's raw scores."""
        found = {method: self._counted(self.runs[method]) for method in self.runs}
        return {method: arrays for method, arrays in found.items() if arrays}

    @functools.cached_property
    def iqms(self) -> dict[str, Interval]:
        """Best first."""
        iqms = {method: self._iqm(self.runs[method]) for method in self.scores}
        return dict(sorted(iqms.items(), key=lambda item: (-float(item[1].value), item[0])))

    @functools.cached_property
    def discoveries(self) -> dict[str, int]:
        """How many each method has, of those that stand for a recipe and not for one rule."""
        counts = {method: summary.num_discoveries(runs) for method, runs in self.runs.items()}
        return {method: count for method, count in counts.items() if count}

    @functools.cached_property
    def differences(self) -> dict[tuple[str, str], Interval]:
        """Where discoveries vary: the better one's lead in IQM, with intervals that hold at once.

        Of many methods, it has only the pairs with the best one or with a fixed rule.
        """
        if not self.discoveries:
            return {}
        pairs = list(itertools.combinations(self.iqms, 2))
        count = len(pairs)
        if len(self.iqms) > _MAX_METHODS_PAIRED:
            named = {pairs[0][0], *(self.iqms.keys() - self.discoveries.keys())}
            pairs = [pair for pair in pairs if named.intersection(pair)]
        return {(a, b): difference(self._samples[a], self._samples[b], count) for a, b in pairs}

    def iqms_by_discovery(self, method: str) -> np.ndarray:
        """[discoveries], which is empty if it has no IQM."""
        return self._samples[method].iqms if method in self.scores else np.zeros(0)

    @functools.cached_property
    def ranking(self) -> list[str]:
        """Best first: by IQM, or if some have none, by the share of all runs that theirs beat."""
        if len(self.iqms) == len(self.runs):
            return list(self.iqms)
        beaten = dict.fromkeys(self.runs, 0.0)
        for env in self.envs:
            scores = _comparable([on[env] for on in self._on.values()])
            ranks = scipy.stats.rankdata(np.concatenate(scores), axis=0)
            for method, own in zip(self.runs, _split_like(ranks, scores), strict=True):
                beaten[method] += (own.mean() - 0.5) / len(ranks)
        return sorted(beaten, key=lambda method: (-beaten[method], method))

    @functools.cached_property
    def areas(self) -> Scores:
        """Like `scores`, of the areas under the learning curves. Empty unless all runs have one."""
        return {method: self._counted(runs) for method, runs in self._by_area.items()}

    @property
    def iqm_title(self) -> str:
        if self.scaled:
            return f"Interquartile mean of normalised scores over {listed(self.scaled)}"
        return f"Interquartile mean of raw scores on {self.envs[0]}"

    def chance(self, ours: str, theirs: str) -> Interval:
        """That a run of `ours` beats one of `theirs`, on any of the environments."""
        pairs = [_comparable([self._on[ours][env], self._on[theirs][env]]) for env in self.envs]
        sampled = [self.discoveries.get(method, math.inf) for method in (ours, theirs)]
        sides = [[pair[side] for pair in pairs] for side in (0, 1)]
        return probability_of_improvement(sides[0], sides[1], min(sampled))

    def leads(self) -> Records:
        """The `differences`, as a table."""
        return [
            {"method": one, "leads": other, "by": lead, "clear": "yes" if lead.low > 0 else "no"}
            for (one, other), lead in self.differences.items()
        ]

    def improvements(self) -> Records:
        return [
            {"method": one, "beats": other, "with probability": self.chance(one, other)}
            for one, other in summary.pairs_to_compare(self.ranking)
        ]

    def overview(self) -> Records:
        """Each IQM. Beside it, where all runs have them, that of areas and the time."""
        seconds = {method: summary.mean_seconds(self.runs[method]) for method in self.iqms}
        rows: list[dict[str, Any]] = []
        for method, iqm in self.iqms.items():
            rows.append({"method": method, "IQM": iqm})
            if self.areas:
                rows[-1]["IQM of areas"] = self._iqm(self._by_area[method])
            if np.isfinite([*seconds.values()]).all():
                rows[-1]["seconds a seed"] = f"{seconds[method]:,.1f}"
        return rows

    def verdict(self) -> list[str]:
        """Sentences: who leads, and whom it beats beyond doubt."""
        best, *others = self.ranking
        iqm = with_interval(self.iqms[best]) if len(self.iqms) == len(self.runs) else ""
        over = listed(self.scaled or self.envs)
        if not others:
            return [f"{best} has an IQM of {iqm} on {over}."] * bool(iqm)
        if self.differences and iqm:
            return self._verdict_by_differences()
        chances = {other: self.chance(best, other) for other in others}
        closest = min(others, key=lambda other: float(chances[other].low))
        unsure = [x for x in others if chances[x].low <= 0.5 <= chances[x].high]
        better = [x for x in others if chances[x].high < 0.5]
        if better:
            answer = f"No method is best by both measures: run against run, {best} loses to"
            answer += f" {listed(better, 'others')}."
        else:
            answer = self._who_is_best(unsure)
        lead = self._highest_iqms() if iqm else f"{best} wins the most runs."
        chance = (
            f"On {listed(self.envs)}, a run of {best} beats one of {closest} with probability "
            f"{with_interval(chances[closest])}."
        )
        return [answer, lead, chance]

    def caveats(self) -> Iterator[str]:
        """Sentences on what the summaries leave out."""
        unscaled = [env for env in self.envs if env not in self.scaled]
        if unscaled and (self.scaled or len(unscaled) > 1):
            yield (
                f"{'The IQM leaves out' if self.scaled else 'There is no IQM over'} "
                f"{listed(unscaled)}, for want of reference scores. A suite file can give them."
            )
        if self.iqms and (lacking := [x for x in self.runs if x not in self.iqms]):
            yield f"There is no IQM for {', '.join(lacking)}, for want of scores on that scale."
        if single := [method for method, count in self.discoveries.items() if count == 1]:
            yield (
                "One discovery cannot show how discoveries vary. So there is no interval for "
                f"{listed(single, 'methods')}, and no clear difference from any other method."
            )
        if any(np.isnan(iqm.low) for method, iqm in self.iqms.items() if method not in single):
            yield (
                f"The IQM's interval needs {MIN_SEEDS} seeds, or tasks of a family. Without "
                f"reference scores it needs {MIN_RAW_SEEDS} whose scores differ."
            )
        elif self.scaled and any(sum(map(np.size, x)) < _FEW_RUNS for x in self.scores.values()):
            yield "The IQM's interval is wide, as so few runs may all learn, or fail, by luck."
        budgets = []
        for env in self.envs:
            cells = [on[env] for on in self._on.values()]
            if budget := unequal_steps([run for runs in cells for run in runs]):
                budgets.append(f"{env} ({budget})")
            if env in self.scaled and any(map(_lacks_tasks, cells)):
                yield (
                    f"The records of {env} lack a score for some task, so its tasks are averaged "
                    "first and the intervals leave out how they differ. Evaluate it again to "
                    "include that."
                )
        if budgets:
            yield f"The runs trained for unequal numbers of steps on {', '.join(budgets)}."

    def _verdict_by_differences(self) -> list[str]:
        best, *others = self.ranking
        clear = {pair: lead for pair, lead in self.differences.items() if lead.low > 0}
        answer = self._who_is_best([other for other in others if (best, other) not in clear])
        found = f"Clear differences: {len(clear) or 'none'} of {len(self.differences)}."
        if len(clear) <= _MAX_DIFFERENCES_NAMED:
            found += "".join(
                f" {a} beats {b} by {with_interval(x)}." for (a, b), x in clear.items()
            )
        return [answer, self._highest_iqms(), found]

    def _who_is_best(self, unsure: Sequence[str]) -> str:
        best, *others = self.ranking
        if unsure:
            rest = listed(unsure, "others")
            return f"No method is clearly best: these runs cannot tell {best} from {rest}."
        rest = listed(others) if len(others) <= 3 else f"each of the other {len(others)}"
        return f"{best} is best: it clearly beats {rest}."

    def _highest_iqms(self) -> str:
        best, second = self.ranking[:2]
        return (
            f"{best} has the highest IQM on {listed(self.scaled or self.envs)}, "
            f"{with_interval(self.iqms[best])}. {second} has {with_interval(self.iqms[second])}."
        )

    @functools.cached_property
    def _by_area(self) -> dict[str, Records]:
        """Each method's runs, with areas in place of scores. Empty unless all have one."""
        envs = self.scaled or self.envs
        found = {}
        for method in self.iqms:
            runs = [run for run in self.runs[method] if run["env"] in envs]
            found[method] = summary.by_area(runs)
            if len(found[method]) < len(runs):
                return {}
        return found

    @functools.cached_property
    def _samples(self) -> dict[str, Sample]:
        return {method: self._sample(self.runs[method]) for method in self.scores}

    @functools.cached_property
    def _on(self) -> dict[str, dict[str, Records]]:
        """The runs by method and environment."""
        return {method: group_by(runs, "env") for method, runs in self.runs.items()}

    def _scaled_for(self, method: str) -> list[str]:
        return [env for env in self.envs if self._is_scaled(self._on[method][env])]

    def _is_scaled(self, runs: Records) -> bool:
        """Where all of `runs` diverged, the other methods' runs may show that there is a scale."""
        cells = [runs]
        if not summary.finite_runs(runs):
            cells = [on[runs[0]["env"]] for on in self._on.values()]
        return any(map(summary.has_references, cells))

    def _counted(self, runs: Records) -> list[np.ndarray]:
        """One method's scores for its IQM. Empty if it has none."""
        on = group_by(runs, "env")
        if self.scaled and all(self._is_scaled(on[env]) for env in self.scaled):
            return [summary.counted_scores(on[env]) for env in self.scaled]
        if not self.scaled and len(on) == 1 and summary.finite_runs(runs):
            return [summary.counted_scores(runs, normalized=False)]
        return []

    def _sample(self, runs: Records) -> Sample:
        """In one order of discoveries and of seeds, so that the runs of two methods meet."""
        seeds = list(dict.fromkeys(run.get("discovery_seed") for run in runs))
        runs = sorted(runs, key=lambda run: (seeds.index(run.get("discovery_seed")), run["seed"]))
        on = group_by(runs, "env")
        counted = zip(self.scaled or self.envs, self._counted(runs), strict=True)
        parts = [summary.by_discovery(on[env], scores) for env, scores in counted]
        discoveries = list(zip(*parts, strict=True))
        return sample_of(discoveries, bool(self.scaled), is_fixed=seeds == [None])

    def _iqm(self, runs: Records) -> Interval:
        if summary.num_discoveries(runs):
            return mean_iqm(self._sample(runs))
        return interquartile_mean(self._counted(runs), normalized=bool(self.scaled))


def standings(records: Records, field: str = "method") -> list[Standing]:
    """The largest first. Each method's own environments have one, as have those where some met."""
    by_method = group_by(records, field)
    on_envs = group_by(records, "env")
    envs_of = {method: frozenset(x["env"] for x in runs) for method, runs in by_method.items()}
    met = (
        frozenset.intersection(*(envs_of[method] for method in group_by(runs, field)))
        for runs in on_envs.values()
    )
    found = []
    for envs in dict.fromkeys([*envs_of.values(), *met]):
        runs = {
            method: [run for run in by_method[method] if run["env"] in envs]
            for method in by_method
            if envs <= envs_of[method]
        }
        found.append(Standing([env for env in on_envs if env in envs], runs))
    return sorted(found, key=lambda x: (len(x.runs) == 1, -len(x.runs) * len(x.envs)))


def unequal_steps(runs: Records) -> str:
    """The range of their steps, if it is more than rounding."""
    if all("episode_budget" in run for run in runs):
        return ""
    least = min(run["steps"] for run in runs)
    most = max(run["steps"] for run in runs)
    return f"{least:,} to {most:,}" if most > _UNEQUAL_STEPS * least else ""


def _lacks_tasks(runs: Records) -> bool:
    is_family = any(len(run.get("task_scores") or ()) > 1 for run in runs)
    return is_family and summary.run_scores(runs, normalized=True).ndim == 1


def _comparable(sides: Sequence[Records]) -> list[np.ndarray]:
    """Each side's scores, on one scale. An agent that turned non-finite is below all others."""
    runs = [run for side in sides for run in side]
    scores = summary.run_scores(runs, summary.has_references(runs))
    return _split_like(np.where(np.isfinite(scores), scores, -np.inf), sides)


def _split_like(values: np.ndarray, parts: Sequence[Sized]) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(part) for part in parts[:-1]], dtype=int))
