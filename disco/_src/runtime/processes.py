"""Joins several processes into one run."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax

from disco._src.core.errors import InputError, describe

_BIND_VARIABLE = "JAX_COORDINATOR_BIND_ADDRESS"
_TIMEOUT_SECONDS = 300  # JAX's own.


def join(
    distributed: bool,
    coordinator: Any,
    num_processes: Any,
    process_id: Any,
    local_device_ids: str | None,
) -> None:
    """Connects to the run's other processes, if these name any. JAX must not have computed."""
    by_hand = coordinator, num_processes, process_id
    if local_device_ids is not None and not re.fullmatch(r"\d+(,\d+)*", local_device_ids):
        raise InputError(f"--local_device_ids is numbers such as 0,1, not {local_device_ids!r}")
    gpus = [int(x) for x in local_device_ids.split(",")] if local_device_ids else None
    if by_hand != (None, None, None):
        _connect(_given(*by_hand, gpus))
    elif distributed:
        _connect(_detected(gpus))
    elif gpus:
        raise InputError("--local_device_ids needs --distributed or --coordinator")


class _Place(NamedTuple):
    """One process's place in the run."""

    coordinator: str  # HOST:PORT of process 0.
    num_processes: int
    process_id: int
    gpus: Sequence[int] | None
    on_one_machine: bool  # Whether all processes are known to be.


def _given(address: Any, count: Any, index: Any, gpus: list[int] | None) -> _Place:
    if None in (address, count, index):
        raise InputError("--coordinator, --num_processes and --process_id go together")
    if index >= count:
        raise InputError(f"--process_id counts from 0, so it must be less than {count}")
    is_local = _is_local(address)
    if is_local and not os.environ.keys() & {"CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS"}:
        gpus = gpus or [index]  # Or each process would claim them all.
    return _Place(address, count, index, gpus, is_local)


def _detected(gpus: list[int] | None) -> _Place:
    """As `jax.distributed.initialize` would, which does not tell the address before it listens."""
    from jax._src.clusters import ClusterEnv

    with _joining():
        address, count, index, found = ClusterEnv.auto_detect_unset_distributed_params(
            os.environ.get("JAX_COORDINATOR_ADDRESS"), None, None, gpus, None, _TIMEOUT_SECONDS
        )
        if address is None or count is None or index is None:
            raise ValueError("this is no Slurm step, Open MPI job, Kubernetes job or TPU pod")
    is_chosen = gpus or os.environ.get("JAX_LOCAL_DEVICE_IDS")
    on_one_machine = _is_local(address) or os.environ.get("SLURM_STEP_NUM_NODES") == "1"
    return _Place(address, count, index, gpus if is_chosen else found, on_one_machine)


def _connect(place: _Place) -> None:
    # Left to itself, JAX would listen on every interface.
    bind = os.environ.get(_BIND_VARIABLE)
    if not bind and place.process_id == 0:
        _check_can_listen(place)
    # That service would take SIGTERM away from our own handler.
    jax.config.update("jax_enable_preemption_service", False)
    with _joining():
        jax.distributed.initialize(
            place.coordinator,
            place.num_processes,
            place.process_id,
            local_device_ids=place.gpus,
            cluster_detection_method="deactivate",
            coordinator_bind_address=bind or place.coordinator,
        )


def _check_can_listen(place: _Place) -> None:
    host = _host(place.coordinator)
    try:
        found = ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise InputError(f"the coordinator {host} is unknown ({error})") from error
    if found.is_unspecified:
        raise InputError(f"{host} is every interface; give --coordinator the address of one")
    if (
        found.is_loopback and not place.on_one_machine and place.num_processes > 1
    ):  # As Debian's 127.0.1.1.
        port = place.coordinator.rpartition(":")[2]
        raise InputError(
            f"here the coordinator {host} is {found}, which no other machine can reach; set "
            f"{_BIND_VARIABLE}=ADDRESS:{port} to the address that they reach, or on one machine "
            f"give --coordinator=localhost:{port}"
        )


def _host(address: str) -> str:
    host, _, port = address.rpartition(":")
    if not (host and re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator is HOST:PORT, not {address!r}")
    return host.strip("[]")


def _is_local(address: str) -> bool:
    host = _host(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:  # It is a name.
        return host == "localhost"


@contextlib.contextmanager
def _joining() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot join the other processes ({describe(error)}); "
            "see --coordinator, --num_processes and --process_id"
        ) from error
