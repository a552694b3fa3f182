"""A sweep's points as a table."""

from collections.abc import Sequence

import numpy as np
import scipy
import tabulate

from disco._src.evaluation.summary.scores import number
from disco._src.evaluation.summary.table import columns_of
from disco._src.search.sweeps.sweep_file import PointStatus


def sweep_table(points: Sequence[PointStatus]) -> str:
    """Best first. Scales differ between environments, so the order is by mean rank over them."""
    envs = columns_of([point.scores for point in points])
    ranks: list[list[int]] = [[] for _ in points]
    for env in envs:
        scored = {i: point.scores[env] for i, point in enumerate(points) if env in point.scores}
        scores = np.nan_to_num(np.array([*scored.values()], float), nan=-np.inf)
        for index, rank in zip(scored, scipy.stats.rankdata(-scores, "min"), strict=True):
            ranks[index].append(rank)
    order = np.argsort([float(np.mean(x)) if x else np.inf for x in ranks], stable=True)
    rows = [
        [
            place if point.scores else "",
            *point.values.values(),
            *(number(point.scores[e]) or "nan" if e in point.scores else "" for e in envs),
            point.status,
        ]
        for place, point in enumerate((points[index] for index in order), start=1)
    ]
    headers = ["rank", *points[0].values, *envs, "status"]
    table = tabulate.tabulate(rows, headers, disable_numparse=True)
    notes = [f"{point.name} failed: {point.error}" for point in points if point.error]
    return "\n".join([table, "", "Scores are normalised where that is possible.", *notes])
