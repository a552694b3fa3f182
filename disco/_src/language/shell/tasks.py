"""A task in a shell, and one episode of it as text."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import PurePosixPath
from typing import Annotated, Any, Self, TypeAlias

import pydantic

from disco._src.core.conversation import Call, Conversation, Message
from disco._src.language.shell import sandbox

COMMAND_MARK = "$"
# The mark before a space or a program's name. So $18, $HOME and $x^2$ are answers.
_COMMAND = re.compile(r"\$(?:[a-z][\w-]+)?(?:\s|\Z)")
_TOOL = "sh"
_SCHEMA = {
    "name": _TOOL,
    "description": "Runs a command in the task's directory.",
    "parameters": {
        "type": "object",
        "properties": {"command": {"type": "string"}},
        "required": ["command"],
    },
}

# From the task's own JSON, the answer if one was given, and the files that were left.
Reward: TypeAlias = Callable[[dict[str, Any], str | None, dict[str, str]], float]


def is_command(turn: str) -> bool:
    return bool(_COMMAND.match(turn))


def _relative(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or not path.parts or ".." in path.parts or "\0" in name:
        raise ValueError("should be a path inside the task's directory")
    if max(len(part.encode()) for part in path.parts) > 255:
        raise ValueError("should have no part of over 255 bytes")
    return str(path)


def _as_check(given: Any) -> Any:
    return {"command": given} if isinstance(given, str) else given


_Path = Annotated[str, pydantic.AfterValidator(_relative)]
_Text = Annotated[str, pydantic.AfterValidator(lambda x: x.encode().decode())]  # Whole characters.


class Check(pydantic.BaseModel, frozen=True, extra="forbid", coerce_numbers_to_str=True):
    """An episode pays 1 if all that is given here holds, and otherwise 0."""

    answer: str | None = None  # The model's last message, apart from spaces around it.
    files: dict[_Path, str | None] = {}  # Each one's text at the end, or None if it must be gone.
    command: str | None = None  # It ends with status 0, in the directory that was left.

    @pydantic.model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.answer is None and not self.files and not (self.command or "").strip():
            raise ValueError("should have an answer, files or a command")
        return self


class Task(pydantic.BaseModel, frozen=True, extra="allow"):
    prompt: Annotated[str, pydantic.StringConstraints(pattern=r"\S")]
    files: dict[_Path, _Text] = {}
    check: Annotated[Check | None, pydantic.BeforeValidator(_as_check)] = None
    family: str = "tasks"  # Batches take the families in turn, and each has a score of its own.
    solution: tuple[str, ...] = ()  # Turns to imitate, such as `$ ls` and then an answer.

    @pydantic.model_validator(mode="after")
    def _can_be_unpacked(self) -> Self:
        folders = {str(parent) for name in self.files for parent in PurePosixPath(name).parents}
        for name in folders & self.files.keys():
            raise ValueError(f"{name} is both a file and a folder")
        return self

    @property
    def start(self) -> str:
        """A digest of its files."""
        return hashlib.sha256(json.dumps(self.files, sort_keys=True).encode()).hexdigest()[:16]


class Session:
    """A turn such as `$ ls` is a command. Any other is the answer, and ends the episode."""

    def __init__(self, task: Task, shell: sandbox.Sandbox, system: str):
        self.task, self._shell, self._directory = task, shell, sandbox.pack(task.files)
        self.messages = [Message("system", system)] * bool(system) + [Message("user", task.prompt)]
        self.answer: str | None = None
        self.has_cut_reply = False

    @property
    def conversation(self) -> Conversation:
        return Conversation(tuple(self.messages), ({"type": "function", "function": _SCHEMA},))

    def take_turn(self, text: str, shorten: Callable[[str], str] = str) -> str | None:
        """The shell's reply, as `shorten` leaves it, or None after an answer."""
        if not is_command(text := text.strip()):
            self.answer = text
            self.messages.append(Message("assistant", text))
            return None
        command, call_id = text[1:].strip(), f"call_{len(self.messages):04d}"
        output, status, self._directory = self._shell.run(command, self._directory)
        shown = shorten(whole := output.rstrip("\n"))
        self.has_cut_reply |= shown != whole
        reply = shown or ("ok" if status == 0 else f"status {status}")
        call = Call(call_id, _TOOL, {"command": command})
        self.messages += (
            Message("assistant", calls=(call,)),
            Message("tool", reply, call_id=call_id),
        )
        return reply

    def cut_short(self, text: str) -> None:
        """Records a turn that never ended. It is neither run nor an answer."""
        self.messages.append(Message("assistant", text))

    def reward(self, own: Reward | None = None) -> float:
        files, check = sandbox.unpack(self._directory), self.task.check
        if own is not None:
            texts = {name: text for name, text in files.items() if text is not None}
            return own(self.task.model_dump(), self.answer, texts)
        assert check is not None
        if check.answer is not None and check.answer.strip() != self.answer:
            return 0.0
        for name, text in check.files.items():
            if name in files if text is None else files.get(name) != text:
                return 0.0
        if check.command is None:
            return 1.0
        return float(not self._shell.run(check.command, self._directory, self.answer or "").status)
