"""A command reuses what an earlier one traced, and only where nothing can have changed it."""

import json
import os
import shutil
import subprocess
import sys
import time
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import disco
from disco._src.core.packing import pack
from disco._src.runtime import host
from disco._src.runtime.caching import codec, memo
from disco._src.runtime.compilation import Compiled

ROOT = Path(__file__).parents[2]


@pytest.fixture
def remembering(monkeypatch, tmp_path):
    """As in a command that has loaded none of the user's code. Gives the entries' folder."""
    monkeypatch.setattr(memo, "is_on", lambda: True)
    monkeypatch.setattr(memo, "STARTED", time.time() + 3600)
    monkeypatch.setattr(host, "cache", lambda: tmp_path)
    return tmp_path / "traced"


def counted(calls, value="value"):
    return lambda: calls.append(1) or value


plain = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
nested = st.recursive(plain, lambda x: st.lists(x) | st.lists(x).map(tuple), max_leaves=8)


@given(nested)
def test_plain_values_come_back_through_json(value):
    assert codec.decode(json.loads(json.dumps(codec.encode(value)))) == value


def test_the_structure_of_a_state_comes_back():
    params = pack({"a": {"w": jnp.ones((2, 3), jnp.bfloat16)}, "b": jnp.ones(())})
    state = params, optax.adam(0.1).init(params), {"none": None, "key": jax.random.key(0)}
    shapes = jax.tree.flatten(jax.eval_shape(lambda: state))
    assert codec.decode(json.loads(json.dumps(codec.encode(shapes)))) == shapes


def test_reading_imports_nothing():
    with pytest.raises(codec.CodecError, match="not loaded"):
        codec.decode(["class", "antigravity", "geohash"])


def test_a_second_program_is_not_traced_and_computes_the_same(remembering):
    traces = []

    def function(state, key):
        traces.append(1)
        return {"sum": pack(state.unpack()["w"] + 1)}, jax.random.fold_in(key, 1)

    for _ in range(2):
        state = pack({"w": jnp.arange(3.0)})
        found, key = Compiled(function, "it", (0,), recipe="same")(state, jax.random.key(0))
        np.testing.assert_array_equal(found["sum"].unpack(), [1, 2, 3])
        assert key == jax.random.fold_in(jax.random.key(0), 1)
        assert state.vector.is_deleted()
    assert len(traces) == 1
    Compiled(function, "it", recipe="same")(pack({"w": jnp.arange(4.0)}), jax.random.key(0))
    Compiled(function, "it", recipe="other")(pack({"w": jnp.arange(3.0)}), jax.random.key(0))
    assert len(traces) == 3


def test_a_program_that_calls_the_host_runs_and_is_not_stored(remembering):
    program = Compiled(lambda x: jax.pure_callback(np.negative, x, x), "it", recipe="same")
    assert program(jnp.ones(())) == -1
    assert not remembering.exists()


def test_an_edit_to_any_imported_file_voids_an_entry(remembering, tmp_path, monkeypatch):
    file = tmp_path / "library.py"
    file.write_text("A = 1")
    monkeypatch.setitem(sys.modules, "library", types.SimpleNamespace(__file__=str(file)))
    calls = []
    for _ in range(2):
        assert memo.remembered("recipe", "name", counted(calls)) == "value"
    assert len(calls) == 1
    before = file.stat()
    time.sleep(0.02)
    file.write_text("A = 2")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` would.
    memo._changed.cache_clear()  # As in a new process.
    assert memo.remembered("recipe", "name", counted(calls, "new")) == "new"


def test_nothing_is_stored_if_a_file_was_edited_after_the_start(remembering, monkeypatch):
    monkeypatch.setattr(memo, "STARTED", os.stat(__file__).st_ctime - 1)
    memo.remembered("recipe", "name", counted([]))
    assert not remembering.exists()


def test_a_setting_of_jax_has_its_own_entries(remembering):
    memo.remembered("recipe", "name", counted([]))
    jax.config.update("jax_default_matmul_precision", "bfloat16")
    try:
        assert memo.remembered("recipe", "name", counted([], "new")) == "new"
    finally:
        jax.config.update("jax_default_matmul_precision", None)


@pytest.mark.parametrize("damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:40] + x[41:]])
def test_a_damaged_entry_is_made_again(remembering, damage):
    memo.remembered("recipe", "name", counted([]))
    [entry] = remembering.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert memo.remembered("recipe", "name", counted([], "new")) == "new"
    assert memo.remembered("recipe", "name", counted([], "newer")) == "new"


def test_environments_have_one_recipe_only_if_they_are_the_same(remembering):
    names = ["catch/4x4", "catch/4x5", "catch/4x4:terminal_time_limit=True", "generated/test"]
    names += ["generated/validation", "gymnax/CartPole-v1", "gymnax/CartPole-v1:gravity=1.0"]
    recipes = [[memo.recipe_of(disco.make_env(name)) for name in names] for _ in range(2)]
    assert recipes[0] == recipes[1]
    assert len(set(recipes[0])) == len(names)


def test_a_process_with_the_users_code_remembers_nothing():
    assert memo.recipe_of("anything") is None


def test_no_traced_code_of_ours_reads_from_outside():
    files = [*ROOT.glob("disco/**/*.py"), *ROOT.glob("configs/*.py")]
    assert [file for file in files if memo.reads_inputs(str(file))] == []


@pytest.mark.slow
def test_a_command_reuses_its_traces_until_the_source_is_edited(tmp_path):
    clone, entries = tmp_path / "clone", tmp_path / "cache" / "jax" / "traced"
    for folder in ("disco", "experiments"):
        shutil.copytree(ROOT / folder, clone / folder)
    (clone / "mine.py").write_text("import disco\ndef make(): return disco.make_env('catch/3x3')")
    catch = clone / "disco/_src/envs/catch.py"
    source = catch.read_text()

    def score(env="catch/3x3", **variables):
        time.sleep(2)  # Or the files would be too new to trust.
        flags = f"--rule=actor_critic --env={env} --steps=512 --seeds=1 --workdir=run --overwrite"
        command = [sys.executable, "-m", "experiments.evaluate", *flags.split()]
        variables |= {"PYTHONPATH": ""}
        subprocess.run(command, cwd=clone, env=os.environ | variables, check=True)
        return disco._src.evaluation.results.read_results(clone / "run")[0]["score"]

    def written():
        return {entry: entry.stat().st_mtime_ns for entry in entries.glob("*")}

    traced = score("mine.py:make")
    assert not written()
    assert score() == traced != 0
    first = written()
    assert score() == traced
    assert written() == first != {}

    def paying(reward):
        patch = """
import dataclasses
_step = Catch.step
Catch.step = lambda *x: dataclasses.replace(_step(*x), reward=%s)
"""
        catch.write_text(source + patch % reward)

    paying("0.0")
    assert score() == 0
    paying("float(__import__('os').environ['PAY'])")
    assert score(PAY="0") == 0
    assert score(PAY="1") == 2  # An episode has two steps.
