"""The programs of a manual: its fenced blocks, and the cells of its notebook."""

import json
import re
import shlex
from pathlib import Path

_BLOCK = re.compile(r"^```(python|sh|toml|json)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(text):
    """Each one's language and code."""
    return _BLOCK.findall(text)


def programs(root):
    """By the name of its page, a text with only the blocks of that page."""
    found = {}
    for page in [root / "README.md", *(root / "docs").rglob("*.md")]:
        found[page] = blocks(page.read_text(encoding="utf-8"))
    for page in (root / "docs").glob("*.ipynb"):
        cells = json.loads(page.read_text(encoding="utf-8"))["cells"]
        code = ("".join(cell["source"]) + "\n" for cell in cells if cell["cell_type"] == "code")
        found[page] = [("python", cell) for cell in code]
    return {
        page.stem: "\n".join(f"```{language}\n{code}```\n" for language, code in its)
        for page, its in found.items()
        if its
    }


def save_files(text):
    """Saves the blocks that are files, and gives the code of the other Python blocks."""
    scripts = []
    for language, code in blocks(text):
        if named := re.match(r"# (\w+\.(?:py|toml))\n", code):
            Path(named[1]).write_text(code, encoding="utf-8")
        elif language == "json":
            Path("tasks.jsonl").write_text(code, encoding="utf-8")
        elif language == "python":
            scripts.append(code)
    return scripts


def commands(text):
    """The name and the arguments of each of our commands in the shell blocks."""
    script = "".join(code for language, code in blocks(text) if language == "sh")
    script = re.sub(r"\./run\.sh(?! install| test)", "disco quickstart", script.replace("\\\n", ""))
    lines = re.findall(r"^(?:srun )?(?:python -m experiments\.|disco )(.*)", script, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]
