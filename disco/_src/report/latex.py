"""A table as LaTeX that fits a paper's text, and needs no package but booktabs."""

import math
import re
from collections.abc import Iterator, Sequence

import numpy as np
import tabulate

from disco._src.evaluation.summary.plots import TEXT_WIDTH
from disco._src.evaluation.summary.scores import Records, as_text, printable
from disco._src.evaluation.summary.table import columns_of

_POINTS = 72.27 * TEXT_WIDTH - 1
_GAP = 7  # Points between columns.
_SIZES = {r"\small": 10, r"\footnotesize": 9, r"\scriptsize": 8}  # In an 11-point document.
_MAX_COLUMNS = 8
_MAX_LINES = 40  # Of one tabular, which cannot cross a page.
_MAX_WORD = 12  # Characters that are never parted.
_ESCAPES = tabulate.LATEX_ESCAPE_RULES | {"|": r"\textbar{}"}
_NUMBER = re.compile(r"\[?-?[\d.,]+(e[-+]\d+)?\]?")


def as_latex(rows: Records, caption: str) -> str:
    """The caption is a comment. A table that is too long or too wide becomes several."""
    rows = as_text(rows)
    first, *others = columns_of(rows)
    tables: list[str] = []
    for start in range(0, max(len(others), 1), _MAX_COLUMNS - 1):
        columns = [first, *others[start : start + _MAX_COLUMNS - 1]]
        tables += _tabulars(columns, [[row.get(x, "") for x in columns] for row in rows])
    return f"% {printable(caption)}\n" + "\n\\medskip\n".join(tables)


def _tabulars(header: Sequence[str], body: Sequence[Sequence[str]]) -> Iterator[str]:
    size, widths = _fit(header, body)
    lines = math.inf
    parts: list[list[list[str]]] = []
    for row, above in zip(body, [None, *body], strict=False):
        if lines >= _MAX_LINES:
            parts.append([])
            lines = 0
        # An environment's or a rule's name is given once, above its rows.
        is_repeat = parts[-1] and above and row[0] == above[0]
        parts[-1].append(cells := ["" if is_repeat else row[0], *row[1:]])
        needs = (_ems(cell) * _SIZES[size] / x for cell, x in zip(cells, widths, strict=True))
        lines += math.ceil(max(needs) - 1e-6)
    spec = f"@{{\\hspace{{{_GAP}pt}}}}".join(f"p{{{width:.1f}pt}}" for width in widths)
    for part in parts:
        yield "\n".join(
            [
                f"\\noindent{{{size}\\begin{{tabular}}{{@{{}}{spec}@{{}}}}",
                r"\toprule",
                _line(header),
                r"\midrule",
                *map(_line, part),
                r"\bottomrule",
                "\\end{tabular}}\n",
            ]
        )


def _fit(header: Sequence[str], body: Sequence[Sequence[str]]) -> tuple[str, np.ndarray]:
    """The largest size at which little need wrap, and each column's width in points."""
    columns = list(zip(header, *body, strict=True))
    least = np.array([max(_ems(x) for cell in its for x in _words(cell)) for its in columns])
    whole = np.maximum(least, [max(map(_ems, its[1:])) for its in columns])
    with_header = np.maximum(whole, [*map(_ems, header)])
    room = _POINTS - _GAP * (len(header) - 1)
    for size, points in _SIZES.items():
        for ems in (with_header, whole):
            if ems.sum() * points <= room:
                return size, ems * points
        if (least.sum() + whole.sum()) / 2 * points <= room:
            break
    # The widest columns wrap, down to one width.
    caps = np.linspace(0, whole.max(), 500)[:, None]
    tried = np.maximum(least, np.minimum(whole, caps)) * points  # [caps, columns]
    widths = tried[max(np.sum(tried.sum(axis=1) <= room) - 1, 0)]
    return size, widths * min(1, room / widths.sum())


def _ems(text: str) -> float:
    """At least its width in Computer Modern or Times."""
    wide = len(re.findall(r"[^a-z0-9 .,:()\[\]/_-]|[mw]", text))
    widest = len(re.findall("[MW]", text))
    narrow = len(re.findall(r"[ .,:()\[\]ijlft-]", text))
    return 0.56 * len(text) + 0.34 * wide + 0.22 * widest - 0.17 * narrow + 0.2


def _words(cell: str) -> list[str]:
    """The parts between which a line may break."""
    words = []
    for word in re.findall(r"\S+ ?| ", cell):
        parts = re.findall(rf"(?:[A-Z]{{6}}|[^/:,=_. -]{{0,{_MAX_WORD - 1}}}.) ?", word)
        words += [word] if _NUMBER.fullmatch(word.strip()) else parts
    return words or [""]


def _line(cells: Sequence[str]) -> str:
    def text(cell: str) -> str:
        words = ["".join(_ESCAPES.get(x, x) for x in word) for word in _words(cell)]
        breaks = [x if x.endswith(" ") else x + r"\allowbreak{}" for x in words[:-1]]
        return r"\raggedright{}" + "".join([*breaks, words[-1]])

    return " & ".join(map(text, cells)) + r" \tabularnewline"
