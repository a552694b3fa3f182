"""What a report says: its sections, each with a figure or a table or both."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from disco._src.analysis import figures as analysis
from disco._src.analysis.analysis_file import Findings
from disco._src.core.settings import flatten
from disco._src.evaluation.bsuite import figures as bsuite_figures
from disco._src.evaluation.bsuite import summary as bsuite
from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.differences import ABSENT, differences, upright
from disco._src.evaluation.summary.scores import Records, group_by
from disco._src.evaluation.summary.standings import Standing, standings
from disco._src.evaluation.summary.statistics import MIN_RAW_AGENTS, MIN_RAW_SEEDS, MIN_SEEDS
from disco._src.report import inside
from disco._src.report.pooling import Pool, method_settings, settings_by_method
from disco._src.report.runs import Run
from disco._src.report.study import StudyScores
from disco._src.report.study_figure import study_figure
from disco._src.runs import workdir
from disco._src.runs.metrics_log import validation_scores
from disco._src.search.tuning import plots as search_plots
from disco._src.search.tuning import tables as searches

_MAX_STANDINGS = 12
_MAX_ONE_SIDED_SHOWN = 8
_MEAN_NOTE = (
    f"A mean has a 95% interval from {MIN_RAW_SEEDS} seeds, or from {MIN_SEEDS} on a family of "
    f"tasks if they train {MIN_RAW_AGENTS} agents in all. It says what more seeds would give on "
    "the same tasks, and cannot allow for a success that no seed had."
)
_DISCOVERIES_NOTE = (
    "A method with several discoveries has the mean of their IQMs. Its interval covers the "
    "variance between discoveries and between runs. It cannot allow for a kind of failure that no "
    "discovery had: three miss one that one in five has half of the time."
)
_BY_DISCOVERY_NOTE = "For a method with several discoveries, each one's mean stands for a seed."


class Section(NamedTuple):
    title: str
    note: str
    figures: Sequence[Figure] = ()  # Each fits a page of a paper.
    rows: Sequence[Mapping[str, Any]] = ()  # A table: each row's cells by column.
    table_name: str = ""  # If it has one, the table is exported as CSV and LaTeX.
    folded: Sequence[tuple[str, Sequence[str]]] = ()  # Each is a title, and lines that it opens.
    minor_rows: Sequence[Mapping[str, Any]] = ()  # A second table, which starts folded.
    answer: Sequence[str] = ()  # Sentences that come before all else. The first stands out.


def make_sections(runs: Sequence[Run], pooled: Pool) -> list[Section]:
    """The answer, then the curves, then the settings. Call this inside `plots.styled`."""
    studies = [run for run in runs if run.study]
    is_answered = len(studies) == 1 and all(run.study for run in runs if run.records)
    return [
        *(section for run in studies for section in _study(run, len(studies) > 1)),
        *_bsuite(pooled),
        *_evaluation(pooled, is_answered),
        *(section for run in runs if run.searches for section in _tuning(run, len(runs) > 1)),
        *_discovery([run for run in runs if run.metrics]),
        *(section for run in runs for section in analysis_sections(run.analyses, run.name)),
        *_settings(runs, pooled.records),
        Section(
            "Runs",
            "Versions and devices are those of the last start. Open a run for its config.",
            rows=[*map(_about, runs)],
            folded=[(f"Config of {run.name}", [*_config_lines(run)]) for run in runs],
        ),
    ]


def analysis_sections(analyses: Sequence[Findings], run_name: str = "") -> Iterator[Section]:
    where = f" in {run_name}" * bool(run_name)
    for rule in dict.fromkeys(x.rule for x in analyses):
        if by_env := {
            x.env: x.snapshots for x in analyses if x.rule == rule and x.snapshots[0].scalars
        }:
            note = "What the rule logs, such as the coefficients that it sets, for one agent each."
            yield Section(f"{rule} over a lifetime{where}", note, analysis.scalars_pages(by_env))
    for found in analyses:
        title = f"Analysis of {found.rule} on {found.env}{where}"
        figure = analysis.analysis_figure(found.snapshots)
        yield Section(title, analysis.NOTE, [figure], analysis.term_rows(found.snapshots))


def _discovery(runs: Sequence[Run]) -> Iterator[Section]:
    rows = []
    for run in runs:
        last = next(filter(validation_scores, reversed(run.metrics)), run.metrics[-1])
        scores = {env: summary.number(score) for env, score in validation_scores(last).items()}
        rows.append({"run": run.name, "meta-step": last["step"], **scores})
    if runs:
        note = (
            "Fresh agents' scores with the rule as it stood, and the meta-gradient's health, "
            "averaged down to 100 points. The table gives each run's last validation."
        )
        figures = plots.discovery_pages({run.name: run.metrics for run in runs})
        yield Section("Discovery curves", note, figures, rows)
        yield from _inside({run.name: run.metrics for run in runs})


def _inside(runs: inside.Runs) -> Iterator[Section]:
    if figures := inside.curve_pages(runs, "episode_return", "training return"):
        yield Section("Returns in discovery", inside.RETURNS_NOTE, figures)
    if figures := inside.curve_pages(runs, "gradient_norm", "norm", logarithmic=True):
        yield Section("Meta-gradient norms", inside.NORMS_NOTE, figures)
    if rows := inside.signal_rows(runs):
        title = "Signal and noise"
        yield Section(title, inside.SIGNAL_NOTE, [inside.signal_figure(runs)], rows, title)
    if pairs := {name: found for name, x in runs.items() if (found := inside.pairs_of(x))}:
        title = "Agreement between environments"
        rows = inside.agreement_rows(pairs)
        figures = inside.agreement_figures(pairs)
        answer = inside.conflicts(pairs)
        yield Section(
            title, inside.AGREEMENT_NOTE, figures, rows, title * bool(rows), answer=answer
        )


def _tuning(run: Run, is_one_of_several: bool) -> Iterator[Section]:
    where, found = f" in {run.name}" * is_one_of_several, [x for x in run.searches if x.counted]
    if not found:
        return
    note = f"The best merit so far, as each rule spends its budget. {searches.MERIT_NOTE}"
    title, rows = f"Tuning{where}", searches.budget_rows(found)
    yield Section(title, note, search_plots.best_so_far_pages(found), rows, title)
    if differing := searches.differing_rows(found):
        title = f"Settings of the best trials{where}"
        yield Section(title, searches.DIFFERING_NOTE, rows=differing, table_name=title)
    note = (
        "Each point is a trial, and the star is the best. A rule is sensitive to a hyperparameter "
        "if its high points crowd together. Importance is the share that a hyperparameter has in "
        "telling the best quarter of the trials from the rest, by PED-ANOVA. It is rough, since "
        "all vary at once and later trials follow the earlier."
    )
    title, rows = f"Sensitivity{where}", searches.sensitivity_rows(found)
    yield Section(title, note, search_plots.sensitivity_pages(found), rows, title)


def _study(run: Run, is_one_of_several: bool) -> Iterator[Section]:
    study = StudyScores(run)
    where = f" in {run.name}" * is_one_of_several
    lists = {"Failed discoveries": study.failures(), "The labels in full": study.shortened()}
    folded = [(title, lines) for title, lines in lists.items() if lines]
    if not study.standings:
        yield Section(f"Held-out score{where}", "", answer=study.gaps(), folded=folded)
    for place, standing in enumerate(study.standings[:_MAX_STANDINGS]):
        which = f" on {standing.envs[0]}" * bool(place) + where
        notes = [f"{standing.iqm_title}, with 95% intervals.", _scale_note(standing)]
        notes += [_DISCOVERIES_NOTE, *standing.caveats(), *study.remarks]
        notes += _seen_note(standing)
        yield Section(
            title := f"Held-out score{which}",
            " ".join(filter(None, notes)),
            [study_figure(study, standing)],
            study.rows(standing),
            title,
            folded,
            answer=[*standing.verdict(), *study.gaps()],
        )
        yield from _differences(standing, which)


def _bsuite(pooled: Pool) -> Iterator[Section]:
    boards = bsuite.boards(pooled.records, "method")[:_MAX_STANDINGS]
    remarks = [] if bsuite.others(pooled.records) else pooled.remarks  # Or the verdict has them.
    for number, board in enumerate(boards, start=1):
        which = f" ({number})" * (number > 1)
        title = f"bsuite{which}"
        note = " ".join([*board.notes(), *remarks])
        figure = bsuite_figures.radar(board)
        yield Section(title, note, [figure], board.overview(), title, answer=board.verdict())
        title = f"bsuite's experiments{which}"
        note = " ".join([bsuite_figures.CURVES_NOTE, *board.seen_key()])
        yield Section(title, note, bsuite_figures.curve_pages(board), board.details(), title)


def _evaluation(pooled: Pool, is_answered: bool) -> Iterator[Section]:
    """A study's sections may have given the verdict on these records already."""
    if not (records := bsuite.others(pooled.records)):
        return
    found = standings(records)
    methods = list(dict.fromkeys(method for standing in found for method in standing.ranking))
    first, *others = found[:_MAX_STANDINGS]
    if not is_answered:
        yield from _verdict(pooled, found, methods)
        yield from _comparison(first, methods, "")
    yield from _curves(records, methods)
    yield from _profiles(first, methods)
    for number, standing in enumerate(others, start=2):
        if len(standing.runs) > 1 or standing.iqms:
            note = " ".join(standing.caveats())
            yield Section(f"Verdict ({number})", note, answer=standing.verdict())
            yield from _comparison(standing, methods, f" ({number})")


