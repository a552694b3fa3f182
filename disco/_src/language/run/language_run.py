"""A language model's training, checked and turned into objects: its steps and its scores."""

import copy
import functools
import hashlib
import itertools
import json
import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from disco._src.agents.learner import LearnerState
from disco._src.core import trees
from disco._src.core.errors import InputError
from disco._src.core.fingerprint import fingerprint
from disco._src.core.identity import of_host
from disco._src.core.imports import Trust, blaming, import_object, is_import_path
from disco._src.core.paths import user_path
from disco._src.core.settings import merge, refuse_idle
from disco._src.core.types import Tree
from disco._src.evaluation.comparison import Record
from disco._src.language.chat import ChatFormat
from disco._src.language.episodes import Episode
from disco._src.language.learning import LanguageLearner, check_suits
from disco._src.language.pretrained import folder as model_folder
from disco._src.language.pretrained import weights as pretrained
from disco._src.language.run import checks as lm_checks
from disco._src.language.run.config import LanguageConfig
from disco._src.language.run.data import TEST_USE, WarmupData
from disco._src.language.run.tasks import TaskSource
from disco._src.language.sampling import Sampler
from disco._src.language.shell.sandbox import Sandbox
from disco._src.language.shell.tasks import Task
from disco._src.offline.rules import METHODS
from disco._src.rules.base import Rule
from disco._src.runs.config import (
    Config,
    Overrides,
    bundled_configs,
    find_config,
    load_config,
    rule_settings_for,
)
from disco._src.runs.metrics_log import Metrics
from disco._src.runs.rule_file import StoredRule, load_rule
from disco._src.runtime.progress import progress_bar, say
from disco._src.traces.store import run_folder, write_traces
from disco._src.traces.trace import Origin, Trace

_METHOD_SETTINGS = {"awr": {"discount": 1.0, "trace_decay": 1.0}}  # The only reward is the last.
# Of a test's batch: its tasks, and the pairs of tokens that attention holds a score for.
_MOST_TESTED, _TESTED_PAIRS = 64, 2**22
_SAMPLED = 32  # Generated tasks of each family whose lengths are measured.
_LARGEST_REWARD = 1e15  # A group's variance must fit in a float32.


