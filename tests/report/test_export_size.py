"""Exported tables and figures fit a paper whose text is 5.5 inches wide and 9 tall."""

import re
import shutil
import subprocess

import pytest
from records import record, write_run

from experiments import report

ENVS = [f"gymnax/UmbrellaChain-bsuite:chain_length={n},n_distractor=20" for n in range(13)]
RULES = ["runs/study/seed=0/rule.npz", "actor_critic_retuned", "W" * 60, "[a]_%|&#^~$*"]
DOCUMENT = r"""
\documentclass[11pt]{article}
\usepackage{booktabs,graphicx}
\setlength{\textwidth}{5.5in}\setlength{\textheight}{9in}
\begin{document}
%s
\end{document}
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    more = {"steps": 50_000_000, "seconds": 1234.5, "seen": "tuning", "task_scores": [0] * 16}
    records = [
        record(rule, env, seed, -1234.5 * (seed + place), normalized_score=seed / 7, **more)
        for env in ENVS
        for place, rule in enumerate(RULES)
        for seed in range(3)
    ]
    write_run(folder / "run", [*records, record(RULES[0], ENVS[0], 9, None)])
    flags = [f"--output={folder / 'report.html'}", f"--export={folder / 'out'}"]
    assert report.main([str(folder / "run"), *flags]) == 0
    return folder / "out"


def test_every_figure_fits_unscaled(exported):
    figures = list(exported.glob("*.pdf"))
    for path in figures:
        box = re.search(rb"/MediaBox \[ 0 0 (\S+) (\S+) \]", path.read_bytes())
        assert float(box[1]) == 5.5 * 72
        assert float(box[2]) <= 8 * 72
    assert {"learning_curves.pdf", "learning_curves_page_2.pdf"} <= {x.name for x in figures}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on the PATH")
def test_every_table_fits_in_pdflatex(exported):
    tables = [rf"\input{{{path.name}}}\par" for path in sorted(exported.glob("*.tex"))]
    assert len(tables) >= 3
    (exported / "paper.ltx").write_text(DOCUMENT % "\n".join(tables))
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.ltx"]
    done = subprocess.run(command, cwd=exported, capture_output=True, text=True, check=True)
    assert "Overfull" not in done.stdout
