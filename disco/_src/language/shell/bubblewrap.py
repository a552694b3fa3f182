"""The command that starts bubblewrap, in each of its versions, and the cure where it cannot."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from disco._src.core.errors import InputError

_PATH = "/usr/local/bin:/usr/bin:/bin"
OUTER_PATH = f"{_PATH}:/usr/sbin:/sbin"
_NOBODY = 65534
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives")
_HARBOR_FOLDERS = ("tests", "solution", "logs")
_OLDEST, _HAS_ALL_FLAGS = (0, 5), (0, 8)
# What --size and --disable-userns do from 0.8 on. It needs capabilities, inside the sandbox's own
# user namespace only, and gives up all of them before any word of the model's is read.
_AS_IN_0_8 = """
for folder in . /tmp; do mount -n -o "remount,nosuid,nodev,size=$0" tmpfs "$folder" || exit; done
echo 0 >/proc/sys/user/max_user_namespaces || exit
exec setpriv --bounding-set=-all --inh-caps=-all --ambient-caps=-all --no-new-privs -- "$@"
"""
_CAPABILITIES = ("CAP_SYS_ADMIN", "CAP_SYS_RESOURCE", "CAP_SETPCAP")
_CONTAINER = "give a container as sandbox.backend, as docs/guides/language_model.md shows"
_ROOT = Path("/")  # Of the files that tell what system this is.
# A kernel setting, the value that stops bubblewrap, and what to do.
_CURES = (
    (
        "kernel/apparmor_restrict_unprivileged_userns",
        "1",
        "AppArmor keeps bubblewrap from making namespaces, as on Ubuntu 24.04. To allow it, run: "
        "echo 'abi <abi/4.0>, profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }' | "
        "sudo tee /etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap",
    ),
    (
        "kernel/unprivileged_userns_clone",
        "0",
        "run: sudo sysctl kernel.unprivileged_userns_clone=1",
    ),
    ("user/max_user_namespaces", "0", "run: sudo sysctl user.max_user_namespaces=15000"),
)


def command(memory: int, processes: int, disk: int, workdir: str | None) -> list[str]:
    """The words that go before a command. `memory` and `disk` are bytes."""
    if (program := shutil.which("bwrap")) is None:
        raise InputError(
            f"a model's commands run only in a sandbox, and bwrap is missing; {_install()}"
        )
    has_all_flags = _version(program) >= _HAS_ALL_FLAGS
    words: list[object] = []
    if os.geteuid() == 0:  # The limit on processes does not bind root.
        words += ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups"]
    words += [program, "--unshare-all", "--unshare-user", "--as-pid-1"]
    words += ["--die-with-parent", "--new-session", "--cap-drop", "ALL", "--hostname", "sandbox"]
    words += ["--clearenv", "--setenv", "PATH", _PATH, "--setenv", "LC_ALL", "C.UTF-8"]
    for path in filter(Path.exists, map(Path, _SYSTEM)):
        link = path.is_symlink()
        words += ["--symlink", path.readlink(), path] if link else ["--ro-bind", path, path]
    words += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"]
    for folder in (workdir or "/work", "/tmp"):
        words += ["--size", disk] * has_all_flags + ["--tmpfs", folder]
    for name in _HARBOR_FOLDERS if workdir else ():
        words += ["--symlink", f"/tmp/{name}", f"/{name}"]
    words += ["--remount-ro", "/", "--chdir", workdir or "/work"]
    if has_all_flags:
        words += ["--disable-userns"]
    else:
        words += [word for name in _CAPABILITIES for word in ("--cap-add", name)]
        words += ["--uid", 0, "--gid", 0, "sh", "-c", _AS_IN_0_8, disk]
    words += ["prlimit", f"--as={memory}", f"--nproc={processes}"]
    return list(map(str, [*words, f"--fsize={disk}", "--core=0", "--"]))


def _version(program: str) -> tuple[int, ...]:
    printed = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    version = tuple(map(int, re.findall(r"\d+", printed)[:2])) or _HAS_ALL_FLAGS
    if version < _OLDEST:
        raise InputError(f"{printed.strip()} is too old; install 0.5 or newer, or {_CONTAINER}")
    return version


def _install() -> str:
    if sys.platform != "linux":
        return f"it is only for Linux, so {_CONTAINER}"
    manager = "dnf" if (_ROOT / "etc/redhat-release").exists() else "apt"
    return f"run `sudo {manager} install bubblewrap`, or {_CONTAINER}"


def cure() -> str:
    """For a bubblewrap that is installed, and does not start."""
    if any((_ROOT / name).exists() for name in (".dockerenv", "run/.containerenv")):
        return (
            "a container must let bubblewrap make namespaces, so start it with --security-opt "
            "for each of seccomp=unconfined, apparmor=unconfined and systempaths=unconfined. "
            f"Or {_CONTAINER}"
        )
    for name, value, advice in _CURES:
        if (path := _ROOT / "proc/sys" / name).exists() and path.read_text().strip() == value:
            return advice
    return f"allow user namespaces, or {_CONTAINER}"
