"""A discovery, checked in full and turned into objects before anything is written."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from disco._src.agents.idle import idle_settings, misfits
from disco._src.agents.settings import AgentSettings
from disco._src.core.errors import IdleSettingError, InputError
from disco._src.core.imports import Trust, file_digests
from disco._src.core.paths import user_path, whole_name
from disco._src.core.settings import merge, refuse_idle
from disco._src.core.types import Tree
from disco._src.envs.base import AnyEnvironment, action_space_of
from disco._src.evaluation.comparison import as_record, mean_score
from disco._src.evaluation.lifetimes.batches import plan
from disco._src.evaluation.lifetimes.checkpoints import LifetimeCheckpoints
from disco._src.evaluation.lifetimes.evaluator import Evaluator
from disco._src.evaluation.lifetimes.executor import execute
from disco._src.evaluation.lifetimes.runs import Runs
from disco._src.evaluation.lifetimes.training import Algorithm
from disco._src.meta.discovery import Discovery
from disco._src.meta.run import identity as identities
from disco._src.meta.run.config import AveragingSettings, load_discovery_config
from disco._src.meta.run.fork import Fork
from disco._src.meta.step import DiscoveryState
from disco._src.migrations import runs as migrations
from disco._src.networks.images import PATCH_LAYER
from disco._src.rules.base import Rule
from disco._src.rules.loading import make_rule
from disco._src.runs import workdir
from disco._src.runs.checkpoints import has_layer, latest_step
from disco._src.runs.config import Config, Overrides
from disco._src.runs.continuity import Part, Stated, check_same_run
from disco._src.runs.directory import WAYS_OUT
from disco._src.runs.metrics_log import VALIDATION_SCORE, Metrics, read_metrics, validation_scores
from disco._src.runs.objects import as_env, game_of, named_envs, suites_of
from disco._src.runs.profile import Events, record
from disco._src.runs.rule_file import StoredRule, load_rule
from disco._src.runs.run_record import read_identities
from disco._src.runtime.progress import say

_FREE_TO_CHANGE = ("meta_steps", "validation.keep_checkpoints")


class DiscoveryRun:
    def __init__(
        self,
        source: Config,
        overrides: Overrides = None,
        allow_import: Trust = False,
        resumed: Path | None = None,
        stages_back: int = 0,
        *,
        allow_idle: bool = False,
    ):
        self._given = source, overrides or {}, allow_import
        loaded = load_discovery_config(source, overrides, allow_import, resumed, stages_back)
        config, parent, self.envs, self._validation_envs, flagged, configured, self._own = loaded
        self.fork = None if config.fork is None else Fork(config.fork, resumed)
        if self.fork:
            if self.fork.step > config.meta_steps:
                raise InputError(
                    f"{self.fork.path} is past meta_steps, which is {config.meta_steps}"
                )
            config = config.updated({"fork": str(self.fork.path)})
        settings = dict(config.rule)
        self.kind = str(settings.pop("kind", None) or (parent.kind if parent else "disco"))
        self._parent = parent and parent.as_kind(self.kind, settings)
        self.rule = self._parent.rule if self._parent else make_rule(self.kind, settings)
        self.config = config.updated(
            {"rule": {"kind": self.kind, **self.rule.settings.model_dump()}}
        )
        self._tuned_on = tuple(named_envs(config.tuned_on, ["validation"]))
        self._agent = config.agent.updated(config.evaluation_agent, "evaluation_agent.")
        self.import_paths = [self.kind, *config.agent.import_paths, *self._agent.import_paths]
        self.code = file_digests(
            [*self.import_paths, *config.import_paths, *self.envs, *self._validation_envs]
        )
        named = [*self.envs.values(), *self._validation_envs.values()]
        self.code |= {suite.name: migrations.suite_digest(suite) for suite in suites_of(named)}
        self._made = {name: as_env(env) for name, env in self.envs.items()}
        self._made_validation = {name: as_env(env) for name, env in self._validation_envs.items()}
        if resumed and latest_step(resumed) is not None and not has_layer(resumed, PATCH_LAYER):
            config = migrations.without_patches(config)
        self._inner = config.agent
        self.earlier: DiscoveryRun | None = None
        if config.earlier_stage:
            folder = resumed and resumed / workdir.EARLIER_STAGE
            try:
                self.earlier = DiscoveryRun(
                    source, overrides, allow_import, folder, stages_back + 1
                )
            except InputError as error:
                raise InputError(f"in earlier_stage: {error}") from error
            if _param_shapes(self.earlier.rule) != _param_shapes(self.rule):
                raise InputError("the rule of earlier_stage has meta-parameters of other shapes")
        if not (stages_back or allow_idle):
            refuse_idle([x for stage in self.stages for x in stage._idle()], flagged)
            try:
                refuse_idle([x for stage in self.stages for x in stage._misfits()], configured)
            except IdleSettingError:
                if not flagged or _has_idle_setting(source, allow_import):
                    raise
        self.discovery = Discovery(self.rule, self._made, config.agent, config)
        self._validators = {
            name: Evaluator(
                self._made_validation[name],
                self.rule,
                self._agent.updated(merge(game_of(env).agent, config.evaluation_agent), "agent."),
                config.validation.scoring_on(game_of(env)),
            )
            for name, env in self._validation_envs.items()
        }

    def with_seed(self, seed: int, resumed: Path) -> "DiscoveryRun":
        """One of the discoveries that this one is the mean of."""
        source, overrides, allow_import = self._given
        kept = {key: x for key, x in overrides.items() if not key.startswith("averaging")}
        changes = {"seed": seed, "averaging": AveragingSettings(), "fork": self.config.fork}
        return DiscoveryRun(source, kept | changes, allow_import, resumed)

    @property
    def stages(self) -> list["DiscoveryRun"]:
        """From the first to this one."""
        return [*(self.earlier.stages if self.earlier else ()), self]

    @functools.cached_property
    def identities(self) -> dict[str, str]:
        """Of each part of each stage, by the name that a message calls it."""
        found = identities.of_environments("training", self.envs, self._made)
        found |= identities.of_environments(
            "validation", self._validation_envs, self._made_validation
        )
        found |= identities.of_learning(self.rule, self._inner, self._made, self._parent)
        found |= identities.of_outer_loop(self.config)
        earlier = self.earlier.identities if self.earlier else {}
        return found | {f"in earlier_stage, {name}": x for name, x in earlier.items()}

    def _idle(self) -> list[dict[str, str]]:
        """The settings that cannot act: for each environment, in training and in evaluation."""
        evolves = self.config.estimator == "evolution"
        outer = self.config.idle("", [("meta_gradient.*", evolves, "estimator is evolution")])
        return [
            outer | idle_settings(env, self.rule, agent, discovering=True)
            for env, agent in self._uses()
        ]

    def _misfits(self) -> list[dict[str, str]]:
        """Those of them that are a mistake even in a config that is made from another."""
        outer = self.config.idle("")
        return [
            outer | misfits(action_space_of(env), self.rule, agent) for env, agent in self._uses()
        ]

    def _uses(self) -> list[tuple[AnyEnvironment, AgentSettings]]:
        every = [*self._made.values(), *self._made_validation.values()]
        in_training = [(env, self._inner) for env in self._made.values()]
        return in_training + [(env, self._agent) for env in every]

    def initial_state(self, params: Tree = None) -> DiscoveryState:
        """`params` are the earlier stage's."""
        params = self._parent.params if params is None and self._parent else params
        return self.discovery.init(jax.random.key(self.config.seed), params)

    def profile(self) -> dict[str, Events]:
        """The second meta-step of a new population, since the first initialises every agent."""
        events = record(self.discovery.compile(), self.discovery.step(self.initial_state())[0])
        self.discovery.raise_if_failed()
        return {"meta-step": events}

    def is_finished(self, directory: Path, keep_results: bool = False) -> bool:
        """Whether `directory` holds this run to its end. Refuses one that holds another run."""
        taken = [name for name in workdir.DISCOVERY_FILES if (directory / name).exists()]
        if not taken:
            return False
        if workdir.CONFIG not in taken:
            raise InputError(f"{directory} already holds {', '.join(taken)}; {WAYS_OUT}")
        wanted = self.config.meta_steps
        checkpoint = latest_step(directory)
        has_results = checkpoint is not None or workdir.RULE in taken
        find_parts = functools.partial(self._parts, directory) if has_results else list
        check_same_run(directory, [self._stated(directory)], find_parts, self.code, keep_results)
        if checkpoint is not None and checkpoint > wanted:
            raise InputError(
                f"{directory} is already at meta-step {checkpoint}, past {wanted}; {WAYS_OUT}"
            )
        if workdir.RULE not in taken:
            return False
        saved = load_rule(directory / workdir.RULE, self.import_paths)
        finished = saved.provenance.get("meta_steps") == wanted and checkpoint in (None, wanted)
        if checkpoint is None and not finished:
            raise InputError(f"{directory} holds a rule, but no checkpoint to resume; {WAYS_OUT}")
        return finished

    def _stated(self, directory: Path) -> Stated:
        path = directory / workdir.CONFIG
        defaults = self.config.defaults() | {"rule": self.rule.settings.defaults()}
        return Stated(
            f"{directory} holds a run that",
            _in_full(merge(defaults, workdir.read_config(path))),
            _in_full(self.config.model_dump()),
            ignored={*_FREE_TO_CHANGE, *set.intersection(*map(set, self._idle()))},
            advice=f". Only meta_steps may change; {WAYS_OUT}, or resume with --config={path}",
        )

    def _parts(self, directory: Path) -> list[Part]:
        stored = read_identities(directory)
        return [Part(name, stored.get(name), x) for name, x in self.identities.items()]

    def scores(self, directory: Path) -> dict[str, float | None]:
        """The last meta-step's validation score on each environment."""
        return validation_scores(next(reversed(read_metrics(directory)), {}))

    def check_spares_init_rule(self, directory: Path) -> None:
        written = [(directory / name).resolve() for name in workdir.RUN_FILES]
        for key in ("init_rule", "fork"):
            source = (name := getattr(self.config, key)) and user_path(name).resolve()
            if source and any(map(source.is_relative_to, written)):
                raise InputError(
                    f"a run in {directory} would replace its own {key}; choose another --workdir"
                )

    def other_programs(self) -> list[Callable[[], None]]:
        """Each compiles some of those beside the meta-step: one validation's, or the start."""
        shapes = _param_shapes(self.rule)  # They may yet be refused as too large to allocate.
        params = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape), shapes)
        first = None if self._parent is None and self.earlier is None else params

        def for_validation(place: int) -> None:
            batches = plan(self._validation(params))
            next(batch for batch in batches if batch.lives[0].place == place).compile()

        validations = (functools.partial(for_validation, x) for x in range(len(self._validators)))
        return [*validations, functools.partial(self.discovery.compile_init, first)]

    def _validation(self, params: Tree) -> list[Runs]:
        settings = self.config.validation
        return [
            Runs(
                evaluator,
                [Algorithm(params, {})],
                range(settings.seeds),
                settings.steps_on(game_of(self._validation_envs[name])),
            )
            for name, evaluator in self._validators.items()
        ]

    def validate(
        self,
        params: Tree,
        step: int,
        on_progress: Callable[[int], object],
        checkpoints: LifetimeCheckpoints,
    ) -> Metrics:
        """Scores whole lifetimes of fresh agents. The seeds are the same at every step."""
        work = zip(self._validation(params), self._validators, strict=True)
        stored = [runs._replace(store=checkpoints.of(name)) for runs, name in work]
        by_place = dict(execute(stored, on_progress))
        metrics = {}
        for place, name in enumerate(self._validators):
            [results] = by_place[place]
            records = [as_record(name, result) for result in results]
            score = metrics[VALIDATION_SCORE + name] = mean_score(records)
            for family in results[0].family_scores:
                scores = [r.family_scores[family] for r in results if family in r.family_scores]
                metrics[f"validation_family_score/{name}/{family}"] = float(np.mean(scores))
            scale = (
                "" if records[0]["normalized_score"] is None else " (0 is random, 1 the reference)"
            )
            say(f"meta-step {step:>5}: fresh agents score {score:5.2f} on {name}{scale}")
        return metrics

    def stored(self, params: Tree, step: int) -> StoredRule:
        provenance: dict[str, Any] = {
            "meta_steps": step,
            "seed": self.config.seed,
            "training_envs": tuple(self.envs),
            "validation_envs": tuple(self._validation_envs),
            "tuning_envs": self._tuned_on,
        }
        if self.fork is not None:
            provenance["init_rule"] = self.fork.provenance
        elif self.earlier is not None:
            before = self.earlier.stored(None, self.earlier.config.meta_steps).provenance
            provenance["init_rule"] = {"name": workdir.EARLIER_STAGE, **before}
        elif self._parent is not None:
            provenance["init_rule"] = {"name": self.config.init_rule, **self._parent.provenance}
        stored = StoredRule(self.kind, self.rule, params, self._agent, provenance)
        return self._own.kept_in(stored) if self._own else stored


def _has_idle_setting(source: Config, allow_import: Trust) -> bool:
    """Without any flag. A flag may switch off a part of a config, whose settings are then idle."""
    try:
        DiscoveryRun(source, None, allow_import)
    except InputError as error:
        return isinstance(error, IdleSettingError)
    return False


def _in_full(config: dict[str, Any]) -> dict[str, Any]:
    """With one spelling for each suite file and rule file that it names."""

    def suites(names: Sequence[str]) -> list[str]:
        return [name if ".py:" in name else whole_name(name) for name in names]

    changes = {
        "envs": suites(config["envs"]),
        "validation": {"envs": suites(config["validation"]["envs"])},
        "fork": config["fork"] and str(user_path(config["fork"]).resolve()),
        "init_rule": config["init_rule"] and whole_name(config["init_rule"]),
    }
    return merge(config, changes)


def _param_shapes(rule: Rule) -> Tree:
    return jax.eval_shape(rule.init_params, jax.random.key(0))
