"""The distributed tests that ship with torch pass on ddpffi if they pass on Gloo."""

import collections
from pathlib import Path

import pytest
from launching import RUN, started

SIZE = 3
# They match Gloo's error messages, or its name in DDP's log.
GLOOS_WORDING = {
    "test_barrier_timeout_full_group",
    "test_barrier_timeout_global",
    "test_ddp_logging_data_cpu",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
}


def failures_in(folder, flags, names=()):
    """Run the suite. Return the tracebacks of each test that failed, and a count of outcomes."""
    folder.mkdir()
    suite = Path(__file__).with_name("torch_own_suite.py")
    command = [*RUN, "--nproc-per-node", SIZE, "--max-restarts", 20, *flags, suite, folder, *names]
    with (
        open(folder / "log", "w") as log,
        started(*command, env={"GLOO_SOCKET_IFNAME": "lo"}, stdout=log, stderr=log) as job,
    ):
        assert job.wait() == 0, (folder / "log").read_text()[-5000:]
    failures, counts = {}, collections.Counter()
    for first in folder.glob("*.0"):
        outcomes = {path.read_text() for path in folder.glob(f"{first.stem}.[0-9]")}
        if tracebacks := outcomes - {"passed", "skipped"}:
            failures[first.stem] = tracebacks
        counts["failed" if tracebacks else min(outcomes)] += 1
    return failures, counts


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_what_passes_on_gloo_passes_on_ddpffi(tmp_path):
    failures, counts = failures_in(tmp_path / "ours", ["--replace-gloo"])
    print(counts)
    assert counts["passed"] >= 190
    # Many need a real GPU, NCCL or torchvision.
    failures_on_gloo, _ = failures_in(tmp_path / "gloo", [], sorted(failures))
    excused = GLOOS_WORDING | failures_on_gloo.keys()
    assert {name: why for name, why in failures.items() if name not in excused} == {}
