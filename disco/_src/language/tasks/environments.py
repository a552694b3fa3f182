"""Makes the environment of each episode."""

import functools
from collections.abc import Callable

from disco._src.core.errors import InputError
from disco._src.core.fingerprint import fingerprint
from disco._src.core.imports import import_object
from disco._src.language.shell.sandbox import Sandbox, SandboxSettings, disk_bytes
from disco._src.language.shell.tasks import Shell, ShellTask
from disco._src.language.tasks.base import NoTools, Task, TextEnvironment, digest_of
from disco._src.language.tasks.harbor import Harbor, HarborTask
from disco._src.language.tasks.openenv import OpenEnv, Server, is_address
from disco._src.language.tasks.own_class import OwnClass

SHELL = "shell"


class Environments:
    def __init__(self, name: str | None, sandbox: SandboxSettings, has_own_reward: bool):
        """`name` is a class's import path, or a server's address. Otherwise the task decides."""
        self._sandbox_at = functools.cache(functools.partial(Sandbox, sandbox))
        self._settings = sandbox
        self._has_own_reward = has_own_reward
        self._own: Callable[[Task], TextEnvironment] | None = None
        self.digest: str | None = None  # Of the class's code, or the server's tools.
        if name and is_address(name):
            server = Server(name)
            self._own = functools.partial(OpenEnv, server)
            self.digest = digest_of(server.tools)
        elif name and name != SHELL:
            factory = import_object(name)
            self._own = functools.partial(OwnClass, factory, name)
            self.digest = fingerprint(factory)

    def __call__(self, task: Task) -> TextEnvironment:
        """It takes nothing that must be freed until it is reset."""
        match task.shell:
            case ShellTask(files=files, check=check):
                return Shell(self._sandbox_at(), files, None if self._has_own_reward else check)
            case HarborTask(workdir=workdir):
                return Harbor(self._sandbox_at(workdir), task.shell)
        return self._own(task) if self._own else NoTools()

    def check_holds(self, task: Task) -> None:
        if task.shell and disk_bytes(task.shell.files) > (disk := self._settings.disk_mb) << 20:
            raise InputError(f"the task {task.text[:40]!r} needs a sandbox.disk_mb over {disk}")
