"""`ddpffi run` takes torchrun's options, and gives the same files and output for them."""

import os
import shlex
import sys
from pathlib import Path

import pytest
import torch
from launching import RUN, run, write_script
from torch.distributed.run import get_args_parser

from ddpffi._launch import gpus
from ddpffi._launch.job import Job
from ddpffi._launch.numa import Machine, count_physical_cores
from ddpffi._tools.cli import main

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
WORKING = {
    "exit_barrier_timeout": "10",
    "local_addr": "127.0.0.1",
    "local_ranks_filter": "0,1",
    "log_dir": "logs",
    "log_line_prefix_template": "${rank}: ",
    "master_addr": "[::1]",
    "master_port": "29501",
    "max_restarts": "2",
    "monitor_interval": "5",
    "nnodes": "2:2",
    "node_rank": "0",
    "nproc_per_node": "auto",
    "numa_binding": "node",
    "rdzv_backend": "c10d",
    "rdzv_conf": "join_timeout=900,last_call_timeout=0,read_timeout=120",
    "rdzv_endpoint": "localhost:0",
    "rdzv_id": "7",
    "redirects": "0:1,1:2",
    "role": "trainer",
    "shutdown_timeout": "0",
    "signals_to_handle": "SIGTERM,SIGUSR1",
    "start_method": "forkserver",
    "tee": "3",
}
REFUSED = {
    "duplicate_stderr_filters": "loss",
    "duplicate_stdout_filters": "loss",
    "event_log_handler": "console",
    "logs_specs": "custom",
    "print_completion": "bash",
}
TORCHRUNS_OPTIONS = [
    action
    for action in get_args_parser()._actions
    if action.option_strings and action.dest != "help"
]


@pytest.fixture
def parse(monkeypatch):
    """A function that returns the job that a command line would run, or else the exit code."""
    monkeypatch.setattr(Job, "run", lambda job: job)

    def parse(*words):
        try:
            return main(["run", *words, sys.executable])
        except SystemExit as refusal:
            return refusal.code

    return parse


@pytest.mark.parametrize("action", TORCHRUNS_OPTIONS, ids=lambda action: action.dest)
def test_each_option_of_torchrun_is_taken_or_refused_with_advice(
    action, parse, monkeypatch, capsys
):
    value = [] if action.nargs == 0 else [(WORKING | REFUSED)[action.dest]]
    outcomes = [parse(flag, *value) for flag in action.option_strings]
    monkeypatch.setenv(f"PET_{action.dest.upper()}", value[0] if value else "1")
    outcomes.append(parse())

    assert outcomes == outcomes[:1] * len(outcomes)
    if action.dest in REFUSED:
        assert outcomes[0] == 2
        lines = [line for line in capsys.readouterr().err.splitlines() if "error:" in line]
        assert len(lines) == len(outcomes)
        assert all(action.dest in line.lower().replace("-", "_") for line in lines)
        assert all("not supported: use " in line for line in lines)
    else:
        assert isinstance(outcomes[0], Job)


@pytest.mark.parametrize(
    "variable",
    [
        "TORCHELASTIC_ENABLE_FILE_TIMER",
        "TORCHELASTIC_HEALTH_CHECK_PORT",
        "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE",
    ],
)
def test_a_variable_that_only_torchrun_serves_is_refused(parse, monkeypatch, capsys, variable):
    monkeypatch.setenv(variable, " 0 ")
    assert isinstance(parse(), Job)
    monkeypatch.setenv(variable, "1")
    assert parse() == 2
    assert f"{variable} asks for" in capsys.readouterr().err


def test_ranks_are_counted_by_any_accelerator_of_torchs(parse, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("xpu"))
    monkeypatch.setattr(gpus, "_has_driver", lambda: True)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 5)
    assert [len(parse("--nproc-per-node", n).local_ranks) for n in ("auto", " XPU")] == [5, 5]
    assert parse("--nproc-per-node", "npu") == 2


def test_a_bad_variable_is_named_unless_an_option_overrides_it(parse, monkeypatch, capsys):
    monkeypatch.setenv("PET_NNODES", "two")
    assert parse("--nnodes", "3").rendezvous.min_nodes == 3
    assert parse() == 2
    assert "the environment variable PET_NNODES: 'two' is not" in capsys.readouterr().err


@pytest.mark.parametrize("variable", ["PET_MASTER_ADDR", "PET_RDZV_ENDPOINT"])
def test_spaces_and_line_ends_around_a_variable_do_not_count(parse, monkeypatch, variable):
    monkeypatch.setenv(variable, " node7 \r\n")
    monkeypatch.setenv("PYTHON_EXEC", "python3\r")
    job = parse()
    assert (job.rendezvous.host, job.command[0]) == ("node7", "python3")


def test_the_shutdown_timeout_has_torchruns_default_and_variable(parse, monkeypatch):
    assert parse().shutdown_timeout == 30
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "120")
    assert parse().shutdown_timeout == 120


