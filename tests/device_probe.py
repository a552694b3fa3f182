"""Run by test_devices.py in a process with four devices. It prints what it finds as JSON."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import tiny
from builders import agents_of

import disco
from disco._src.meta.machine.layout import mean_over_agents
from disco._src.meta.run.config import MetaTrainConfig
from disco._src.runs.checkpoints import Checkpoints
from disco._src.runtime.compilation import Compiled
from disco._src.runtime.devices import SPLIT, Devices

CONFIG = MetaTrainConfig.from_dict(tiny.get_config())


def discovery_on(count, config=CONFIG, names=("catch/3x3",)):
    envs = {name: disco.make_env(name) for name in names}
    return disco.Discovery(tiny.Reinforce(), envs, config.agent, config, jax.devices()[:count])


def contents(run, state):
    """All that a checkpoint would hold."""
    saved = run.saved(state)
    saved = saved._replace(members=[list(map(x.get, range(x.count))) for x in saved.members])
    return [(x.dtype, x.tobytes()) for x in jax.tree.leaves(jax.device_get(saved))]


def resuming(directory):
    """With padding in a batch on one device, and a part that is skipped on four."""
    changes = {"population": {"size": 6, "agents_at_once": 2}}
    config = CONFIG.updated(changes | {"meta_optimizer": {"per_agent": "adam"}})
    runs = {count: discovery_on(count, config, ("catch/3x3", "catch/4x3")) for count in (4, 1, 2)}
    steps = {count: Compiled(run.meta_step, "a step") for count, run in runs.items()}

    def opened(name, count):
        return Checkpoints(directory / name, runs[count].saved(runs[count].state_shapes()))

    def save(name, count, state):
        with opened(name, count) as checkpoints:
            checkpoints.save(3, runs[count].saved(state))

    def load(name, count):
        with opened(name, count) as checkpoints:
            return runs[count].resumed(checkpoints.restore(3))

    def files(name):
        return {
            x.name: x.stat().st_size for x in (directory / name).glob("checkpoints/3/rows/*.npz")
        }

    def next_gradient(count, state):
        return steps[count](state)[1].gradient.vector.tolist()

    state = runs[4].init(jax.random.key(0))
    for _ in range(3):
        state, _ = steps[4](state)
    save("four", 4, state)
    states = {4: state, 1: load("four", 1), 2: load("four", 2)}
    save("one", 1, states[1])
    saved = {count: contents(runs[count], states[count]) for count in states}
    return {
        "births on four": [x["births"].tolist() for x in agents_of(runs[4], state)],
        "agents' files": [files("one"), files("four")],
        "loads exactly": {count: saved[count] == saved[4] for count in (1, 2)},
        "next gradient": {count: next_gradient(count, states[count]) for count in states},
        "back on four": next_gradient(4, load("one", 4)),
    }


def bytes_per_device(count):
    config = CONFIG.updated({"population": {"size": 64}, "agent": {"replay_capacity": 1024}})
    cost = discovery_on(count, config).step_cost()
    return cost.output_bytes + cost.temporary_bytes


def task_scores(count):
    env, rule = disco.make_env("generated/validation/bandit"), disco.make_rule("actor_critic")
    evaluator = disco.Evaluator(env, rule, CONFIG.agent, devices=jax.devices()[:count])
    return [result.task_scores for result in evaluator.run({}, [3, 4, 5], 64)]


def mean_on_each_device():
    def mean(gradients):
        return mean_over_agents(gradients, np.array([True]))[None]

    on_two = Devices(jax.devices()[:2]).map(mean, SPLIT, SPLIT)
    return jax.jit(on_two)(np.array([[1.0, -1.0], [3.0, -5.0]])).tolist()


if __name__ == "__main__":
    found = {
        "mean on each device": mean_on_each_device(),
        "bytes per device": [bytes_per_device(count) for count in (1, 4)],
        "task scores": [task_scores(count) for count in (1, 4)],
    }
    print(json.dumps(found | resuming(Path(sys.argv[1]))))
