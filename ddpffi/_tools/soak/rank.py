"""One rank of a trial: works until something fails, says what it saw, and then regroups."""

import os
import resource
import signal
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from ddpffi import errors
from ddpffi._tools.simulated_hosts import Host
from ddpffi._tools.soak.plan import HANG_SECONDS, Trial
from ddpffi._tools.soak.workload import Workload, WrongResultError
from ddpffi.process_group import ProcessGroup
from ddpffi.store import TCPStore

# Written to a failed call's outputs, to detect a write by the library after the call has raised.
_SENTINEL = -1.0


class Place(NamedTuple):
    """Where a trial happens."""

    folder: str
    # The supervisor's store, which outlives any rank.
    store_port: int
    # Reserved for a store of rank 0's.
    rank_0_port: int
    # The simulated hosts, if any. The supervisor is on rank 0's host.
    hosts: list[Host]
    address: str


class Ending(NamedTuple):
    """What ended a rank's work. `ranks` are numbered as in the whole job."""

    kind: type[BaseException]
    message: str
    ranks: tuple[int, ...]
    when: float
    steps: int
    is_bystander: bool = False
    errno: int | None = None


def run_rank(trial: Trial, rank: int, place: Place, pipe: Connection) -> None:
    """Report on `pipe`: a word at each stage, an `Ending`, and a list of wrong results."""
    if place.hosts:
        place.hosts[trial.topology[rank]].enter()
    os.chdir(place.folder)
    os.environ["TMPDIR"] = place.folder
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with ExitStack() as resources:
        ending, workload = _work(trial, rank, place, pipe, resources)
        outputs = workload.outputs if workload and issubclass(ending.kind, errors.Error) else []
        for tensor in outputs:
            tensor.fill_(_SENTINEL)
        pipe.send(ending)
        # Bystanders keep their groups open, so that no rank is woken merely by another's leaving.
        if not ending.is_bystander and not issubclass(ending.kind, errors.TimeoutError):
            resources.close()
        members = pipe.recv()
    wrong = _regroup(members, rank, trial, place) if rank in members else []
    if not all(bool((tensor == _SENTINEL).all()) for tensor in outputs):
        wrong.append("a call wrote to its output after it had raised")
    pipe.send(wrong)


def _work(
    trial: Trial, rank: int, place: Place, pipe: Connection, resources: ExitStack
) -> tuple[Ending, Workload | None]:
    workload, steps = None, 0
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        port = place.rank_0_port if trial.rank_0_serves_store else place.store_port
        pipe.send("ready")
        pipe.recv()
        if rank == trial.victim:
            pipe.send("going")
        if trial.rank_0_serves_store:
            url = f"tcp://{place.address}:{port}"
            group = ProcessGroup.from_url(url, rank, trial.size, trial.backend, trial.timeout)
        else:
            store = resources.enter_context(TCPStore(place.address, port, timeout=HANG_SECONDS))
            group = ProcessGroup(store, rank, trial.size, trial.backend, trial.timeout)
        workload = Workload(resources.enter_context(group), trial.seed, resources)
        while True:
            if steps == trial.steps_before:
                pipe.send("working")
            # Between steps: Gloo aborts if its descriptors go while it is connecting.
            if trial.fault == "starve" and pipe.poll() and pipe.recv():
                resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            workload.step()
            steps += 1
    except (KeyboardInterrupt, Exception) as error:
        when = time.monotonic()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        ranks: tuple[int, ...] = getattr(error, "ranks", ())
        if workload and ranks:
            ranks = tuple(sorted(workload.group.global_ranks[each] for each in ranks))
        fields = getattr(error, "is_bystander", False), getattr(error, "errno", None)
        # A store's timeout has a class of its own, which cannot be pickled.
        kind = errors.TimeoutError if isinstance(error, errors.TimeoutError) else type(error)
        return Ending(kind, str(error), ranks, when, steps, *fields), workload


def _regroup(members: list[int], rank: int, trial: Trial, place: Place) -> list[str]:
    # If the failed group used this store too, the new one must cope with its leftover keys.
    try:
        with (
            TCPStore(place.address, place.store_port, timeout=HANG_SECONDS) as store,
            ProcessGroup(store, members.index(rank), len(members), trial.backend) as group,
        ):
            tensor = torch.full((5000,), rank + 1.0)
            group.all_reduce(tensor)
            if not bool((tensor == sum(members) + len(members)).all()):
                raise WrongResultError("all_reduce")
    except (errors.Error, WrongResultError) as error:
        return [f"in the survivors' group: {error!r}"]
    return []
