"""A language model's training, checked and turned into objects: its steps and its scores."""

import functools
import math
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from disco._src.agents.learner import LearnerState
from disco._src.core.errors import InputError, warn
from disco._src.core.imports import Trust, blaming, file_digests, import_object
from disco._src.core.settings import merge
from disco._src.core.types import Tree
from disco._src.envs.shell.sandbox import Sandbox
from disco._src.envs.shell.tasks import Task
from disco._src.evaluation.comparison import Record
from disco._src.language.episodes import Episode
from disco._src.language.learning import LanguageLearner, check_suits
from disco._src.language.sampling import Sampler
from disco._src.meta.metrics import Metrics
from disco._src.offline.rules import METHODS
from disco._src.rules.base import Rule
from disco._src.runs.config import Config, Overrides, load_config
from disco._src.runs.lm_config import LanguageConfig
from disco._src.runs.lm_data import TaskSource, WarmupData
from disco._src.runtime.progress import progress_bar, say
from disco._src.storage import pretrained
from disco._src.storage.rule_file import load_rule
from disco._src.storage.trace_formats import digest_of
from disco._src.storage.trace_store import run_folder, write_traces
from disco._src.traces.trace import Origin, Trace

_METHOD_SETTINGS = {"awr": {"discount": 1.0, "trace_decay": 1.0}}  # The only reward is the last.
# Of a test's batch: its tasks, and the pairs of tokens that attention holds a score for.
_MOST_TESTED, _TESTED_PAIRS = 64, 2**22


