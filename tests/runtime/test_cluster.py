"""Slurm, several processes and accelerators, each with a stand-in for what this machine lacks."""

import contextlib
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import psutil
import pytest

from disco._src.search.sweeps import launchers
from experiments import evaluate, sweep

ROOT = Path(__file__).parents[2]
POINT = ["--rule=actor_critic", "--env=catch/3x3", "--steps=1000000000"]


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a script on the PATH."""

    def add(name, script):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return add


@pytest.fixture
def join(monkeypatch):
    """Gives what JAX is asked to join with. Nothing is looked up, and no socket is opened."""
    hosts = {"debian": "127.0.1.1", "localhost": "127.0.0.1"}
    hosts |= dict.fromkeys(("node", "node1"), "192.0.2.1")
    given = {}
    monkeypatch.setattr(socket, "getaddrinfo", lambda x, _: [(0, 0, 0, "", (hosts.get(x, x), 0))])
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **named: given.update(named))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def join(flags, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        evaluate.main(flags.split())
        return given

    return join


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it never happened")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("time=04:00:00", "--signal=USR2@90.*--time=240\n"),
        ("time=10:01", "--time=11\n"),
        ("time=2-12", "--time=3600\n"),
        ("time=1-0:30", "--time=1470\n"),
        ("time=1-01:01:01", "--time=1502\n"),
        ("time=UNLIMITED", "--time=0\n"),
        ("time=1", "--signal=USR2@10\n"),
        ("time=4h", "time=4h should be minutes"),
        ("time=1,signal_delay_s=60", "less than time"),
    ],
)
def test_slurms_time_formats(tmp_path, program, capsys, options, expected):
    program("sbatch", f'cp "$1" {tmp_path}/submitted; exit 1')
    program("srun", "")
    (tmp_path / "submitted").touch()
    flags = [*POINT, "--sweep=seed=0", f"--slurm={options}", f"--workdir={tmp_path / 's'}"]
    assert sweep.main(flags) == 2
    assert re.search(expected, (tmp_path / "submitted").read_text() + capsys.readouterr().err, re.S)


@pytest.mark.parametrize(
    ("workdir", "options", "fault"),
    [
        ("top10%trials", "", "work directory .* holds '%'"),
        ("a\\b", "", r"work directory .* holds '\\\\'"),
        ("a\nb", "", r"work directory .* holds '\\n'"),
        ("s", "comment=a\nb", r"comment holds '\\n'"),
        ("s", r"job_name='a\rb'", r"job_name holds '\\r'"),
        ("s", r"setup=['a\nb']", r"setup holds '\\n'"),
        ("s", r"additional_parameters={'x': 'a\nb'}", r"x holds '\\n'"),
        ("s", r"additional_parameters={'a\nb': 1}", "should be sbatch's flags"),
        ("s", "additional_parameters=x", "should be sbatch's flags"),
        ("s", "array_parallelism=x", "should be a positive integer"),
    ],
)
def test_what_slurm_would_not_read_as_text_is_refused(
    tmp_path, program, capsys, workdir, options, fault
):
    program("sbatch", f"touch {tmp_path}/submitted; exit 1")
    program("srun", "")
    flags = [*POINT, "--sweep=seed=0", f"--slurm={options}", f"--workdir={tmp_path / workdir}"]
    assert sweep.main(flags) == 2
    assert re.search(fault, capsys.readouterr().err)
    assert not (tmp_path / "submitted").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("comment=a b; $(c) #d", "#SBATCH --comment='a b; $(c) #d'\n"),
        ("dependency=11,12", "#SBATCH --dependency=11,12\n"),
        ("setup=module load cuda", "\nmodule load cuda\n"),
        ("srun_args=--cpu-bind=none", " --cpu-bind=none "),
    ],
)
def test_slurms_options_reach_the_script_as_typed(tmp_path, program, options, expected):
    program("sbatch", f'cp "$1" {tmp_path}/submitted; exit 1')
    program("srun", "")
    sweep.main([*POINT, "--sweep=seed=0", f"--slurm={options}", f"--workdir={tmp_path / 's'}"])
    assert expected in (tmp_path / "submitted").read_text()


@pytest.mark.slow
def test_a_slurm_point_saves_at_the_time_limit_and_on_scancel(tmp_path, program):
    """Slurm's warning goes to every process of the job. SIGTERM may reach only the task."""
    program("sbatch", f'cp "$1" {tmp_path}/submitted; echo "Submitted batch job 7"')
    program("srun", 'shift 5; exec "$@"')
    program("sacct", 'echo "JobID|State|NodeList"; echo "7|CANCELLED|x"')
    program("scontrol", f'echo "$@" >> {tmp_path}/asked')
    point, flags = tmp_path / "s" / "seed=0", [*POINT, "--sweep=seed=0", "--slurm=time=04:00:00"]
    assert sweep.main([*flags, f"--workdir={tmp_path / 's'}", "--checkpoint_seconds=0"]) == 1

    def said(text):
        return (point / "log.txt").read_text().count(text) if (point / "log.txt").exists() else 0

    for starts in (1, 2):
        environment = os.environ | {"SLURM_JOB_ID": "7", "PYTHONPATH": str(ROOT)}
        with psutil.Popen(["bash", tmp_path / "submitted"], env=environment) as job:
            try:
                wait_until(lambda n=starts: said("Evaluating") >= n and said("Resuming") == n - 1)
                wait_until(lambda: list(point.glob("lifetimes/*.npz")))
                task, run = job.children(recursive=True)
                if starts == 1:
                    run.send_signal(signal.SIGUSR2)
                task.send_signal(signal.SIGUSR2 if starts == 1 else signal.SIGTERM)
                wait_until(lambda n=starts: said("Stopped.") == n)
                if starts == 1:
                    job.wait()
            finally:
                for process in job.children(recursive=True) if job.poll() is None else ():
                    process.kill()
        assert (tmp_path / "asked").read_text() == "requeue 7\n"


