"""Whole lifetimes as work to be timed: ours, and rejax's at the same sizes."""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import disco
from disco._src.core.types import Heads, Key, Tree
from disco._src.rules.disco.network import Proposal
from disco._src.rules.disco.rule import DiscoRule, DiscoTargets
from disco._src.rules.known_terms import HAND_WRITTEN, known_terms, mix
from disco._src.runtime import flops

LENGTH, EPOCHS, MINIBATCHES, RATE = 64, 4, 8, 1e-3


class Job(NamedTuple):
    """PPO lifetimes. Neither side clips its gradient, since rejax clips only by element."""

    game: str
    torso: tuple[int, ...]
    num_envs: int
    steps: int
    lifetimes: int
    separate_policy: bool = False  # Whether we have two MLPs too.


class Timed:
    """Work that compiles in its first call. `flops` are those of one call's matrix products."""

    compile_seconds = temporary_bytes = state_bytes = 0

    def __init__(self, work: Callable[[], object], flops: int = 0):
        self._work, self.state = work, flops

    def run(self) -> float:
        started = time.perf_counter()
        jax.block_until_ready(self._work())
        return time.perf_counter() - started


class OurLifetimes:
    def ppo(self, job: Job) -> Timed:
        torso = {"torso": job.torso, "separate_policy": job.separate_policy}
        settings = {
            "network": {"image_encoder": "flat", **torso},
            "learning_rate": RATE,
            "num_envs": job.num_envs,
            "rollout_length": LENGTH,
            "epochs": EPOCHS,
            "minibatches": MINIBATCHES,
        }
        env, agent = disco.make_env(f"gymnax/{job.game}"), disco.AgentSettings.from_dict(settings)
        rule, scoring = disco.make_rule("ppo"), {"episodes": 1, "max_episode_steps": 1}
        evaluator = disco.Evaluator(env, rule, agent, disco.ScoringSettings.from_dict(scoring))
        work = job.lifetimes * _flops(disco.Agent(env, rule, agent), job.steps)
        return Timed(lambda: evaluator.run({}, range(job.lifetimes), job.steps), work)

    def evolution(self) -> Timed:
        """One generation of `MIXTURE`. Its lifetimes differ, so each part is a discovery."""
        stored = disco.load_rule("minidisco")
        rule = KnownTerms.like(stored.rule)
        agent, runs, work = stored.agent.updated(SMALL_AGENT), [], 0
        for name, (steps, pairs) in MIXTURE.items():
            population = {"size": pairs, "lifetimes": steps}
            settings = {"estimator": "evolution", "population": population}
            env, config = disco.make_env(name), disco.DiscoverySettings.from_dict(settings)
            runs.append(disco.Discovery(rule, {name: env}, agent, config))
            work += 2 * pairs * _flops(disco.Agent(env, rule, agent), steps)
        states = [run.init(jax.random.key(0)) for run in runs]

        def generation() -> None:
            states[:] = [run.step(state)[0] for run, state in zip(runs, states, strict=True)]

        return Timed(generation, work)

    def flops(self, state: int) -> int:
        return state


class RejaxLifetimes:
    def __init__(self, core: int | None = None):
        """With `core`, the process keeps to that one."""
        if core is not None and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[core]])

    def ppo(self, job: Job, batched: bool = False) -> Timed:
        import rejax
        from gymnax.wrappers.compat import LegacyStepAPIWrapper

        algorithm = rejax.PPO.create(
            env=job.game,
            agent_kwargs={"hidden_layer_sizes": job.torso, "activation": "relu"},
            learning_rate=RATE,
            num_envs=job.num_envs,
            num_steps=LENGTH,
            num_epochs=EPOCHS,
            num_minibatches=MINIBATCHES,
        )
        # rejax knows only the `step` of older versions of gymnax.
        stepping = algorithm.replace(env=LegacyStepAPIWrapper(algorithm.env))

        def lifetime(key: Key) -> Tree:
            rollouts, state = (
                math.ceil(job.steps / (job.num_envs * LENGTH)),
                algorithm.init_state(key),
            )
            return jax.lax.fori_loop(0, rollouts, lambda _, x: stepping.train_iteration(x), state)

        keys = jax.random.split(jax.random.PRNGKey(0), job.lifetimes)
        train = jax.jit(jax.vmap(lifetime) if batched else lifetime)
        return Timed(lambda: train(keys) if batched else [train(key) for key in keys])


