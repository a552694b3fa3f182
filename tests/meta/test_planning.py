"""Dry runs, and going on from an existing rule."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from builders import assert_identical

import disco
from disco._src.core import trees
from disco._src.meta.run.discovery_run import DiscoveryRun
from disco._src.runtime import flops
from experiments import meta_train

TINY = f"--config={tiny.__file__}"


def test_flops_count_every_round_of_a_loop_and_the_dearer_branch():
    def program(x):
        x, _ = jax.lax.scan(
            lambda x, _: (jax.jit(jnp.matmul)(x, jnp.ones((3, 3))), None), x, length=10
        )
        return jax.lax.cond(x[0, 0] > 0, lambda: (x @ x.T).sum(), x.sum)

    counted = flops.count(jax.make_jaxpr(program)(jnp.ones((5, 3))).jaxpr)
    assert counted == 10 * (2 * 5 * 3 * 3) + 2 * 5 * 5 * 3


def test_a_dry_run_prints_the_config_and_the_costs_and_writes_nothing(tmp_path, capsys):
    # A run of this size could not even be allocated.
    huge = ["--config.agent.replay_capacity=2e9", "--config.meta_steps=1e6"]
    assert meta_train.main([TINY, *huge, "--dry_run", f"--workdir={tmp_path / 'work'}"]) == 0
    config, table, _ = capsys.readouterr().out.split("\n\n")
    assert json.loads(config)["agent"]["replay_capacity"] == 2 * 10**9
    rows = dict(re.split(r"\s\s+", line) for line in table.splitlines())
    assert rows["meta-parameters"] == "2"
    assert rows["parameters of an agent on catch/3x3"] == str(9 * 3 + 3)
    assert rows["environment steps of all 1,000,000"] == f"{7 * (2 * 4 * 4 + 16 * 4) * 10**6:,}"
    assert float(rows["FLOPs of a meta-step"]) > 7 * (2 * 4 * 4) * (2 * 9 * 3)  # Acting alone.
    observations = 7 * 2e9 * 5 * 9 * 4 / 1e6 / jax.device_count()
    state = float(rows["memory of the state, per device"].removesuffix(" MB").replace(",", ""))
    assert observations < state < 2 * observations
    assert rows["fits"].startswith("no")
    assert not (tmp_path / "work").exists()


def test_discovery_goes_on_from_a_rule_file(tmp_path, capsys):
    params = {"weight": np.float32(2.0), "offset": np.float32(-1.0)}
    provenance = {"training_envs": ["elsewhere"]}
    first = disco.StoredRule(tiny.RULE, tiny.Reinforce(), params, disco.AgentSettings(), provenance)
    disco.save_rule(tmp_path / "first.npz", first)
    flags = [TINY, f"--config.init_rule={tmp_path / 'first.npz'}", f"--workdir={tmp_path}"]
    assert meta_train.main(flags) == 2
    assert "--allow_import" in capsys.readouterr().err
    assert meta_train.main([*flags, "--allow_import"]) == 0

    start, end = (disco.load_rule(tmp_path / x, True) for x in ("untrained_rule.npz", "rule.npz"))
    assert_identical(start.params, params)
    assert 0 < abs(end.params["weight"] - 2) < 0.5
    assert end.provenance["init_rule"]["training_envs"] == ["elsewhere"]

    own_rule = f"--config.init_rule={tmp_path / 'rule.npz'}"
    assert meta_train.main([*flags, own_rule, "--allow_import", "--overwrite"]) == 2
    assert "would replace its own init_rule" in capsys.readouterr().err


@pytest.fixture
def disco103_like(tmp_path):
    rule = disco.make_rule("disco")
    params = trees.zeros(jax.eval_shape(rule.init_params, jax.random.key(0)))
    disco.save_rule(
        tmp_path / "big.npz", disco.StoredRule("disco", rule, params, disco.AgentSettings())
    )
    return str(tmp_path / "big.npz")


@pytest.mark.parametrize("config", ["smoke", "finetune"])
def test_the_starting_rule_brings_its_own_sizes_and_flags_still_apply(
    disco103_like, tmp_path, config
):
    overrides = {"init_rule": disco103_like, "rule.discount": "0.9"}
    run = DiscoveryRun(config, overrides)
    assert (run.rule.settings.prediction_size, run.rule.settings.discount) == (600, 0.9)

    (tmp_path / "config.json").write_text(json.dumps(run.config.model_dump()))
    assert DiscoveryRun(str(tmp_path / "config.json"), {}).config == run.config
    with pytest.raises(disco.InputError, match="and the rule needs"):
        DiscoveryRun(config, overrides | {"rule.trajectory_size": "8"})
