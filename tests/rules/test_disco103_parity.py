"""The published weights give what the official release computes from the same inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import HAVE_REFERENCE, NO_REFERENCE, REFERENCE

import disco
from disco._src.maths.categorical import at_action
from disco._src.runs import published

GOLDEN_FILES = sorted(REFERENCE.glob("golden_*.npz"))
TOLERANCE = 3e-4

pytestmark = pytest.mark.skipif(not HAVE_REFERENCE, reason=NO_REFERENCE)


@pytest.fixture(scope="module")
def disco103():
    return disco.load_rule(REFERENCE / "disco_103.npz")


def read_heads(golden, prefix):
    return {
        name.removeprefix(prefix): array.astype(np.float32)
        for name, array in golden.items()
        if name.startswith(prefix)
    }


def read_rollout(golden, update):
    terminated = golden[f"{update}/terminated"].astype(bool)
    return disco.Rollout(
        observation=None,
        first=np.concatenate([np.ones_like(terminated[:1]), terminated]),
        action=golden[f"{update}/action"],
        reward=golden[f"{update}/reward"],
        terminated=terminated,
        truncated=np.zeros_like(terminated),
        valid=np.ones_like(terminated),
        behaviour_logits=golden[f"{update}/behaviour_logits"],
    )


def run_updates(rule, params, online, target, rollouts):
    """The sum of the updates' mean losses, and each update's arrays under their golden names."""

    def update(state, inputs):
        online, target, rollout = inputs
        targets, state = rule.targets(params, state, rollout, disco.Outputs(online, target))

        def loss(heads):
            taken = {name: head[:-1] for name, head in heads.items()}
            for name in ("z", "aux_pi", "q"):
                taken[name] = at_action(taken[name], rollout.action)
            return rule.loss(params, targets, rollout, taken)

        gradient = jax.grad(lambda heads: loss(heads).mean())(online)
        return state, {
            "returns": targets.values.returns,
            "advantage": targets.values.advantage,
            "normalized_advantage": targets.values.normalized_advantage,
            "policy_target": targets.policy,
            "y_target": targets.proposal.y,
            "z_target": targets.proposal.z,
            "lifetime_hidden": state.lifetime.hidden,
            "lifetime_cell": state.lifetime.cell,
            "loss": loss(online),
            "grad_logits": gradient["logits"],
            "grad_aux_pi": gradient["aux_pi"],
            **{
                f"grad_{name}_norm": jnp.linalg.norm(jax.lax.stop_gradient(gradient[name]), axis=-1)
                for name in "yzq"
            },
        }

    _, arrays = jax.lax.scan(update, rule.init_state(), (online, target, rollouts))
    return arrays["loss"].mean(axis=(1, 2)).sum(), arrays


def compute_golden_arrays(stored, golden):
    updates = range(sum(name.endswith("/action") for name in golden))
    online, target, rollouts = jax.tree.map(
        lambda *arrays: np.stack(arrays),
        *[
            (
                read_heads(golden, f"{update}/online/"),
                read_heads(golden, f"{update}/target/"),
                read_rollout(golden, update),
            )
            for update in updates
        ],
    )
    differentiate = jax.jit(jax.grad(run_updates, argnums=(1, 2), has_aux=True), static_argnums=0)
    (by_params, by_heads), arrays = differentiate(
        stored.rule, stored.params, online, target, rollouts
    )
    return {
        **{f"{c}/expected/{name}": array[c] for name, array in arrays.items() for c in updates},
        **{
            f"meta/bias/{theirs}": by_params[ours]["b"] for theirs, ours in published.LAYERS.items()
        },
        **{f"meta/{name}": jnp.sum(by_heads[name] * online[name], axis=-1) for name in "yzq"},
        "meta/logits": by_heads["logits"],
    }


def test_there_is_something_to_compare_with():
    assert GOLDEN_FILES, f"no golden_*.npz in {REFERENCE}"


def test_every_published_weight_is_used(disco103):
    assert sum(leaf.size for leaf in jax.tree.leaves(disco103.params)) == 754_778


@pytest.mark.parametrize("path", GOLDEN_FILES, ids=lambda path: path.name)
def test_every_expected_and_meta_array_matches(disco103, path):
    with np.load(path) as file:
        golden = dict(file)
    ours = compute_golden_arrays(disco103, golden)

    names = [name for name in golden if "/expected/" in name or name.startswith("meta/")]
    assert any("/expected/" in name for name in names)
    misses = {}
    for name in names:
        assert ours[name].shape == golden[name].shape, name
        error, scale = np.abs(ours[name] - golden[name]).max(), np.abs(golden[name]).max()
        if not error <= TOLERANCE * scale:
            misses[name] = f"{error:.2e} of {scale:.2e}"
    assert not misses