def test_a_point_that_is_saving_when_its_sweep_stops_is_not_requeued(
    tmp_path, program, monkeypatch
):
    program("sbatch", 'echo "Submitted batch job 8"')
    program("srun", "")
    program("sacct", f"kill {os.getpid()}")
    program("scancel", f'echo "$@" > {tmp_path}/cancelled')
    assert sweep.main([*POINT, "--sweep=seed=0", "--slurm=", f"--workdir={tmp_path / 's'}"]) == 143
    assert (tmp_path / "cancelled").read_text() == "8\n"
    submitted = pickle.loads((tmp_path / "s/slurm/8_submitted.pkl").read_bytes())  # submitit's own
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert submitted.function.checkpoint() is None


@pytest.mark.parametrize(("status", "asked"), [(143, "requeue 7\n"), (0, ""), (2, "")])
def test_the_documented_batch_script_goes_on_only_after_a_stop(program, status, asked):
    [script] = re.findall(
        r"#!/bin/bash\n.*?(?=```)", (ROOT / "docs/long_runs.md").read_text(), re.S
    )
    program("srun", f"exit {status}")
    program("scontrol", 'echo "$@"')
    command = ["bash", "-c", f"SLURM_JOB_ID=7\n{script}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, asked)


@pytest.mark.parametrize(
    ("flags", "variables", "bind", "gpus"),
    [
        ("--coordinator=node:9 --process_id=0 --local_device_ids=2,3", {}, "node:9", [2, 3]),
        ("--coordinator=localhost:9 --process_id=0", {}, "localhost:9", [0]),
        ("--coordinator=127.0.0.1:9 --process_id=1", {}, "127.0.0.1:9", [1]),
        ("--coordinator=[::1]:9 --process_id=1", {"CUDA_VISIBLE_DEVICES": "1"}, "[::1]:9", None),
        ("--coordinator=debian:9 --process_id=0", {"JAX_COORDINATOR_BIND_ADDRESS": "x"}, "x", None),
    ],
)
def test_joining_by_hand(join, flags, variables, bind, gpus):
    given = join(f"{flags} --num_processes=2", variables)
    assert (given["coordinator_bind_address"], given["local_device_ids"]) == (bind, gpus)


def slurm_step(nodes, num_nodes, index=0):
    """Job 1 gets the port 61441."""
    step = {"JOB_ID": 1, "STEP_NODELIST": nodes, "STEP_NUM_NODES": num_nodes, "NTASKS": 2}
    step |= {"PROCID": index, "LOCALID": 1}
    return {f"SLURM_{name}": str(value) for name, value in step.items()}


@pytest.mark.parametrize(
    ("flags", "variables", "bind", "gpus"),
    [
        ("", slurm_step("node[1-2]", 2), "node1:61441", [1]),
        ("--local_device_ids=2,3", slurm_step("debian", 1), "debian:61441", [2, 3]),
        ("", slurm_step("debian,b", 2) | {"JAX_COORDINATOR_ADDRESS": "node:9"}, "node:9", [1]),
        ("", slurm_step("node", 1) | {"JAX_LOCAL_DEVICE_IDS": "5"}, "node:61441", None),
    ],
)
def test_a_detected_coordinator_listens_on_its_own_address(join, flags, variables, bind, gpus):
    given = join(f"--distributed {flags}", variables)
    assert (given.get("coordinator_bind_address"), given["local_device_ids"]) == (bind, gpus)


@pytest.mark.parametrize(
    ("flags", "variables", "advice"),
    [
        ("--coordinator=debian:9", {}, "JAX_COORDINATOR_BIND_ADDRESS=ADDRESS:9"),
        ("--coordinator=0.0.0.0:9", {}, "every interface"),
        ("--coordinator=[::]:9", {}, "every interface"),
        ("--coordinator=node:65536", {}, "HOST:PORT"),
        ("--distributed", slurm_step("debian,b", 2), "JAX_COORDINATOR_BIND_ADDRESS=ADDRESS:61441"),
    ],
)
def test_no_coordinator_listens_on_every_interface(join, capsys, flags, variables, advice):
    by_hand = " --num_processes=2 --process_id=0" * ("coordinator" in flags)
    assert join(flags + by_hand, variables) == {}
    assert advice in capsys.readouterr().err


@pytest.mark.slow
def test_under_slurm_the_coordinators_socket_is_on_loopback_alone():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = "from disco._src.runtime.processes import join; join(True, *[None] * 4); "
    script += "import sys; print(flush=True); sys.stdin.read()"
    with contextlib.ExitStack() as stack:
        processes = []
        for index in (0, 1):
            variables = slurm_step("127.0.0.1", 1, index) | {"JAX_COORDINATOR_PORT": str(port)}
            options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": ROOT}
            command = [sys.executable, "-c", script]
            process = subprocess.Popen(command, env=os.environ | variables, **options)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert [process.stdout.readline() for process in processes] == [b"\n"] * 2
        sockets = psutil.Process(processes[0].pid).net_connections()
    listening = [x.laddr for x in sockets if x.status == psutil.CONN_LISTEN]
    assert {(ip.removeprefix("::ffff:"), at) for ip, at in listening} == {("127.0.0.1", port)}


@pytest.mark.parametrize(
    ("devices", "points", "flags", "expected"),
    [
        (("cpu", 1), 9, [], [([core], "4,5,6") for core in (0, 2, 4, 6, 8, 10)]),
        (("cpu", 1), 2, [], [([0, 2, 4], "4,5,6"), ([6, 8, 10], "4,5,6")]),
        (("gpu", 3), 9, [], [([0, 2], "4"), ([4, 6], "5"), ([8, 10], "6")]),
        (("gpu", 3), 9, ["--parallel=2"], [([0, 2, 4], "4"), ([6, 8, 10], "5,6")]),
        (("tpu", 4), 9, [], [([0, 2, 4, 6, 8, 10], "4,5,6")]),
    ],
)
def test_local_points_divide_the_machine(tmp_path, monkeypatch, devices, points, flags, expected):
    cores, started, running = [0, 2, 4, 6, 8, 10], [], []

    class Process(subprocess.Popen):
        _child_created = False

        def __init__(self, command, env, **_):
            self.part = list(cores), env["CUDA_VISIBLE_DEVICES"]
            assert self.part not in running
            running.append(self.part)
            started.append(self.part)

        def poll(self):
            return running.remove(self.part) or 1

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cores), raising=False)
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, x: cores.__init__(x), raising=False)
    monkeypatch.setattr(launchers, "_find_devices", lambda: devices, raising=False)
    monkeypatch.setattr(launchers, "device_memory", lambda _: 2**40, raising=False)
    monkeypatch.setattr(launchers, "_POLL_SECONDS", 0)
    monkeypatch.setattr(subprocess, "Popen", Process)
    seeds = f"--sweep=seed={','.join(map(str, range(points)))}"
    sweep.main([*POINT, seeds, *flags, f"--workdir={tmp_path}"])
    assert started == (expected * points)[:points]


