"""A report as one HTML page that needs nothing else."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
from matplotlib.figure import Figure

from disco._src.evaluation.summary.scores import printable
from disco._src.evaluation.summary.table import layout
from disco._src.report.contents import Section

_MAX_OPEN_ROWS = 60


def render_page(sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["text"] = printable
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.render(
        sections=sections, as_image=_as_image, layout=layout, max_open_rows=_MAX_OPEN_ROWS
    )


def _as_image(figure: Figure) -> str:
    """As an image and not inline, so that nothing in a figure can act on the page."""
    figure.savefig(content := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(content.getvalue()).decode()
