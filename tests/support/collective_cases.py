"""One call of any collective, as data, and what each rank must find after it."""

import zlib
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from ddpffi import ReduceOp
from ddpffi.testing import (
    DTYPES,
    Guarded,
    Layout,
    assert_reduced,
    assert_same,
    is_reducible,
    random_tensor,
    strategies,
)


@dataclass(frozen=True)
class Case:
    name: str
    dtype: torch.dtype = torch.float32
    shape: tuple[int, ...] = (3,)
    op: ReduceOp = ReduceOp.SUM
    root: int = 0
    seed: int = 0
    special: bool = False
    # These repeat: over a rank's tensors, over the parts of an uneven call, and over the ranks.
    layouts: tuple[Layout, ...] = (Layout(),)
    rows: tuple[int, ...] | None = None
    factors: tuple[float, ...] = (2.0, -3.0, 0.0, 5.0)
    # Replicas, or tensors to coalesce.
    count: int = 1
    async_op: bool = False
    device: str = "cpu"


class Trial:
    """Makes a case's call on one rank. An expectation is a tensor, or a list of terms to reduce."""

    def __init__(self, group, case):
        self.group, self.case = group, case
        self.rank, self.ranks = group.rank, range(group.size)
        self.root = case.root % group.size
        self.factors = [case.factors[rank % len(case.factors)] for rank in self.ranks]
        self.op = case.op(self.factors[self.rank]) if case.op is ReduceOp.PREMUL_SUM else case.op
        self.tracked = []

    def part(self, sender, index=0, key=None):
        """The values that `sender` gives. Parts with one `key` have one shape."""
        case, shape = self.case, self.case.shape
        if case.rows and key is not None:
            shape = (case.rows[key % len(case.rows)], *shape)
        seed = (case.seed * 64 + sender) * 64 + index
        return random_tensor(shape, case.dtype, seed, special=case.special)

    def terms(self, index=0, key=None):
        return [self.part(rank, index, key) for rank in self.ranks]

    def tensor(self, values, expected=None):
        """A tensor that holds `values`, and must end with them unless another end is expected."""
        layouts = self.case.layouts
        layout = layouts[(self.rank + len(self.tracked)) % len(layouts)]
        guarded = Guarded(values.to(self.case.device), layout)
        self.tracked.append((guarded, values if expected is None else expected))
        return guarded.tensor

    def output(self, expected):
        like = expected[0] if isinstance(expected, list) else expected
        return self.tensor(random_tensor(like.shape, like.dtype, 2**40), expected)

    def call(self, name, *args, **options):
        work = getattr(self.group, name)(*args, async_op=self.case.async_op, **options)
        assert work.wait() if self.case.async_op else work is None

    def verify(self):
        """Return a checksum of each reduced result."""
        sums = []
        for guarded, expected in self.tracked:
            found = guarded.values()
            if isinstance(expected, list):
                each = len(expected) // len(self.ranks)
                factors = [factor for factor in self.factors for _ in range(each)]
                assert_reduced(found, expected, self.case.op, factors)
                # Reading a negated view may change the sign of a NaN.
                if self.case.special and found.dtype.is_floating_point and found.itemsize > 1:
                    found = found.nan_to_num()
                sums.append(zlib.crc32(found.reshape(-1).view(torch.uint8).numpy()))
            else:
                assert_same(found, expected)
        return sums

    def all_reduce(self):
        indices = range(self.case.count)
        terms = [self.part(rank, index) for rank in self.ranks for index in indices]
        replicas = [self.tensor(self.part(self.rank, index), terms) for index in indices]
        self.call("all_reduce", replicas if len(replicas) > 1 else replicas[0], self.op)

    def all_reduce_coalesced(self):
        terms = [self.terms(index, index) for index in range(self.case.count)]
        self.call("all_reduce_coalesced", [self.tensor(t[self.rank], t) for t in terms], self.op)

    def reduce(self):
        terms = self.terms()
        tensor = self.tensor(terms[self.rank], terms if self.rank == self.root else None)
        self.call("reduce", tensor, self.root, self.op)

    def reduce_scatter(self):
        inputs = [self.tensor(self.part(self.rank, rank, rank)) for rank in self.ranks]
        self.call("reduce_scatter", self.output(self.terms(self.rank, self.rank)), inputs, self.op)

    def reduce_scatter_tensor(self):
        whole = self.tensor(torch.stack([self.part(self.rank, rank) for rank in self.ranks]))
        self.call("reduce_scatter_tensor", self.output(self.terms(self.rank)), whole, self.op)

    def broadcast(self):
        chosen = self.case.seed % self.case.count
        sent = self.part(self.root, chosen)
        replicas = [self.tensor(self.part(self.rank, i), sent) for i in range(self.case.count)]
        tensor = replicas if len(replicas) > 1 else replicas[0]
        self.call("broadcast", tensor, self.root, root_tensor=chosen)

    def broadcast_coalesced(self):
        tensors = [
            self.tensor(self.part(self.rank, index, index), self.part(self.root, index, index))
            for index in range(self.case.count)
        ]
        self.call("broadcast_coalesced", tensors, self.case.seed, self.root)

    def all_gather(self):
        parts = [self.part(rank, key=rank) for rank in self.ranks]
        self.call("all_gather", list(map(self.output, parts)), self.tensor(parts[self.rank]))

    def all_gather_into_tensor(self):
        parts = self.terms()
        whole = self.output(torch.stack(parts))
        self.call("all_gather_into_tensor", whole, self.tensor(parts[self.rank]))

    def gather(self):
        parts = [self.part(rank, key=rank) for rank in self.ranks]
        outputs = list(map(self.output, parts)) if self.rank == self.root else None
        self.call("gather", self.tensor(parts[self.rank]), outputs, self.root)

    def scatter(self):
        parts = [self.part(self.root, rank, rank) for rank in self.ranks]
        inputs = list(map(self.tensor, parts)) if self.rank == self.root else None
        self.call("scatter", self.output(parts[self.rank]), inputs, self.root)

    def exchanged_parts(self):
        sent = [self.part(self.rank, rank, 5 * self.rank + rank) for rank in self.ranks]
        return sent, [self.part(rank, self.rank, 5 * rank + self.rank) for rank in self.ranks]

    def all_to_all(self):
        sent, received = self.exchanged_parts()
        self.call("all_to_all", list(map(self.output, received)), list(map(self.tensor, sent)))

    def all_to_all_single(self):
        sent, received = self.exchanged_parts()
        join = torch.cat if self.case.rows else torch.stack
        splits = [list(map(len, parts)) for parts in (received, sent) if self.case.rows]
        self.call(
            "all_to_all_single", self.output(join(received)), self.tensor(join(sent)), *splits
        )

    def send_and_recv(self):
        """Around a ring."""
        size, tag = len(self.ranks), self.case.seed
        if size == 1:
            return
        source = (self.rank - 1) % size
        sent = self.tensor(self.part(self.rank, key=self.rank))
        received = self.output(self.part(source, key=source))
        work = self.group.isend(sent, (self.rank + 1) % size, tag)
        named = source if self.root else None
        if self.case.async_op:
            receiving = self.group.irecv(received, named, tag)
            assert receiving.wait()
            assert receiving.source_rank() == source
        else:
            assert self.group.recv(received, named, tag) == source
        work.wait()


