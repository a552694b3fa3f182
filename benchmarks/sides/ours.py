"""This project's side, compiled and run as its commands do it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import disco
from benchmarks.sides import process, work
from benchmarks.sides.work import Work
from disco._src.core.types import Key, Tree
from disco._src.meta.run.config import load_discovery_config
from disco._src.runs.config import load_config
from disco._src.runtime import allocator, compilation, flops

_BENCHMARKS = Path(__file__).parents[1]
NOTEBOOK_CONFIG = str(_BENCHMARKS.parent / "configs" / "notebook.py")


def notebook_agent(changes: dict[str, Any] | None = None) -> disco.Agent:
    """The agent of the release's evaluation notebook, on its game."""
    lines = (_BENCHMARKS / "release_agent.flags").read_text(encoding="utf-8").splitlines()
    flags = (line.removeprefix("--config.").split("=") for line in lines if line.startswith("--"))
    settings = disco.AgentSettings.from_dict(load_config(None, dict(flags))["agent"])
    env = disco.make_env(f"catch/{work.SIDE}x{work.SIDE}")
    return disco.Agent(env, disco.make_rule("disco"), settings.updated(changes or {}))


class Ours:
    """`weights` is the path of Disco103, or None for a random rule of its size."""

    def __init__(self, weights: Path | None):
        allocator.choose_arenas(shared=True)
        self._agent, self._key = notebook_agent(), jax.random.key(0)
        rule = self._agent.learner.rule
        self._rule_params = jax.device_put(
            jax.jit(rule.init_params)(self._key)
            if weights is None
            else disco.load_rule(weights).params
        )

    def agent_weights(self, name: str) -> Tree:
        """Those that the work `name` starts from, for the other side to take."""
        agent = self._agent
        if name == "meta_step":
            config = load_discovery_config(NOTEBOOK_CONFIG, {}).config
            agent = disco.Agent(disco.make_env(config.envs[0]), agent.learner.rule, config.agent)
        return jax.device_get(jax.jit(lambda key: agent.init(None, key).learner.params)(self._key))

    def learner_step(self, weights: Tree) -> Work:
        learner, given = self._agent.learner, work.make_batch()
        never = np.zeros((work.STEPS + 1, work.TRAJECTORIES), bool)
        batch = disco.Rollout(
            observation=jnp.asarray(given.observation),
            first=jnp.asarray(never),
            action=jnp.asarray(given.action),
            reward=jnp.asarray(given.reward),
            terminated=jnp.asarray(never[1:]),
            truncated=jnp.asarray(never[1:]),
            valid=jnp.asarray(~never[1:]),
            behaviour_logits=jnp.asarray(given.logits),
        )

        def update(state: Tree, rule_params: Tree, batch: disco.Rollout) -> Tree:
            return learner.update(rule_params, state, batch).state, None

        state = jax.tree.map(jnp.array, learner.start(weights))
        self._flops = flops.count(jax.make_jaxpr(update)(state, self._rule_params, batch).jaxpr)
        return _work(update, state, self._rule_params, batch)

    def learner_flops(self) -> int:
        """In the matrix products of `learner_step`, once that has been prepared."""
        return self._flops

    def matrix_product(self, size: int) -> Work:
        """Of two square matrices."""
        a, b = jax.random.normal(self._key, (2, size, size)) / size**0.5
        return _work(lambda _, a, b: (a @ b, None), a + b, a, b)

    def first_moment(self, state: Tree) -> Tree:
        """Adam's average of gradients, from the state of `learner_step`."""
        return jax.device_get(state.optimizer_state[0].mu)

    def actor(self, weights: Tree) -> Work:
        agent = self._agent

        def act(actor: Tree, params: Tree, key: Key) -> Tree:
            return agent.act(params, None, actor, key, 0.0)[:2]

        actor = jax.jit(lambda key: agent.start_actor(None, work.TRAJECTORIES, key))(self._key)
        return _work(act, actor, jax.device_put(weights), self._key)

    def meta_step(self, weights: Tree) -> Work:
        config = load_discovery_config(NOTEBOOK_CONFIG, {}).config
        envs = {name: disco.make_env(name) for name in config.envs}
        self._discovery = discovery = disco.Discovery(
            self._agent.learner.rule, envs, config.agent, config
        )
        timed = Work(discovery.compile, None)
        # The first step initialises the agents. Then they take the weights that both sides share.
        state, _ = discovery.step(discovery.init(self._key, self._rule_params))
        (agents,) = discovery.agents(state)

        def with_weights(number: int) -> Tree:
            member = agents.get(number)
            learner = member["agent"].learner
            params, target_params = jax.tree.map(
                lambda old, new: np.broadcast_to(new, old.shape),
                (learner.params, learner.target_params),
                (weights, weights),
            )
            learner = learner._replace(params=params, target_params=target_params)
            return member | {"agent": member["agent"]._replace(learner=learner)}

        timed.state = discovery.with_agents(state, [dataclasses.replace(agents, get=with_weights)])
        return timed

    def meta_memory(self) -> int:
        """The temporary bytes of that step on one device, as the release has."""
        config = load_discovery_config(NOTEBOOK_CONFIG, {}).config
        envs, rule = {name: disco.make_env(name) for name in config.envs}, self._agent.learner.rule
        discovery = disco.Discovery(rule, envs, config.agent, config, jax.devices()[:1])
        return discovery.step_cost().temporary_bytes

    def meta_step_flops(self) -> int:
        """Once `meta_step` has been prepared."""
        step = jax.make_jaxpr(self._discovery.meta_step)(self._discovery.state_shapes())
        return flops.count(step.jaxpr)


def peak_rate(side: process.Side) -> float:
    """FLOP/s: the best that a side which stands for `Ours` gets from large square products."""
    rates = []
    for size in (1024, 2048):
        side.prepare("matrix_product", size)
        rates.append(2 * size**3 / min(process.alternate([side], 9)[0]))
    return max(rates)


def _work(function: Callable[..., Tree], state: Tree, *constants: Tree) -> Work:
    compiled = compilation.Compiled(function, function.__name__, donate=(0,))
    return Work(lambda: compiled.program(state, *constants), state, *constants)
