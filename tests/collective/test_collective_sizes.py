"""Sizes around every boundary at which a backend could change its method, and huge ones."""

import itertools
import re
from pathlib import Path

import pytest
import torch

from ddpffi import ReduceOp
from ddpffi.testing import RankPool, assert_same, random_tensor

MIB = 1 << 20
POWERS = [2**exponent for exponent in range(5, 23)]
GUARD = -7


def counts_around(sizes):
    """In elements of four bytes."""
    return sorted({size // 4 + change for size in sizes for change in (-1, 0, 1)})


class Sweep:
    """Parts are windows of one random tensor, so that large ones cost little to make."""

    def __init__(self, group, largest=POWERS[-1]):
        self.group, self.rank, self.ranks = group, group.rank, range(group.size)
        capacity = largest // 4 * group.size + 1000
        self.noise = random_tensor((capacity,), torch.int32, 0)
        self.ordinary, self.shared = (
            torch.empty_like(self.noise),
            group.empty(capacity, torch.int32),
        )

    def part(self, sender, count, index=0):
        return self.noise[sender * 17 + index * 3 :][:count]

    def total(self, count, index=0):
        total = self.part(0, count, index).clone()
        for rank in self.ranks[1:]:
            total += self.part(rank, count, index)
        return total

    def require(self, name, call, expected, start=None, memory=None):
        """`call(output)` must give `expected`, and leave the output's neighbours alone."""
        padded = (self.ordinary if memory is None else memory)[: len(expected) + 64].fill_(GUARD)
        output = padded[32:-32]
        call(output if start is None else output.copy_(start))
        assert torch.equal(output, expected), f"{name} of {len(expected)} elements"
        assert padded[:32].tolist() + padded[-32:].tolist() == [GUARD] * 64, name

    def whole_tensors(self, count):
        group, root = self.group, count % self.group.size
        mine, total = self.part(self.rank, count), self.total(count)
        self.require("all_reduce", group.all_reduce, total, mine)
        self.require("all_reduce in place", group.all_reduce, total, mine, self.shared)
        kept = total if self.rank == root else mine
        self.require("reduce", lambda out: group.reduce(out, root), kept, mine)
        self.require(
            "broadcast", lambda out: group.broadcast(out, root), self.part(root, count), mine
        )

    def parts(self, count):
        group, rank = self.group, self.rank
        sent = torch.cat([self.part(rank, count, peer) for peer in self.ranks])
        firsts = torch.cat([self.part(peer, count) for peer in self.ranks])
        received = torch.cat([self.part(peer, count, rank) for peer in self.ranks])
        total = self.total(count, rank)
        self.require(
            "all_gather", lambda out: group.all_gather_into_tensor(out, sent[:count]), firsts
        )
        self.require("all_to_all", lambda out: group.all_to_all_single(out, sent), received)
        self.require("reduce_scatter", lambda out: group.reduce_scatter_tensor(out, sent), total)

    def messages(self, count):
        source = (self.rank - 1) % self.group.size
        work = self.group.isend(self.part(self.rank, count), (self.rank + 1) % self.group.size)
        self.require("recv", lambda out: self.group.recv(out, source), self.part(source, count))
        work.wait()


def sweep_sizes(group):
    sweep, ranks = Sweep(group), group.size
    for count in counts_around(POWERS + [power * ranks for power in POWERS]):
        sweep.whole_tensors(count)
    # A rank's share of a buffer is rounded down to whole cache lines.
    for count in counts_around(POWERS + [power // ranks // 64 * 64 for power in POWERS[3:]]):
        sweep.parts(count)
    for count in counts_around(POWERS):
        sweep.messages(count)


@pytest.mark.parametrize(
    ("backend", "ranks", "reads_peers"),
    [("shm", 2, "1"), ("shm", 2, "0"), ("shm", 3, "0"), ("shm", 4, "1"), ("gloo", 3, "0")],
)
def test_sizes_around_powers_of_two(pool, backend, ranks, reads_peers):
    def sweep(parent):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DDPFFI_READ_PEER_MEMORY", reads_peers)
            with parent.split(0) as group:
                sweep_sizes(group)

    pool.run(sweep, ranks=ranks, backend=backend, timeout=240)


def beyond_the_cache(group):
    sweep = Sweep(group, 17 * MIB)
    sweep.whole_tensors(17 * MIB // 4 - 3)
    sweep.parts(6 * MIB // 4 + 5)


def pairs_of_floats(group):
    """Two terms leave no choice of rounding, so the bits must be plain torch's."""
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype, op in itertools.product(dtypes, [ReduceOp.SUM, ReduceOp.AVG]):
        terms = [random_tensor((150_011,), dtype, seed, special=True) for seed in range(2)]
        wide = torch.promote_types(dtype, torch.float32)
        expected = sum(terms[1:], terms[0].to(wide)) / (2 if op is ReduceOp.AVG else 1)
        for memory in torch.empty(150_012, dtype=dtype), group.empty(150_012, dtype):
            tensor = memory[1:].copy_(terms[group.rank])
            group.all_reduce(tensor, op)
            assert_same(tensor, expected.to(dtype))
        # So large that the output, which starts inside a cache line, is written past the cache.
        repeats = 3 * MIB // terms[0].nbytes + 1
        memory = torch.full((150_011 * repeats + 2,), GUARD, dtype=dtype)
        group.reduce_scatter_tensor(memory[1:-1], terms[group.rank].repeat(2 * repeats), op)
        assert_same(memory[1:-1], expected.to(dtype).repeat(repeats))
        assert memory[0] == memory[-1] == GUARD


@pytest.mark.parametrize("level", ["baseline", "avx2", "avx512"])
def test_the_fused_and_streaming_loops_of_each_vector_level(level):
    with RankPool(3, env={"DDPFFI_VECTOR_LEVEL": level}) as ranks:
        ranks.run(pairs_of_floats, ranks=2, backend="shm")
        for count in (2, 3):
            ranks.run(beyond_the_cache, ranks=count, backend="shm")


def status_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def shared_bytes():
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:ddpffi" in line]
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


@pytest.mark.parametrize("ranks", [2, 4])
def test_staging_memory_does_not_grow_with_the_message(pool, ranks):
    def measure(group):
        large, other = torch.ones(12 * MIB), torch.ones(12 * MIB)
        before = status_bytes("VmHWM") - status_bytes("RssShmem")
        group.all_reduce(large)
        group.broadcast(large)
        group.all_to_all_single(other, large)
        group.reduce_scatter_tensor(other[: len(large) // ranks], large)
        work = group.isend(large, (group.rank + 1) % ranks)
        group.recv(other)
        work.wait()
        private = status_bytes("VmHWM") - status_bytes("RssShmem") - before
        return shared_bytes() / ranks, private

    pool.restart()
    for shared, private in pool.run(measure, ranks=ranks, backend="shm"):
        # Only a contended host touches most of the shared part.
        assert 0 < shared <= 33 * MIB
        assert private <= 8 * MIB


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_more_than_two_to_the_31_elements(pool, backend):
    count, period = 2**31 + 251 * 1000 - 2**31 % 251, 251

    def huge(group):
        pattern = torch.arange(period, dtype=torch.uint8)
        rows = (pattern + group.rank).repeat(count // period, 1)

        def require(row):
            for block in rows.split(100_000):
                assert torch.equal(block, row.expand_as(block))

        group.all_reduce(rows, timeout=600)
        require(pattern * 2 + 1)
        rows += group.rank
        group.broadcast(rows, 1, timeout=600)
        require(pattern * 2 + 2)
        rows += group.rank
        group.all_reduce(rows, ReduceOp.AVG, timeout=600)
        require(pattern * 2 + 2)
        if group.rank == 0:
            group.send(rows.copy_(pattern), 1, timeout=600)
        else:
            group.recv(rows, 0, timeout=600)
        require(pattern)

    pool.run(huge, ranks=2, backend=backend, timeout=1000)
