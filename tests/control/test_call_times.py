"""Where the time of calls goes, by `stats()`, the caller's own clock and torch's profiler."""

import threading
import time

import pytest
import torch

import ddpffi

PARTS = "seconds_queued", "seconds_waiting", "seconds_moving"
DELAY = 0.2


def times(group, kind):
    entry = group.stats()["kinds"][kind]
    return [entry[part] for part in PARTS]


def wait_for_the_last_rank(parent):
    """Return the caller's own measure of a late call and of one queued behind it, and stats()."""
    tensor = torch.ones(1 << 20)
    # A pool's own group has counted the calls of earlier tests.
    with parent.new_group(range(parent.size)) as group:
        group.barrier()
        time.sleep(DELAY * (group.rank == group.size - 1))
        start = time.monotonic()
        first = group.all_reduce(tensor, async_op=True)
        group.broadcast(torch.ones(1), 0)
        passed = time.monotonic() - start
        first.wait()
        return passed, times(group, "all_reduce"), times(group, "broadcast")


def check_late_call(results):
    for passed, (queued, waiting, moving), behind in results[:-1]:
        assert waiting > DELAY / 2
        assert moving > 0
        assert queued + waiting + moving <= passed
        assert behind[0] > DELAY / 2
        assert passed - DELAY / 2 < sum(behind) <= passed
    _, (_, waiting, moving), _ = results[-1]
    assert waiting < DELAY / 2
    assert moving > 0


def test_a_late_rank_is_waited_for_and_the_next_call_is_queued(threads, backend):
    check_late_call(threads(wait_for_the_last_rank, ranks=2, backend=backend))


def test_every_rank_of_a_host_waits_for_a_late_rank_of_another(on_hosts):
    check_late_call(on_hosts(wait_for_the_last_rank, topology=(0, 0, 1)))


def test_calls_are_counted_by_kind_beyond_the_length_of_the_log(threads):
    def body(group):
        for _ in range(600):
            group.all_reduce(torch.ones(2))
            group.send(torch.ones(3), 1) if group.rank == 0 else group.recv(torch.ones(3), 0)
        group.barrier()
        return {
            name: (kind["calls"], kind["bytes"]) for name, kind in group.stats()["kinds"].items()
        }

    for message, kinds in zip(("send", "recv"), threads(body, ranks=2), strict=True):
        assert kinds == {"all_reduce": (600, 4800), message: (600, 7200), "barrier": (1, 0)}


@pytest.mark.parametrize("count", [1, 1 << 20])
def test_a_receive_waits_until_its_send_is_posted(threads, count):
    posted = threading.Event()

    def body(group):
        if group.rank == 0:
            posted.wait()
            time.sleep(DELAY)
            return group.send(torch.ones(count), 1)
        start = time.monotonic()
        work = group.irecv(torch.ones(count), 0)
        posted.set()
        work.wait()
        return time.monotonic() - start, times(group, "recv")

    passed, (queued, waiting, moving) = threads(body, ranks=2)[1]
    assert (queued, moving > 0) == (0, count > 1)
    assert DELAY <= waiting <= passed - moving


def test_the_profiler_agrees_and_counts_no_time_in_the_queue():
    def profile(group, start):
        with torch.profiler.profile() as profiler:
            group.barrier()
            time.sleep(DELAY * group.rank)
            for work in [start(torch.ones(9)) for _ in range(10)]:
                work.wait()
        events = [event for event in profiler.events() if event.name == "ddpffi:all_reduce"]
        return [event.time_range.elapsed_us() / 1e6 for event in events], times(group, "all_reduce")

    def work(rank):
        with ddpffi.ProcessGroup.from_env() as ours, ours.new_group([0, 1]) as torchs:
            return [
                profile(ours, lambda tensor: ours.all_reduce(tensor, async_op=True)),
                profile(torchs, lambda tensor: torchs.as_torch().allreduce([tensor])),
            ]

    for seconds, (queued, waiting, moving) in ddpffi.spawn(work, nprocs=2)[0]:
        assert len(seconds) == 10
        assert queued > 9 * DELAY / 2
        assert sum(seconds) == pytest.approx(waiting + moving, abs=DELAY / 4)
