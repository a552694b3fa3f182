"""The kernels that the busiest GPU launches in a meta-step.

A compiled program does not say how long a lifetime is, nor which parts a device skips.
"""

import re

import numpy as np

from disco._src.meta.machine.layout import Layout, scope_of
from disco._src.runtime.gpu.launches import Launches

_LIFETIME = re.compile(r"\blifetime\)*/while$")  # In a batch, JAX calls it vmap(lifetime).


def serial_launches(layout: Layout, counted: Launches) -> int:
    """In a mean meta-step, from what was `counted` in its program."""
    total = np.full(layout.counts.shape[1], float(counted.kernels))  # [D]
    for cohort, (demand, agents) in enumerate(zip(layout.demands, layout.counts, strict=True)):
        own = [x for x in counted.waits if f"/{scope_of(cohort)}/" in x.where and not x.in_rollout]
        # A wait comes before those inside it, so the branch that skips a part is the first.
        skip = own[0] if own and own[0].where.endswith("/skip_padding/cond") else None
        share = np.ones(len(agents))  # [D]: of the cohort's parts, those that a device computes.
        if skip:
            share = np.ceil(agents / np.ceil(agents.max() / skip.times)) / skip.times
            total -= (1 - share) * skip.times * skip.launches
        for loop in own:
            if loop.kind == "loop" and _LIFETIME.search(loop.where):
                total += share * loop.times * loop.launches * (demand.rollouts - 1)
    return round(total.max())
