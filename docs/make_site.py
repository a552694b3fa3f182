"""MkDocs hooks: the notebook is a page, equations are typeset, and each name is a search result."""

import json
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.structure.files import File

_LISTS = ("reference.md", "api.md")
_HEADING_OR_ROW = re.compile(
    r'<h\d id="(?P<anchor>[^"]+)">(?P<heading>[^<]+)'
    r"|<tr>(?P<cells>\s*<td><code>(?P<name>[-\w.]+).*?<td>(?P<meaning>(?:(?!<td>).)*?)</td>\s*</tr>)",
    re.DOTALL,
)
# What comes before the group stays as it is. The group is a flag, or code that is just one name.
_NAME = re.compile(
    r"<pre.*?</pre>|<[^>]+>|((?<![\w-])--[a-z]\w*(?:\.\w+)*|(?<=<code>)[\w.]+(?=</code>))",
    re.DOTALL,
)
_EQUATION = re.compile(r"^```math\n(.*?)\n```", re.DOTALL | re.MULTILINE)  # As GitHub has them.
_BOOST = 0.1  # So that a row ranks below a heading, and above prose.
_rows: dict[str, dict[str, Any]] = {}  # Entries of the search index, by their address.


def on_pre_build(**_: Any) -> None:
    _rows.clear()


def on_files(files: Any, config: Any) -> None:
    parts = []
    for cell in json.loads(files.get_file_from_path("tutorial.ipynb").content_string)["cells"]:
        source = "".join(cell["source"])
        parts.append(f"```python\n{source}\n```" if cell["cell_type"] == "code" else source)
    parts.append('<a href="tutorial.ipynb" download>Download the notebook</a>')
    files.append(File.generated(config, "tutorial.md", content="\n\n".join(parts)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Equations become MathML, which a browser shows with no script or font to fetch."""
    markdown = markdown.replace("tutorial.ipynb)", "tutorial.md)")
    return _EQUATION.sub(
        lambda x: f'<div class="equation">{convert(x[1], display="block")}</div>', markdown
    )


def on_page_content(html: str, page: Any, **_: Any) -> str:
    if page.file.src_uri in _LISTS:
        html = _index_rows(html, page.url)
    return _NAME.sub(lambda x: f'<span class="name">{x[1]}</span>' if x[1] else x[0], html)


def on_post_build(config: Any) -> None:
    path = Path(config.site_dir, "search", "search_index.json")
    index = json.loads(path.read_text("utf-8"))
    index["docs"] += _rows.values()
    path.write_text(json.dumps(index), "utf-8")


def _index_rows(html: str, url: str) -> str:
    """Gives each row of a table an anchor, and notes its entry."""
    section: Any = None

    def visit(found: re.Match[str]) -> str:
        nonlocal section
        if found["anchor"]:
            section = found
            return found[0]
        name = found["name"]
        anchor = f"{section['anchor']}-{name}"
        entry: dict[str, Any] = {"location": f"{url}#{anchor}", "boost": _BOOST}
        entry["title"] = f"{name} ({section['heading']})"
        entry["text"] = re.sub(r"<[^>]+>", " ", found["meaning"])
        if name.startswith("--"):
            entry["tags"] = [f"_{name[2:]}"]  # search.js asks for this, and no plain word does.
        _rows[entry["location"]] = entry
        return f'<tr id="{anchor}">{found["cells"]}'

    return _HEADING_OR_ROW.sub(visit, html)
