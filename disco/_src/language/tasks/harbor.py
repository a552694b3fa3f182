"""Harbor's task folders, as far as the sandbox can run them.

The sandbox builds no image. It has this machine's programs, and the files that a Dockerfile copies.
"""

import dataclasses
import json
import re
import shlex
import tomllib
import uuid
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from disco._src.core.conversation import Message
from disco._src.core.errors import InputError
from disco._src.language.pretrained.folder import reading
from disco._src.language.shell import sandbox
from disco._src.language.shell.sandbox import File, Sandbox
from disco._src.language.shell.tasks import Shell
from disco._src.language.tasks.base import Task, Unscored, digest_of
from disco._src.storage import files

CONFIG = "task.toml"
_MAX_BYTES = 2**26
_PLAIN_IMAGES = ("ubuntu", "debian", "alpine", "busybox", "bash", "python")
_WORKDIR = re.compile(r"/(?!(?:usr|s?bin|lib\w*|etc|proc|dev|tmp|tests|logs|solution)(?:/|$)).+")
_FETCHES = re.compile(
    r"^[^#\n]*?\b(apt(?:-get)? |apk add|pip3? install|uvx? |curl |wget |npm )", re.M
)
# By table and key of task.toml, what a task that sets it needs.
_NEEDS = {
    ("", "steps"): "several steps",
    ("environment", "docker_image"): "a prebuilt image",
    ("environment", "gpus"): "a GPU",
    ("environment", "tpu"): "a TPU",
    ("environment", "mcp_servers"): "MCP servers",
    ("environment", "healthcheck"): "a running service",
    ("environment", "skills_dir"): "skills",
    ("environment", "allowed_hosts"): "the network",
    ("agent", "allowed_hosts"): "the network",
    ("verifier", "allowed_hosts"): "the network",
    ("verifier", "environment"): "a container for its tests",
    ("verifier", "collect"): "other services",
}
_NEEDED_FILES = {
    "environment/docker-compose.yaml": "Docker Compose",
    "tests/Dockerfile": "a container for its tests",
    "trajectory.json": "an earlier conversation",
}


@dataclasses.dataclass(frozen=True)
class HarborTask:
    folder: Path
    workdir: str
    variables: dict[str, str]
    files: dict[str, File]  # By path from `workdir`.
    tests: dict[str, File]
    solution: dict[str, File]


def read_folders(top: Path) -> list[Task]:
    """One task's folder, or a folder of such."""
    folders = (
        [top] if (top / CONFIG).exists() else sorted(x.parent for x in top.glob(f"*/{CONFIG}"))
    )
    if not folders:
        raise InputError(f"{top} holds no Harbor task; name a .jsonl or .parquet file in it")
    return list(map(_read_folder, folders))


def _refuse(folder: Path, need: str) -> NoReturn:
    raise InputError(
        f"the Harbor task {folder} needs {need}, which the sandbox lacks; leave it out, or run it "
        "with Harbor itself"
    )


def _read_folder(folder: Path) -> Task:
    with reading(folder / CONFIG):
        config = tomllib.loads(files.read_text(folder / CONFIG))
        tables = {"": config} | {x: dict(config.get(x, {})) for x, _ in _NEEDS if x}
    for (table, key), need in _NEEDS.items():
        if tables[table].get(key):
            _refuse(folder, need)
    for name, need in _NEEDED_FILES.items():
        if (folder / name).exists():
            _refuse(folder, need)
    if tables["verifier"].get("environment_mode") == "separate":
        _refuse(folder, "a container for its tests")
    if tables["environment"].get("os", "linux") != "linux":
        _refuse(folder, "Windows")
    for name in ("instruction.md", "environment/Dockerfile", "tests/test.sh"):
        if not (folder / name).is_file():
            raise InputError(f"the Harbor task {folder} has no {name}")
    for name in ("tests/test.sh", "solution/solve.sh"):
        if (folder / name).is_file() and b"\r\n" in (folder / name).read_bytes():
            raise InputError(f"{folder / name} has Windows line ends; save it with LF")
    if fetch := _FETCHES.search(files.read_text(folder / "tests/test.sh")):
        _refuse(folder, f"the network, for `{fetch[1].strip()}` in tests/test.sh")

    workdir, variables, copied = _read_dockerfile(folder)
    workdir = str(PurePosixPath(tables["environment"].get("workdir", workdir)))
    if not _WORKDIR.fullmatch(workdir) or ".." in workdir:
        _refuse(folder, f"to work in {workdir}, and not in a WORKDIR such as /app")
    for path in (x for x in copied if not x.is_relative_to(workdir) or ".." in x.parts):
        _refuse(folder, f"the file {path}, outside {workdir}")
    if tables["verifier"].get("env"):
        _refuse(folder, "variables for its tests")
    variables |= tables["environment"].get("env", {})
    for name, value in variables.items():
        if "$" in str(value) or not name.isidentifier():
            _refuse(folder, f"the variable {name} from outside")
    inside = {str(path.relative_to(workdir)): file for path, file in copied.items()}
    tests, solution = (dict(_tree(folder / x, folder)) for x in ("tests", "solution"))
    task = HarborTask(folder, workdir, variables, inside, tests, solution)

    instruction = files.read_text(folder / "instruction.md").replace("\r\n", "\n").strip()
    columns = {"prompt": instruction, "metadata": config.get("metadata", {})}
    columns["tests"] = digest_of([workdir, variables, tests])  # So that a resumed run sees an edit.
    return Task((Message("user", instruction),), columns, start=digest_of(inside), shell=task)


