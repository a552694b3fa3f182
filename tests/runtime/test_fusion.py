"""Operations that are kept out of fused kernels give what they gave inside them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from disco._src.runtime.compilation import Compiled

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is done only on a CPU")
ANGLES = np.linspace(0, 3, 32, dtype=np.float32).reshape(8, 4)


def test_a_cosine_that_two_kernels_read_is_computed_once():
    def twice(x):
        return (cosine := jnp.cos(x)) + 1, cosine * x

    compiled = Compiled(twice, "", lifetimes=True)
    compiled.cost(ANGLES)  # JAX hands out the same module again.
    assert compiled.program(ANGLES).as_text().count(" cosine(") == 1
    assert Compiled(twice, "").program(ANGLES).as_text().count(" cosine(") == 2
    expected = np.cos(ANGLES) + 1, np.cos(ANGLES) * ANGLES
    np.testing.assert_allclose(compiled(ANGLES), expected, atol=1e-6)


def test_a_loop_that_becomes_one_kernel_can_hold_sines():
    def swing(x):
        return jax.lax.fori_loop(0, 5, lambda _, x: x + jnp.sin(x), x)

    expected = ANGLES
    for _ in range(5):
        expected = expected + np.sin(expected)
    np.testing.assert_allclose(Compiled(swing, "", lifetimes=True)(ANGLES), expected, atol=1e-5)


def test_boards_are_drawn_plane_by_plane_in_a_loop():
    def draw(step, board):
        return board.at[:, :, 1].set(~board[:, :, 0]).at[step, 0, 0].set(True)

    def play(boards):
        return jax.vmap(lambda board: jax.lax.fori_loop(0, 3, draw, board))(boards)

    boards = np.random.default_rng(0).random((2, 3, 3, 2)) < 0.5
    program, expected = Compiled(play, "", lifetimes=True).program(boards), boards.copy()
    for step in range(3):
        expected[..., 1] = ~expected[..., 0]
        expected[:, step, 0, 0] = True
    assert "inlineable" in program.as_text()
    np.testing.assert_array_equal(program(boards), expected)
