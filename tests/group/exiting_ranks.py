"""Runs two ranks that reach the interpreter's exit with something left undone.

Reads lines of "SCENARIO BACKEND PORT", and answers each with the ranks' exit codes and error
output. It forks them, because importing torch takes far longer than they do.
"""

import contextlib
import gc
import json
import os
import signal
import sys
import tempfile
import threading
import time
import warnings

import numpy as np
import torch
import torch.distributed as stock

import ddpffi
import ddpffi.torch_backend
from ddpffi.parallel import DistributedDataParallel

HANG_SECONDS = 60
kept = []


def say(text):
    os.write(2, f"{text}\n".encode())


def in_daemon_thread(call):
    def run():
        with contextlib.suppress(ddpffi.Error):
            call()

    threading.Thread(target=run, daemon=True).start()
    time.sleep(0.1)


def unclosed(group):
    kept.append(group.new_group([0, 1]))
    kept.append(DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group))
    kept[-1](torch.ones(2)).sum().backward()
    kept.append(group.empty(4))


def work_in_flight(group):
    for _ in range(10):
        group.all_reduce(torch.ones(500_000), async_op=True).get_future().then(lambda _: None)
        kept.append(group.all_reduce(np.ones(1000), async_op=True))


def unmatched_receive(group):
    kept.append(group.irecv(np.ones(4), tag=1))


def late_peer(group):
    """Rank 0 is at its exit for longer than any grace, and rank 1 checks what it gets."""
    values, message = np.ones(4), np.full(100_000, 7.0 * (1 - group.rank))
    if group.rank == 0:
        group.all_reduce(values, async_op=True)
        group.isend(message, 1)
        return
    time.sleep(1.5)
    group.all_reduce(values)
    group.recv(message, 0)
    assert (values[0], message[-1]) == (2, 7)


def work_that_cannot_end(group):
    kept.append(group.irecv(np.ones(4), tag=1))
    group.isend(torch.ones(100_000), 1 - group.rank, tag=2)
    if group.rank == 0:
        group.all_reduce(torch.ones(4), async_op=True)


def dropped_mismatch(group):
    group.all_reduce(torch.ones(4 + group.rank), async_op=True)


def dropped_group(group):
    group.new_group([0, 1]).all_reduce(torch.ones(4 + group.rank), async_op=True)


def exit_by_an_error(group):
    """Neither call can end, and the peer stays. Waiting for them would set the alarm off."""
    kept.append(group.new_group([0, 1]))
    kept[group.rank].barrier(async_op=True)
    sys.exit(3)


def slow_callback(group):
    """The callback takes longer than closing the group waits for it."""
    if group.rank == 1:
        group.barrier()
        return group.send(torch.ones(1), 0)
    kept.append(group.irecv(torch.ones(1), 1))
    kept[-1].get_future().then(lambda _: (time.sleep(1.5), say("returned")))
    group.barrier()


def daemon_blocked(group):
    in_daemon_thread(group.barrier if group.rank == 0 else lambda: group.recv(torch.ones(4)))


def daemon_busy(group):
    def reduce_for_ever(tensor=np.zeros(1_000_000)):  # noqa: B008
        while True:
            group.all_reduce(tensor)

    in_daemon_thread(reduce_for_ever)


def daemon_at_rendezvous(group):
    store = ddpffi.HashStore()
    in_daemon_thread(lambda: ddpffi.ProcessGroup(store, group.rank, 2))


def forked_child_exits(group):
    work = group.barrier(async_op=True)
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    if (child := os.fork()) == 0:
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    work.wait()
    group.barrier()


def raw_handle(group):
    """Only the library's own exit handler can close this one."""
    ffi, lib = ddpffi.ffi, ddpffi.lib
    part = ffi.new("DdpGroup**")
    assert not lib.PG_NewSplit(group.handle, 0, 0, ffi.NULL, part)
    assert not lib.PG_barrier(part[0], ffi.NULL, ffi.new("DdpWork**"))


def hook_state(group):
    class State:
        def __del__(self):
            say("released")

    kept.append(DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group))
    kept[-1].register_comm_hook(State(), lambda state, bucket: None)
    kept[-1](torch.ones(1)).backward()


def stock_error_with_work_pending(rank):
    other = stock.new_group()
    if rank == 0:
        stock.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: say("ended"))
        stock.irecv(torch.ones(1), 1, other)
        raise RuntimeError
    try:
        stock.recv(torch.ones(1), 0)
    except ddpffi.AbortedError as error:
        say(f"{error.ranks} {error}")


def stock_tensor_slow_to_free(rank):
    freeing = threading.Event()

    class SlowToFree(torch.Tensor):
        def __del__(self):
            freeing.set()
            time.sleep(0.2)
            say("freed")

    if rank == 0:
        stock.irecv(torch.ones(1).as_subclass(SlowToFree), 1)
    stock.barrier()
    freeing.wait() if rank == 0 else stock.send(torch.ones(1), 0)


def start_rank(scenario, backend, port, rank, errors):
    if pid := os.fork():
        return pid
    signal.alarm(HANG_SECONDS)
    os.dup2(errors, 2)
    # The Gloo of torch 2.9 announces each connection.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    url = f"tcp://127.0.0.1:{port}"
    if scenario.startswith("stock_"):
        stock.init_process_group(backend, url, rank=rank, world_size=2)
        globals()[scenario](rank)
    else:
        kept.append(ddpffi.ProcessGroup.from_url(url, rank, 2, backend))
        globals()[scenario](kept[0])
    sys.exit()


def main():
    torch.set_num_threads(1)
    gc.freeze()
    for line in sys.stdin:
        with tempfile.TemporaryFile("w+") as errors:
            pids = [start_rank(*line.split(), rank, errors.fileno()) for rank in range(2)]
            codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
            errors.seek(0)
            print(json.dumps([codes, errors.read()]), flush=True)


if __name__ == "__main__":
    main()
