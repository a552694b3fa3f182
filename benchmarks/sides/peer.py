"""The official release's side, run from the user's checkout.

Its agent is driven through its public API. Its rollout and its meta-step exist only in a
notebook, so those cells are read from the checkout and run.
"""

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.sides import work
from benchmarks.sides.work import Work
from disco._src.core.errors import InputError
from disco._src.core.packing import Packed
from disco._src.core.types import Key, Tree
from disco._src.runtime import allocator
from disco._src.runtime.compilation import Compiled

WEIGHTS = Path("disco_rl/update_rules/weights/disco_103.npz")
NOTEBOOK = Path("colabs/meta_train.ipynb")

# The layers of the agent's network: the release's names, and ours.
_LAYERS = {
    "mlp/~_embedding_pass/torso/~/linear_0": "torso_0",
    "mlp/~_embedding_pass/torso/~/linear_1": "torso_1",
    "mlp/~_head_pass/torso_head/~/linear_0": "head_logits",
    "mlp/~_head_pass/torso_head_1/~/linear_0": "head_y",
    "mlp/linear": "action_cell",
    "mlp/action_cond/linear": "action_lstm",
    **{
        f"mlp/{theirs}/~/linear_{depth}": f"head_{ours}_{depth}"
        for theirs, ours in (("mlp", "z"), ("mlp_1", "aux_pi"), ("mlp_2", "q"))
        for depth in (0, 1)
    },
}


def renamed(packed: Packed) -> Tree:
    """One of our agents' parameters, or anything of their shape, as the release holds them."""
    ours = jax.device_get(packed.unpack())
    layers = {theirs: dict(ours[name]) for theirs, name in _LAYERS.items()}
    lstm = layers["mlp/action_cond/linear"]
    lstm["w"] = np.concatenate([ours["~"]["actions"], lstm["w"]])
    return layers


class Peer:
    """If `tuned`, it is compiled with our options."""

    def __init__(self, checkout: Path, tuned: bool = False):
        self._tuned = tuned
        if tuned:
            allocator.choose_arenas(shared=True)
        chex.Array = jax.Array  # Or its isinstance checks fail under jit.
        sys.dont_write_bytecode = True  # The checkout is left as it was.
        sys.path.insert(0, str(checkout))
        self._rule_params: dict[str, dict[str, jax.Array]] = {}
        with np.load(checkout / WEIGHTS, allow_pickle=False) as arrays:
            for name, array in arrays.items():
                layer, _, part = name.rpartition("/")
                self._rule_params.setdefault(layer, {})[part] = jnp.asarray(array)

        cells = json.loads((checkout / NOTEBOOK).read_text(encoding="utf-8"))["cells"]
        self._cells = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        self._names: dict[str, Any] = {"__name__": __name__}
        self._run_cell("from disco_rl import agent")
        # On one device there is no axis to average over.
        self._names |= {"axis_name": None, "disco_103_params": self._rule_params}
        self._run_cell("def unroll_jittable_actor")

        envs, agent_lib = self._names["jittable_envs"], self._names["agent_lib"]
        self._env = envs.CatchJittableEnvironment(work.TRAJECTORIES, envs.get_config_catch())
        settings = agent_lib.get_settings_disco()  # Its network is the evaluation notebook's.
        settings.learning_rate = 1e-2
        self._agent = agent_lib.Agent(
            agent_settings=settings,
            single_observation_spec=self._env.single_observation_spec(),
            single_action_spec=self._env.single_action_spec(),
            batch_axis_name=None,
        )
        self._key = jax.random.PRNGKey(0)

    def learner_step(self, weights: Tree) -> Work:
        agent, given = self._agent, work.make_batch()
        state = _with_weights(jax.jit(agent.initial_learner_state)(self._key), weights)
        _, layout = jax.eval_shape(self._act, self._start_actor(), state.params, self._key)
        blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), layout)
        logits = blank.logits.at[:-1].set(given.logits)
        batch = dataclasses.replace(
            blank,
            observations={"observation": jnp.asarray(given.observation[..., None])},
            actions=blank.actions.at[:-1].set(given.action),
            rewards=blank.rewards.at[1:].set(given.reward),  # It comes with the next observation.
            discounts=jnp.ones_like(blank.discounts),
            agent_outs=blank.agent_outs | {"logits": logits},
            logits=logits,
        )

        def update(state: Tree, rule_params: Tree, batch: Tree, key: Key) -> Tree:
            # Its logs are dropped, so that XLA need not compute what our side does not.
            return agent.learner_step(key, batch, state, {}, rule_params, False)[0], None

        return self._work(update, state, self._rule_params, batch, self._key)

    def first_moment(self, state: Tree) -> Tree:
        """Adam's average of gradients, from the state of `learner_step`."""
        return jax.device_get(state.opt_state[0].mu)

    def actor(self, weights: Tree) -> Work:
        return self._work(
            self._act, self._start_actor(), jax.device_put(renamed(weights)), self._key
        )

    def meta_step(self, weights: Tree) -> Work:
        for marker in ("def get_env", "class MetaTrainAgent", "def calculate_meta_gradient"):
            self._run_cell(marker)
        self._run_cell("def meta_update")
        self._run_cell("num_inner_steps =")
        names = self._names
        agents = [
            dataclasses.replace(agent, learner_state=_with_weights(agent.learner_state, weights))
            for agent in names["agents_states"]
        ]

        def step(state: Tree, key: Key) -> Tree:
            *state, metrics, log = names["meta_update"](*state, key)
            return state, (metrics, log)

        return self._work(step, [self._rule_params, names["meta_opt_state"], agents], self._key)

    def _work(self, function: Callable[..., Tree], *arguments: Tree) -> Work:
        if self._tuned:
            return Work(lambda: Compiled(function, "the release").program(*arguments), *arguments)
        return Work(lambda: jax.jit(function).lower(*arguments).compile(), *arguments)

    def _start_actor(self) -> Tree:
        return jax.jit(self._env.reset)(self._key)

    def _act(self, actor: Tree, params: Tree, key: Key) -> Tree:
        env_state, timestep = actor
        rollout, _, timestep, env_state = self._names["unroll_jittable_actor"](
            params, {}, timestep, env_state, key, self._env, work.STEPS + 1, self._agent.actor_step
        )
        return (env_state, timestep), rollout

    def _run_cell(self, marker: str) -> None:
        """Runs the notebook's one cell that holds `marker`, without its shell commands."""
        found = [cell for cell in self._cells if marker in cell]
        if len(found) != 1:
            raise InputError(
                f"{NOTEBOOK} has {len(found)} cells with {marker!r}, and should have one; "
                "this benchmark knows the release as of its commit 9059a29"
            )
        lines = (line for line in found[0].splitlines() if not line.startswith(("!", "%")))
        exec(compile("\n".join(lines), str(NOTEBOOK), "exec"), self._names)


def _with_weights(learner_state: Tree, weights: Tree) -> Tree:
    params = jax.device_put(renamed(weights))
    chex.assert_trees_all_equal_shapes(params, learner_state.params)
    meta_state = learner_state.meta_state | {"target_params": params}
    return dataclasses.replace(learner_state, params=params, meta_state=meta_state)
