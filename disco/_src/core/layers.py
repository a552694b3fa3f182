"""The parts that a network's parameters play, whatever they are called and however they nest."""

from typing import NamedTuple


class FirstLayer(NamedTuple):
    """A dense hidden layer that no other dense layer comes before."""

    weights: int  # Its matrix is [inputs, outputs], unless it is transposed.
    bias: int | None
    is_transposed: bool = False


class Layers(NamedTuple):
    """Each number is a place in `jax.tree.leaves` of the parameters. The rest are the torso's."""

    policy_head: frozenset[int]  # Of the last layer before the logits.
    other_heads: frozenset[int]  # Likewise for any other output. One layer may be in both.
    first: tuple[FirstLayer, ...]
    history: frozenset[int] = frozenset()  # The weights that read the running averages.
