"""Benchmark results as a table and as a plot."""

import contextlib
import importlib.metadata
import io
import platform
from pathlib import Path

import ddpffi
from ddpffi._launch.environment import usable_cores
from ddpffi._tools.bench.plan import Case, Result

_ROW = "{:>10}  {:<16}{:>13}{:>8}{:>13}{:>12}{:>12}{:>9}{:>15}{:>12}  {}"


def describe_machine() -> dict[str, object]:
    """Return the hardware and the versions that the figures depend on."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    facts = {
        "cpu": next(models, platform.machine()),
        "cores": usable_cores(),
        "python": platform.python_version(),
        "ddpffi": ddpffi.__version__,
    }
    for package in ("torch", "mpi4py"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def format_size(size: float) -> str:
    """Return a byte count in the largest unit that divides it."""
    for unit, factor in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size and size % factor == 0:
            return f"{size // factor:.0f} {unit}"
    return f"{size:.0f} B"


def _title(each: Case | Result) -> str:
    dtype = "" if each.collective == "barrier" else f"{each.dtype}, "
    return f"{each.collective}, {dtype}{each.ranks} ranks"


def heading(case: Case) -> str:
    """Return the top of the table that a case belongs in."""
    columns = ["size", "backend", "time (us)", "spread", "CPU (us)", "algbw GB/s", "busbw GB/s"]
    return f"\n{_title(case)}\n" + _ROW.format(
        *columns, "vs mpi", "vs torch-gloo", "wire bytes", "check"
    )


def rows(case: Case, results: list[Result]) -> str:
    """Return a case's part of the table."""
    lines = [
        _ROW.format(
            format_size(each.bytes),
            each.backend,
            f"{each.microseconds:,.2f}",
            f"{each.spread:.0%}",
            f"{each.cpu_microseconds:,.1f}",
            f"{each.algorithm_gb_per_s:.3f}",
            f"{each.bus_gb_per_s:.3f}",
            *(
                "-" if ratio is None else f"{ratio:.2f}x"
                for ratio in (each.speedup_over_mpi, each.speedup_over_torch_gloo)
            ),
            "-" if each.wire_bytes is None else f"{each.wire_bytes:,.0f}",
            "ok" if each.correct else "WRONG",
        )
        for each in results
    ]
    return "\n".join(lines) or f"{format_size(case.size):>10}  no chosen backend can do this"


def plot(results: list[Result], file_format: str) -> bytes:
    """Return an image of latency and bus bandwidth against size, with a row for each table."""
    from matplotlib.figure import Figure

    tables: dict[str, list[Result]] = {}
    for each in results:
        if each.bytes:
            tables.setdefault(_title(each), []).append(each)
    # There are more backends than colours, so only those that ran take one.
    backends = dict.fromkeys(each.backend for each in results)
    height = max(1, len(tables))
    figure = Figure(figsize=(11, 4 * height), layout="constrained")
    panels = figure.subplots(height, 2, squeeze=False)
    for (title, table), (latency, bandwidth) in zip(tables.items(), panels, strict=False):
        for index, backend in enumerate(backends):
            if line := [each for each in table if each.backend == backend]:
                sizes = [each.bytes for each in line]
                style = f"C{index}o" + ("--" if backend in ("mpi", "torch-gloo") else "-")
                latency.plot(sizes, [each.microseconds for each in line], style)
                bandwidth.plot(sizes, [each.bus_gb_per_s for each in line], style, label=backend)
        latency.set(yscale="log", ylabel="time (\N{MICRO SIGN}s)")
        bandwidth.set(ylabel="bus bandwidth (GB/s)")
        bandwidth.legend()
        for axes in (latency, bandwidth):
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(lambda size, _: format_size(size))
            axes.set(title=title, xlabel="size")
            axes.tick_params("x", labelrotation=30)
            axes.grid(alpha=0.3)
    image = io.BytesIO()
    figure.savefig(image, format=file_format)
    return image.getvalue()
