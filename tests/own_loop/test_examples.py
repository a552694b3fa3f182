"""The manual's two loops learn. benchmarks/own_loop.py compares them with `evaluate`."""

import inspect

import pytest

pytest.importorskip("torch")

import torch

from docs.guides import flax_loop, torch_loop


@pytest.mark.slow
@pytest.mark.parametrize("example", [flax_loop, torch_loop])
def test_an_example_is_short_and_learns_cartpole(example):
    assert len(inspect.getsource(example).splitlines()) < 70
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert example.train("CartPole-v1", steps=12_000, seed=0) > 4 * 22.4  # A random policy's.
    finally:
        torch.set_num_threads(threads)