def _verdict(pooled: Pool, found: Sequence[Standing], methods: Sequence[str]) -> Iterator[Section]:
    first = found[0]
    notes = [*pooled.remarks, *first.caveats()]
    rules = [
        x for x in first.runs if x not in first.discoveries and "discovery" in first.runs[x][0]
    ]
    if rules and len(first.runs) > 1:
        notes.append(
            f"The intervals of {summary.listed(rules, 'methods')} are for one discovered rule "
            "each. They leave out how a discovery with another seed would differ."
        )
    if left_out := [method for method in methods if method not in first.runs]:
        notes.append(
            "Left out here, for not having run on all of these environments: "
            f"{summary.listed(left_out, 'methods')}. The numbered sections below have the others."
        )
    if len(found) > _MAX_STANDINGS:
        notes.append(f"Of {len(found)} sets of environments, the first {_MAX_STANDINGS} are shown.")
    notes += _seen_note(first)
    if first.verdict() or notes:
        yield Section("Verdict", " ".join(notes), answer=first.verdict())


def _seen_note(standing: Standing) -> list[str]:
    seen = summary.seen_key([run for runs in standing.runs.values() for run in runs])
    return ["Some rules have met these environments before, as the final scores mark."] * bool(seen)


def _scale_note(standing: Standing) -> str:
    sentences = []
    if standing.scaled:
        sentences.append(
            "0 is random, and 1 optimal or the suite's reference. Each environment weighs the same."
        )
    if any(x.ndim > 1 for arrays in standing.scores.values() for x in arrays):
        sentences.append(
            "A family's tasks count as a sample, so intervals may overlap where one method wins "
            "task by task."
        )
    if any(len(summary.finite_runs(runs)) < len(runs) for runs in standing.runs.values()):
        ending = ", or as 0 if that is lower." if standing.scaled else "."
        sentences.append(f"A non-finite run counts as its method's worst{ending}")
    return " ".join(sentences)


