"""Makes the report's page and its export. It imports matplotlib late, as that takes a second."""

from collections.abc import Sequence
from pathlib import Path

from disco._src.analysis.analysis_file import read_analyses
from disco._src.core.paths import user_path
from disco._src.evaluation.summary.scores import printable
from disco._src.report.pooling import pool
from disco._src.report.runs import find_runs
from disco._src.runs import workdir
from disco._src.runtime.progress import say
from disco._src.storage import ownership


def report(directories: Sequence[str], output: Path, folder: Path | None) -> None:
    from disco._src.evaluation.summary import plots
    from disco._src.report import contents, export, page

    sources = [user_path(directory) for directory in directories]
    runs = find_runs(sources)
    pooled = pool(runs)
    exported = None
    with plots.styled():
        sections = contents.make_sections(runs, pooled)
        html = page.render_page(sections).encode(errors="replace")
        if folder:
            files = export.exports(runs, pooled.records, sections)
            exported = ownership.Export(ownership.folder_for(folder, sources), files, sources)
    left = ownership.save({output: html}, exported)
    for remark in pooled.remarks:
        say(printable(remark))
    if exported and exported.folder != folder:
        say(f"{folder} holds an export of other runs, which is kept.")
    if left:
        say(f"These are of an earlier export, and are kept: {', '.join(left)}")
    also = f", and CSV, LaTeX and PDF files in {exported.folder}" if exported else ""
    say(f"Saved {output}{also}")


def analysis_page(directory: Path) -> None:
    """Of all that `analyze` has found there."""
    from disco._src.evaluation.summary import plots
    from disco._src.report import contents, page

    with plots.styled():
        html = page.render_page([*contents.analysis_sections(read_analyses(directory))])
    ownership.save({directory / workdir.ANALYSIS_PAGE: html.encode(errors="replace")})
    say(f"Saved {directory / workdir.ANALYSIS} and {directory / workdir.ANALYSIS_PAGE}")
