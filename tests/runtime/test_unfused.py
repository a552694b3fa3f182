"""What a CPU keeps out of its fused kernels is computed once, and gives the same numbers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from disco._src.maths.rewriting import rewritten
from disco._src.networks import units
from disco._src.runtime import cpu

pytestmark = pytest.mark.skipif(not cpu.in_use(), reason="an accelerator fuses all")


def test_a_sine_is_not_repeated_in_each_kernel_that_reads_it():
    def step(x):
        y = jax.jit(jnp.sin)(x)
        return jnp.stack([y + 1, 2 * y]), (y - x).reshape(4, 4).T, y * y

    x = jnp.arange(16.0)
    plain, changed = (
        jax.jit(f).lower(x).compile() for f in (step, rewritten(step, cpu.unfused_in_step))
    )
    counts = [len(re.findall(r" sine\(", program.as_text())) for program in (plain, changed)]
    assert counts[0] > counts[1] == 1
    jax.tree.map(np.testing.assert_array_equal, changed(x), plain(x))


def test_an_images_channels_are_each_corrected_by_their_own_units():
    images = np.random.default_rng(0).normal(size=(2, 5, 6, 3)).astype(np.float32) * 100
    verdict, unit, shift = [3, 2, 3], [2, 9, 50], [1, 0, -7]  # The middle channel is ordinary.
    held = {"observation": jnp.array([verdict, unit, shift, [0] * 3], float)}
    [found], _ = jax.jit(units.corrected)([images], held)
    expected = np.clip((images - shift) / [2, 1, 50], [-20, -np.inf, -20], [20, np.inf, 20])
    np.testing.assert_allclose(found, expected, rtol=1e-6)