REDUCING = ["all_reduce", "all_reduce_coalesced", "reduce"]
REDUCING += ["reduce_scatter", "reduce_scatter_tensor"]
MOVING = ["broadcast", "broadcast_coalesced", "all_gather", "all_gather_into_tensor", "gather"]
MOVING += ["scatter", "all_to_all", "all_to_all_single", "send_and_recv"]


REDUCTIONS = [(dtype, op) for dtype in DTYPES for op in ReduceOp if is_reducible(dtype, op)]


def tuples(elements, most):
    return st.lists(elements, min_size=1, max_size=most).map(tuple)


@st.composite
def cases(draw, name):
    op = draw(strategies.reduce_ops()) if name in REDUCING else None
    dtype = draw(strategies.dtypes(op))
    whole = not (dtype.is_floating_point or dtype.is_complex)
    factors = st.integers(-300, 300).map(lambda number: number / (1 if whole else 70))
    return Case(
        name,
        dtype,
        draw(strategies.shapes(3)),
        op or ReduceOp.SUM,
        root=draw(st.integers(0, 3)),
        seed=draw(st.integers(0, 400)),
        special=draw(st.booleans()),
        layouts=draw(tuples(strategies.layouts(numpy=True), 3)),
        rows=draw(st.none() | tuples(st.integers(0, 5), 4)),
        factors=draw(tuples(factors, 4)) if op is ReduceOp.PREMUL_SUM else (1,),
        count=draw(st.integers(1, 3)),
        async_op=draw(st.booleans()),
    )


def every_reduction(name="all_reduce"):
    # Two of the kernels' blocks, and a tail that no vector width divides.
    return [Case(name, dtype, (1061,), op, special=True) for dtype, op in REDUCTIONS]


def perform(group, cases):
    """Make and verify each call, and return the checksums of what all ranks must have alike."""
    sums = []
    for case in cases:
        trial = Trial(group, case)
        try:
            getattr(trial, case.name)()
            found = trial.verify()
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from error
        if case.name.startswith("all_reduce"):
            sums.append(found)
    return sums


def check(run, cases, **options):
    """Perform the cases on every rank, and require the same bits on all."""
    first, *others = run(perform, list(cases), **options)
    assert all(sums == first for sums in others)
    return first
