"""`ddpffi info`: what a bug report needs."""

import argparse
import array
import importlib.metadata
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ddpffi
from ddpffi._build.sources import PACKAGE
from ddpffi._build.torch_install import BuildError, find_cuda_headers, installed_torch
from ddpffi._launch.supervisor import Supervisor

_TIMEOUT_SECONDS = 60
_RANK_PROGRAM = """
import sys
sys.path[:] = sys.argv[4:]
from ddpffi._tools.cli.info import _run_rank
_run_rank(*sys.argv[1:4])
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options, of which there are none."""


def main(args: argparse.Namespace) -> int:
    """Print one fact a line, and return 1 if the library does not work."""

    def show(name: str, value: object) -> None:
        print(f"{name + ':':<15}{value}", flush=True)

    show("ddpffi", f"{ddpffi.__version__} in {PACKAGE}")
    show("python", f"{platform.python_version()}, cffi {importlib.metadata.version('cffi')}")
    show("system", f"{platform.platform()}, {len(os.sched_getaffinity(0))} usable cores")
    try:
        for name, value in _library_facts():
            show(name, value)
    except (BuildError, ddpffi.Error) as error:
        show("library", f"UNUSABLE. {error}")
        return 1

    failures = {backend: _test_two_ranks(backend) for backend in ("shm", "gloo")}
    show("shared memory", f"no: {failures['shm']}" if failures["shm"] else "yes")
    passed = " and ".join(backend for backend, failure in failures.items() if not failure)
    if failures["gloo"]:
        show("self-test", f"FAILED on gloo: {failures['gloo']}")
        return 1
    show("self-test", f"passed (two ranks all-reduced on {passed})")
    return 0


def _library_facts() -> Iterator[tuple[str, str]]:
    torch = installed_torch()
    kind = f"CUDA {torch.cuda_major}" if torch.cuda_major else "CPU"
    yield "torch", f"{torch.release} ({kind}) in {torch.folder}"

    from ddpffi._core.calls import result
    from ddpffi._core.native import ffi, lib, library_path

    def fact(name: bytes) -> str:
        return os.fsdecode(ffi.string(result("const char*", lib.ddpffi_info, name)))

    yield "library", str(library_path)
    yield "built for", f"torch {fact(b'torch_version')}, ABI version {lib.ddpffi_abi_version()}"
    backends = fact(b"backends").split(",")
    yield "backends", ", ".join(backends)
    yield "vector level", fact(b"vector_level")
    if "nccl" in backends:
        yield "CUDA", f"built in; GPUs found: {ddpffi.cuda.device_count()}"
    else:
        obstacle = find_cuda_headers(torch).obstacle or "it can be now: run `ddpffi build`"
        yield "CUDA", f"not built: {obstacle}"


def _test_two_ranks(backend: str) -> str:
    """Return why two processes could not all-reduce on a backend, or nothing if they could."""
    with tempfile.TemporaryDirectory() as folder, Supervisor() as supervisor:
        logs = [Path(folder, f"rank-{rank}") for rank in range(2)]
        for rank, log in enumerate(logs):
            arguments = [backend, f"{folder}/store", str(rank), *sys.path]
            command = [sys.executable, "-c", _RANK_PROGRAM, *arguments]
            with log.open("wb") as file:
                supervisor.start_command(rank, command, os.environ, file.fileno(), file.fileno())
        for rank, log in enumerate(logs):
            if (status := supervisor.wait(rank, 2 * _TIMEOUT_SECONDS)) is None:
                return "a rank hung"
            if status != 0:
                lines = log.read_text(errors="replace").splitlines()
                return lines[-1] if lines else f"a rank ended with status {status}"
    return ""


def _run_rank(backend: str, path: str, rank: str) -> None:
    values = array.array("f", [int(rank) + 1] * 1000)
    with (
        ddpffi.FileStore(path, 2) as store,
        ddpffi.ProcessGroup(
            store, int(rank), 2, backend=backend, timeout=_TIMEOUT_SECONDS
        ) as group,
    ):
        group.all_reduce(values)
    if set(values) != {3}:
        sys.exit(f"1 + 2 gave {sorted(set(values))}")
