"""Calls on objects: what they cost, and that every refusal and every thread keeps its place."""

import errno
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import ddpffi


@pytest.fixture
def run(pool, backend):
    return lambda fn, *args, ranks=2: pool.run(fn, *args, ranks=ranks, backend=backend)


def test_a_send_that_cannot_be_pickled_fails_its_own_receive(run):
    def move(group):
        if group.rank == 0:
            with pytest.raises(TypeError, match="pickle"):
                group.send_object_list([threading.Lock()], 1)
            return group.send_object_list(["next"], 1)
        box = ["untouched"]
        with pytest.raises(ddpffi.MismatchError, match="pickle") as caught:
            group.recv_object_list(box, 0)
        assert (box, caught.value.ranks) == (["untouched"], (0,))
        group.recv_object_list(box, 0)
        return box

    assert run(move)[1] == ["next"]


@pytest.mark.parametrize("box", [None, (0,)])
def test_a_receive_with_no_room_fails_its_own_send(run, box):
    def move(group):
        if group.rank == 0:
            with pytest.raises(ddpffi.MismatchError, match="must be a list"):
                group.send_object_list(["lost" * 1000], 1)
            return group.send_object_list(["next"], 1)
        with pytest.raises(TypeError, match="must be a list"):
            group.recv_object_list(box, 0)
        group.recv_object_list(received := [0], 0)
        return received

    assert run(move)[1] == ["next"]


def test_a_tensor_is_not_taken_for_objects(run):
    def move(group):
        with pytest.raises(ddpffi.MismatchError, match=r"rank 0 sent int64\[1\]"):
            if group.rank == 0:
                group.send(torch.zeros(1, dtype=torch.int64), 1)
            else:
                group.recv_object_list([0], 0)

    run(move)


@pytest.mark.parametrize("length", [10, 2000, 100_000])
def test_objects_are_not_taken_for_a_tensor(run, length):
    def move(group):
        with pytest.raises(ddpffi.MismatchError, match="rank 0 sent 1 values"):
            if group.rank == 0:
                group.send_object_list(["x" * length], 1)
            else:
                group.recv(torch.zeros(3), 0)
        group.barrier()

    run(move)


@pytest.mark.slow
def test_a_list_may_have_over_a_million_objects():
    def move(rank):
        numbers = list(range(1_100_000)) if rank == 0 else [None] * 1_100_000
        with ddpffi.ProcessGroup.from_env() as group:
            group.broadcast_object_list(numbers)
        return numbers == list(range(1_100_000))

    assert ddpffi.spawn(move, nprocs=2) == [True, True]


def test_threads_share_a_tag(run):
    # On each side of what fits in a first message, and of what is sent with its announcement.
    lengths = [0, *range(950, 1000, 5), 20_000, 300_000]

    def message(rank, number):
        return [(rank, number), bytes([number]) * lengths[number % len(lengths)]]

    def receive(group, source):
        sender = group.recv_object_list(box := [0, 0], source, 7)
        assert box == message(sender, box[0][1])
        return box[0]

    def move(group):
        with ThreadPoolExecutor(4) as threads:
            if group.rank:
                messages = [message(group.rank, number) for number in range(60)]
                return list(threads.map(lambda each: group.send_object_list(each, 0, 7), messages))
            named = list(threads.map(receive, [group] * 40, [1, 2] * 20))
            return named + list(threads.map(receive, [group] * 80, [None] * 80))

    assert sorted(run(move, ranks=3)[0]) == [(rank, n) for rank in (1, 2) for n in range(60)]


def kilobytes(name):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name))


@pytest.mark.parametrize("name", ["all_gather", "gather", "scatter"])
def test_one_large_object_does_not_make_the_others_large(pool, name):
    size = 32 << 20

    def move(group):
        mine, box = b"x" * size if group.rank == 1 else group.rank, [0] * 4
        Path("/proc/self/clear_refs").write_text("5")
        # The shared staging memory has a bound of its own.
        before = kilobytes("VmHWM") - kilobytes("RssShmem")
        if name == "scatter":
            group.scatter_object_list(box, [0, mine, 2, 3] if group.rank == 1 else None, 1)
            assert group.rank == 1 or box[0] == group.rank
        else:
            getattr(group, f"{name}_object")(
                *([box, mine] if name == "all_gather" else [mine, box])
            )
            assert group.rank or [box[0], len(box[1]), *box[2:]] == [0, size, 2, 3]
        return (kilobytes("VmHWM") - kilobytes("RssShmem") - before) * 1024 / size

    # Rank 0 needs the pickle and the object, if it gets the large one at all.
    assert pool.run(move, backend="shm")[0] < (0.5 if name == "scatter" else 2.5)


@pytest.mark.parametrize("name", ["broadcast", "send"])
def test_a_rank_with_no_memory_for_an_object_leaves_nobody_waiting(pool, name):
    def move(group):
        box, limits = [b"x" * (100 << 20) if group.rank == 0 else 0], resource.RLIMIT_DATA
        if group.rank == 0 and name == "send":
            with pytest.raises(ddpffi.MismatchError):
                group.send_object_list(box, 1)
        elif group.rank == 0:
            with pytest.raises(ddpffi.MismatchError, match="out of memory"):
                group.broadcast_object_list(box)
        else:
            before = resource.getrlimit(limits)
            resource.setrlimit(limits, (kilobytes("VmData") * 1024 + (50 << 20), before[1]))
            try:
                with pytest.raises(ddpffi.SystemCallError) as caught:
                    (group.recv_object_list if name == "send" else group.broadcast_object_list)(box)
                assert caught.value.errno == errno.ENOMEM
            finally:
                resource.setrlimit(limits, before)
        group.all_gather_object(everyone := [0, 0], group.rank + 1)
        return everyone

    assert pool.run(move, ranks=2, backend="shm") == [[1, 2]] * 2
