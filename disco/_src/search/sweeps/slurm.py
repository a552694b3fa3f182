"""Runs commands as a Slurm job array, through submitit. A job that runs out of time is requeued."""

import contextlib
import dataclasses
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from disco._src.core.errors import InputError, check_known, describe
from disco._src.search.sweeps.launchers import Job

_POLL_SECONDS = 2
_SECONDS_BETWEEN_SIGNALS = 60
_LISTS = ("setup", "teardown", "srun_args")


def _submitit() -> Any:
    # Its import would otherwise reconfigure logging, which closes every other handler's stream.
    os.environ.setdefault("SUBMITIT_LOG_LEVEL", "NOCONFIG")
    import submitit

    return submitit


@dataclasses.dataclass
class _SlurmTask:
    job: Job
    cancelled: Path  # A file that exists once the sweep has stopped.
    process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> int:
        # Slurm warns every process of the job, and by default that signal kills. Ours inherits
        # the block, and hears of it from `checkpoint`.
        warning = {_submitit().JobEnvironment._usr_sig()}
        signal.pthread_sigmask(signal.SIG_BLOCK, warning)
        self.process = self.job.start({})
        signal.signal(signal.SIGTERM, self._end)  # submitit's handler would ignore it.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, warning)
        return self.process.wait()

    def checkpoint(self) -> Any:
        """submitit calls this before a pre-emption or a time limit, and queues what it returns."""
        self._let_save()
        if self.cancelled.exists():  # Slurm would requeue even a job that was cancelled meanwhile.
            return None
        return _submitit().helpers.DelayedSubmission(_SlurmTask(self.job, self.cancelled))

    def _end(self, number: int, frame: object) -> None:
        """On scancel. A pre-emption begins the same way, and then `checkpoint` has yet to come."""
        self._let_save()
        time.sleep(_SECONDS_BETWEEN_SIGNALS)
        sys.exit(128 + number)  # Without a result, since Slurm may start the job again.

    def _let_save(self) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Requeuing sends one.
        if self.process is not None and self.process.returncode is None:
            # This runs as a signal handler inside `Popen.wait`, which holds that object's lock.
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(self.process.pid, signal.SIGTERM)
                os.waitpid(self.process.pid, 0)
            self.process.returncode = 128 + signal.SIGTERM


def _minutes(limit: Any) -> int:
    """A time limit in any of sbatch's formats, rounded up as Slurm does. 0 is no limit."""
    if (text := str(limit).upper()) in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text, re.ASCII)):
        raise InputError(
            f"the Slurm option time={limit} should be minutes, MM:SS, HH:MM:SS, or D-HH[:MM[:SS]]"
        )
    parts = [int(x) for x in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = sum(map(math.prod, zip(parts, units, strict=False)))
    return int(match[1] or 0) * 1440 + math.ceil(seconds / 60)


def _check_stays_text(what: str, text: str, special: str) -> None:
    """No quoting keeps a line break inside an #SBATCH line, and sbatch drops a backslash."""
    if found := next((x for x in text if x in special or not x.isprintable()), None):
        raise InputError(f"{what} holds {found!r}, which Slurm would not read as text; remove it")


def check_workdir(directory: Path) -> None:
    """submitit and Slurm both fill in % patterns in a log's path, and submitit has no escape."""
    path = str(directory.absolute())
    _check_stays_text(f"with --slurm, the work directory {path!r}", path, "%\\")


def _checked_value(name: str, value: Any) -> Any:
    what = f"the Slurm option {name}"
    if name in _LISTS:
        items = list(value) if isinstance(value, list | tuple) else [value]
        for item in items:
            _check_stays_text(what, str(item), "")
        return [str(item) for item in items if item is not None]
    if name == "additional_parameters":
        if not (isinstance(value, dict) and all(re.fullmatch(r"[\w-]+", str(x)) for x in value)):
            raise InputError(f"{what} should be sbatch's flags, as in {{'reservation': 'mine'}}")
        return {str(flag): _checked_flag(f"{what} {flag}", x) for flag, x in value.items()}
    if name == "array_parallelism" and not (type(value) is int and value > 0):
        raise InputError(f"{what} should be a positive integer")
    return _checked_flag(what, value)


def _checked_flag(what: str, value: Any) -> Any:
    if isinstance(value, list | tuple):  # As Python reads `dependency=11,12`.
        value = ",".join(map(str, value))
    _check_stays_text(what, str(value), "\\")
    return value


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """With the defaults, and as submitit needs them."""
    check_known("Slurm option", options, sorted(_submitit().SlurmExecutor._valid_parameters()))
    options = {name: _checked_value(name, value) for name, value in options.items()}
    if options.get("nodes", 1) != 1 or options.get("ntasks_per_node", 1) != 1:
        raise InputError("each point of a sweep is one process, so it has one node and one task")
    minutes = _minutes(options.get("time", 60))
    # A warning that comes as the job starts would requeue it for ever, with no work done.
    delay = options.get("signal_delay_s", min(90, 10 * minutes or 90))
    if type(delay) is not int or not 0 < delay < (60 * minutes or math.inf):
        raise InputError("the Slurm option signal_delay_s should be seconds, and less than time")
    if not shutil.which("sbatch"):
        raise InputError("--slurm needs Slurm's sbatch, and it is not on the PATH")
    return {"job_name": "disco", **options, "time": minutes, "signal_delay_s": delay}


def run_on_slurm(jobs: Sequence[Job], options: Mapping[str, Any], folder: Path) -> Generator[Job]:
    """Submits one array, and yields each job as it ends. Closed early, it cancels the rest."""
    if not jobs:
        return
    check_workdir(folder.parent)
    submitit = _submitit()
    # Slurm's time limit is no reason to give up: each start goes on from the last checkpoint.
    executor = submitit.SlurmExecutor(folder, max_num_timeout=1000)
    executor.update_parameters(**options)
    cancelled = folder.resolve() / f"{uuid.uuid4().hex}.cancelled"
    try:
        tasks = [_SlurmTask(job, cancelled) for job in jobs]
        queued = list(zip(executor.submit_array(tasks), jobs, strict=True))
    except submitit.core.utils.FailedJobError as error:
        raise InputError(f"sbatch refused the jobs: {describe(error)}") from error
    try:
        while queued:
            time.sleep(_POLL_SECONDS)
            for pair in [pair for pair in queued if pair[0].done()]:
                queued.remove(pair)
                yield pair[1]
    finally:
        if queued:
            cancelled.touch()
        for submitted, _ in queued:
            submitted.cancel(check=False)