def _differences(standing: Standing, which: str) -> Iterator[Section]:
    if rows := standing.leads():
        note = (
            "The lead in IQM, seed by seed or task by task. The intervals allow for the number of "
            "pairs: all of them hold at once, 95% of the time. A lead is clear if its whole "
            "interval is above 0. One that is not clear may still be real."
        )
        yield Section(f"Differences{which}", note, rows=rows, table_name=f"Differences{which}")


def _comparison(standing: Standing, methods: Sequence[str], which: str) -> Iterator[Section]:
    if standing.iqms:
        notes = [f"{standing.iqm_title}, with 95% intervals.", _scale_note(standing)]
        note = " ".join(filter(None, notes + [_DISCOVERIES_NOTE] * bool(standing.discoveries)))
        figure = plots.interquartile_means(standing.iqms, methods, bool(standing.scaled))
        rows = [{"method": method, "IQM": iqm} for method, iqm in standing.iqms.items()]
        yield Section("IQM" + which, note, [figure], rows, "IQM" + which)
    yield from _differences(standing, which)
    if not (standing.differences and len(standing.iqms) == len(standing.runs)):
        yield from _improvements(standing, which)


def _improvements(standing: Standing, which: str) -> Iterator[Section]:
    if pairs := standing.improvements():
        note = (
            "The chance that a run of one method beats a run of another, on an environment drawn "
            f"from {summary.listed(standing.envs)}, with 95% intervals. A tie counts half. A lead "
            "is clear if its whole interval is above 0.5."
        )
        title = "Probability of improvement" + which
        yield Section(title, note, rows=pairs, table_name=title)


def _curves(records: Records, methods: Sequence[str]) -> Iterator[Section]:
    on_envs = group_by(records, "env")
    drawn = [runs for runs in on_envs.values() if any(run["curve_steps"] for run in runs)]
    note = (
        "Means over seeds. A point needs every seed to have ended enough episodes. "
        f"{_MEAN_NOTE} Where a curve has no band, and there is room, thin lines show its seeds."
    )
    by_discovery = [_BY_DISCOVERY_NOTE] * bool(summary.num_discoveries(records))
    note = " ".join([note, *by_discovery])
    pages = ([run for runs in page for run in runs] for page in plots.pages_of(drawn))
    if figures := [plots.learning_curves(page, methods) for page in pages]:
        yield Section("Learning curves", note, figures)
    rows = []
    for env, on_env in on_envs.items():
        its = [_score_row(env, method, runs) for method, runs in group_by(on_env, "method").items()]
        rows += sorted(its, key=lambda row: -np.nan_to_num(row["final score"].value, nan=-np.inf))
    if not any(row["non-finite"] for row in rows):
        rows = [{key: x for key, x in row.items() if key != "non-finite"} for row in rows]
    note = f"Means over the seeds whose final policies are finite, best first. {_MEAN_NOTE}"
    note = " ".join([note, *by_discovery, *summary.seen_key(records)])
    yield Section("Final scores", note, rows=rows, table_name="scores")