CARDS = "jax[cuda13-local]"


@pytest.mark.parametrize(
    ("hardware", "choice", "held", "command", "build"),
    [
        ("", "", None, "install", [CARDS]),
        ("580.65.06, 9.0", "", None, "--help", ["jax[cuda13]"]),
        ("580.65.06, 9.0", "", 13, "test", [CARDS, "jax[cuda13]"]),
        ("580.65.06, 9.0", "", 12, "test", ["jax[cuda12]"]),
        ("580.65.06, 9.0", "cuda", 12, "test", None),
        ("580.65.06, 9.0", "cpu", None, "install", [CARDS]),
        ("580.65.06, 7.0", "", None, "test", ["jax[cuda12]"]),
        ("570.86.15, 9.0", "", None, "test", ["jax[cuda12]"]),
        ("570.86.15, 9.0", "", 13, "test", None),
        ("", "", 12, "test", []),  # A login node
        ("pci:v00001AE0d00000063sv0", "", None, "--help", ["jax[tpu]"]),
        ("pci:v00001AE0d00000042sv0", "", None, "test", [CARDS]),  # A cloud machine's network card
        ("", "tpu", None, "install", [CARDS, "jax[tpu]"]),
        ("", "gpu", None, "install", None),
    ],
)
def test_run_sh_installs_for_the_hardware_and_never_two_cudas(
    tmp_path, program, hardware, choice, held, command, build
):
    program("uname", "echo Linux")
    card = f"[[ $1 == -L ]] && echo 'GPU 0: H100' || echo {hardware}"
    program("nvidia-smi", card if "," in hardware else "echo failed; exit 9")
    program("pci/0/modalias", hardware)
    program(f".venv/lib/python3.11/site-packages/jax_cuda{held}_plugin/__init__.py", "")
    program(
        ".venv/bin/python",
        f'[[ $2 != *tomllib* ]] || exec {sys.executable} "$@"\n'
        f'[[ $2 != pip ]] || echo "$@" >> {tmp_path}/installed',
    )
    program("run.sh", (ROOT / "run.sh").read_text().replace("/sys/bus/pci/devices", "pci"))
    for name in ("pyproject.toml", "requirements.txt"):
        (tmp_path / name).symlink_to(ROOT / name)
    for _ in range(2):
        environment = os.environ | {"DISCO_ACCELERATOR": choice}
        done = subprocess.run(["./run.sh", command], cwd=tmp_path, env=environment)
        assert done.returncode == (build is None)
    if build is not None:
        [line] = (tmp_path / "installed").read_text().splitlines()
        assert re.findall(r"jax\[[\w-]+]", line) == build
        assert (" pytest==" in line) == (command != "--help")
        assert (" torch==" in line) == (CARDS in build)  # It brings CUDA 13.