def _read_dockerfile(folder: Path) -> tuple[str, dict[str, Any], dict[PurePosixPath, File]]:
    """Its last WORKDIR, its variables, and the files that it copies."""
    text = files.read_text(folder / "environment/Dockerfile").replace("\r\n", "\n")
    workdir = PurePosixPath("/")
    variables: dict[str, Any] = {}
    copied: dict[PurePosixPath, File] = {}
    for line in re.sub(r"(?m)^\s*#.*\n?", "", text).replace("\\\n", " ").splitlines():
        if not line.strip():
            continue
        with reading(folder / "environment/Dockerfile"):
            command, *words = shlex.split(line) if line.strip()[:4].upper() != "RUN " else ["RUN"]
        is_plain = bool(words) and not re.search(r"[$*?\[<]|\s--", line)
        match command.upper():
            case "LABEL" | "CMD" | "EXPOSE":
                pass
            case "FROM" if is_plain and words[0].partition(":")[0] in _PLAIN_IMAGES:
                pass
            case "WORKDIR" if is_plain:
                workdir /= words[0]
            case "ENV" if is_plain and all("=" in word for word in words):
                variables |= (word.partition("=")[::2] for word in words)
            case "COPY" if is_plain and len(words) > 1:
                copied |= _copies(folder, words[:-1], words[-1], workdir)
            case _:
                _refuse(folder, f"an image built with `{line.strip():.60}`")
    return str(workdir), variables, copied


def _copies(
    folder: Path, sources: list[str], target: str, workdir: PurePosixPath
) -> Iterator[tuple[PurePosixPath, File]]:
    context, place = folder / "environment", workdir / target
    for source in sources:
        path = context / source.lstrip("/")
        if not path.exists():
            raise InputError(f"the Dockerfile of {folder} copies {source}, which is absent")
        if path.is_dir():
            yield from ((place / name, file) for name, file in _tree(path, context))
        else:
            is_folder = target.endswith("/") or place == workdir or len(sources) > 1
            yield place / path.name if is_folder else place, _file(path, context)


def _tree(top: Path, within: Path) -> Iterator[tuple[str, File]]:
    for path in sorted(top.rglob("*")):
        if path.is_symlink() or not path.is_dir():
            yield path.relative_to(top).as_posix(), _file(path, within)


def _file(path: Path, within: Path) -> File:
    """A task from elsewhere must not bring the user's own files into a model's reach."""
    if not (path.resolve().is_relative_to(within.resolve()) and path.is_file()):
        raise InputError(f"{path} is no plain file inside {within}")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {_MAX_BYTES >> 20} MiB")
    return File(path.read_bytes(), is_program=bool(path.stat().st_mode & 0o100))


class Harbor(Shell):
    """The tests arrive only after the episode, and write to a /logs that is new."""

    def __init__(self, shell: Sandbox, task: HarborTask):
        super().__init__(shell, task.files)
        self._task = task
        self.reward_name = "tests"

    def run(self, command: str) -> sandbox.Outcome:
        exports = (f"export {k}={shlex.quote(str(x))}\n" for k, x in self._task.variables.items())
        return super().run(f"{''.join(exports)}exec bash -c -- {shlex.quote(command)}")

    def solve(self) -> str:
        """Runs the task's own solution, and gives its output."""
        return self._run_from(self._task.solution, "solution", "bash /solution/solve.sh").output

    def reward(self, answer: str | None) -> Any:
        test = "mkdir -p /tmp/logs/verifier; bash /tests/test.sh >/tmp/out 2>&1"
        show = "cat /logs/verifier/reward.json 2>/dev/null || cat /logs/verifier/reward.txt"
        output, status, _ = self._run_from(
            self._task.tests, "tests", f"{test}; {show} 2>/dev/null || ! tail -n 3 /tmp/out"
        )
        if status:
            raise Unscored(f"{self._task.folder} wrote no reward: {output.strip()!r:.200}")
        try:
            given = json.loads(output)
            if isinstance(given, dict) and len(given) == 1:
                [given] = given.values()
            return given if isinstance(given, dict) else float(given)
        except (ValueError, TypeError, RecursionError, OverflowError):
            raise Unscored(f"{self._task.folder} wrote the reward {output!r:.60}") from None

    def _run_from(self, added: dict[str, File], name: str, script: str) -> sandbox.Outcome:
        """With those files in /`name`. They travel under a name that the model cannot have used."""
        hidden = uuid.uuid4().hex
        self.directory = sandbox.pack(
            {f"{hidden}/{k}": x for k, x in added.items()}, self.directory
        )
        return self.run(f"mv {hidden} /tmp/{name} && {{ {script}; }}")
