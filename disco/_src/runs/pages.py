"""Makes the report's and the viewer's pages. They import matplotlib late, as it takes a second."""

from collections.abc import Sequence
from pathlib import Path

from disco._src.report import ownership
from disco._src.report.runs import find_runs, pooled_records
from disco._src.runs.convert import read_source
from disco._src.runtime.progress import say


def report(directories: Sequence[str], output: Path, folder: Path | None) -> None:
    from disco._src.report import contents, export, page, plots

    runs = find_runs([Path(directory).expanduser() for directory in directories])
    records = pooled_records(runs)
    with plots.styled():
        sections = contents.make_sections(runs, records)
        files = {output: page.render_page(sections).encode(errors="replace")}
        files |= export.exports(folder, runs, records, sections) if folder else {}
    ownership.save(files)
    say(f"Saved {output}" + (f", and CSV, LaTeX and PDF files in {folder}" if folder else ""))


def view(sources: Sequence[str], output: Path, groups: int) -> None:
    from disco._src.report import viewer

    read = [read_source(path) for path in dict.fromkeys(Path(x).expanduser() for x in sources)]
    runs = viewer.gather((trace for source in read for trace in source), groups)
    ownership.save({output: viewer.render(runs).encode()})
    say(f"Saved {output}")
