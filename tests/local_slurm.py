"""A one-node Slurm on the loopback address, from Debian's slurmctld, slurmd and munge.

Its key, settings, state and logs are in a directory of its own, and nothing else is changed.
"""

import contextlib
import getpass
import ipaddress
import os
import secrets
import shutil
import socket
import subprocess
import time

import psutil
import pytest

_SETTINGS = """\
ClusterName=disco
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
# A requeued job waits for its credential to expire.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES
"""


@contextlib.contextmanager
def running(folder, cpus):
    """Gives the environment in which Slurm's commands reach it, or skips the test.

    `folder` needs a short path.
    """
    host, user = socket.gethostname().partition(".")[0], getpass.getuser()
    environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    environment["PATH"] += f"{os.pathsep}/usr/sbin"
    for program in ("munged", "slurmctld", "slurmd", "sbatch"):
        if not shutil.which(program, path=environment["PATH"]):
            pytest.skip(f"{program} is missing: apt-get install slurmctld slurmd munge")
    # Told not to listen everywhere, Slurm listens on the address of the machine's name.
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        pytest.skip(f"Slurm would be open to the network: {host} is no loopback address")
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(secrets.token_bytes(128))
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = a.getsockname()[1], b.getsockname()[1]
    settings = _SETTINGS.format(host=host, ports=ports, user=user, folder=folder, cpus=cpus)
    (folder / "slurm.conf").write_text(settings)

    def ask(*command):
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    def start(*command):
        with (folder / f"{command[0]}.log").open("wb") as log:
            process = psutil.Popen(
                command, env=environment, stdout=log, stderr=log, start_new_session=True
            )
        stack.callback(process.wait)
        stack.callback(lambda: process.poll() is None and process.terminate())
        return process

    def cancel_jobs():
        ask("scancel", "--partition=all")
        for _ in range(60):
            if not ask("squeue", "--noheader"):
                break
            time.sleep(1)

    with contextlib.ExitStack() as stack:
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        paths = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        # Without --force it wants its socket in a directory that every user can enter.
        daemons = [start("munged", "--foreground", "--force", *paths)]
        time.sleep(1)
        daemons += [start("slurmctld", "-D"), start("slurmd", "-D", "-N", host)]
        deadline = time.monotonic() + 60
        while ask("sinfo", "--noheader", "--format=%t").strip() != "idle":
            if time.monotonic() > deadline or any(x.poll() is not None for x in daemons):
                logs = (f"{x.name}: {x.read_text()[-400:]}" for x in folder.glob("*.log"))
                pytest.fail(f"Slurm did not start. {' '.join(logs)}")
            time.sleep(1)
        for listening in (x for daemon in daemons for x in daemon.net_connections()):
            if not ipaddress.ip_address(listening.laddr.ip).is_loopback:
                pytest.fail(f"Slurm listens on {listening.laddr.ip}, so it was stopped")
        stack.callback(cancel_jobs)
        yield environment


# Scripts that stand in for Slurm's commands.
FAKE_SLURM = {
    # Runs a job, or each task of an array, in the background, and answers as Slurm does.
    "sbatch": """
        cp "$1" "$(dirname "$0")/submitted"
        last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
        if [ -z "$last" ]; then
          SLURM_JOB_ID=$$ bash "$(dirname "$0")/submitted" >/dev/null 2>&1 &
        fi
        for task in $(seq 0 "${last:--1}"); do
          SLURM_JOB_ID=$$$task SLURM_ARRAY_JOB_ID=$$ SLURM_ARRAY_TASK_ID=$task \\
            bash "$(dirname "$0")/submitted" >/dev/null 2>&1 &
        done
        echo "Submitted batch job $$"
    """,
    "srun": 'shift 5; exec "$@"',
    "sacct": 'echo "JobID|State|NodeList"',
    "scancel": "",
}