# By environment, the steps of a lifetime and the antithetic pairs: 40 lifetimes in all.
MIXTURE = {
    "generated/train": (12_000, 6),
    "physics/train": (32_000, 4),
    "gymnax/Breakout-MinAtar": (40_000, 2),
    "gymnax/Acrobot-v1": (24_000, 2),
    "gymnax/MountainCar-v0": (48_000, 2),
    "gymnax/DeepSea-bsuite:size=8": (20_000, 4),
}
SMALL_AGENT = {
    "num_envs": 8,
    "rollout_length": 16,
    "batch_size": 8,
    "fresh_share": 0.5,
    "updates_per_rollout": 2,
    "replay_capacity": 512,
}


class KnownTerms(DiscoRule):
    """A rule of a few coefficients and no meta-network: four known terms, and a novelty bonus.

    The bonus is the error in predicting eight fixed random features of the observation.
    """

    @classmethod
    def like(cls, rule: disco.Rule) -> "KnownTerms":
        sizes: dict[str, Any] = rule.settings.model_dump(include={"num_bins", "reward_size"})
        sizes |= dict.fromkeys(["predictions", "aux_policy", "lifetime_network"], False)
        return cls(cls.settings_type(**sizes, value_cost=15.0, discount=0.99))

    def heads(self, num_actions: int) -> Mapping[str, disco.Head]:
        return {**super().heads(num_actions), "features": disco.Head((8,))}

    def init_params(self, key: Key) -> Tree:
        return {"terms": jnp.asarray(HAND_WRITTEN), "bonus": jnp.array(0.1)}

    def constants(self, state: Tree, rollout: disco.Rollout, outputs: disco.Outputs) -> Tree:
        return None

    def targets(self, params: Tree, state: Tree, rollout: Tree, outputs: Tree) -> Tree:
        seen = rollout.observation.reshape(*rollout.first.shape, -1)
        with jax.ensure_compile_time_eval():
            projection = jax.random.normal(jax.random.key(0), (seen.shape[-1], 8))
        features = jax.nn.standardize(seen @ projection, (0, 1))
        error = jnp.mean((outputs.online["features"] - features) ** 2, -1)[1:]
        reward = rollout.reward + params["bonus"] * (error / (error.mean() + 1e-8) - 1)
        paid = dataclasses.replace(rollout, reward=reward)
        values, statistics = super().constants(state, paid, outputs).unpack()
        terms = known_terms(rollout, values, outputs.online, outputs.target)
        policy = outputs.online["logits"][:-1] + mix(terms, params["terms"], outputs.rate_share)
        policy = disco.mask_logits(policy, rollout.legal_actions)
        targets = DiscoTargets(policy, policy, Proposal(policy, None, None), values)
        return (targets, features[:-1]), state._replace(statistics=statistics)

    def loss(self, params: Tree, targets: Tree, rollout: disco.Rollout, heads: Heads) -> Tree:
        error = jnp.mean((heads["features"] - targets[1]) ** 2, -1)
        return super().loss(params, targets[0], rollout, heads) + error

    def update_penalty(self, targets: Tree, rollout: Tree, outputs: Tree) -> Tree:
        return jnp.zeros(())


def _flops(agent: disco.Agent, steps: int) -> int:
    key = jax.random.key(0)
    task, params = jax.eval_shape(agent.env.sample_task, key), agent.learner.rule.init_params
    inputs = jax.eval_shape(params, key), task, jax.eval_shape(agent.init, task, key), key
    one = flops.count(jax.make_jaxpr(lambda *x: agent.step(*x)[0])(*inputs).jaxpr)
    return one * math.ceil(steps / agent.settings.steps_per_rollout)
