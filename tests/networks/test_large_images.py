"""What 0.1.0 stored of an agent on a large image, when `auto` had no patches, still goes on."""

import json

import jax
import numpy as np
import pytest
import tiny

import disco
from disco._src.evaluation.playback.agent_file import save_agent

ENV, OLD = "gymnax/Pong-misc:width=17,height=17", "conv_or_resnet"
AGENT = {"num_envs": 2, "rollout_length": 2, "network": {"torso": (), "channels": 1}}


def encoder(record):
    return record["agent"]["network"]["image_encoder"]


def test_an_evaluation_goes_on_with_the_old_network_and_its_agent_opens(tmp_path):
    config = {"agent": AGENT, "episodes": 1, "max_episode_steps": 999}
    options = {"steps": 800, "workdir": tmp_path, "config": config, "writers": ()}
    old = {"agent.network.image_encoder": OLD}
    disco.evaluate("actor_critic", ENV, seeds=1, overrides=old, save_agents=tmp_path, **options)
    [record] = json.loads((results := tmp_path / "results.json").read_text())
    del record["large_image"]
    results.write_text(json.dumps([record]).replace(OLD, "auto"))
    records = disco.evaluate("actor_critic", ENV, seeds=2, **options).records
    assert list(map(encoder, records)) == [OLD, OLD]

    agent = disco.load_agent(path := next(tmp_path.glob("*.npz")))
    network = agent.design.network.updated({"image_encoder": "auto"})
    save_agent(
        path, type(agent)(agent.design.model_copy(update={"network": network}), agent.params)
    )
    with np.load(path) as file:
        arrays = dict(file)
    about = json.loads(arrays["metadata"].item()) | {"format_version": 1}
    np.savez(path, **arrays | {"metadata": json.dumps(about)})
    inputs = np.ones((1, 17, 17, 3)), np.ones(1, bool), None
    before, after = (jax.jit(x.policy)(*inputs)[0] for x in (agent, disco.load_agent(path)))
    np.testing.assert_array_equal(after, before)


@pytest.mark.filterwarnings("ignore:no episode of", "ignore:the rule's gradient")
def test_a_discovery_goes_on_with_the_old_network(tmp_path):
    config = tiny.get_config() | {"envs": ENV, "agent": AGENT, "meta_steps": 1}
    config["population"]["size"] = 1
    old = {"agent.network.image_encoder": OLD, "meta_gradient.critic.image_encoder": OLD}
    disco.discover(config, tmp_path, overrides=old, writers=())
    stored = tmp_path / "config.json"
    stored.write_text(stored.read_text().replace(OLD, "auto"))
    found = disco.discover(config | {"meta_steps": 2}, tmp_path, writers=())
    assert [row["step"] for row in found.records] == [0, 1, 2]
