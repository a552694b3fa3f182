"""Writes the tables and the figure of the runs of `benchmarks.suites`."""

from collections.abc import Mapping
from pathlib import Path

from benchmarks import pages
from disco._src.envs import suites
from disco._src.evaluation.results import read_results
from disco._src.evaluation.summary import plots
from disco._src.evaluation.summary import scores as summary
from disco._src.evaluation.summary.scores import Records

_GAMES = suites.expand(["classic", "minatar"])  # Their order, whichever ran first.


def rewrite(workdir: Path, short_names: Mapping[str, str]) -> None:
    def read(*stages: str) -> Records:
        records = [record for stage in stages for record in read_results(workdir / stage)]
        records.sort(key=lambda r: _GAMES.index(r["env"]) if r["env"] in _GAMES else 0)
        return [r | {"method": short_names.get(r["rule"], r["rule"])} for r in records]

    equal = read("disco103", "quickstart", "baselines")
    memory = [{**r, "method": kind} for kind in ("feed_forward", "recurrent") for r in read(kind)]
    scores = summary.normalized_scores(equal)
    blocks = {
        "hardware": pages.hardware(workdir / "disco103"),
        "equal steps": pages.score_table(equal),
        "iqm": pages.markdown(summary.iqm_rows(scores)),
        "improvement": pages.markdown(summary.improvement_rows(scores)),
        "full budgets": pages.score_table(read("ppo", "disco103_cartpole")),
        "memory": pages.score_table(memory),
        "libraries": pages.score_table(read("libraries")),
    }
    pages.save(workdir, blocks)
    with plots.styled():
        plots.learning_curves(equal).savefig(workdir / "curves.png", dpi=110)
