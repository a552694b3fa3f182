"""Draws minidisco3's coefficients and inputs over one lifetime, as docs/minidisco3.png.

python -m benchmarks.minidisco3.coefficients
"""

from pathlib import Path

from benchmarks import pages
from disco._src.analysis import figures
from disco._src.analysis.analysis_file import read_analyses
from disco._src.analysis.analyze import AnalyzeConfig, analyze
from disco._src.evaluation.summary import plots

CONTRASTING = ("graded/test/vault", "hidden/test/signpost", "motion/test/track", "quiz/test/wage")


def main() -> None:
    directory = Path("runs/coefficients")
    for env in CONTRASTING:
        analyze("minidisco3", env, directory, AnalyzeConfig(), 32_768, False, False, False)
    with plots.styled():
        figure = figures.scalars_figure({x.env: x.snapshots for x in read_analyses(directory)})
        figure.savefig(pages.DOCS / "minidisco3.png", dpi=180)


if __name__ == "__main__":
    main()
