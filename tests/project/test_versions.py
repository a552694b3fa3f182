"""A little of everything that leans on JAX's insides. `.ci/newest` runs it on the newest JAX."""

import jax
import numpy as np
import tiny

import disco
from disco._src.runtime import cpu


def test_no_further_cpu_option_has_left_xla():
    """disco drops an option that XLA does not know, which would cost speed in silence."""
    lowered = jax.jit(lambda: 0).lower()
    gone = set()
    for options in (cpu.OPTIONS, cpu.LIFETIME_OPTIONS, cpu.THREADED_OPTIONS):
        for name, value in options.items():
            try:
                lowered.compile({name: value})
            except jax.errors.JaxRuntimeError:
                gone.add(name)
    # From JAX 0.11 those emitters are always used.
    assert gone == ({"xla_cpu_use_fusion_emitters"} if jax.__version_info__ >= (0, 11) else set())


def test_a_tiny_discovery_resumes_and_corrects_the_rules_sign(tmp_path):
    for steps in (3, 18):
        found = disco.discover(tiny.get_config(), tmp_path, overrides={"meta_steps": steps})
    assert found.rule.params["weight"] > 0


def test_a_tiny_evaluation_learns_catch():
    config = {"agent": {"network": {"torso": ()}, "learning_rate": 0.1}}
    [record] = disco.evaluate(
        "actor_critic", "catch/3x3", steps=20_000, seeds=1, config=config
    ).records
    assert record["score"] > 0.8  # A random policy scores -1/3, and the best 1.
    assert np.isfinite(record["area"])
