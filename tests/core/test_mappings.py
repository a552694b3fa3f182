"""Compiled programs take memory mappings, of which Linux allows a process only so many."""

import gc
import mmap
import sys
import weakref
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from disco._src.runtime import compilation, cpu
from disco._src.runtime.limits import share_of_mappings

only_linux = pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
VALUES = np.arange(3, dtype=np.float32)


@pytest.fixture(autouse=True)
def without_other_tests_programs(monkeypatch):
    monkeypatch.setattr(compilation, "_last_used", weakref.WeakKeyDictionary())


def mappings():
    return round(share_of_mappings() * int(Path("/proc/sys/vm/max_map_count").read_bytes()))


@only_linux
def test_the_share_counts_each_mapping():
    before = mappings()
    held = [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(500)]
    assert mappings() - before == pytest.approx(len(held), abs=50)


@only_linux
def test_a_forgotten_program_gives_its_mappings_back(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # With the tests' own options, kernels share their mappings.
    monkeypatch.setattr(cpu, "compiler_options", cpu.compiler_options.__wrapped__)

    def many_kernels(x):
        return [jnp.sin(jnp.tile(x, copies)) for copies in range(1, 41)]

    compiled = compilation.Compiled(many_kernels, "", lifetimes=True)
    compiled(VALUES)
    gc.collect()
    held = mappings()
    compiled.forget()
    gc.collect()
    assert held - mappings() >= 40


def test_a_program_that_is_forgotten_while_it_compiles_is_still_counted():
    # Another thread that makes room drops it from the record in the same way.
    compiled = compilation.Compiled(lambda x: compilation._last_used.clear() or x, "")
    compiled(VALUES)
    assert compiled in compilation._last_used


@pytest.mark.parametrize(("share", "forgotten"), [(0.79, []), (0.81, [1, 2])])
def test_the_least_recently_used_quarter_goes_when_mappings_are_scarce(
    monkeypatch, share, forgotten
):
    traced = []

    def adding(number):
        return compilation.Compiled(lambda x: traced.append(number) or x + number, "")

    programs = [adding(number) for number in range(9)]
    for number in (*range(8), 0):
        programs[number](VALUES)
    with monkeypatch.context() as scarce:
        scarce.setattr(compilation, "share_of_mappings", lambda: share)
        programs[8](VALUES)

    traced.clear()
    for number, program in enumerate(programs):
        np.testing.assert_array_equal(program(VALUES), VALUES + number)
    assert traced == forgotten
