"""Settings for the whole test process. They must be made before JAX first computes."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import jax
import pytest
import sharing

from disco._src.runtime import compilation

# Tests run tiny programs once each, so their time goes to compiling.
_FAST_COMPILING = (
    "--xla_backend_optimization_level=0 "
    "--xla_cpu_parallel_codegen_split_count=1"  # No core is free to take a part.
)
if jax.__version_info__ < (0, 11):  # Later ones lack it, and would abort.
    _FAST_COMPILING += " --xla_cpu_use_fusion_emitters=false"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_FAST_COMPILING}"
# A GPU would otherwise give one of the test processes most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# Two test processes fill two cores already. test_devices.py covers more devices.
os.environ["JAX_NUM_CPU_DEVICES"] = "1"
jax.config.update("jax_num_cpu_devices", 1)
gc.set_threshold(100_000, 50, 100)  # Tracing makes millions of objects that live on.

_IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ
_CACHE = Path(
    os.environ["JAX_COMPILATION_CACHE_DIR"] if _IS_WORKER else tempfile.mkdtemp(prefix="disco-")
)
compilation.prepare_process(_CACHE)
# The workers, and the processes that tests start, share what has been compiled.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str(_CACHE)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


_FAST = {"chats", "conventions", "groups", "maths", "objectives", "returns", "rollout", "sandbox"}
_FAST |= {"rule_files", "shell_tasks", "statistics", "suite_files", "cards", "versions"}
# These start first, so that neither worker is left alone with one at the end.
_LONG = {"commands", "derivatives", "devices", "guides", "language_model", "layout", "resume"}
_LONG |= {"benchmarks", "meta_gradient", "python_runs", "simulators", "sweep", "tool_use"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in _LONG)
    for item in items:
        if item.path.stem.removeprefix("test_") in _FAST and not item.get_closest_marker("slow"):
            item.add_marker("fast")


def pytest_unconfigure():
    gc.freeze()  # Or the exit would walk them all.
    if not _IS_WORKER:
        shutil.rmtree(_CACHE, ignore_errors=True)


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """No test reads the user's cache, or downloads from anywhere but its own server."""
    monkeypatch.setenv("DISCO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("DISCO103_URL", (tmp_path / "no-such-mirror").as_uri())


@pytest.fixture(scope="module")
def shared_runs():
    """For files that run the same commands many times, and patch nothing that is traced."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("disco._src.meta.run.discovery_run.Discovery", sharing.discovery)
        patch.setattr("disco._src.meta.run.discovery_run.Evaluator", sharing.evaluator)
        patch.setattr("disco._src.evaluation.comparison.Evaluator", sharing.evaluator)
        yield