def test_output_and_log_files_are_torchruns(tmp_path):
    flags = shlex.split(
        "--nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --rdzv-id job "
        "--local-addr 127.0.0.1 -r 0:1,3:2 -t 1:3,3:1 --local-ranks-filter 0,1 --no-python"
    )
    command = ["sh", "-c", "echo OUT$RANK; echo ERR$RANK >&2"]

    def observe(launcher, folder):
        streams = run(*launcher, "--log-dir", folder, *flags, *command)
        (job,) = folder.glob("job_*")
        shown = [
            sorted(line for line in text.splitlines() if line[-4:-1] in ("OUT", "ERR"))
            for text in streams
        ]
        return shown, {path.relative_to(job): path.read_text() for path in job.rglob("*.log")}

    shown, files = observe(RUN, tmp_path / "ours")
    assert (shown, files) == observe(TORCHRUN, tmp_path / "torchrun")
    assert shown == [["[default1]:OUT1"], ["ERR0", "[default1]:ERR1"]]
    assert len(files) == 5


def test_each_attempt_keeps_its_log_and_the_last_line_points_to_it(tmp_path):
    script = write_script(tmp_path, "sys.exit(f'attempt {ATTEMPT}')")
    flags = ["-r", 3, "--max-restarts", 1, "--run-path", "--no-python"]
    _, error = run(*RUN, *flags, script, code=1, env={"TMPDIR": str(tmp_path)})
    logs = sorted(tmp_path.rglob("stderr.log"))
    assert [log.read_text() for log in logs] == ["attempt 0\n", "attempt 1\n"]
    assert error.startswith(f"ddpffi run: the logs are in {logs[0].parents[2]}\n")
    assert error.endswith(f" (see {logs[1]})\n")


def test_a_log_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    _, error = run(*RUN, "--log-dir", tmp_path / "file/logs", "--no-python", "true", code=1)
    assert "cannot make a folder for the logs" in error


def test_a_virtual_local_rank_sees_one_gpu():
    command = ["--no-python", "sh", "-c", "echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES"]
    flags = ["--nproc-per-node", 2, "--virtual-local-rank"]
    output, _ = run(*RUN, *flags, *command, env={"CUDA_VISIBLE_DEVICES": "5,3,1"})
    assert sorted(output.splitlines()) == ["0 0 5", "1 0 3"]


def test_bound_ranks_get_cpus_of_their_own(tmp_path):
    listing = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    if len({Path(listing.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)}) < 2:
        pytest.skip("needs two cores")
    script = write_script(tmp_path, "print(*os.sched_getaffinity(0))")
    output, _ = run(*RUN, "--nproc-per-node", 2, "--numa-binding", "exclusive", script)
    first, second = (set(line.split()) for line in output.splitlines())
    assert first.isdisjoint(second)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def test_numa_modes_on_a_machine_with_two_nodes(tmp_path):
    # One socket. Core n has the threads n and n + 8, two cores share a cache, and four are a node.
    def cpus(*cores):
        return {core + thread for core in cores for thread in (0, 8)}

    files = {
        "devices/system/node/node0/cpulist": "0-3,8-11",
        "devices/system/node/node1/cpulist": "4-7,12-15",
        "devices/system/node/node2/cpulist": "",
        "bus/pci/devices/a/numa_node": 1,
        "bus/pci/devices/b/numa_node": 1,
    }
    for cpu in range(16):
        folder, core = f"devices/system/cpu/cpu{cpu}", cpu % 8
        files[f"{folder}/topology/core_siblings_list"] = "0-15"
        files[f"{folder}/topology/thread_siblings_list"] = f"{core},{core + 8}"
        files[f"{folder}/cache/index0/level"], files[f"{folder}/cache/index3/level"] = 1, 3
        files[f"{folder}/cache/index3/shared_cpu_list"] = ",".join(map(str, cpus(core, core ^ 1)))
    write_files(tmp_path, files)

    assert count_physical_cores([0, 1, 8, 9, 10], tmp_path) == 3
    machine = Machine(tmp_path, range(16), [])
    assert machine.bind("node", 3) == [cpus(0, 1, 2, 3)] * 2 + [cpus(4, 5, 6, 7)]
    assert machine.bind("socket", 2) == [set(range(16))] * 2
    assert machine.bind("exclusive", 3) == [cpus(0, 1), cpus(2, 3), cpus(4, 5, 6, 7)]
    assert machine.bind("core-complex", 3) == [cpus(0, 1), cpus(2, 3), cpus(4, 5)]
    with pytest.raises(ValueError, match="node 0 has 4 cores for 5 ranks"):
        machine.bind("exclusive", 9)
    assert Machine(tmp_path, range(7), ["a", "b"]).bind("exclusive", 2) == [{4}, {5, 6}]
