"""Trains one rule on some of bsuite's settings twice: on ours, and on the `bsuite` package's.

    python -m benchmarks.bsuite_package [--rule=RULE] [--seeds=N] [--setting=catch/0 ...]

The package's side is stepped on the host, and is scored by the package's own analysis.
"""

import collections
import warnings
from typing import Any

import gymnasium
import jax
import numpy as np
import tabulate
from absl import flags

import disco
from benchmarks import command
from disco._src.agents import rollout
from disco._src.core.errors import check_known
from disco._src.core.imports import import_extra
from disco._src.envs.bsuite.experiments import MNIST, SETTINGS
from disco._src.evaluation.bsuite.scores import experiment_scores
from disco._src.runtime import compilation
from disco._src.storage.download import cache_dir

_SAMPLE = ["bandit_noise/12", "catch_noise/8", "deep_sea/0", "memory_len/4", "umbrella_length/3"]
RULE = flags.DEFINE_string("rule", "minidisco3", "As for evaluate.")
SEEDS = flags.DEFINE_integer("seeds", 6, "Agents on each side.", lower_bound=2)
SETTING = flags.DEFINE_multi_string("setting", _SAMPLE, "bsuite's own names, but not MNIST's.")


def _package(module: str) -> Any:
    return import_extra(f"bsuite.{module}", "benchmarks", "comparisons with bsuite")


class Copy(gymnasium.Env):
    """The package's environment. Each episode's share of its log goes to a list that all share."""

    def __init__(self, setting: str, episodes: list[dict[str, float]]):
        parameters = _package("sweep").SETTINGS[setting]
        self._env = _package("bsuite").load(SETTINGS[setting].name, parameters)
        self._episodes = episodes
        self._logged = collections.defaultdict[str, float](float)
        self._total_return = 0.0
        shape = self._env.observation_spec().shape
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, shape)
        self.action_space = gymnasium.spaces.Discrete(self._env.action_spec().num_values)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:  # Some settings fix the seed, and their copies would play alike.
            self._env._rng = getattr(self._env, "raw_env", self._env)._rng = np.random.RandomState(
                seed
            )
        return self._env.reset().observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        step = self._env.step(int(action))
        self._total_return += step.reward
        if step.last():
            logged = self._env.bsuite_info() | {"total_return": self._total_return}
            gains = {key: x - self._logged[key] for key, x in logged.items()}
            self._episodes.append(gains | {"best_episode": logged.get("best_episode", 0)})
            self._logged.update(logged)
        return step.observation, step.reward, step.last(), False, {}


def their_outcome(setting: str, episodes: list[dict[str, float]]) -> tuple[float, float]:
    """The package's score of these episodes, and their mean return as our log has it."""
    import pandas

    pandas.Series.append = lambda *parts: pandas.concat(parts)  # Its Deep Sea needs pandas 1's.
    each = pandas.DataFrame(episodes)
    log = each.cumsum().assign(
        best_episode=each.best_episode.cummax(), episode=each.index + 1, bsuite_id=setting
    )
    log = log[log.episode.map(_package("utils.wrappers")._logarithmic_logging)]
    with warnings.catch_warnings(action="ignore"):
        table = _package("logging.logging_utils").join_metadata(log)
        [score] = _package("experiments.summary_analysis").bsuite_score(table).score
    mean = each.mean()
    loss = mean.get("total_regret", mean.get("total_bad_episodes"))
    return score, mean.get("raw_return", mean.total_return) if loss is None else 1 - loss


def on_the_package(setting: str, stored: disco.StoredRule) -> list[tuple[float, float]]:
    """Each seed's score and mean return."""
    episodes: list[dict[str, float]] = []
    env = disco.make_env(lambda: Copy(setting, episodes), check_state=False)
    agent = disco.Agent(env, stored.rule, stored.agent)
    step = compilation.Compiled(lambda *x: agent.step(stored.params, None, *x)[0], "training")
    start = compilation.Compiled(lambda key: agent.init(None, key), "the agent")
    budget = _package("sweep").EPISODES[setting]
    outcomes = []
    for seed in range(SEEDS.value):
        key = jax.random.key(seed)
        state = start(key)
        episodes.clear()
        while len(episodes) < budget:
            key, its_key = jax.random.split(key)
            state = jax.block_until_ready(step(state, its_key, np.float32(len(episodes) / budget)))
            env.raise_if_failed()
        rollout.stop(env, state.actor)
        outcomes.append(their_outcome(setting, episodes[:budget]))
    return outcomes


def on_ours(setting: str, stored: disco.StoredRule) -> list[tuple[float, float]]:
    """Each seed's score and mean return."""
    result = disco.evaluate(stored, f"bsuite/{setting}", seeds=SEEDS.value, writers=())
    outcomes = []
    for log in (record["episode_log"] for record in result.records):
        [score] = experiment_scores({setting: log}).values()
        outcomes.append((score, log["total_return"][-1] / log["episodes"][-1]))
    return outcomes


def main() -> None:
    offline = [name for name, place in SETTINGS.items() if place.experiment.game != MNIST]
    check_known("setting without MNIST", SETTING.value, offline)
    compilation.prepare_process(cache_dir() / "jax")
    stored = disco.load_rule(RULE.value)
    rows = []
    for setting in SETTING.value:
        sides = np.array([on_ours(setting, stored), on_the_package(setting, stored)])
        cells = [f"{x.mean():.3f} ± {x.std(ddof=1):.3f}" for x in (*sides[..., 0], *sides[..., 1])]
        rows.append([setting, *cells])
    headers = ["setting", "our score", "the package's", "our mean return", "the package's"]
    print(tabulate.tabulate(rows, headers, "github", disable_numparse=True))
    print(f"\n{RULE.value}: the mean ± the standard deviation of {SEEDS.value} seeds.")


if __name__ == "__main__":
    command.run(main)
