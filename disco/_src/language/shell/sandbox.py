"""Runs a model's commands under bubblewrap.

An episode's directory is a tar archive in this process's memory. Each command gets a new sandbox,
where the archive is unpacked before it and packed again after it. So nothing outlives a command,
and no path that a model made is ever opened on the host.
"""

import contextlib
import io
import itertools
import mmap
import os
import selectors
import signal
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import NamedTuple

from disco._src.core.errors import InputError
from disco._src.core.imports import ImportPath, blaming, import_object
from disco._src.core.settings import Positive, Settings, Size
from disco._src.language.shell import bubblewrap

# The archive comes in on standard input, and goes out on standard error. Only the first process
# of a namespace may kill all others: anywhere else that would end the user's own programs.
_WRAPPER = """
errors=$(tar -xpf - 2>&1) || { echo "$errors"; exit 125; }
exec </dev/null
ANSWER=$2 sh -c -- "$1" 2>&1
status=$?
[ $$ = 1 ] && kill -9 -1 2>/dev/null
tar --format=posix -cf - . >&2 2>/dev/null
exit $status
"""
_MAX_ARGUMENT_BYTES = 2**16  # Linux takes twice that.


class SandboxSettings(Settings):
    backend: ImportPath | None = None
    """In place of bubblewrap, as in my_file.py:container: a function from these settings to the
    words that go before `sh -c SCRIPT`. It must give an empty directory, sh and tar, isolate the
    command, enforce the last three caps, and end by itself. It inherits your environment."""
    seconds: Positive = 5.0
    """A command that takes longer is killed, and its changes are lost."""
    output_kb: Size = 64
    """So is one that prints more."""
    memory_mb: Size = 256
    """The address space of each of a command's processes."""
    processes: Size = 32
    """Processes and threads that a command may have at once."""
    disk_mb: Size = 4
    """The size of its directory, and of its /tmp."""


class Outcome(NamedTuple):
    output: str  # Standard output and error together, and a last line if a cap ended it.
    status: int
    directory: bytes  # A tar archive.


class File(NamedTuple):
    content: bytes
    is_program: bool = False


def _as_file(given: str | File) -> File:
    return File(given.encode()) if isinstance(given, str) else given


def pack(files: Mapping[str, str | File], beside: bytes | None = None) -> bytes:
    """A directory that holds these files, by relative path, and all of the directory `beside`."""
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, given in files.items():
            file = _as_file(given)
            entry = tarfile.TarInfo(name)
            entry.size = len(file.content)
            entry.mode = 0o755 if file.is_program else 0o644
            archive.addfile(entry, io.BytesIO(file.content))
        entries = content.getvalue()  # Without the mark that ends an archive.
    return content.getvalue() if beside is None else entries + beside


