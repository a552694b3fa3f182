"""Libraries that a run does not use are not imported, and are whole once something uses them."""

import subprocess
import sys
from pathlib import Path

from disco._src.runtime.importing import deferring

PROGRAM = """
import sys, disco
disco.make_env("gymnax/Pong-misc")
slow = "distrax", "tensorflow_probability", "matplotlib", "seaborn", "pandas", "scipy.special"
slow += "jinja2", "tabulate"
print(*[name for name in slow if name in sys.modules])
import haiku, rlax, matplotlib.pyplot
assert haiku.experimental.flax.Module and rlax.softmax
assert sys.modules["gymnax.environments.misc.pong"].plt.figure is matplotlib.pyplot.figure
assert sys.modules["rlax._src.distributions"].distrax.Softmax is sys.modules["distrax"].Softmax
"""


def test_a_run_imports_no_slow_library_that_it_does_not_use():
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=root).split() == []


def test_a_deferred_module_runs_once_and_only_on_use(tmp_path, monkeypatch):
    (tmp_path / "heavy_library.py").write_text("RUNS = []\nRUNS.append(1)")
    monkeypatch.syspath_prepend(tmp_path)
    with deferring("heavy_library"):
        import heavy_library
    assert "heavy_library" not in sys.modules
    assert heavy_library.RUNS == [1]
    assert heavy_library.RUNS is sys.modules.pop("heavy_library").RUNS
