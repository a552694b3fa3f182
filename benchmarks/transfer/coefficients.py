"""Draws minidisco2's coefficients and inputs over one lifetime, as docs/minidisco2.png.

python -m benchmarks.transfer.coefficients
"""

from benchmarks import pages
from benchmarks.transfer.rivals import WORKDIR
from disco._src.analysis import figures
from disco._src.analysis.analysis_file import read_analyses
from disco._src.analysis.analyze import AnalyzeConfig, analyze
from disco._src.evaluation.summary import plots

CONTRASTING = ("graded/test/vault", "hills/test/toll", "motion/test/track", "quiz/test/wage")


def main() -> None:
    directory = WORKDIR / "analysis"
    for env in CONTRASTING:
        analyze("minidisco2", env, directory, AnalyzeConfig(), 32_768, False, False, False)
    with plots.styled():
        figure = figures.scalars_figure({x.env: x.snapshots for x in read_analyses(directory)})
        figure.savefig(pages.DOCS / "minidisco2.png", dpi=180)


if __name__ == "__main__":
    main()
