"""A language model's training, checked and turned into objects: its steps and its scores."""

import functools
import itertools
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
from disco._src.core.imports import Trust, import_object, is_import_path
from disco._src.core.paths import user_path
from disco._src.core.settings import refuse_idle
from disco._src.core.types import Tree
from disco._src.evaluation.comparison import Record
from disco._src.language.calls import DOLLAR
from disco._src.language.chat import ChatFormat
from disco._src.language.episodes import Episode
from disco._src.language.learning import LanguageLearner, check_suits
from disco._src.language.pretrained import folder as model_folder
from disco._src.language.pretrained import weights as pretrained
from disco._src.language.run import checks as lm_checks
from disco._src.language.run import measures
from disco._src.language.run.config import LanguageConfig
from disco._src.language.run.data import TEST_USE, WarmupData
from disco._src.language.run.defaults import configured
from disco._src.language.sampling import Sampler
from disco._src.language.tasks.base import Task, digest_of
from disco._src.language.tasks.environments import Environments
from disco._src.language.tasks.own_class import OwnClass
from disco._src.language.tasks.rewards import Progress
from disco._src.language.tasks.sources import SEEDS, SHELL, TaskSource
from disco._src.migrations.language import naming_config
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
_TESTED_AT_ONCE = 64
MANY_CUT = 0.25  # The fraction of cut episodes from which it is printed.
_SAMPLED = 32  # Generated tasks of each family whose lengths are measured.


