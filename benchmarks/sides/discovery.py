"""A meta-step of any config, as work to be timed."""

from collections.abc import Mapping

import jax

from benchmarks.sides.work import Work
from disco import Agent, make_env
from disco._src.core import trees
from disco._src.core.types import Tree
from disco._src.meta.run.discovery_run import DiscoveryRun


class MetaStep:
    def __init__(self, config: str, overrides: Mapping[str, str]):
        self._run = DiscoveryRun(config, overrides)

    def meta_step(self) -> Work:
        work = Work(self._run.discovery.compile, None)
        work.state = self._run.initial_state()
        return work

    def agent_bytes(self) -> int:
        """The parameters, target networks, optimiser states and batches that are in use at once."""
        config, rule, key = self._run.config, self._run.rule, jax.random.key(0)
        agent = Agent(make_env(config.envs[0]), rule, config.agent)

        def one_update() -> Tree:
            task = agent.env.sample_task(key)
            _, experience = agent.step(rule.init_params(key), task, agent.init(task, key), key)
            update = trees.index(experience.updates, 0)
            return update.learner._replace(rule_state=None), update.batch

        devices, population = self._run.discovery.devices.count, config.population
        per_device = population.agents_at_once or (1 if jax.default_backend() == "cpu" else None)
        at_once = population.size if per_device is None else per_device * devices
        return min(at_once, population.size) * trees.num_bytes(jax.eval_shape(one_update))
