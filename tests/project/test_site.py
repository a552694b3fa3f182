"""The manual's site, built and served on loopback, in a real browser."""

import functools
import http.server
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from browser import emulate, open_browser
from selenium.webdriver.support.ui import WebDriverWait

ROOT = Path(__file__).parents[2]
# Every flag in the text, and every name that opens a row of the reference, with its lines.
NAMES = r"""
const found = [], walker = document.createTreeWalker(document.querySelector("article"), 4);
for (let node; (node = walker.nextNode()); ) {
  if (node.parentElement.closest("pre")) continue;
  const opensRow = arguments[0] && node.parentElement.closest("td:first-child");
  for (const match of node.data.matchAll(opensRow ? /^[-\w.]+/g : /--[a-z]\w*(\.\w+)*/g)) {
    const range = new Range();
    range.setStart(node, match.index);
    range.setEnd(node, match.index + match[0].length);
    found.push([match[0], new Set([...range.getClientRects()].map((x) => x.top)).size]);
  }
}
return found;
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("material")
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-qd", folder], cwd=ROOT, check=True)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def chrome():
    with open_browser() as browser:
        yield browser


@pytest.mark.parametrize("width", [1400, 400])
@pytest.mark.parametrize(("page", "fewest"), [("reference", 400), ("long_runs", 10)])
def test_no_name_is_split_across_lines(chrome, site, page, fewest, width):
    emulate(chrome, width, "light")
    chrome.get(f"{site}/{page}.html")
    names = chrome.execute_script(NAMES, page == "reference")
    assert len(names) > fewest
    assert [name for name, lines in names if lines > 1] == []
    assert chrome.execute_script("return document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize(
    ("query", "place"),
    [
        ("--seeds", "reference.html#evaluate---seeds"),
        ("--slurm=time=60", "reference.html#sweep---slurm"),
        ("--config.agent.learning_rate", "reference.html#the-agent-agent.learning_rate"),
        ("reset", "environments.html#reset-and-autoreset"),
        ("autoreset", "environments.html#reset-and-autoreset"),
        ("done", "rollouts.html#done-terminated-and-truncated"),
        ("final observation", "rollouts.html#the-final-observation"),
        ("load_rule", "api.html#using-a-rule-load_rule"),
    ],
)
def test_a_search_finds_the_right_place_first(chrome, site, query, place):
    emulate(chrome, 1400, "light")
    chrome.get(f"{site}/index.html?q={query}")
    links = "return [...document.querySelectorAll('.md-search-result__link')].map(x => x.href)"
    found = WebDriverWait(chrome, 30, 0.1).until(lambda _: chrome.execute_script(links))
    assert next(link for link in found if "#" in link) == f"{site}/{place}"
    chrome.get(f"{site}/{place}")
    assert chrome.find_elements("id", place.partition("#")[2])


def test_every_equation_is_typeset_and_fits_a_phone(chrome, site):
    emulate(chrome, 400, "light")
    chrome.get(f"{site}/method.html")
    shown = "return [...document.querySelectorAll('math')].map(x => x.textContent)"
    equations = chrome.execute_script(shown)
    assert len(equations) == (ROOT / "docs/method.md").read_text("utf-8").count("```math") > 0
    assert [x for x in equations if "\\" in x or "&" in x] == []
    assert chrome.execute_script("return document.documentElement.scrollWidth") <= 400


def test_the_notebook_is_a_page(chrome, site):
    chrome.get(f"{site}/index.html")
    chrome.get(chrome.find_element("link text", "a notebook").get_attribute("href"))
    assert "class Corridor(disco.Environment):" in chrome.find_element("tag name", "article").text
