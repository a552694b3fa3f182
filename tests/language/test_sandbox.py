"""The sandbox, tried on files and a server of the tests' own. Each is harmless if its cap fails."""

import os
import shlex
import shutil
import socket
import tempfile
import time
import uuid
from pathlib import Path

import documented
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import needs_sandbox

from disco import InputError
from disco._src.language.shell import bubblewrap
from disco._src.language.shell.sandbox import Sandbox, SandboxSettings, pack, unpack

pytestmark = needs_sandbox
START = pack({"a.txt": "one\n"})


@pytest.fixture(scope="module", autouse=True, params=["as installed", "as before 0.8"])
def version(request):
    """The flags of an old bubblewrap, such as Ubuntu 22.04's, also work on a new one."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "as before 0.8":
            patch.setattr(bubblewrap, "_version", lambda _: (0, 6))
        yield


@pytest.fixture(scope="module")
def shell(version):
    return Sandbox(SandboxSettings())


@pytest.fixture
def open_folder():
    """One that any user may read and write, so that only the sandbox keeps a command out."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o777)
        yield Path(folder)


def marked_sleep():
    """A number of seconds that no other process has among its arguments."""
    return f"20.{uuid.uuid4().int % 10**9}"


def is_left_running(mark):
    for _ in range(40):  # The kernel ends a namespace's processes a moment after its first.
        if not any(mark in (x.info["cmdline"] or ()) for x in psutil.process_iter(["cmdline"])):
            return False
        time.sleep(0.05)
    return True


def test_changes_carry_over_to_the_next_command_and_to_no_other_episode(shell):
    first = shell.run(
        "mkdir d; cp a.txt d/b; ln a.txt c; echo x >/tmp/t; echo 2 >&2; exit 3", START
    )
    assert first[:2] == ("2\n", 3)
    assert unpack(first.directory) == dict.fromkeys(["a.txt", "d/b", "c"], "one\n") | {"d": None}
    assert shell.run("cat d/b; ls /tmp", first.directory).output == "one\n"
    assert shell.run("ls", START).output == "a.txt\n"


@settings(max_examples=15)
@given(st.dictionaries(st.text("ab -'\"$*é\n", min_size=1, max_size=120), st.text(), max_size=3))
def test_any_files_come_back_as_they_went_in(shell, files):
    assert unpack(shell.run("true", pack(files)).directory) == files


def test_a_command_cannot_read_or_write_outside_its_directory(shell, open_folder):
    (secret := open_folder / "secret").write_text("hidden")
    secret.chmod(0o666)
    command = f"cat {secret} ../..{secret}; ln -s {secret} link; cat link; echo x >{secret}"
    done = shell.run(f"{command}; echo x >{open_folder}/new", START)
    assert "hidden" not in done.output
    assert done.output.count("No such file") == 3
    assert unpack(done.directory) == {"a.txt": "one\n", "link": None}
    assert [(x.name, x.read_text()) for x in open_folder.iterdir()] == [("secret", "hidden")]


def test_the_system_is_read_only_and_there_is_no_home(shell):
    done = shell.run(
        "for d in / /usr /dev /dev/shm /home /root .; do test -w $d && echo $d; done", START
    )
    assert done.output == ".\n"
    assert not {"home", "root", "var"} & set(shell.run("ls /", START).output.split())


def test_the_environment_is_not_inherited(monkeypatch):
    monkeypatch.setenv("DISCO_TEST_TOKEN", "hidden")
    output = Sandbox(SandboxSettings()).run("env; cat /proc/*/environ", START).output
    assert "PATH=" in output
    assert "hidden" not in output
    assert "HOME" not in output


@pytest.mark.skipif(not shutil.which("bash", path="/usr/bin:/bin"), reason="it connects with bash")
def test_a_command_cannot_reach_a_server_on_loopback(shell):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        command = f"bash -c 'echo hello >/dev/tcp/127.0.0.1/{server.getsockname()[1]}'"
        assert "refused" in shell.run(command, START).output
        with pytest.raises(BlockingIOError):
            server.accept()
        assert os.system(command) == 0  # The same words do connect from outside.
        server.accept()[0].close()


@pytest.mark.parametrize("start", ["", "exec >/dev/null 2>&1; ", "trap '' TERM; setsid "])
def test_a_command_that_sleeps_too_long_is_killed(start):
    mark = marked_sleep()
    done = Sandbox(SandboxSettings(seconds=1)).run(f"rm a.txt; {start}sleep {mark}", START)
    assert done == ("[stopped: it took over 1 seconds]", 137, START)
    assert not is_left_running(mark)


def test_a_command_that_prints_100_mb_is_killed(shell):
    mark = marked_sleep()
    done = shell.run(f"sleep {mark} & yes | head -c 100000000", START)
    assert done.output == "y\n" * 2**15 + "\n[stopped: it printed over 64 kB]"
    assert not is_left_running(mark)


def test_of_200_sleeping_children_only_the_cap_start_and_none_stays(shell):
    mark = marked_sleep()
    loop = f"i=0; while [ $i -lt 200 ]; do sleep {mark} & i=$((i+1)); echo $i >count; done"
    done = shell.run(loop, START)
    assert "fork" in done.output
    assert 20 < int(unpack(done.directory)["count"]) <= 32
    assert not is_left_running(mark)


