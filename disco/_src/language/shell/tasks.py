"""A task in a shell, and the shell as an environment."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any, Self

import pydantic

from disco._src.core.conversation import Call, Message
from disco._src.language.calls import SHELL_TOOL
from disco._src.language.shell import sandbox
from disco._src.language.tasks.base import Task, TextEnvironment, digest_of, tool_schema

_PARAMETERS = {
    "type": "object",
    "properties": {"command": {"type": "string"}},
    "required": ["command"],
}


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


class ShellTask(pydantic.BaseModel, frozen=True, extra="allow"):
    prompt: Annotated[str, pydantic.StringConstraints(pattern=r"\S")]
    files: dict[_Path, _Text] = {}
    check: Annotated[Check | None, pydantic.BeforeValidator(_as_check)] = None
    family: str = "tasks"
    solution: tuple[str, ...] = ()

    @pydantic.model_validator(mode="after")
    def _can_be_unpacked(self) -> Self:
        folders = {str(parent) for name in self.files for parent in PurePosixPath(name).parents}
        for name in folders & self.files.keys():
            raise ValueError(f"{name} is both a file and a folder")
        return self

    def as_task(self) -> Task:
        return Task(
            prompt=(Message("user", self.prompt),),
            columns=self.model_dump(),
            family=self.family,
            solution=self.solution,
            start=digest_of(self.files),
            answer=self.check.answer if self.check else None,
            shell=self,
        )


class Shell(TextEnvironment):
    """One tool, which runs a command among the episode's files."""

    tools = (tool_schema(SHELL_TOOL, "Runs a command in the task's directory.", _PARAMETERS),)

    def __init__(
        self,
        shell: sandbox.Sandbox,
        files: Mapping[str, str | sandbox.File],
        check: Check | None = None,
    ):
        self._shell = shell
        self._check = check
        self.directory = sandbox.pack(files)
        self.reward_name = "check" if check else None

    def call(self, call: Call) -> str:
        assert isinstance(call.arguments, dict)
        if not isinstance(command := call.arguments.get("command"), str):
            return "error: give the command as text"
        output, status, _ = self.run(command)
        return output.rstrip("\n") or ("ok" if status == 0 else f"status {status}")

    def run(self, command: str) -> sandbox.Outcome:
        outcome = self._shell.run(command, self.directory)
        self.directory = outcome.directory
        return outcome

    def texts(self) -> dict[str, str]:
        """Of the plain files that are there now."""
        return {name: x for name, x in sandbox.unpack(self.directory).items() if x is not None}

    def reward(self, answer: str | None) -> Any:
        files, check = sandbox.unpack(self.directory), self._check
        assert check is not None
        if check.answer is not None and check.answer.strip() != answer:
            return 0.0
        for name, text in check.files.items():
            if name in files if text is None else files.get(name) != text:
                return 0.0
        if check.command is None:
            return 1.0
        return float(not self._shell.run(check.command, self.directory, answer or "").status)
