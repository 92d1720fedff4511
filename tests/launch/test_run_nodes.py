"""`ddpffi run` on several nodes, here several launchers that connect over loopback."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time

import pytest
from launching import (
    RUN,
    announced,
    finish,
    is_alive,
    reserved_port,
    run,
    started,
    wait_until,
    write_script,
)
from topologies import hosts_or_skip

import ddpffi
from ddpffi._tools.simulated_hosts import CABLE

SHOW_PLACE = """
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
    print(json.dumps([int(os.environ[name]) for name in names]))
"""
IDLE = "announce(RANK); time.sleep(600)"
# Runs until there is a file called end<rank>, and exits with the number in it.
UNTIL_TOLD = """
    announce(f"{RANK}-{ATTEMPT}")
    await_files(f"end{RANK}-{ATTEMPT}")
    sys.exit(int((HERE / f"end{RANK}-{ATTEMPT}.pid").read_text()))
"""
# A launcher that allows a short heartbeat timeout, and whose clocks are behind by its argument.
HASTY = """
import runpy, sys, time
from ddpffi._launch import job, nodes, waiting
from ddpffi._tools.cli import run

run._MIN_HEARTBEAT_SECONDS, nodes._HEARTBEAT_SECONDS, waiting._LONGEST_STEP_SECONDS = 0, 0.1, 0.3
job.CAUSE_SECONDS = 0.5
behind, wall, monotonic = float(sys.argv.pop(1)), time.time, time.monotonic
time.time, time.monotonic = lambda: wall() - behind, lambda: monotonic() - behind
runpy.run_module("ddpffi", run_name="__main__")
"""
HEARTBEAT_TIMEOUT = 2


@pytest.fixture
def node():
    """A function that starts a launcher of one job with two nodes."""
    with reserved_port() as port, contextlib.ExitStack() as stack:

        def start(number, *words, hasty=False, behind=0):
            launcher = [sys.executable, "-c", HASTY, behind, "run"] if hasty or behind else RUN
            flags = ["--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{port}"]
            flags += [] if number is None else ["--node-rank", number]
            flags += ["--heartbeat-timeout", HEARTBEAT_TIMEOUT] * hasty
            return stack.enter_context(started(*launcher, *flags, *words))

        yield start


def places(launcher):
    return sorted(map(json.loads, finish(launcher)[0].splitlines()))


def test_nodes_may_differ_in_size_and_start_in_any_order(tmp_path, node):
    script = write_script(tmp_path, SHOW_PLACE)
    second, first = node(1, "--nproc-per-node", 1, script), node(0, "--nproc-per-node", 2, script)
    assert places(first) == [[0, 3, 0, 2, 0], [1, 3, 1, 2, 0]]
    assert places(second) == [[2, 3, 0, 1, 1]]


def test_the_ranks_of_a_role_are_numbered_among_themselves(tmp_path, node):
    script = write_script(
        tmp_path,
        """
        print(json.dumps([RANK, int(os.environ["ROLE_RANK"]), int(os.environ["ROLE_WORLD_SIZE"])]))
        announce(RANK)
        await_files(*range(7))
        """,
    )

    def start(number, role, ranks):
        flags = ["--nnodes", "3:4", "--on-failure", "continue", "--nproc-per-node", ranks]
        return node(number, *flags, "--role", role, script)

    launchers = [start(0, "trainer", 2), start(1, "reader", 1), start(2, "trainer", 2)]
    announced(tmp_path, *range(5))
    launchers.append(start(3, "reader", 2))
    assert list(map(places, launchers)) == [
        [[0, 0, 4], [1, 1, 4]],
        [[2, 0, 1]],
        [[3, 2, 4], [4, 3, 4]],
        [[5, 1, 3], [6, 2, 3]],
    ]


def test_nodes_without_numbers_take_them_on_arrival(tmp_path, node):
    script = write_script(tmp_path, SHOW_PLACE)
    launchers = [node(None, "--rdzv-backend", "c10d", "--rdzv-id", "x", script) for _ in range(2)]
    assert sorted(map(places, launchers)) == [[[0, 2, 0, 1, 0]], [[1, 2, 0, 1, 1]]]


def test_a_failure_restarts_every_node_and_gives_all_its_exit_code(tmp_path, node):
    script = write_script(
        tmp_path,
        """
        print(ATTEMPT)
        announce(f"{ATTEMPT}-{RANK}")
        if RANK == 1 - ATTEMPT:
            await_files(f"{ATTEMPT}-{1 - RANK}")
            sys.exit(7 + ATTEMPT)
        time.sleep(600)
        """,
    )
    for launcher in [node(number, "--max-restarts", 1, script) for number in (0, 1)]:
        output, error = finish(launcher, 8)
        assert output == "0\n1\n"
        restart, failure = error.splitlines()
        assert "rank 1 on" in restart
        assert "rank 0 on" in failure


def test_other_launchers_are_refused_and_a_stopped_launcher_ends_the_job(tmp_path, node):
    script = write_script(tmp_path, IDLE)
    first, second = node(0, script), node(1, script)
    pids = announced(tmp_path, 0, 1)
    assert "already has a node 1" in finish(node(1, script), 1)[1]
    assert "--rdzv-id is other here" in finish(node(1, "--rdzv-id", "other", script), 1)[1]
    assert all(map(is_alive, pids))

    second.terminate()
    finish(second, 143)
    assert "the launcher of node 1 got SIGTERM" in finish(first, 143)[1]
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize("preempted", [[0], [1], [0, 1]], ids=str)
def test_the_ranks_of_all_nodes_save_together_when_any_is_preempted(tmp_path, node, preempted):
    script = write_script(
        tmp_path,
        """
        def save(*_):
            announce(f"saving{RANK}")
            await_files("saving0", "saving1", "go")
            time.sleep(0.3)
            sys.exit(print("saved"))
        signal.signal(signal.SIGTERM, save)
        announce(RANK)
        time.sleep(600)
        """,
    )
    launchers = [node(number, "--max-restarts", 1, script) for number in (0, 1)]
    announced(tmp_path, 0, 1)
    for number in preempted:
        launchers[number].terminate()
        announced(tmp_path, "saving0", "saving1")
    (tmp_path / "go.pid").touch()
    assert [finish(launcher, 143)[0] for launcher in launchers] == ["saved\n"] * 2


def test_pods_that_have_only_torchruns_variables_form_one_job(tmp_path):
    script = write_script(tmp_path, SHOW_PLACE)
    with reserved_port() as port, contextlib.ExitStack() as stack:
        job = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "2", "PET_STANDALONE": ""}
        job |= {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(port)}
        first, second = (
            stack.enter_context(started(*RUN, *flags, script, env=job | {"PET_NODE_RANK": number}))
            for number, flags in [("0", []), ("1", ["--nproc-per-node", 1])]
        )
        assert places(first) == [[0, 3, 0, 2, 0], [1, 3, 1, 2, 0]]
        assert places(second) == [[2, 3, 0, 1, 1]]


def test_the_configured_host_is_node_0_and_the_store_is_at_its_local_address(tmp_path, node):
    script = write_script(
        tmp_path,
        """
        import socket
        socket.create_connection((os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"])).close()
        print(RANK, os.environ["MASTER_ADDR"])
        """,
    )
    guest = node(None, "--rdzv-conf", "is_host=false", "--local-addr", "127.0.0.3", script)
    host = node(None, "--rdzv-conf", "is_host=1, timeout=99", "--local-addr", "127.0.0.2", script)
    assert [finish(host)[0], finish(guest)[0]] == ["0 127.0.0.2\n", "1 127.0.0.2\n"]


@pytest.mark.parametrize(("victim", "message"), [(0, "lost node 0"), (1, "node 1 has been silent")])
def test_a_killed_launcher_ends_the_job(tmp_path, node, victim, message):
    script = write_script(tmp_path, IDLE)
    launchers = [node(number, script, hasty=True) for number in (0, 1)]
    pids = announced(tmp_path, 0, 1)
    launchers[victim].send_signal(signal.SIGKILL)
    assert message in finish(launchers[1 - victim], 1)[1]
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_node_0_of_another_release_is_refused():
    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) as store:
        # The settings of a launcher whose protocol has no version yet.
        flags = {"--rdzv-id": None, "--nnodes": "2", "--max-restarts": 0, "--on-failure": "restart"}
        store.set("ddpffi-run/settings", json.dumps(flags))
        words = ["--nnodes", 2, "--node-rank", 1, "--master-port", store.port]
        assert "launcher protocol" in run(*RUN, *words, "--no-python", "true", code=1)[1]


@pytest.mark.parametrize(
    ("number", "messages"),
    [(0, ["node 1 did not", "no other host can reach node 0"]), (1, ["cannot reach node 0"])],
)
def test_a_node_that_never_comes_is_named(node, number, messages):
    limit = [["--join-timeout", 0.2], ["--rdzv-conf", "join_timeout=0.2"]]
    _, error = finish(node(number, *limit[number], "--no-python", "true"), 1)
    assert all(message in error for message in messages)


def tell_to_end(folder, name, code):
    (folder / "code").write_text(str(code))
    (folder / "code").rename(folder / f"end{name}.pid")


def test_a_job_goes_on_after_all_its_launchers_were_suspended(tmp_path, node):
    script = write_script(tmp_path, UNTIL_TOLD)
    launchers = [node(number, script, hasty=True) for number in (0, 1)]
    announced(tmp_path, "0-0", "1-0")
    for launcher in reversed(launchers):
        launcher.send_signal(signal.SIGSTOP)
        time.sleep(0.3)
    time.sleep(HEARTBEAT_TIMEOUT)
    for rank, launcher in enumerate(launchers):
        launcher.send_signal(signal.SIGCONT)
        time.sleep(0.3)
        tell_to_end(tmp_path, f"{rank}-0", 0)
    assert [finish(launcher)[1] for launcher in launchers] == ["", ""]


@pytest.mark.parametrize("absent", [0, 1])
def test_a_launcher_that_was_out_of_reach_is_part_of_the_job_again(tmp_path, node, absent):
    words = ["--on-failure", "replace", "--max-restarts", 1, write_script(tmp_path, UNTIL_TOLD)]
    launchers = [node(number, *words, hasty=True) for number in (0, 1)]
    announced(tmp_path, "0-0", "1-0")
    launchers[absent].send_signal(signal.SIGSTOP)
    assert ["lost node 0", "node 1 has been silent"][absent] in launchers[
        1 - absent
    ].stderr.readline()
    launchers[absent].send_signal(signal.SIGCONT)
    if absent == 0:
        assert "reached node 0 again" in launchers[1].stderr.readline()
    tell_to_end(tmp_path, "1-0", 3)
    announced(tmp_path, "1-1")
    tell_to_end(tmp_path, "0-0", 0)
    with pytest.raises(subprocess.TimeoutExpired):
        launchers[0].wait(0.5)
    tell_to_end(tmp_path, "1-1", 0)
    for launcher in launchers:
        finish(launcher)


def test_the_reports_of_a_node_whose_clock_is_behind_count(tmp_path, node):
    script = write_script(
        tmp_path,
        """
        def report(kind, rank):
            with open(os.environ["DDPFFI_FAULT_REPORT"].split()[1], "a") as file:
                file.write(f"{RANK} v2:{kind} {os.getpid()} {rank}\\n")

        if RANK == 1:
            report("lost_peer", 2)
            announce(1)
            time.sleep(600)
        if RANK == 0:
            report("lost_peer", 1)
        await_files(1)
        time.sleep(0.3)
        sys.exit(1) if RANK == 0 else time.sleep(600)
        """,
    )
    launchers = node(0, script, hasty=True), node(1, "--nproc-per-node", 2, script, behind=120)
    assert finish(launchers[0], 1)[1].startswith("ddpffi run: rank 2 of node 1 left")


def test_the_endpoint_may_be_a_service_that_forwards_one_port(tmp_path):
    script = write_script(
        tmp_path,
        """
        import ddpffi
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        with ddpffi.TCPStore(*address, timeout=20) as store:
            store.set(f"{RANK}", sys.argv[1])
            print(ATTEMPT, store.get("0").decode(), store.get("1").decode(), flush=True)
            announce(f"{RANK}-{ATTEMPT}")
            await_files(f"{1 - RANK}-{ATTEMPT}")
        sys.exit(ATTEMPT == 0)
        """,
    )
    if not shutil.which("nft"):
        pytest.skip("needs nftables")
    with hosts_or_skip(2) as hosts, contextlib.ExitStack() as stack:
        service = "198.51.100.1"
        rule = f"ip daddr {service} tcp dport 29400 dnat to {hosts[1].address};"
        table = (
            f"table ip service {{ chain out {{ type nat hook output priority -100; {rule} }}; }}"
        )
        launchers = []
        for name, host in zip("ab", hosts, strict=True):
            host.ip(f"route add {service} dev {CABLE}")
            run(*host.launcher, "nft", table)
            flags = ["--nnodes", 2, "--rdzv-endpoint", service, "--max-restarts", 1]
            launchers.append(
                stack.enter_context(started(*host.launcher, *RUN, *flags, script, name))
            )
        assert [finish(launcher)[0] for launcher in launchers] == ["0 b a\n1 b a\n"] * 2
