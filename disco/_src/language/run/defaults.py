"""Reads a run's tasks, and gives the keys that the user has not set the defaults that suit them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from disco._src.core.errors import InputError
from disco._src.core.imports import import_object
from disco._src.core.paths import user_path
from disco._src.core.settings import merge
from disco._src.language.run.config import LanguageConfig
from disco._src.language.tasks import sources
from disco._src.language.tasks.environments import SHELL
from disco._src.language.tasks.rewards import Rewards
from disco._src.language.tasks.sources import TaskSource
from disco._src.language.tasks.task_file import Uses


class Configured(NamedTuple):
    config: LanguageConfig
    rewards: Rewards
    train: TaskSource
    test: TaskSource


def configured(given: Mapping[str, Any]) -> Configured:
    config = LanguageConfig.from_dict(merge(LanguageConfig.defaults(), given))
    tasks, chosen = config.tasks, given.get("tasks", {})
    rewards = Rewards([(name, import_object(name)) for name in tasks.reward], tasks.reward_weights)
    is_own = tasks.environment not in (None, SHELL)
    reads_files = any(function.reads_files for function in rewards.functions)
    uses = Uses(
        tasks.environment == SHELL or (reads_files and not is_own), bool(tasks.reward), is_own
    )

    train_name = f"{sources.SEEDS}/train" if is_own and "train" not in chosen else tasks.train
    train = TaskSource(train_name, uses, "train")
    test_name = tasks.test if "test" in chosen else sources.held_out_from(train_name)
    if test_name is None and not train.example.shell:
        raise InputError(f"{train.name} needs held-out tasks; write --config.tasks.test=FILE")
    test = TaskSource(test_name or tasks.test, uses, "test")
    for source in (train, test):
        _check_fits(source, train, tasks.environment)

    changes: dict[str, Any] = {"tasks": {"train": train_name, "test": test_name or tasks.test}}
    has_teacher = config.warmup.data or any(task.solution for task in train.all(1))
    if not has_teacher and "steps" not in given.get("warmup", {}):
        changes["warmup"] = {"steps": 0}
    return Configured(config.updated(changes), rewards, train, test)


def _check_fits(source: TaskSource, train: TaskSource, environment: str | None) -> None:
    in_shell = bool(source.example.shell)
    if environment is None and source.generator == sources.SEEDS:
        raise InputError(f"{source.name} has only seeds, so it needs a tasks.environment")
    if environment and in_shell != (environment == SHELL):
        raise InputError(f"the tasks {source.name} cannot be played in {environment}")
    if in_shell != bool(train.example.shell):
        raise InputError(
            f"only one of {train.name} and {source.name} has a shell; give tasks.test tasks of "
            "the same kind as tasks.train"
        )


def default_config(overrides: Mapping[str, str]) -> str | None:
    """The command's. The bundled shell suits only the generated shell tasks."""
    train = overrides.get("tasks.train", "shell/train")
    is_ours = sources.generator_of(train) == sources.SHELL and "tasks.environment" not in overrides
    return "shell" if is_ours else None


def with_rule(overrides: Mapping[str, str], rule: str | None) -> dict[str, str]:
    """`--rule` stands for one of two keys."""
    if rule is None:
        return dict(overrides)
    if overrides.keys() & {"init_rule", "rule.kind"}:
        raise InputError("give only one of --rule, --config.rule.kind and --config.init_rule")
    return {**overrides, "init_rule" if user_path(rule).is_file() else "rule.kind": rule}
