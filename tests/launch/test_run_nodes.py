"""`ddpffi run` on several nodes, here several launchers that connect over loopback."""

import contextlib
import json
import signal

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

import ddpffi

SHOW_PLACE = """
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"]
    print(json.dumps([int(os.environ[name]) for name in names]))
"""
IDLE = "announce(RANK); time.sleep(600)"


@pytest.fixture
def node():
    """A function that starts a launcher of one job with two nodes."""
    with reserved_port() as port, contextlib.ExitStack() as stack:

        def start(number, *words):
            flags = ["--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{port}"]
            flags += [] if number is None else ["--node-rank", number]
            return stack.enter_context(started(*RUN, *flags, *words))

        yield start


def places(launcher):
    return sorted(map(json.loads, finish(launcher)[0].splitlines()))


def test_nodes_may_differ_in_size_and_start_in_any_order(tmp_path, node):
    script = write_script(tmp_path, SHOW_PLACE)
    second, first = node(1, "--nproc-per-node", 1, script), node(0, "--nproc-per-node", 2, script)
    assert places(first) == [[0, 3, 0, 2, 0], [1, 3, 1, 2, 0]]
    assert places(second) == [[2, 3, 0, 1, 1]]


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
    launchers = [node(number, "--heartbeat-timeout", 10, script) for number in (0, 1)]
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
