"""test_devices.py has a rule of one weight. This has the DiscoRL rule, whose state is its own."""

import devices
import numpy as np
import pytest

# One plain step at rate 1 moves the rule by exactly its meta-gradient.
ONE_GRADIENT = [
    "meta_train",
    "--config=smoke",
    "--config.validation.envs=()",
    "--config.meta_steps=1",
    "--config.meta_optimizer.kind=sgd",
    "--config.meta_optimizer.learning_rate=1",
    "--writers=none",
]


@pytest.mark.slow
def test_the_meta_gradient_is_the_same_on_one_device_and_on_four(tmp_path):
    devices.run([*ONE_GRADIENT, f"--workdir={tmp_path / 'one'}"], 1)
    devices.run([*ONE_GRADIENT, f"--workdir={tmp_path / 'four'}"], 4)
    on_one = devices.movement(tmp_path / "one")
    on_four = devices.movement(tmp_path / "four")
    assert np.linalg.norm(on_four - on_one) < 1e-3 * np.linalg.norm(on_one)
