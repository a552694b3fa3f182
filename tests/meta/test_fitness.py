"""Evolution's fitness ranks whole lifetimes by their returns, however long the episodes are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from builders import KEY
from games import HostCounter
from tiny import Reinforce

import disco

AGENT = {"network": {"torso": (), "head_deviation": 0.0}, "optimizer": "sgd", "learning_rate": 1.0}
AGENT = disco.AgentSettings.from_dict(
    AGENT | {"max_update": 1e9, "num_envs": 4, "rollout_length": 16}
)


class Corridor(disco.Environment):
    """Walking right `length` times ends it, and anything else is cut short."""

    num_actions = 2

    def __init__(self, task):
        self.task = jnp.array(task, float)

    def sample_task(self, key):
        return self.task

    def reset(self, task, key):
        return jnp.zeros(2), jnp.zeros(1)

    def step(self, task, state, action, key):
        (length, cut, pay, stake, prize), (time, place) = task, state + jnp.array([1, action])
        reward = pay + stake * action * (place == 1) + prize * (place == length)
        return disco.Step(
            jnp.array([time, place]), jnp.zeros(1), reward, place == length, time == cut
        )


class Steer(disco.Rule):
    """From its first update on, the agent always walks right, or never, by the sign of `right`."""

    def heads(self, num_actions):
        return {}

    def init_params(self, key):
        return {"right": jnp.array(0.0)}

    def init_state(self):
        return jnp.zeros(())

    def targets(self, params, state, rollout, outputs):
        way = jnp.where(state == 0, jnp.sign(params["right"]), state)
        return 100 * way, way

    def loss(self, params, targets, rollout, heads):
        return -targets * (heads["logits"][..., 1] - heads["logits"][..., 0])


@pytest.mark.parametrize(
    ("task", "gain", "rollouts"),
    [
        pytest.param((150, 500, -1, 0, 0), 1, None, id="each step costs"),
        pytest.param((150, 500, -1, 0, 0), 1, 8, id="each step costs, in persistent evolution"),
        pytest.param((300, 9999, -1, 0, 0), 1, None, id="only walking ends the cost"),
        pytest.param((150, 9999, 1, 0, 0), -1, None, id="only walking ends the pay"),
        pytest.param((300, 400, 0, -10, 11), 1, None, id="a stake is paid back at the end"),
    ],
)
def test_evolution_moves_toward_the_higher_return(task, gain, rollouts):
    settings = {"estimator": "evolution", "evolution": {"rollouts": rollouts}}
    settings |= {"population": {"size": 1, "lifetimes": 512 * AGENT.num_envs}}
    settings |= {"meta_optimizer": {"per_agent": "none", "learning_rate": 0.0}}
    discovery = disco.Discovery(
        Steer(), {"a": Corridor(task)}, AGENT, disco.DiscoverySettings(**settings)
    )
    step, state, total = jax.jit(discovery.meta_step), discovery.init(KEY), 0
    for _ in range(1 if rollouts is None else 256):
        state, report = step(state)
        total -= report.gradient.vector[0]
    assert np.sign(total) == gain


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{"estimator": "evolution"}, {"curriculum": {"baseline": "ppo"}}]
)
def test_host_environments_run_where_agents_are_batched(changes):
    settings = {"population": {"size": 2, "lifetimes": 64, "agents_at_once": 2}}
    settings |= {"meta_gradient": {"rollouts": 1, "validation_length": 2, "critic": {"torso": ()}}}
    env = disco.make_env(HostCounter, terminate_at=2)
    settings = disco.DiscoverySettings(**settings | changes)
    discovery = disco.Discovery(Reinforce(), {"a": env}, AGENT, settings)
    assert discovery.step(discovery.init(KEY))[1]["episode_return/a"] == 2