class LanguageRun:
    def __init__(self, source: Config, overrides: Overrides, allow_import: Trust):
        """Does the quick checks. `load` does the slow ones."""
        given, typed = load_config(source, overrides), load_config(None, overrides)
        config, self._rewards, self._train, self._test = configured(given)
        file = find_config(source)[0].resolve() if isinstance(source, str | os.PathLike) else None
        is_preset = file in [path.resolve() for path in bundled_configs().values()]
        self._chosen = _keys(typed if is_preset else given)  # The keys that the user has set.
        self._typed = _keys(typed)
        self._rule = stored = _rule_of(config, typed, is_preset, allow_import)
        self.rule_name = config.init_rule or config.rule.get("kind") or stored.kind
        self.rule_defaults = stored.rule.settings.defaults()
        rule = {"kind": stored.kind, **stored.rule.settings.model_dump()}
        self.config = config = config.model_copy(update={"rule": rule})

        self._said: set[str] = set()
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
        has_own_reward = bool(self._rewards.functions)
        environments = Environments(
            self.config.tasks.environment, self.config.sandbox, has_own_reward
        )
        environment = environments(self._train.example)  # A sandbox that cannot start fails here.
        self._environment_digest = environments.digest
        self._folder = model_folder.find_model(settings.name, settings.revision)
        self.revision = model_folder.commit_of(settings.name, self._folder)
        chat = pretrained.read_chat_format(self._folder)
        chat = self._speaking(chat, bool(environment.tools))
        self._raise_limits(chat)
        config = self.config
        self.model = pretrained.read_model(self._folder, settings)
        self._check_adapter()
        self.sampler = Sampler(self.model, chat, environments, config.episodes, self._rewards)
        for source in (self._train, self._test):
            lm_checks.check_plays(source, self.sampler)
            for task in source.all(1):
                environments.check_holds(task)
        if settings.adapter:
            self.initial_params = pretrained.read_adapter(user_path(settings.adapter), self.model)
        else:
            self.initial_params = self.model.init(jax.random.key(config.seed))
        self._warmup = (
            WarmupData(config, self._train, self.sampler) if config.warmup.steps else None
        )
        stored = self._warmup.stored if self._warmup else []
        self.leak = lm_checks.find_leak(config, self._train, self._test, stored)
        ignores_seed = isinstance(environment, OwnClass) and not environment.takes_seed
        self._is_held_out = not self.leak and not (self._test.generator == SEEDS and ignores_seed)
        self.inputs = self._digests()

    def _speaking(self, chat: ChatFormat, has_tools: bool) -> ChatFormat:
        """Also settles the keys whose defaults depend on the model and the environment."""
        episodes, in_shell = self.config.episodes, bool(self._train.example.shell)
        native = episodes.native_tools and (has_tools or bool(self.config.warmup.data))
        chat = chat.speaking(native, in_shell, episodes.thinking)
        changes: dict[str, Any] = {} if has_tools else {"max_turns": 1}
        if episodes.system is None:
            changes["system"] = "Use $ to run a command." * (chat.syntax is DOLLAR)
        self.config = self.config.model_copy(update={"episodes": episodes.updated(changes)})
        return chat

    def _check_adapter(self) -> None:
        """An adapter decides its own shape, so a flag that says otherwise would do nothing."""
        if not (folder := self.config.model.adapter):
            return
        needed = pretrained.adapter_settings(user_path(folder))
        needed["trained_layers"] = len({x for x, _ in self.model.loras if x.startswith("layers")})
        depth, given = self.model.depth, self.config.model.model_dump()
        given["trained_layers"] = min(given["trained_layers"] or depth, depth)
        for key in ("lora_rank", "lora_alpha", "trained_layers"):
            if f"model.{key}" in self._typed and needed[key] != given[key]:
                raise InputError(f"{folder} has model.{key}={needed[key]}; leave that key out")

    def _raise_limits(self, chat: ChatFormat) -> None:
        """A limit that the user has not set grows to what the tasks need in this model's tokens."""
        tasks = self._train.all(_SAMPLED) + self._test.all(_SAMPLED)
        episodes, raised = self.config.episodes, {}
        for key, size in lm_checks.needs_of(tasks, chat, bool(self._rewards.functions)).items():
            if size > getattr(episodes, key) and f"episodes.{key}" not in self._chosen:
                raised[key] = size
                say(f"episodes.{key} is {size}, which the tasks' answers and solutions need.")
        self.config = self.config.model_copy(update={"episodes": episodes.updated(raised)})

    def _digests(self) -> dict[str, str]:
        """By the key that names it, a digest of what each input holds."""
        config, warmup = self.config, self._warmup
        found = {
            "model.name": digest_of([self.model.digest, self.sampler.chat.definition()]),
            "tasks.train": digest_of(self._train.content()),
            "tasks.test": digest_of(self._test.content()),
        }
        if config.model.adapter:
            found["model.adapter"] = trees.digest(self.initial_params)
        if functions := self._rewards.functions:
            found["tasks.reward"] = fingerprint(*(x.function for x in functions))
        if self._environment_digest:
            found["tasks.environment"] = self._environment_digest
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
            found["warmup.teacher"] = digest_of([teacher.digest, trees.digest(params)])
        return found

    def check(self, warms_up: bool) -> None:
        """Refuses tasks that cannot be solved as given. `warms_up` if that is still to be done."""
        for source in (self._train, self._test):
            if source.listed:
                needs = lm_checks.needs_of(
                    source.all(1), self.sampler.chat, bool(self._rewards.functions)
                )
                lm_checks.check_within(needs, self.config.episodes, source.name)
                lm_checks.check_harbor_solutions(source, self.sampler)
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
        episodes = self.sampler.play(
            state.params, tasks, size, (config.seed, step), Progress(step, config.steps)
        )
        self._store(traces, self._train, step, tasks, episodes)

        rate_share = 1 - (1 - config.final_rate_share) * step / config.steps
        rate_share *= min((step + 1) / (config.rate_warmup_steps + 1), 1)
        length = config.episodes.max_turns * config.episodes.max_turn_tokens
        rng, updates = np.random.default_rng([config.seed, step]), []
        for _ in range(config.epochs):
            for groups in rng.permutation(len(tasks)).reshape(config.minibatches, -1):
                part = [x for group in groups for x in episodes[group * size : (group + 1) * size]]
                if any(episode.reward is not None for episode in part):
                    state, metrics = self.learner.update(state, part, rate_share, length)
                    updates.append(metrics)

        metrics = measures.of_batch(tasks, episodes, updates)
        self._mention_faults(episodes)
        if (cut := metrics["cut_episodes"]) >= MANY_CUT:
            keys = "episodes.max_turn_tokens" + " or max_turns" * (config.episodes.max_turns > 1)
            self._say_once("cut", f"In step {step + 1}, {keys} cut off {cut:.0%} of the episodes.")
        return state, metrics

    def _mention_faults(self, episodes: Sequence[Episode]) -> None:
        for fault in filter(None, (episode.score.fault for episode in episodes)):
            self._say_once(fault.partition(":")[0], f"An episode is left out, as {fault}")

    def _say_once(self, topic: str, sentence: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            say(sentence)

    def score(self, traces: Path, params: Tree, name: str, metrics: list[Metrics]) -> list[Record]:
        """One for each family of the test, by the likeliest tokens. `metrics` are RL's so far."""
        step = len(metrics)
        tasks, episodes = self._test.all(self.config.tasks.test_size), list[Episode]()
        with progress_bar(len(tasks), "Testing") as bar:
            for start in range(0, len(tasks), _TESTED_AT_ONCE):
                some = tasks[start : start + _TESTED_AT_ONCE]
                played = self.sampler.play(params, some, 1, None, Progress(step, self.config.steps))
                for episode in played:
                    episode.tree.frozen_outputs.clear()
                episodes += played
                bar.update(len(played))
        by_family = measures.by_family(tasks, episodes)
        for family, its in by_family.items():
            if all(episode.reward is None for episode in its):
                reason = its[0].score.fault or "every reward function gave None or NaN"
                raise InputError(f"no episode of {self._test.name}/{family} has a reward: {reason}")
        self._mention_faults(episodes)
        self._store(traces, self._test, step, tasks, episodes)
        config, batch_size = self.config, self.config.num_groups * self.config.group_size
        # So that a report pools the seeds of one config.
        unseeded = {key: x for key, x in naming_config(self.first_config).items() if key != "seed"}
        digest = Origin(name).identified_by(unseeded).digest
        shared: Record = {"rule": name, "seed": config.seed, "rule_digest": digest}
        shared |= {"steps": step * batch_size, "held_out": self._is_held_out}
        shared |= {"model": config.model.name, "model_revision": self.revision}
        inputs = self.first_config.get("inputs", self.inputs)
        # The name of a split of the shell's says it all.
        tested = [None if self._test.generator == SHELL else inputs["tasks.test"]]
        tested += [inputs.get("tasks.reward"), *config.tasks.reward_weights]
        tested += filter(None, [inputs.get("tasks.environment")])
        shared["env_identity"] = of_host(digest_of(tested))
        is_bounded = not (self._rewards.functions or self._environment_digest)
        records = []
        for family, its in by_family.items():
            curve = {
                x["step"] * batch_size: x[key] for x in metrics if (key := f"reward/{family}") in x
            }
            record = shared | {"env": f"{self._test.name}/{family}"}
            record |= measures.of_test(its, is_bounded)
            records.append(record | {"curve_steps": [*curve], "curve_returns": [*curve.values()]})
        return records

    def save(self, directory: Path, params: Tree) -> None:
        folder = directory / ("adapter" if self.config.model.lora_rank else "model")
        pretrained.write_trained(folder, self.model, params, self._folder)
        say(f"Saved {folder}")

    def _learner(
        self, rule: Rule, params: Tree, rate: float, temperature: float
    ) -> LanguageLearner:
        limit, deviation = self.config.max_gradient_norm, self.config.sample_deviation
        return LanguageLearner(self.model, rule, params, rate, limit, temperature, deviation)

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
        origin = origin.identified_by(naming_config(self.first_config))

        def trace(number: int, episode: Episode) -> Trace:
            task = tasks[group := number // size]
            played = episode.reward, episode.stored_rollout(), episode.conversation
            text = episode.conversation.task
            return Trace(origin, str(group), step, text, *played, task.start, task.family)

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
