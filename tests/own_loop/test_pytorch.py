"""A PyTorch module is trained exactly as the same network in JAX is."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from builders import assert_close, assert_identical, randomized, spell
from torch import nn

import disco
from disco._src.own_loop import pytorch

AGENT = {"num_envs": 2, "rollout_length": 4, "updates_per_rollout": 2, "adam_epsilon": 1e-3}
RNG = np.random.default_rng(0)
ROLLOUT = randomized(spell(".T..", "..C_", num_actions=3), RNG)
ROLLOUT = dataclasses.replace(ROLLOUT, observation=RNG.normal(size=(5, 2, 5)).astype(np.float32))


class Network(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.second = nn.Linear(5, 5)
        self.first = nn.Linear(5, 5)
        self.first.bias.requires_grad_(False)
        self.dropout = nn.Dropout(0.5)
        self.heads = nn.ModuleDict({name: nn.Linear(5, size) for name, size in sizes.items()})

    def forward(self, x, memory=None):
        x = torch.tanh(self.second(self.first(x).relu()) + (0 if memory is None else memory))
        outputs = {name: head(self.dropout(x)) for name, head in self.heads.items()}
        return outputs if memory is None else (outputs, x)


def in_jax(module):
    weights = {name: x.numpy().copy() for name, x in module.state_dict().items()}
    frozen = weights.pop("first.bias")

    def apply(params, x, memory=None):
        def linear(name, x):
            return x @ params[f"{name}.weight"].T + params.get(f"{name}.bias", frozen)

        x = linear("second", jax.nn.relu(linear("first", x)))
        x = jnp.tanh(x + (0 if memory is None else memory))
        outputs = {name: linear(f"heads.{name}", x) for name in module.heads}
        return outputs if memory is None else (outputs, x)

    return apply, weights


@pytest.mark.parametrize(
    ("rule", "memory"), [("minidisco2", None), ("actor_critic", np.ones((2, 5), np.float32))]
)
def test_a_module_gets_the_updates_of_its_twin_in_jax(rule, memory):
    coach = disco.Coach(disco.load_rule(rule).updated({}, AGENT), 3, 100)
    torch.manual_seed(0)
    module = Network(coach.output_sizes)
    before = {name: x.clone() for name, x in module.state_dict().items()}

    def trained(*network):
        state = coach.init(0, ROLLOUT.observation[0], *network, memory=memory)
        for _ in range(2):
            state, _ = coach.learn(state, dataclasses.replace(ROLLOUT, memory=memory))
        return state

    ours, twin = trained(module), trained(*in_jax(module))
    assert ours.wiring.layers.policy_head == twin.wiring.layers.policy_head
    assert ours.wiring.layers.other_heads == twin.wiring.layers.other_heads
    assert_identical(dict(module.state_dict()), before)
    after = coach.params(ours)
    module.load_state_dict(after)
    assert_identical(after.pop("first.bias"), before["first.bias"])
    assert (after["first.weight"] - before["first.weight"]).abs().max() > 1e-3
    assert_close(dict(after), coach.params(twin), 1e-4)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_either_way_of_calling_back_gives_pytorchs_own_gradient(on_cpu, monkeypatch):
    monkeypatch.setattr(pytorch.cpu, "in_use", lambda: on_cpu)
    module = nn.Linear(5, 2)
    function = pytorch.TorchFunction(module)
    x = ROLLOUT.observation[0]
    found = jax.jit(jax.grad(lambda p: jnp.sum(function(p, x) ** 2)))(function.params())
    with torch.enable_grad():  # The language model's tests turn it off.
        module(torch.tensor(x)).square().sum().backward()
    assert_close(found, {name: p.grad for name, p in module.named_parameters()})


def test_logits_that_end_in_no_linear_layer_are_refused():
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = nn.Linear(5, 4)
            self.last = nn.Parameter(torch.ones(4, 3))

        def forward(self, x):
            return {"logits": self.hidden(x) @ self.last}

    coach = disco.Coach("q_lambda", 3, 100)
    with pytest.raises(disco.InputError, match="cannot be found"):
        coach.init(0, ROLLOUT.observation[0], Bare())
    with pytest.raises(disco.InputError, match="your network failed: RuntimeError"):
        coach.init(0, np.zeros((2, 9)), Bare())
    with pytest.raises(disco.InputError, match="a PyTorch module alone"):
        coach.init(0, ROLLOUT.observation[0], Bare(), {})