def test_memory_is_capped(shell):
    assert shell.run("dd if=/dev/zero of=/dev/null bs=10M count=1", START).status == 0
    assert "memory" in shell.run("dd if=/dev/zero of=/dev/null bs=300M count=1", START).output


@pytest.mark.parametrize("folder", [".", "/tmp"])
def test_the_disk_is_capped(shell, folder):
    done = shell.run(f"for i in 1 2 3; do head -c 3000000 /dev/zero >{folder}/$i; done", START)
    assert "No space left" in done.output


def test_files_of_holes_are_capped_too(shell):
    done = shell.run("truncate -s 3M 1 2 3 4", START)
    assert done == ("[stopped: its files are over 4 MB]", 137, START)


@pytest.mark.parametrize("command", ["-x", "echo '", "a\0b", "\ud800", "x" * 200_000], ids=len)
def test_nonsense_is_a_failed_command(shell, command):
    done = shell.run(command, START)
    assert done.status
    assert unpack(done.directory) == {"a.txt": "one\n"}


def test_without_bubblewrap_nothing_runs_and_the_error_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"bwrap is missing.*(apt|dnf) install bubblewrap"):
        Sandbox(SandboxSettings())


@pytest.mark.parametrize(
    ("name", "text", "cure"),
    [
        ("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "1\n", "apparmor_parser -r"),
        ("proc/sys/kernel/apparmor_restrict_unprivileged_userns", "0\n", "allow user namespaces"),
        ("proc/sys/kernel/unprivileged_userns_clone", "0\n", "userns_clone=1"),
        ("proc/sys/user/max_user_namespaces", "0\n", "max_user_namespaces=15000"),
        (".dockerenv", "", "--security-opt"),
    ],
)
def test_a_bubblewrap_that_cannot_start_is_named_with_that_systems_cure(
    monkeypatch, open_folder, name, text, cure
):
    (broken := open_folder / "bwrap").write_text("#!/bin/sh\necho 'no namespaces' >&2; exit 1")
    broken.chmod(0o755)
    (sign := open_folder / name).parent.mkdir(parents=True, exist_ok=True)
    sign.write_text(text)
    monkeypatch.setenv("PATH", str(open_folder))
    monkeypatch.setattr(bubblewrap, "_ROOT", open_folder)
    with pytest.raises(InputError, match=rf"cannot start \(no namespaces\).*{cure}"):
        Sandbox(SandboxSettings())


def test_macos_is_told_of_containers_and_not_of_apt(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(bubblewrap.sys, "platform", "darwin")
    with pytest.raises(
        InputError, match=r"only for Linux, so give a container as sandbox\.backend"
    ):
        Sandbox(SandboxSettings())


def test_a_command_has_no_capability_and_can_undo_no_limit(shell):
    status = dict(
        map(str.split, shell.run("grep ^Cap /proc/*/status -h", START).output.splitlines())
    )
    assert {int(x, 16) for x in status.values()} == {0} and len(status) == 5
    for command in (
        "unshare --user true",
        "echo 9 >/proc/sys/user/max_user_namespaces; unshare --user true",
        "mount -n -o remount,size=1g /tmp",
        "mount -n -o remount,rw,bind /usr",
    ):
        assert shell.run(command, START).status not in (0, 127), command


def test_a_backend_of_ones_own_runs_the_commands():
    def with_a_variable(settings):
        return [*Sandbox(SandboxSettings())._prefix, "env", f"CAP={settings.processes}"]

    shell = Sandbox(SandboxSettings(backend=with_a_variable, processes=7))
    assert shell.run("echo $CAP; cat a.txt", START).output == "7\none\n"
    with pytest.raises(InputError, match="must give a list of words"):
        Sandbox(SandboxSettings(backend=lambda settings: []))


def test_modes_and_times_carry_over(shell):
    first = shell.run("chmod 666 a.txt; touch -d '2090-01-01 00:00:00.25' a.txt", START)
    printed = shell.run("stat -c '%a %y' a.txt", first.directory).output
    assert printed.startswith("666 2090-01-01 00:00:00.25")


def test_a_sandbox_that_breaks_later_stops_the_run():
    shell = Sandbox(SandboxSettings())
    shell._prefix = ["sh", "-c", "echo gone >&2; exit 1"]
    with pytest.raises(InputError, match=r"cannot start \(gone\)"):
        shell.run("ls", START)


def test_the_guides_container_runs_commands_where_a_stand_in_is_docker(
    shell, tmp_path, monkeypatch
):
    """The stand-in runs the words after the image's name, under bubblewrap."""
    monkeypatch.chdir(tmp_path)
    guide = Path(__file__).parents[2] / "docs" / "guides" / "language_model.md"
    documented.save_files(guide.read_text("utf-8"))
    skipping = 'shift; while [ "${1#--}" != "$1" ]; do shift; done; shift'
    Path("docker").write_text(f'#!/bin/sh\n{skipping}\nexec {shlex.join(shell._prefix)} "$@"')
    Path("docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    done = Sandbox(SandboxSettings(backend="container.py:docker")).run("mv a.txt b; ls", START)
    assert (done.output, unpack(done.directory)) == ("b\n", {"b": "one\n"})
