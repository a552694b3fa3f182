"""The config of a language model's training."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic

from disco._src.core.imports import ImportPath, is_import_path, name_of
from disco._src.core.paths import user_path
from disco._src.core.settings import (
    ONE_OR_MORE,
    Count,
    Fraction,
    Idle,
    NonNegative,
    Positive,
    Real,
    Settings,
    Size,
)
from disco._src.language.model import ModelSettings
from disco._src.language.sampling import EpisodeSettings
from disco._src.language.shell.sandbox import SandboxSettings
from disco._src.language.tasks.environments import SHELL
from disco._src.language.tasks.openenv import is_address


def _as_several(given: Any) -> Any:
    """None, one function, or several that are listed or parted by commas."""
    if isinstance(given, str) and all(map(is_import_path, parts := re.split(r"\s*,", given))):
        return parts
    return () if given is None else given


def _as_paths(given: Any) -> Any:
    """Commas part several, unless they are in the name of one that exists."""
    if isinstance(given, str) and not user_path(given).exists():
        return [part.strip() for part in given.split(",") if part.strip()]
    return given


def _as_environment(given: Any) -> Any:
    if callable(given):
        return name_of(given)
    if isinstance(given, str) and not (
        given == SHELL or is_address(given) or is_import_path(given)
    ):
        raise ValueError("should be a class as in my_file.py:Name, an http:// address, or shell")
    return given


class TaskSettings(Settings):
    train: str = "shell/train"
    """A .jsonl or .parquet file, a folder of Harbor's tasks, a generator as in
    reasoning_gym/chain_sum:max_terms=3, shell/train, or a family as in shell/train/copy_file. With
    an environment, the default is seeds/train, whose tasks are only a seed."""
    test: str = "shell/test"
    """The held-out tasks, named likewise. None may be trained on. For a generator, the default is
    its test split. Tune on its validation split, as in reasoning_gym/validation/chain_sum. The
    shell's splits share no prompt template, file name or file content."""
    test_size: Size = 32
    """Generated tasks of each family that a score is the mean of. A file's are all played."""
    environment: Annotated[str | None, pydantic.BeforeValidator(_as_environment)] = None
    """What gives the model its tools: a class as in my_file.py:Name, the address of an OpenEnv
    server, or shell. With None, only shell tasks and Harbor's have tools."""
    reward: Annotated[
        tuple[ImportPath, ...], ONE_OR_MORE, pydantic.BeforeValidator(_as_several)
    ] = ()
    """Reward functions as in my_file.py:reward, parted by commas. They replace a file's answers
    and checks, and are added to any other reward."""
    reward_weights: Annotated[tuple[Real, ...], ONE_OR_MORE] = ()
    """One for each of those. Without any, each is 1."""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError(
                f"{len(self.reward_weights)} reward_weights do not fit {len(self.reward)} rewards"
            )
        return self


class WarmupSettings(Settings):
    steps: Count = 60
    """Updates before RL. The default is 0 unless there is `data`, or the tasks have solutions."""
    method: Literal["imitation", "awr", "distillation"] = "imitation"
    """awr weighs tokens by their advantage, and distillation matches probabilities."""
    data: Annotated[tuple[str, ...], ONE_OR_MORE, pydantic.BeforeValidator(_as_paths)] = ()
    """Folders of traces, or files of chats, parted by commas. Without any, the training tasks'
    solutions are run. Rejected answers and the episodes of any run's test are left out. A chat that
    asks a test task is refused, as are media, chat_template_kwargs and weights besides 0 and 1."""
    rewarded_only: bool = False
    """Take only episodes with a return above 0."""
    teacher_accuracy: Fraction = 1.0
    """How often a generated task's solution is its own. Otherwise it is drawn from those of the
    families that name the same things, so at 0 it shows the commands, and not which one to use."""
    teacher: str | None = None
    """For distillation: a model or an adapter's folder, with the same vocabulary. Without one, the
    probabilities that are stored in the traces are used."""
    batch_size: Size = 16
    """Episodes in an update."""
    max_tokens: Size = 8192
    """A longer episode is refused."""
    learning_rate: NonNegative = 3e-3
    """At the start. It falls to 0 along a line."""

    def _idle(self) -> Idle:
        return [
            ("teacher", self.method != "distillation", "warmup.method is not distillation"),
            ("rewarded_only", not self.data, "warmup.data is not set"),
            ("teacher_accuracy", bool(self.data), "warmup.data is set"),
            ("data teacher", not self.steps, "warmup.steps is 0"),
        ]


class LanguageConfig(Settings):
    seed: Count = 0
    """Decides the adapter's start, the training tasks and the samples. Not the test's tasks."""
    model: ModelSettings = ModelSettings()
    tasks: TaskSettings = TaskSettings()
    episodes: EpisodeSettings = EpisodeSettings()
    sandbox: SandboxSettings = SandboxSettings()
    warmup: WarmupSettings = WarmupSettings()
    rule: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    """`kind`, which is grpo unless it is set, and that rule's hyperparameters."""
    init_rule: str | None = None
    """Or a rule file, from a discovery or a tuning. Its agent's settings are not used. If a bundled
    config would replace one of its tuned settings, you must choose with a flag."""
    steps: Count = 60
    """Batches that RL plays and learns from. A finished run can be given more, and its learning
    rate then follows the longer schedule."""
    num_groups: Size = 8
    """Tasks in a batch. The families take turns."""
    group_size: Annotated[Size, pydantic.Field(ge=2)] = 8
    """Episodes of each task."""
    sample_deviation: bool = True
    """Advantages divide by a group's sample deviation plus 1e-4, as in TRL. Otherwise they divide
    by its population deviation, as in `evaluate`."""
    epochs: Size = 1
    """Passes over a batch. A clip acts only with several of these, or several minibatches."""
    minibatches: Size = 1
    """Parts of a pass, each of whole groups and with one step of Adam."""
    learning_rate: NonNegative = 5e-4
    """RL's, at the start."""
    final_rate_share: Fraction = 1.0
    """It falls along a line to this fraction of itself."""
    rate_warmup_steps: Count = 0
    """It first rises from 0 over so many steps, since Adam's first ones are its largest."""
    max_gradient_norm: Positive | None = 1.0
    """A longer gradient is scaled down to this length, in the warm-up too."""

    @pydantic.model_validator(mode="after")
    def _check(self) -> Self:
        if self.num_groups % self.minibatches:
            raise ValueError(
                f"{self.minibatches} minibatches do not divide {self.num_groups} groups"
            )
        if self.model.adapter and not self.model.lora_rank:
            raise ValueError("model.adapter needs a model.lora_rank above 0")
        return self
