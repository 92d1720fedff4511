"""`ddpffi.spawn`. Most cases fork, which spares each rank the import of torch."""

import contextlib
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from launching import announced, children, finish, is_alive, run, started, wait_until, write_script

import ddpffi


def use_arguments(rank, private, shared, queue):
    private += rank + 1
    shared[rank] = 10 + rank
    queue.put(rank)
    return private, os.environ["RANK"], os.environ["WORLD_SIZE"]


class TwoPartError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def raise_unpicklable():
    raise ValueError("locked", threading.Lock())


def raise_unloadable():
    raise TwoPartError("this", "that")


def test_new_interpreters_get_copies_of_tensors_unless_they_are_shared():
    private, shared = torch.zeros(2), torch.zeros(2).share_memory_()
    queue = multiprocessing.get_context("spawn").SimpleQueue()
    results = ddpffi.spawn(use_arguments, (private, shared, queue), nprocs=2)

    assert [(x.tolist(), *rest) for x, *rest in results] == [([1, 1], "0", "2"), ([2, 2], "1", "2")]
    assert private.tolist() == [0, 0]
    assert not private.is_shared()
    assert shared.tolist() == [10, 11]
    assert {queue.get(), queue.get()} == {0, 1}
    assert "RANK" not in os.environ


def test_results_come_back_whole_in_rank_order():
    def make(rank):
        large = torch.arange(4_000_000) + rank
        odd = torch.tensor([rank, 65535], dtype=torch.uint16)
        return {"large": large, "odd": odd, "graph": torch.ones(1, requires_grad=True) * rank}

    results = ddpffi.spawn(make, nprocs=3)
    assert len(results) == 3
    for rank, result in enumerate(results):
        for name, expected in make(rank).items():
            assert torch.equal(result[name], expected)


