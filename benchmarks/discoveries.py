"""Runs the ablations and the discoveries of other kinds of rule, and writes their tables.

    python -m benchmarks.discoveries [STUDY...]

`ablations` and `families` vary the quickstart, and `lpg` and `lpo` run those configs. Results are
kept under runs/discoveries, and a second call does only what is missing. With studies named it
runs just those, and leaves the page alone.
"""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import pages
from disco._src.cli import evaluate, meta_train
from disco._src.core.errors import unknown_name
from disco._src.envs.generated.families import FAMILIES
from disco._src.evaluation.comparison import mean_score
from disco._src.evaluation.results import read_results
from disco._src.evaluation.summary.scores import group_by, with_interval
from disco._src.runs import workdir
from disco._src.runs.metrics_log import read_metrics

WORKDIR = Path("runs/discoveries")
VALIDATION = ("generated/validation", "physics/validation")


class Variant(NamedTuple):
    """Discoveries with one config, and the fresh agents that score them."""

    name: str
    flags: tuple[str, ...] = ()
    config: str = "quickstart"
    seeds: int = 3
    envs: tuple[str, ...] = VALIDATION
    steps: int = 10_000
    agent_seeds: int = 1
    files: tuple[str, ...] = (workdir.RULE,)

    @property
    def directories(self) -> list[Path]:
        return [WORKDIR / self.name / f"seed={seed}" for seed in range(self.seeds)]

    def run(self) -> int:
        for seed, directory in enumerate(self.directories):
            flags = [f"--config={self.config}", f"--config.seed={seed}", f"--workdir={directory}"]
            if status := meta_train.main([*flags, *self.flags, "--config.validation.envs=()"]):
                return status
        return evaluate.main(
            [
                *(f"--rule={place / file}" for place in self.directories for file in self.files),
                *(f"--env={env}" for env in self.envs),
                *(f"--steps={self.steps}", f"--seeds={self.agent_seeds}"),
                f"--workdir={WORKDIR / self.name}",
            ]
        )

    def runs(self, env: str, file: str = workdir.RULE) -> list[Sequence[Mapping]]:
        """The records of each discovery's `file`."""
        by_rule = group_by(group_by(read_results(WORKDIR / self.name), "env")[env], "rule")
        return [by_rule[str(directory / file)] for directory in self.directories]


def _from_the_start(config: str, steps: int, agent_seeds: int) -> Variant:
    files = (workdir.UNTRAINED_RULE, workdir.RULE)
    return Variant(config, (), config, 1, ("generated/test",), steps, agent_seeds, files)


_WHOLE = Variant("whole")
_ABLATED = {
    "predictions": "No y and z",
    "action_values": "No q",
    "aux_policy": "No auxiliary policy",
    "lifetime_network": "No lifetime network",
}
# By study, each variant under its row's title.
STUDIES = {
    "ablations": {"The whole rule": _WHOLE}
    | {text: Variant(key, (f"--config.rule.{key}=False",)) for key, text in _ABLATED.items()},
    "families": {
        str(n): Variant(f"families={n}", (f"--config.envs=generated/train:families={n}",))
        for n in (1, 2, 4)
    }
    | {str(len(FAMILIES)): _WHOLE},
    "lpg": {"`lpg`": _from_the_start("lpg", 30_000, 2)},
    "lpo": {"`lpo`": _from_the_start("lpo", 4096, 16)},
}


def _by_seed(title: str, variants: Mapping[str, Variant]) -> str:
    def cell(variant: Variant, env: str) -> str:
        scores = [mean_score(runs) for runs in variant.runs(env)]
        return f"**{np.mean(scores):.2f}** ({', '.join(f'{x:.2f}' for x in scores)})"

    rows = [
        {title: name} | {f"`{env}`": cell(variant, env) for env in variant.envs}
        for name, variant in variants.items()
    ]
    return pages.markdown(rows).replace("-0.", "−0.")


def _gain_row(name: str, variant: Variant) -> dict[str, str]:
    before, after = (
        np.array([run["normalized_score"] for run in variant.runs(variant.envs[0], file)[0]])
        for file in variant.files
    )
    gain = pages.paired_gain(before, after)
    return {
        "config": name,
        "minutes of discovery": f"{read_metrics(variant.directories[0])[-1]['seconds'] / 60:.1f}",
        "steps of a life": f"{variant.steps:,}",
        "agent seeds": str(variant.agent_seeds),
        "start": f"{before.mean():.3f}",
        "discovered": f"**{after.mean():.3f}**",
        "gain, with its 95% interval": with_interval(gain),
    }


def main(*names: str) -> int:
    for name in set(names) - STUDIES.keys():
        sys.exit(f"error: {unknown_name('study', name, STUDIES)}")
    for study in names or STUDIES:
        for variant in STUDIES[study].values():
            if status := variant.run():
                return status
    if not names:
        others = STUDIES["lpg"] | STUDIES["lpo"]
        blocks = {
            "ablations": _by_seed("rule", STUDIES["ablations"]),
            "families": _by_seed("families", STUDIES["families"]),
            "kinds": pages.markdown([_gain_row(*item) for item in others.items()]),
        }
        pages.save(WORKDIR, blocks)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
