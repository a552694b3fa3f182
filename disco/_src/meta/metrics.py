"""Turns the agents' reports of one meta-step into named numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from disco._src.envs.base import AnyEnvironment
from disco._src.meta.signal import signal_metrics
from disco._src.meta.step import StepReport
from disco._src.runs.metrics_log import Metrics


def summarize(envs: Mapping[str, AnyEnvironment], step: StepReport) -> Metrics:
    """Means are over the finite agents. One with nothing to average is None, never 0."""
    reports = step.agents

    def mean(per_cohort: list[Any]) -> float | None:
        kept = np.concatenate([x[r.finite] for x, r in zip(per_cohort, reports, strict=True)])
        return float(kept.mean()) if kept.size else None

    metrics: Metrics = {
        "meta_loss": mean([report.loss for report in reports]),
        "policy_entropy": mean([report.entropy for report in reports]),
        "gradient_norm": mean([report.gradient_norm for report in reports]),
        "gradient_agreement": None if np.isnan(step.agreement) else float(step.agreement),
        "rebirths": sum(int(report.was_reset.sum()) for report in reports),
        "non_finite_agents": sum(int((~report.finite).sum()) for report in reports),
        "non_finite_envs": [],
    }
    for name in dict.fromkeys(name for report in reports for name in report.scalars):
        logged = np.concatenate([r.scalars[name][r.finite] for r in reports if name in r.scalars])
        metrics[name] = float(logged.mean()) if logged.size else None
    for (name, env), report in zip(envs.items(), reports, strict=True):
        if report.regret is not None:
            known = report.regret.regret[np.isfinite(report.regret.regret)]
            metrics[f"regret/{name}"] = float(known.mean()) if known.size else None
        for index, family in enumerate(env.families or [None]):
            label = name if family is None or name.endswith(f"/{family}") else f"{name}/{family}"
            here = np.asarray(report.family == index)
            if (here & ~report.finite).any():
                metrics["non_finite_envs"].append(label)
            here = here & report.finite
            total, count = (part[here].sum() for part in report.episodes)
            norms = report.gradient_norm[here]
            metrics[f"gradient_norm/{label}"] = float(norms.mean()) if norms.size else None
            metrics[f"episode_return/{label}"] = float(total / count) if count else None
    return metrics | signal_metrics(list(envs), step.halves, int(step.step))