class LanguageRun:
    def __init__(self, source: Config, overrides: Overrides, allow_import: Trust):
        """Does the quick checks. `load` does the slow ones."""
        given, typed = load_config(source, overrides), load_config(None, overrides)
        config = LanguageConfig.from_dict(merge(LanguageConfig.defaults(), given))
        file = find_config(source)[0].resolve() if isinstance(source, str | os.PathLike) else None
        is_preset = file in [path.resolve() for path in bundled_configs().values()]
        self._chosen = _keys(typed if is_preset else given)  # The keys that the user has set.
        self._rule = stored = _rule_of(config, typed, is_preset, allow_import)
        self.rule_name = config.init_rule or config.rule.get("kind") or stored.kind
        self.rule_defaults = stored.rule.settings.defaults()
        rule = {"kind": stored.kind, **stored.rule.settings.model_dump()}
        self.config = config = config.model_copy(update={"rule": rule})

        tasks = config.tasks
        self._rewards = [(name, import_object(name)) for name in tasks.reward]
        self._train, self._test = (
            TaskSource(x, bool(self._rewards)) for x in (tasks.train, tasks.test)
        )
        is_stored = file is not None and file.suffix == ".json"  # It holds every key.
        refuse_idle([self._idle()], _keys(typed) if is_stored else self._chosen)
        # What names its traces and its records, and stays as it was at its first start.
        self.first_config: Mapping[str, Any] = config.model_dump()

    def _idle(self) -> dict[str, str]:
        config, rule = self.config, self._rule
        on_policy = config.epochs * config.minibatches == 1 and not is_import_path(rule.kind)
        unclipped = "clip clip_high", on_policy, "epochs and minibatches are 1, so every ratio is 1"
        listed = "teacher_accuracy", bool(self._train.listed), "tasks.train is a file"
        local = "revision", user_path(config.model.name).is_dir(), "model.name is a folder"
        no_adapter = "lora_alpha", not config.model.lora_rank, "model.lora_rank is 0"
        return (
            rule.rule.settings.idle("rule.", [unclipped])
            | config.warmup.idle("warmup.", [listed])
            | config.model.idle("model.", [local, no_adapter])
        )

    @property
    def stage_names(self) -> tuple[str, str]:
        """The `rule` of the records before RL, and after."""
        warmup = self.config.warmup
        return warmup.method if warmup.steps else "start", self.rule_name

    def load(self) -> None:
        """Reads all that the run depends on, and runs none of the user's rewards."""
        settings = self.config.model
        sandbox = Sandbox(self.config.sandbox)
        self._folder = model_folder.find_model(settings.name, settings.revision)
        self.revision = model_folder.commit_of(settings.name, self._folder)
        chat = pretrained.read_chat_format(self._folder)
        self._raise_limits(chat)
        config = self.config
        self.model = pretrained.read_model(self._folder, settings)
        reward = self._own_reward if self._rewards else None
        self.sampler = Sampler(self.model, chat, sandbox, config.episodes, reward)
        longest = max(map(self.sampler.most_tokens, (*self._train.all(1), *self._test.all(1))))
        self._tested_at_once = int(np.clip(_TESTED_PAIRS // longest**2, 1, _MOST_TESTED))
        if settings.adapter:
            self.initial_params = pretrained.read_adapter(user_path(settings.adapter), self.model)
        else:
            self.initial_params = self.model.init(jax.random.key(config.seed))
        self._warmup = (
            WarmupData(config, self._train, self.sampler) if config.warmup.steps else None
        )
        stored = self._warmup.stored if self._warmup else []
        self.leak = lm_checks.find_leak(config, self._train, self._test, stored)
        self.inputs = self._digests()

    def _raise_limits(self, chat: ChatFormat) -> None:
        """A limit that the user has not set grows to what the tasks need in this model's tokens."""
        tasks = self._train.all(_SAMPLED) + self._test.all(_SAMPLED)
        episodes, raised = self.config.episodes, {}
        for key, size in lm_checks.needs_of(tasks, chat, bool(self._rewards)).items():
            if size > getattr(episodes, key) and f"episodes.{key}" not in self._chosen:
                raised[key] = size
                say(f"episodes.{key} is {size}, which the tasks' answers and solutions need.")
        self.config = self.config.model_copy(update={"episodes": episodes.updated(raised)})

    def _digests(self) -> dict[str, str]:
        """By the key that names it, a digest of what each input holds."""
        config, warmup = self.config, self._warmup
        found = {
            "model.name": _digest([self.model.digest, self.sampler.chat.definition()]),
            "tasks.train": _digest(self._train.content()),
            "tasks.test": _digest(self._test.content()),
        }
        if config.model.adapter:
            found["model.adapter"] = trees.digest(self.initial_params)
        if self._rewards:
            found["tasks.reward"] = fingerprint(*(function for _, function in self._rewards))
        if config.sandbox.backend:
            found["sandbox.backend"] = fingerprint(import_object(config.sandbox.backend))
        if is_import_path(self._rule.kind):
            found["rule.kind"] = fingerprint(type(self._rule.rule))
        if jax.tree.leaves(self._rule.params):
            found["init_rule"] = trees.digest(self._rule.params)
        if warmup and config.warmup.data:
            found["warmup.data"] = warmup.digest()
        if warmup and warmup.teacher:
            teacher, params = warmup.teacher
            found["warmup.teacher"] = _digest([teacher.digest, trees.digest(params)])
        return found

    def check(self, warms_up: bool) -> None:
        """Refuses tasks that cannot be solved as given. `warms_up` if that is still to be done."""
        for source in (self._train, self._test):
            if source.listed:
                needs = lm_checks.needs_of(source.all(1), self.sampler.chat, bool(self._rewards))
                lm_checks.check_within(needs, self.config.episodes, source.name)
        if warms_up and self._warmup:
            self._warmup.check()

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
        assert self._warmup is not None
        episodes = self._warmup.batch(step)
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
            "cut_episodes": float(np.mean([episode.is_cut for episode in episodes])),
            "cut_replies": float(np.mean([episode.has_cut_reply for episode in episodes])),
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
        unseeded = {key: x for key, x in self.first_config.items() if key != "seed"}
        digest = Origin(name).identified_by(unseeded).digest
        shared: Record = {"rule": name, "seed": config.seed, "rule_digest": digest}
        shared |= {"steps": step * batch_size, "held_out": not self.leak}
        shared |= {"model": config.model.name, "model_revision": self.revision}
        inputs = self.first_config.get("inputs", self.inputs)
        tested = inputs["tasks.test"] if self._test.listed else None  # A split's name says it all.
        shared["env_identity"] = of_host(_digest([tested, inputs.get("tasks.reward")]))
        records = []
        for family, its in _by_family(tasks, episodes).items():
            curve = {
                x["step"] * batch_size: x[key] for x in metrics if (key := f"reward/{family}") in x
            }
            score = float(np.mean([episode.reward for episode in its]))
            record = shared | {"env": f"{self._test.name}/{family}", "score": score}
            record |= {"episodes": len(its), "cut_episodes": sum(x.is_cut for x in its)}
            record |= {"normalized_score": None if self._rewards else score}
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
        total = 0.0
        for name, function in self._rewards:
            with blaming(f"the reward function {name}"):
                reward = function(*copy.deepcopy(arguments))
                is_number = isinstance(reward, numbers.Real | np.bool_)
                if not (is_number and abs(float(reward)) <= _LARGEST_REWARD):
                    raise InputError(
                        f"it gave {reward!r:.40}, and not a finite number of at most "
                        f"{_LARGEST_REWARD:g} in size"
                    )
            total += float(reward)
        return total

    def _store(
        self,
        traces: Path,
        source: TaskSource,
        step: int,
        tasks: Sequence[Task],
        episodes: Sequence[Episode],
    ) -> None:
        config, size = self.config, len(episodes) // len(tasks)
        use = TEST_USE if source is self._test else ", training on "
        name = f"{Path(config.model.name).name}{use}{source.name}, seed {config.seed}"
        origin = Origin(name, seed=config.seed, task_digest=self.sampler.chat.digest)
        origin = origin.identified_by(self.first_config)

        def trace(number: int, episode: Episode) -> Trace:
            task = tasks[group := number // size]
            played = episode.reward, episode.stored_rollout(), episode.conversation
            return Trace(origin, str(group), step, task.prompt, *played, task.start, task.family)

        made = itertools.starmap(trace, enumerate(episodes))
        write_traces(traces / run_folder(origin), made, f"step-{step:07d}")


def _rule_of(
    config: LanguageConfig, typed: Mapping[str, Any], is_preset: bool, allow_import: Trust
) -> StoredRule:
    """`typed` are the changes that were made to the config. A preset may not undo a tuning."""
    settings, own = dict(config.rule), typed.get("rule", {})
    kind = settings.pop("kind", None)
    stored = load_rule(config.init_rule or kind or "grpo", allow_import)
    if config.init_rule and kind not in (None, stored.kind):
        raise InputError(f"rule.kind is {kind!r}, but init_rule is a {stored.kind!r}")
    held, defaults = stored.rule.settings.model_dump(), stored.rule.settings.defaults()
    if "kind" in own or "init_rule" in typed:  # The config's keys were for another rule.
        others = {key: settings.pop(key) for key in list(settings) if key not in own}
        settings |= rule_settings_for(stored.kind, others)
    unasked = settings.keys() - own.keys() if is_preset and "init_rule" in typed else set()
    for key in sorted(unasked):
        if held[key] not in (settings[key], defaults.get(key)):
            raise InputError(
                f"{config.init_rule} has {key} = {held[key]}, and the config has {settings[key]}; "
                f"choose with --config.rule.{key}={held[key]}"
            )
    stored = stored.updated(settings, {})
    check_suits(stored.rule)
    return stored


def _keys(values: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Dotted. The values may be live functions."""
    keys = []
    for key, x in values.items():
        keys += _keys(x, f"{prefix}{key}.") if isinstance(x, Mapping) else [prefix + key]
    return keys


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _by_family(tasks: Sequence[Task], values: Any) -> dict[str, list[Any]]:
    found: dict[str, list[Any]] = {}
    for task, value in zip(tasks, values, strict=True):
        found.setdefault(task.family, []).append(value)
    return found