def disk_bytes(files: Mapping[str, str | File]) -> int:
    """What they take in the sandbox, where each fills whole pages."""
    sizes = (len(_as_file(file).content) for file in files.values())
    return sum(-(-size // mmap.PAGESIZE) * mmap.PAGESIZE for size in sizes)


def unpack(directory: bytes) -> dict[str, str | None]:
    """By relative path, each plain file's text, and None for a folder, a link or the like."""
    files: dict[str, str | None] = {}
    with tarfile.open(fileobj=io.BytesIO(directory), mode="r:") as archive:
        # Bounded, as a forged header can send tarfile round in a circle.
        for entry in itertools.islice(archive, len(directory) // tarfile.BLOCKSIZE):
            name = entry.name.removeprefix("./")
            files |= dict.fromkeys([name, *map(str, PurePosixPath(name).parents)])
            if entry.isreg() and not entry.issparse():
                data = directory[entry.offset_data : entry.offset_data + entry.size]
                files[name] = data.decode(errors="replace")
            elif entry.islnk():
                files[name] = files.get(entry.linkname[2:])
    files.pop(".", None)
    return files


class Sandbox:
    """Making one proves that it starts. Threads may share it."""

    def __init__(self, settings: SandboxSettings, workdir: str | None = None):
        """With a `workdir`, the directory lies there, and Harbor's other folders lead into /tmp."""
        self.settings = settings
        self._environment: dict[str, str] | None = {"PATH": bubblewrap.OUTER_PATH}
        if settings.backend is None:
            caps = settings.memory_mb << 20, settings.processes, settings.disk_mb << 20
            self._prefix = bubblewrap.command(*caps, workdir)
        elif workdir:
            raise InputError("Harbor's tasks run only under bubblewrap; leave out sandbox.backend")
        else:
            backend, self._environment = import_object(settings.backend), None
            with blaming(f"the sandbox {settings.backend}"):
                self._prefix = backend(settings)
            if not (isinstance(self._prefix, list) and self._prefix):
                raise InputError(f"the sandbox {settings.backend} must give a list of words")
        self._check_starts()

    def _check_starts(self) -> None:
        output, after, _, cap = self._execute("cat a", pack({"a": "ready"}), "")
        if output != b"ready" or not _is_archive(after):
            reason = cap or (output + after).partition(b"\0")[0].decode(errors="replace").strip()
            advice = "" if self.settings.backend else f"; {bubblewrap.cure()}"
            raise InputError(f"the sandbox cannot start ({reason:.300}){advice}")

    def run(self, command: str, directory: bytes, answer: str = "") -> Outcome:
        """Runs `command` in a copy of `directory`, with `answer` as $ANSWER."""
        output, after, status, cap = self._execute(command, directory, answer)
        if not cap and not _is_archive(after):
            self._check_starts()  # Or a run would go on, and score 0 from here on.
            cap = "the directory could not be kept"
        text = output.decode(errors="replace")
        if cap:
            return Outcome(f"{text}\n[stopped: {cap}]".lstrip("\n"), 137, directory)
        return Outcome(text, status, after)

    def _execute(
        self, command: str, directory: bytes, answer: str
    ) -> tuple[bytes, bytes, int, str]:
        """The output, the archive, the exit status, and the cap that was hit if any."""
        words = [x.replace("\0", "").encode(errors="replace") for x in (command, answer)]
        if max(map(len, words)) > _MAX_ARGUMENT_BYTES:
            return b"", b"", 137, "the command is too long"
        with tempfile.TemporaryFile() as file:
            file.write(directory)
            file.seek(0)
            process = subprocess.Popen(
                [*self._prefix, "sh", "-c", _WRAPPER, "sh", *words],
                stdin=file,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=self._environment,
                start_new_session=True,  # Ctrl-C is for the run, which stops between steps.
            )
        with process:
            try:
                output, after, cap = self._read(process)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return output, after, process.returncode, cap

    def _read(self, process: subprocess.Popen[bytes]) -> tuple[bytes, bytes, str]:
        settings, output, archive = self.settings, bytearray(), bytearray()
        most_output, deadline = settings.output_kb << 10, time.monotonic() + settings.seconds
        late, cap = f"it took over {settings.seconds:g} seconds", ""
        with selectors.DefaultSelector() as pipes:
            for pipe, content in ((process.stdout, output), (process.stderr, archive)):
                assert pipe is not None
                pipes.register(pipe, selectors.EVENT_READ, content)
            while pipes.get_map() and not cap:
                for key, _ in pipes.select(deadline - time.monotonic()):
                    key.data.extend(chunk := os.read(key.fd, 2**16))
                    if not chunk:
                        pipes.unregister(key.fileobj)
                if len(output) > most_output:
                    cap = f"it printed over {settings.output_kb} kB"
                elif len(archive) > 2 * settings.disk_mb << 20:  # Holes and names take no room.
                    cap = f"its files are over {settings.disk_mb} MB"
                elif time.monotonic() >= deadline:
                    cap = late
        try:
            process.wait(0 if cap else deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            cap = cap or late
        return bytes(output[:most_output]), bytes(archive), cap


def _is_archive(content: bytes) -> bool:
    try:
        unpack(content)
    except (tarfile.TarError, ValueError, OverflowError, RecursionError):
        return False
    return True
