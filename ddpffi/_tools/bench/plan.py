"""What a benchmark measures, and what it found."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

COLLECTIVES = (
    *("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "barrier"),
    *("all_reduce_async", "ping_pong", "ddp_step"),
)
# The collectives that overwrite each rank's input with the sum of all inputs.
SUMS_IN_PLACE = ("all_reduce", "all_reduce_async", "ddp_step")
LAYOUTS = ("contiguous", "transposed", "strided")
DTYPE_BYTES = {
    "float32": 4,
    "float64": 8,
    "float16": 2,
    "bfloat16": 2,
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "int64": 8,
}
BACKENDS = {
    "auto": "ddpffi's own choice, which across hosts is hierarchical",
    "shm": "ddpffi over shared memory",
    "shm-numpy": "the same, on NumPy arrays",
    "shm-empty": "the same, on tensors from pg.empty",
    "auto-int8": "a DDP step on auto, with int8_compress_hook",
    "auto-int4": "a DDP step on auto, with int4_compress_hook",
    "gloo": "ddpffi over Gloo",
    "gloo-unchecked": "the same, with check=False",
    "torch-gloo": "stock torch.distributed on Gloo",
    "torch-gloo-fp16": "a DDP step on the same, with torch's fp16_compress_hook",
    "torch-ddpffi": "stock torch.distributed on our backend for it",
    "mpi": "Open MPI or Intel MPI through mpi4py, on NumPy arrays",
    "deepspeed": "DeepSpeed's all-reduce over shared memory, which it compiles at first use",
}


class Case(NamedTuple):
    """One call to time. As in nccl-tests, its size is that of the larger of its two buffers."""

    collective: str
    dtype: str
    ranks: int
    elements: int
    layout: str = LAYOUTS[0]

    @property
    def size(self) -> int:
        """The size in bytes."""
        return self.elements * DTYPE_BYTES[self.dtype]

    @property
    def bus_factor(self) -> float:
        """What nccl-tests multiplies bandwidth by, to make it comparable between rank counts."""
        others = (self.ranks - 1) / self.ranks
        if self.collective in SUMS_IN_PLACE:
            return 2 * others
        return {"broadcast": 1.0, "ping_pong": 2.0}.get(self.collective, others)


@dataclass(frozen=True)
class Plan:
    """The sweep for one rank count."""

    ranks: int
    collectives: list[str]
    dtypes: list[str]
    sizes: list[int]
    backends: list[str]
    rounds: int
    round_seconds: float
    threads: int
    bind: bool
    layout: str

    def sweeps(self) -> Iterator[list[Case]]:
        """Yield the cases of each collective and dtype. Sizes round up to whole, equal parts."""
        for collective in self.collectives:
            if collective == "barrier":
                yield [Case(collective, self.dtypes[0], self.ranks, 0)]
                continue
            parts = 1 if collective in (*SUMS_IN_PLACE, "broadcast", "ping_pong") else self.ranks
            for dtype in self.dtypes:
                counts = {-(-size // (DTYPE_BYTES[dtype] * parts)) * parts for size in self.sizes}
                yield [
                    Case(collective, dtype, self.ranks, count, self.layout)
                    for count in sorted(counts)
                ]


@dataclass(frozen=True)
class Result:
    """One backend's figures for one case. A speedup is the peer's time divided by this one's."""

    collective: str
    dtype: str
    ranks: int
    bytes: int
    backend: str
    correct: bool
    microseconds: float
    round_microseconds: list[float]
    # The processor time of all ranks' processes together.
    cpu_microseconds: float
    algorithm_gb_per_s: float
    bus_gb_per_s: float
    speedup_over_mpi: float | None
    speedup_over_torch_gloo: float | None
    # What rank 0's host sent for one call. None on one host.
    wire_bytes: float | None = None

    @property
    def spread(self) -> float:
        """The gap between the slowest round and the fastest, as a part of the median."""
        return (max(self.round_microseconds) - min(self.round_microseconds)) / self.microseconds


def summarize(
    case: Case,
    times: dict[str, list[float]],
    cpu_times: dict[str, list[float]],
    wrong: set[str],
    wire_bytes: dict[str, float],
) -> list[Result]:
    """Return the results of a case, from each backend's microseconds a call in each round."""
    medians = {backend: statistics.median(rounds) for backend, rounds in times.items()}

    def speedup(backend: str, peer: str) -> float | None:
        return medians[peer] / medians[backend] if peer in medians else None

    return [
        Result(
            collective=case.collective,
            dtype=case.dtype,
            ranks=case.ranks,
            bytes=case.size,
            backend=backend,
            correct=backend not in wrong,
            microseconds=median,
            round_microseconds=times[backend],
            cpu_microseconds=statistics.median(cpu_times[backend]),
            algorithm_gb_per_s=case.size / median / 1000,
            bus_gb_per_s=case.size / median / 1000 * case.bus_factor,
            speedup_over_mpi=speedup(backend, "mpi"),
            speedup_over_torch_gloo=speedup(backend, "torch-gloo"),
            wire_bytes=wire_bytes.get(backend),
        )
        for backend, median in medians.items()
    ]