class LanguageRun:
    def __init__(self, source: Config, overrides: Overrides, allow_import: Trust):
        """Does the quick checks. `load` does the slow ones."""
        given = merge(LanguageConfig.defaults(), load_config(source, overrides))
        config = LanguageConfig.from_dict(given)
        config.warmup.warn_of_idle("warmup.")
        settings, changes = dict(config.rule), load_config(None, overrides)
        kind, typed = settings.pop("kind", None), changes.get("rule", {})
        stored = load_rule(config.init_rule or kind or "grpo", allow_import)
        if "kind" in typed or "init_rule" in changes:  # The config's keys were for another rule.
            known = {*type(stored.rule.settings).model_fields, *typed}
            settings = {key: x for key, x in settings.items() if key in known}
        stored = stored.updated(settings, {})
        if config.init_rule and kind not in (None, stored.kind):
            raise InputError(f"rule.kind is {kind!r}, but init_rule is a {stored.kind!r}")
        check_suits(stored.rule)
        self._rule, self.rule_name = stored, config.init_rule or kind or stored.kind
        rule = {"kind": stored.kind, **stored.rule.settings.model_dump()}
        self.config = config = config.model_copy(update={"rule": rule})

        tasks = config.tasks
        self._reward: Any = tasks.reward and import_object(tasks.reward)
        self._train, self._test = (
            TaskSource(x, bool(self._reward)) for x in (tasks.train, tasks.test)
        )
        self.code = file_digests([stored.kind, tasks.reward or "", config.sandbox.backend or ""])
        inputs = tasks.train, tasks.test, config.init_rule, config.model.adapter
        for name in filter(None, (*inputs, config.warmup.teacher, *config.warmup.data)):
            path = Path(name).expanduser()
            for file in filter(Path.is_file, (path, path / pretrained.ADAPTER_WEIGHTS)):
                self.code[name] = digest_of(file)
        seen = {task.model_dump_json() for task in self._train.all(tasks.test_size)}
        if any(task.model_dump_json() in seen for task in self._test.all(tasks.test_size)):
            warn("some of the test's tasks are trained on, so its scores are not held out")

    @property
    def stage_names(self) -> tuple[str, str]:
        """The `rule` of the records before RL, and after."""
        warmup = self.config.warmup
        return warmup.method if warmup.steps else "start", self.rule_name

    def load(self) -> None:
        config = self.config
        sandbox = Sandbox(config.sandbox)
        self._folder = pretrained.find_model(config.model.name)
        chat = pretrained.read_chat_format(self._folder)
        self.model = pretrained.read_model(self._folder, config.model)
        reward = self._own_reward if self._reward else None
        self.sampler = Sampler(self.model, chat, sandbox, config.episodes, reward)
        longest = max(map(self.sampler.most_tokens, (*self._train.all(1), *self._test.all(1))))
        self._tested_at_once = int(np.clip(_TESTED_PAIRS // longest**2, 1, _MOST_TESTED))
        if adapter := config.model.adapter:
            self.initial_params = pretrained.read_adapter(Path(adapter).expanduser(), self.model)
        else:
            self.initial_params = self.model.init(jax.random.key(config.seed))
        if config.warmup.steps:
            self._warmup_data = WarmupData(config, self._train, self.sampler)

    @functools.cached_property
    def warmup_learner(self) -> LanguageLearner:
        name = self.config.warmup.method
        rule = METHODS[name](METHODS[name].settings_type.from_dict(_METHOD_SETTINGS.get(name, {})))
        # Probabilities that are distilled are those at the sampling temperature.
        temperature = self.config.episodes.temperature if name == "distillation" else 1.0
        return self._learner(rule, {}, self.config.warmup.learning_rate, temperature)

    @functools.cached_property
    def learner(self) -> LanguageLearner:
        rate, temperature = self.config.learning_rate, self.config.episodes.temperature
        return self._learner(self._rule.rule, self._rule.params, rate, temperature)

    def warmup_step(self, state: LearnerState, step: int) -> tuple[LearnerState, dict[str, float]]:
        episodes = self._warmup_data.batch(step)
        return self.warmup_learner.update(state, episodes, 1 - step / self.config.warmup.steps)

    def step(
        self, traces: Path, state: LearnerState, step: int
    ) -> tuple[LearnerState, dict[str, float]]:
        """Plays a batch of groups, stores it in `traces`, and learns from it."""
        config, size = self.config, self.config.group_size
        tasks = self._train.batch(f"train {config.seed}", step, config.num_groups)
        episodes = self.sampler.play(state.params, tasks, size, (config.seed, step))
        self._store(traces, self._train, step, tasks, episodes)

        rate_share = 1 - (1 - config.final_rate_share) * step / config.steps
        rate_share *= min((step + 1) / (config.rate_warmup_steps + 1), 1)
        length = config.episodes.max_turns * config.episodes.max_turn_tokens
        rng, updates = np.random.default_rng([config.seed, step]), []
        for _ in range(config.epochs):
            for groups in rng.permutation(len(tasks)).reshape(config.minibatches, -1):
                part = [x for group in groups for x in episodes[group * size : (group + 1) * size]]
                state, metrics = self.learner.update(state, part, rate_share, length)
                updates.append(metrics)

        rewards = np.reshape([episode.reward for episode in episodes], (-1, size))
        log_probs = np.array([x.log_probs for episode in episodes for x in episode.choices])
        metrics = {name: float(np.mean([x[name] for x in updates])) for name in updates[0]} | {
            "reward": float(rewards.mean()),
            "tied_groups": float(np.mean(np.ptp(rewards, axis=1) == 0)),
            "entropy": float(np.mean(np.sum(-np.exp(log_probs) * log_probs, axis=1))),
            "spoken_tokens": len(log_probs) / len(episodes),
        }
        by_family = _by_family(tasks, rewards.mean(axis=1))
        return state, metrics | {f"reward/{x}": float(np.mean(its)) for x, its in by_family.items()}

    def score(self, traces: Path, params: Tree, name: str, metrics: list[Metrics]) -> list[Record]:
        """One for each family of the test, by the likeliest tokens. `metrics` are RL's so far."""
        step = len(metrics)
        tasks, episodes = self._test.all(self.config.tasks.test_size), list[Episode]()
        with progress_bar(len(tasks), "Testing") as bar:
            for start in range(0, len(tasks), size := self._tested_at_once):
                played = self.sampler.play(params, tasks[start : start + size], 1, None)
                for episode in played:
                    episode.tree.frozen_outputs.clear()
                episodes += played
                bar.update(len(played))
        self._store(traces, self._test, step, tasks, episodes)
        config, batch_size = self.config, self.config.num_groups * self.config.group_size
        # So that a report pools the seeds of one config.
        digest = Origin(name).identified_by(config.model_dump(exclude={"seed"})).digest
        shared: Record = {"rule": name, "seed": config.seed, "rule_digest": digest}
        shared["steps"] = step * batch_size
        records = []
        for family, rewards in _by_family(tasks, [x.reward for x in episodes]).items():
            curve = {
                x["step"] * batch_size: x[key] for x in metrics if (key := f"reward/{family}") in x
            }
            record = shared | {"env": f"{self._test.name}/{family}", "model": config.model.name}
            record |= {"score": (score := float(np.mean(rewards))), "episodes": len(rewards)}
            record |= {"normalized_score": None if self._reward else score}
            records.append(record | {"curve_steps": [*curve], "curve_returns": [*curve.values()]})
        return records

    def save(self, directory: Path, params: Tree) -> None:
        folder = directory / ("adapter" if self.config.model.lora_rank else "model")
        pretrained.write_trained(folder, self.model, params, self._folder)
        say(f"Saved {folder}")

    def _learner(
        self, rule: Rule, params: Tree, rate: float, temperature: float
    ) -> LanguageLearner:
        limit = self.config.max_gradient_norm
        return LanguageLearner(self.model, rule, params, rate, limit, temperature)

    def _own_reward(self, *arguments: Any) -> float:
        with blaming(f"the reward function {self.config.tasks.reward}"):
            reward = self._reward(*arguments)
            if not (isinstance(reward, numbers.Real | np.bool_) and math.isfinite(reward)):
                raise InputError(f"it gave {reward!r:.40}, and not a finite number")
        return float(reward)

    def _store(
        self,
        traces: Path,
        source: TaskSource,
        step: int,
        tasks: Sequence[Task],
        episodes: Sequence[Episode],
    ) -> None:
        config, size = self.config, len(episodes) // len(tasks)
        use = "test" if source is self._test else "training"
        name = f"{Path(config.model.name).name}, {use} on {source.name}, seed {config.seed}"
        origin = Origin(name, seed=config.seed, task_digest=self.sampler.chat.digest)
        origin = origin.identified_by(config.model_dump())
        made = (
            Trace(
                origin,
                str(n // size),
                step,
                tasks[n // size].prompt,
                x.reward,
                x.stored_rollout(),
                x.conversation,
            )
            for n, x in enumerate(episodes)
        )
        write_traces(traces / run_folder(origin), made, f"step-{step:07d}")


def _by_family(tasks: Sequence[Task], rewards: Any) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    for task, reward in zip(tasks, rewards, strict=True):
        found.setdefault(task.family, []).append(reward)
    return found
