"""A task, and the interface of the environment that an episode of it is played in."""

import abc
import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from disco._src.core.conversation import Call, Message, task_of
from disco._src.language.calls import Tools

Grade: TypeAlias = Callable[[str], float]  # From the model's last words to a reward.


@dataclasses.dataclass(frozen=True)
class Task:
    prompt: tuple[Message, ...]  # It may be empty, if the environment gives it.
    columns: Mapping[str, Any]  # For a user's rewards and environment.
    family: str = "tasks"  # Batches take the families in turn, and each has a score of its own.
    solution: tuple[str, ...] = ()  # Turns to imitate, such as `$ ls` and then an answer.
    start: str = ""  # A digest of what it opens in, beyond its prompt.
    answer: str | None = None  # A right one, if it is known.
    grade: Grade | None = None  # It pays, unless the environment does.
    shell: Any = None  # A ShellTask or a HarborTask, if it is played in the sandbox.
    is_chat: bool = False  # Whether its prompt was given as messages.

    @property
    def text(self) -> str:
        return task_of(self.prompt)


class Unscored(Exception):
    """A reward could not be computed, so its episode is left out."""


class TextEnvironment(abc.ABC):
    """The world of one episode: it is reset, its tools are called, and it pays."""

    tools: Tools = ()  # Known once it is reset.
    reward_name: str | None = None  # What its reward is logged as. None if it has none.
    is_over = False  # Whether it has ended the episode itself.
    is_thread_safe = True  # Whether several may be used at once.

    def reset(self) -> str:
        """Text that is added to the prompt."""
        return ""

    @abc.abstractmethod
    def call(self, call: Call) -> str:
        """The reply of one of its tools, whose arguments are a dictionary."""

    def reward(self, answer: str | None) -> Any:
        """`answer` is the model's last message, or None if it gave none."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027 (optional)
        """Frees what `reset` took, even if that failed."""


class NoTools(TextEnvironment):
    def call(self, call: Call) -> str:
        raise NotImplementedError


def tool_schema(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]
