"""What a report says: its sections, each with a figure or a table or both."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from disco._src.core.settings import flatten
from disco._src.evaluation.statistics import mean_over_seeds_and_tasks
from disco._src.meta.metrics import validation_scores
from disco._src.report import analysis, plots, search_plots, searches, summary
from disco._src.report.runs import Run, method_settings
from disco._src.report.summary import Records, group_by
from disco._src.storage import workdir
from disco._src.storage.analysis_file import Findings


class Section(NamedTuple):
    title: str
    note: str
    figure: Figure | None = None
    rows: Sequence[Mapping[str, Any]] = ()  # A table: each row's cells by column.
    table_name: str = ""  # If it has one, the table is exported as CSV and LaTeX.
    folded: Sequence[tuple[str, Sequence[str]]] = ()  # Each is a title, and lines that it opens.


def make_sections(runs: Sequence[Run], records: Records) -> list[Section]:
    """`records` are the runs' pooled ones. Call this inside `plots.styled`."""
    return [
        *_discovery([run for run in runs if run.metrics]),
        *(section for run in runs if run.searches for section in _tuning(run, len(runs) > 1)),
        *_evaluation(records),
        *(section for run in runs for section in analysis_sections(run.analyses, run.name)),
        *_settings(runs, records),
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
            yield Section(f"{rule} over a lifetime{where}", note, analysis.scalars_figure(by_env))
    for found in analyses:
        figure, rows = (
            analysis.analysis_figure(found.snapshots),
            analysis.term_rows(found.snapshots),
        )
        yield Section(
            f"Analysis of {found.rule} on {found.env}{where}", analysis.NOTE, figure, rows
        )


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
        figure = plots.discovery_curves({run.name: run.metrics for run in runs})
        yield Section("Discovery curves", note, figure, rows)


def _tuning(run: Run, is_one_of_several: bool) -> Iterator[Section]:
    where, found = f" in {run.name}" * is_one_of_several, [x for x in run.searches if x.counted]
    if not found:
        return
    note = f"The best merit so far, as each rule spends its budget. {searches.MERIT_NOTE}"
    title, rows = f"Tuning{where}", searches.budget_rows(found)
    yield Section(title, note, search_plots.best_so_far(found), rows, title)
    note = (
        "Each point is a trial, and the star is the best. A rule is sensitive to a hyperparameter "
        "if its high points crowd together. Importance is the share that a hyperparameter has in "
        "telling the best quarter of the trials from the rest, by PED-ANOVA. It is rough, since "
        "all vary at once and later trials follow the earlier."
    )
    title, rows = f"Sensitivity{where}", searches.sensitivity_rows(found)
    yield Section(title, note, search_plots.sensitivity(found), rows, title)


def _evaluation(records: Records) -> Iterator[Section]:
    if not records:
        return
    rows = [
        {
            "environment": env,
            "method": summary.marked(method, seeds),
            "steps": seeds[0]["steps"],
            "seeds": len(seeds),
            "non-finite": sum(not np.isfinite(record["score"]) for record in seeds),
            "final score": mean_over_seeds_and_tasks(summary.run_scores(seeds)),
        }
        for env, on_env in group_by(records, "env").items()
        for method, seeds in group_by(on_env, "method").items()
    ]
    note = (
        "Means over seeds, with Student's 95% intervals, and none where there is one seed or all "
        "agree. A point of a curve counts the seeds that ended an episode there. If some did not, "
        "its band may run off the panel. The table gives the final policies that are finite. For a "
        "family of tasks, its interval is the wider of those over seeds and over tasks."
    )
    note = " ".join([note, *summary.seen_key(records)])
    yield Section("Learning curves", note, plots.learning_curves(records), rows, "scores")

    methods, groups = list(group_by(records, "method")), summary.shared_scores(records)
    alone = ", ".join(x for x in methods if not any(x in group.scores for group in groups))
    for number, shared in enumerate(groups, start=1):
        envs, scores, caveats = shared
        which = f" ({number})" * (len(groups) > 1)
        note = (
            f"The interquartile mean over {', '.join(envs)}. Each environment weighs the same. "
            "The 95% intervals are from a stratified bootstrap, which draws a family's tasks too. "
            "0 is random and 1 optimal, or the suite's reference; elsewhere they are the worst "
            "and the best of these runs. A non-finite run counts as 0, or as the worst run if that "
            "is lower."
        )
        left_out = [f"Left out, as no other method ran on their environments: {alone}."]
        note, title = " ".join([note, *caveats, *left_out * bool(alone)]), "IQM" + which
        figure = plots.interquartile_means(scores, methods)
        yield Section(title, note, figure, summary.iqm_estimates(scores), title)
        if pairs := summary.improvement_estimates(scores):
            note = (
                "The chance that a run of one method beats a run of another, on an environment "
                f"drawn from {', '.join(envs)}, with 95% Wilson intervals. A tie counts half."
            )
            title = "Probability of improvement" + which
            yield Section(title, note, None, pairs, title)
        note = "The fraction of runs above each normalised score. Higher is better."
        figure = plots.performance_profiles(scores, methods)
        yield Section("Performance profiles" + which, note, figure)
        runs = [x for x in records if x["env"] in envs and x["method"] in scores]
        if len(areas := summary.by_area(runs)) == len(runs):
            note = (
                "The area under a learning curve, over its length, is the mean return of training "
                "episodes over the lifetime. It is normalised like the final score, and a rule "
                "that explores as it trains pays for that here. The figure gives its performance "
                "profiles. Seconds are of training, for one seed on every environment, and compare "
                "only if the runs shared a machine."
            )
            title = "Areas and seconds" + which
            figure = plots.performance_profiles(summary.normalized_scores(areas), methods)
            figure.axes[0].set_xlabel("normalised area under the learning curve")
            yield Section(title, note, figure, summary.overview(records, shared), title)


def _settings(runs: Sequence[Run], records: Records) -> Iterator[Section]:
    configs = {run.name: flatten(run.config) for run in runs if run.config}
    methods: dict[str, dict[str, Any]] = {}
    for method, of_method in group_by(records, "method").items():
        by_env = {record["env"]: method_settings(dict(record)) for record in of_method}
        first, *rest = by_env.values()
        if all(settings == first for settings in rest):
            methods[method] = first
        else:
            methods |= {f"{method} on {env}": settings for env, settings in by_env.items()}
    for kind, settings in (("run", configs), ("method", methods)):
        # A key that only some kinds of rule have is no difference in how they were set.
        differing = [
            key
            for key in dict.fromkeys(key for values in settings.values() for key in values)
            if len({repr(values[key]) for values in settings.values() if key in values}) > 1
        ]
        if differing:
            rows = [
                {kind: name, **{key: values.get(key, "") for key in differing}}
                for name, values in settings.items()
            ]
            yield Section(f"Settings that differ between {kind}s", "The rest are alike.", rows=rows)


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
        by_env = {record["env"]: method_settings(dict(record)) for record in records}
        alike = [{"env": env, "text": repr(settings)} for env, settings in by_env.items()]
        for same in group_by(alike, "text").values():
            blocks[f"{rule} on {', '.join(x['env'] for x in same)}"] = by_env[same[0]["env"]]
    for title, settings in blocks.items():
        yield from ("", title)
        yield from (f"  {key} = {value!r}" for key, value in settings.items())