def _score_row(env: str, method: str, runs: Records) -> dict[str, Any]:
    finite = summary.finite_runs(runs)
    scores = [float(run["score"]) for run in finite]
    if discoveries := summary.num_discoveries(runs):
        scores = [float(x.mean()) for x in summary.by_discovery(finite, np.array(scores))]
    return {
        "environment": env,
        "method": summary.marked(method, runs),
        "final score": summary.final_score(runs),
        "worst seed": min(scores, default=np.nan),
        "best seed": max(scores, default=np.nan),
        "seeds": discoveries or len(runs),
        "non-finite": len(runs) - len(finite),
        "steps": runs[0]["steps"],
    }


def _profiles(standing: Standing, methods: Sequence[str]) -> Iterator[Section]:
    normalized = bool(standing.scaled)
    if standing.scores:
        note = "The fraction of runs above each score, where the IQM is taken. Higher is better."
        scores = {method: standing.scores[method] for method in standing.iqms}
        figure = plots.performance_profiles(scores, methods, normalized)
        yield Section("Performance profiles", note, [figure])
    if standing.areas:
        note = (
            "The area under a learning curve, over its length, is the mean return of training "
            "episodes over the lifetime. It is normalised like the final score, and a rule "
            "that explores as it trains pays for that here. The figure gives its performance "
            "profiles. Seconds are of training, for one seed on every environment, and compare "
            "only if the runs shared a machine."
        )
        title = "Areas and seconds"
        what = "area under the learning curve"
        figure = plots.performance_profiles(standing.areas, methods, normalized, what)
        yield Section(title, note, [figure], standing.overview(), title)


def _settings(runs: Sequence[Run], records: Records) -> Iterator[Section]:
    configs = {run.name: {"": flatten(run.config)} for run in runs if run.config}
    for kind, settings in (("method", settings_by_method(records)), ("run", configs)):
        if not (rows := differences(settings)):
            continue
        note = f"A dash marks a {kind} that has no such setting. The rest are alike."
        # Two kinds of rule have few settings in common, and the others would bury those.
        one_sided = [row for row in rows if len({row[x] for x in settings} - {ABSENT}) == 1]
        minor = [row for row in one_sided if "weights" not in row.values()]
        minor = minor if len(minor) > _MAX_ONE_SIDED_SHOWN else []
        main = upright([row for row in rows if row not in minor])
        yield Section(f"Settings that differ between {kind}s", note, rows=main, minor_rows=minor)


def _about(run: Run) -> dict[str, Any]:
    row: dict[str, Any] = {"run": run.name, "state": run.progress}
    for start in run.starts[-1:]:
        row["started"] = start.time
        row["commit"] = (start.commit or "")[:10] + "-dirty" * (start.commit or "").count("-dirty")
        row["versions"] = ", ".join(f"{k} {start.versions.get(k)}" for k in ("disco", "jax"))
        row["devices"] = f"{len(start.devices)} × {', '.join(sorted(set(start.devices)))}"
    return row


def _config_lines(run: Run) -> Iterator[str]:
    """Its directory and commands, a discovery's config, and the settings of each evaluation."""
    yield f"directory: {run.path}"
    yield from dict.fromkeys(f"arguments: {shlex.join(start.arguments)}" for start in run.starts)
    blocks = {str(run.path / workdir.CONFIG): flatten(run.config)} if run.config else {}
    blocks |= {f"analysis of {x.rule} on {x.env}": flatten(x.settings) for x in run.analyses}
    for rule, records in group_by(run.records, "rule").items():
        by_env = {record["env"]: method_settings(record) for record in records}
        alike = [{"env": env, "text": repr(settings)} for env, settings in by_env.items()]
        for same in group_by(alike, "text").values():
            blocks[f"{rule} on {', '.join(x['env'] for x in same)}"] = by_env[same[0]["env"]]
    for title, settings in blocks.items():
        yield from ("", title)
        yield from (f"  {key} = {value!r}" for key, value in settings.items())