def test_a_forked_rank_can_use_threads_and_autograd_after_its_parent_did(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, ddpffi
        def train(rank):
            weight = torch.ones(1024, 1024, requires_grad=True)
            (weight @ weight + 1).sum().backward()
            return torch.get_num_threads(), weight.grad.mean().item()
        torch.set_num_threads(2)
        print(train(0), *ddpffi.spawn(train, start_method="fork"), train(0))
        """,
    )
    output, _ = run(sys.executable, script, env={"OMP_NUM_THREADS": "2"})
    assert output == "(2, 2048.0) (2, 2048.0) (2, 2048.0)\n"


def test_an_exception_brings_its_traceback_and_stops_the_rest():
    pids = multiprocessing.get_context("fork").Array("i", 3)

    def work(rank):
        pids[rank] = os.getpid()
        wait_until(lambda: all(pids))
        return {}["absent"] if rank == 2 else time.sleep(600)

    with pytest.raises(ddpffi.RankFailedError, match=r"(?s)in work.*KeyError") as caught:
        ddpffi.spawn(work, nprocs=3)
    assert (caught.value.rank, caught.value.exit_code) == (2, None)
    assert repr(caught.value.__cause__) == "KeyError('absent')"
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize(
    ("ending", "message", "exit_code"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL", -9),
        (lambda: sys.exit(3), "exited with code 3", 3),
        (lambda: os._exit(0), "exited with code 0 before its function returned", 0),
        (threading.Lock, "returned a result that cannot be pickled", None),
        (raise_unpicklable, "raised .*ValueError: .'locked'", None),
        (raise_unloadable, "raised .*TwoPartError: this and that", None),
        (lambda: TwoPartError(1, 2), "returned a result that cannot be unpickled", None),
    ],
)
def test_every_way_to_fail_names_the_rank(ending, message, exit_code):
    with pytest.raises(ddpffi.RankFailedError, match=f"(?s)^rank 1 {message}") as caught:
        ddpffi.spawn(lambda rank: ending() if rank else None, nprocs=2)
    assert (caught.value.rank, caught.value.exit_code) == (1, exit_code)


def test_children_of_ranks_end_with_the_call(monkeypatch, capsys):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0.1")
    pids = ddpffi.spawn(
        lambda rank: subprocess.Popen(["sleep", "600"], start_new_session=bool(rank)).pid, nprocs=2
    )
    assert not any(map(is_alive, pids))
    error = capsys.readouterr().err
    assert all(f"process {pid} (sleep)" in error for pid in pids)


def test_a_child_finishes_the_save_of_a_rank_that_has_returned(tmp_path):
    command = ["sh", "-c", "sleep 0.3; echo whole > copy"]
    ddpffi.spawn(lambda rank: subprocess.Popen(command, cwd=tmp_path).pid)
    assert (tmp_path / "copy").read_text() == "whole\n"


def test_ctrl_c_reaches_the_ranks_as_itself(tmp_path):
    def work(rank):
        try:
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(600)
        except KeyboardInterrupt:
            (tmp_path / "saved").touch()
            return bytes(1 << 20)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ddpffi.spawn(lambda rank: time.sleep(0.2) or work(rank))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (tmp_path / "saved").exists()


def test_lines_do_not_mix_in_a_stream_that_the_parent_has_replaced():
    def work(rank):
        for line in range(200):
            print(rank, line, "\N{SNOWMAN}" * 3000, end="", flush=True)
            print()

    with contextlib.redirect_stdout(io.StringIO()) as output:
        ddpffi.spawn(work, nprocs=3)
    lines = sorted(output.getvalue().splitlines(), key=lambda line: line[0])
    assert lines == [f"{r} {line} " + "\N{SNOWMAN}" * 3000 for r in range(3) for line in range(200)]


def stop_on_rank_1(rank):
    value = 10 + rank
    if rank == 1:
        breakpoint()
    return value


def test_a_breakpoint_takes_its_commands_from_the_parent(monkeypatch, capsys):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    monkeypatch.setattr(sys, "stdin", io.StringIO("p value * 3\nvalue = 7\ncontinue\n"))
    assert ddpffi.spawn(stop_on_rank_1, nprocs=2, start_method="fork") == [10, 7]
    assert "(Pdb, rank 1) 33\n" in capsys.readouterr().out
    with pytest.raises(ddpffi.RankFailedError, match=r"(?s)rank 1 .* has no more input"):
        ddpffi.spawn(stop_on_rank_1, nprocs=2, start_method="fork")


@pytest.mark.parametrize(
    ("method", "number"),
    [("fork", signal.SIGKILL), ("spawn", signal.SIGKILL), ("fork", signal.SIGINT)],
)
def test_nothing_outlives_the_parent(tmp_path, method, number):
    script = write_script(
        tmp_path,
        """
        import ddpffi
        def idle(rank):
            if sys.argv[2] == "SIGKILL":
                signal.signal(signal.SIGTERM, signal.SIG_IGN)
            if os.fork() == 0:
                os.setsid()
                if os.fork():
                    os._exit(0)
                announce("grandchild")
            time.sleep(600)
        if __name__ == "__main__":
            signal.signal(signal.SIGINT, signal.default_int_handler)
            ddpffi.spawn(idle, start_method=sys.argv[1])
        """,
    )
    env = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "0.1"}
    with started(sys.executable, script, method, number.name, env=env) as parent:
        pids = announced(tmp_path, "grandchild") + children(parent.pid)
        parent.send_signal(number)
        parent.wait(120)
        wait_until(lambda: not any(map(is_alive, pids)))
        finish(parent, -number)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": 3}, TypeError, "callable"),
        ({"fn": abs, "nprocs": 0}, ValueError, "nprocs"),
        ({"fn": abs, "start_method": "thread"}, ValueError, "start_method"),
        ({"fn": lambda rank: 0, "start_method": "spawn"}, TypeError, "picklable unless"),
        ({"fn": max, "args": [threading.Lock()]}, TypeError, "picklable unless"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ddpffi.spawn(**arguments)


@pytest.mark.parametrize("fault", ["invalid call", "closed group"])
def test_the_rank_at_fault_is_blamed_even_if_a_bystander_ends_first(fault):
    bystander = multiprocessing.get_context("fork").Value("i")

    def work(rank):
        if rank == 0:
            bystander.value = os.getpid()
        group = ddpffi.ProcessGroup.from_env()
        if rank == 0:
            return group.all_reduce(torch.ones(1))
        try:
            if fault == "invalid call":
                group.all_reduce(None)
            group.close()
            raise TypeError("the cause")
        finally:
            wait_until(lambda: not is_alive(bystander.value))

    with pytest.raises(ddpffi.RankFailedError) as caught:
        ddpffi.spawn(work, nprocs=2)
    assert (caught.value.rank, caught.value.ranks) == (1, (1,))
    assert isinstance(caught.value.__cause__, TypeError)
