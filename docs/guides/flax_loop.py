"""A stored rule trains a Flax network on gymnax, in one compiled loop."""

from typing import Any

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp

import disco


class Network(nn.Module):
    sizes: dict[str, int]

    @nn.compact
    def __call__(self, x: jax.Array) -> dict[str, jax.Array]:
        for _ in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dense(64)(x)))
        return {name: nn.Dense(size)(x) for name, size in self.sizes.items()}


def train(name: str, steps: int, seed: int, rule: str = "minidisco2") -> jax.Array:
    """The trained policy's mean return over 100 episodes."""
    env, env_params = gymnax.make(name)
    coach = disco.Coach(rule, env.num_actions, steps)
    network = Network(coach.output_sizes)

    def play(state: Any, envs: Any, key: jax.Array, length: int, training: bool = True) -> Any:
        def step(envs: Any, key: jax.Array) -> Any:
            observation, first, env_state = envs
            keys = jax.random.split(key, len(first) + 1)
            action, logits, _ = coach.act(state, observation, keys[0], training=training)
            after, env_state, reward, *ends, _ = jax.vmap(env.step)(keys[1:], env_state, action)
            row = observation, first, action, reward, *ends, jnp.ones_like(first), logits
            return (after, ends[0] | ends[1], env_state), row

        envs, (observation, first, *rest) = jax.lax.scan(step, envs, jax.random.split(key, length))
        observation = jnp.concatenate([observation, envs[0][None]])
        first = jnp.concatenate([first, envs[1][None]])
        return envs, disco.Rollout(observation, first, *rest)

    def reset(key: jax.Array, count: int) -> Any:
        observation, env_state = jax.vmap(env.reset)(jax.random.split(key, count))
        return observation, jnp.ones(count, bool), env_state

    def iterate(carry: Any, key: jax.Array) -> Any:
        state, envs = carry
        envs, rollout = play(state, envs, key, coach.rollout_length)
        state, metrics = coach.learn(state, rollout)
        return (state, envs), metrics

    keys = jax.random.split(jax.random.key(seed), 6)
    envs = reset(keys[0], coach.num_envs)
    state = coach.init(keys[1], envs[0], network.apply, network.init(keys[2], envs[0]))
    (state, _), _ = jax.lax.scan(
        iterate, (state, envs), jax.random.split(keys[3], coach.num_rollouts)
    )

    _, test = play(state, reset(keys[4], 100), keys[5], env_params.max_steps_in_episode, False)
    in_first_episode = test.first[:-1].cumsum(axis=0) == 1
    return (test.reward * in_first_episode).sum(axis=0).mean()


if __name__ == "__main__":
    print(train("CartPole-v1", steps=100_000, seed=0))
