"""The config of a language model's training."""

import re
from typing import Annotated, Any, Literal, Self

import pydantic

from disco._src.core.imports import ImportPath, is_import_path
from disco._src.core.paths import user_path
from disco._src.core.settings import (
    ONE_OR_MORE,
    Count,
    Fraction,
    Idle,
    NonNegative,
    Positive,
    Settings,
    Size,
)
from disco._src.language.model import ModelSettings
from disco._src.language.sampling import EpisodeSettings
from disco._src.language.shell.sandbox import SandboxSettings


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


class TaskSettings(Settings):
    train: str = "shell/train"
    """A split of the generated tasks, one family as in shell/train/copy_file, or a .jsonl file."""
    test: str = "shell/test"
    """The held-out tasks, named likewise. None may be trained on. Tune on shell/validation."""
    test_size: Size = 32
    """Generated tasks of each family that a score is the mean of. A file's are all played."""
    reward: Annotated[
        tuple[ImportPath, ...], ONE_OR_MORE, pydantic.BeforeValidator(_as_several)
    ] = ()
    """In place of the tasks' checks, as in my_file.py:reward: a function of the task, the answer
    and the files that were left. Several, parted by commas, are summed."""


class WarmupSettings(Settings):
    steps: Count = 60
    """Updates before RL."""
    method: Literal["imitation", "awr", "distillation"] = "imitation"
    """awr weighs tokens by their advantage, and distillation matches probabilities."""
    data: Annotated[tuple[str, ...], ONE_OR_MORE, pydantic.BeforeValidator(_as_paths)] = ()
    """Folders of traces, or files of chats, parted by commas. Without any, the training tasks'
    solutions are run."""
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
    max_tokens: Size = 1024
    """A longer episode is refused. Memory grows with the square of this."""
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
    """Or a rule file, from a discovery or a tuning. Its agent's settings are not used."""
    steps: Count = 60
    """Batches that RL plays and learns from."""
    num_groups: Size = 8
    """Tasks in a batch. The families take turns."""
    group_size: Annotated[Size, pydantic.Field(ge=2)] = 8
    """Episodes of each task."""
    epochs: Size = 1
    """Passes over a batch."""
    minibatches: Size = 1
    """Parts of a pass, each of whole groups and with one step of Adam. More take less memory."""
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
