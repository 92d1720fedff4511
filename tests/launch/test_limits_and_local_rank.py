"""What the library reads from cgroups and from the launchers' variables."""

import json
import os
import subprocess
import sys

import pytest
from launching import run

import ddpffi
from ddpffi._core.calls import result

PHYSICAL_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
PRINT_LIMITS = """
from ddpffi import ffi, lib
limits = ffi.new("int64_t[2]")
assert not lib.ddpffi_resource_limits(limits, limits + 1)
print(list(limits))
"""
# In a mount namespace of its own, so that only this one process sees the two made-up files.
UNSHARE = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
OVERLAY = 'for name in cgroup mountinfo; do mount --bind "$0/$name" /proc/$$/$name || exit; done'
V2 = ("/", "v2", "cgroup2 cgroup2 rw")
V1_CPU = ("/", "cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct")
V1_MEMORY = ("/", "memory", "cgroup cgroup rw,memory")


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100}


# The lines of /proc/self/cgroup, the mounts, their files, and the limits on cores and memory.
CGROUPS = {
    "v2 ancestors": (
        "0::/job/step",
        [V2],
        {
            "v2/job/step/cpu.max": "max 100000",
            "v2/job/cpu.max": "50000 100000",
            "v2/job/step/memory.max": 9000,
            "v2/job/memory.max": "max",
            "v2/memory.max": 7000,
        },
        (1, 7000),
    ),
    "a part of a core rounds up": ("0::/", [V2], {"v2/cpu.max": "101 100"}, (2, None)),
    "a container's mount, with escapes": (
        "0::/pod\\x2d1/task",
        [("/pod\\134x2d1", "a\\040b", V2[2])],
        {"a b/cpu.max": "1 100000", "a b/task/memory.max": 5000},
        (1, 5000),
    ),
    "another cgroup's mount": (
        "0::/pod10",
        [("/pod1", "v2", V2[2])],
        {"v2/cpu.max": "100 100", "v2/memory.max": 5000},
        (None, None),
    ),
    "v1 with no cpu link": (
        "2:memory:/b\n1:cpu,cpuacct:/a\n0::/",
        [V1_CPU, V1_MEMORY, V2],
        {
            **v1_quota("cpu,cpuacct/a", 100),
            "memory/a/memory.limit_in_bytes": 1000,
            "memory/b/memory.limit_in_bytes": 3000,
        },
        (1, 3000),
    ),
    "v1 with no limits": (
        "3:cpuset:/a\n2:memory:/\n1:cpu,cpuacct:/",
        [V1_CPU, V1_MEMORY],
        {
            **v1_quota("cpu,cpuacct", -1),
            **v1_quota("cpu,cpuacct/a", 100),
            "memory/memory.limit_in_bytes": 2**63 - 4096,
        },
        (None, None),
    ),
}


@pytest.mark.parametrize(
    ("memberships", "mounts", "files", "limits"), CGROUPS.values(), ids=CGROUPS
)
def test_the_limits_are_the_least_of_the_hosts_and_the_cgroups(
    tmp_path, memberships, mounts, files, limits
):
    mountinfo = [
        f"36 27 0:32 {root} {tmp_path}/{point} rw shared:9 - {kind}" for root, point, kind in mounts
    ]
    for name, text in {"cgroup": memberships, "mountinfo": "\n".join(mountinfo), **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    if subprocess.run([*UNSHARE, OVERLAY, tmp_path], capture_output=True).returncode != 0:
        pytest.skip("needs a mount namespace")

    output, _ = run(*UNSHARE, f'{OVERLAY}; exec "$@"', tmp_path, sys.executable, "-c", PRINT_LIMITS)
    cores = len(os.sched_getaffinity(0))
    assert json.loads(output) == [min(cores, limits[0] or cores), limits[1] or PHYSICAL_MEMORY]


@pytest.fixture
def ask(monkeypatch):
    """A function that returns the local rank and the world size, given the only variables set."""

    def ask(variables):
        for name in list(os.environ):
            if name.startswith(("RANK", "LOCAL_", "WORLD_", "OMPI_", "PMI_", "MPI_", "SLURM_")):
                monkeypatch.delenv(name)
        for setting in filter(None, variables.split(",")):
            monkeypatch.setenv(*setting.split("="))
        functions = ddpffi.lib.ddpffi_local_rank, ddpffi.lib.ddpffi_world_size
        return tuple(result("int64_t", function) for function in functions)

    return ask


SLURM = "SLURM_JOB_NAME=job,SLURM_NTASKS=8,SLURM_PROCID=5,SLURM_LOCALID=1"
STEP = f"{SLURM},SLURM_STEP_ID=0,SLURM_STEP_NUM_TASKS=6"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (-1, -1)),
        ("LOCAL_RANK=3", (3, -1)),
        ("RANK=1,WORLD_SIZE=2", (-1, 2)),
        ("OMPI_COMM_WORLD_RANK=3,OMPI_COMM_WORLD_LOCAL_RANK=1,OMPI_COMM_WORLD_SIZE=4", (1, 4)),
        ("PMI_RANK=3,MPI_LOCALRANKID=2,PMI_SIZE=4", (2, 4)),
        pytest.param(STEP, (1, 6), id="srun"),
        pytest.param(SLURM, (-1, -1), id="a batch script"),
        pytest.param(f"{SLURM},SLURM_STEP_ID=4294967290", (-1, -1), id="salloc"),
        pytest.param(f"{STEP},LOCAL_RANK=,WORLD_SIZE= ", (1, 6), id="blank"),
        pytest.param(f"{STEP},RANK=9,LOCAL_RANK=2,WORLD_SIZE=24", (2, 24), id="torchrun in srun"),
        pytest.param(f"{STEP},RANK=5", (1, 6), id="a task that exports its rank"),
        pytest.param(f"{STEP},RANK=9,WORLD_SIZE=24", (-1, 24), id="a task's child"),
    ],
)
def test_the_innermost_launcher_gives_the_local_rank_and_the_size(ask, variables, expected):
    assert ask(variables) == expected


@pytest.mark.parametrize("setting", ["LOCAL_RANK=one", "LOCAL_RANK=-1", "WORLD_SIZE=2.0"])
def test_a_malformed_variable_is_named(ask, setting):
    with pytest.raises(ddpffi.InvalidArgumentError, match=setting.partition("=")[0]):
        ask(setting)
