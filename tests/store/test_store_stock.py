"""Our stores and torch.distributed's on the same keys."""

import os
import pickle
import time
from concurrent import futures
from datetime import timedelta

import pytest
import torch.distributed
import torch.distributed as stock
from launching import reserved_port
from store_support import LONG, PROMPT, Child, stock_master
from waiting import blocked_in_thread

import ddpffi

TIMEOUT = timedelta(seconds=LONG)


def stock_client(port, world_size=None):
    return stock.TCPStore("127.0.0.1", port, world_size, timeout=TIMEOUT)


@pytest.fixture
def master():
    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True, timeout=LONG) as store:
        yield store


@pytest.fixture(params=["our server", "stock server", "file"])
def pair(request, tmp_path):
    if request.param == "our server":
        ours = request.getfixturevalue("master")
        theirs = stock_client(ours.port)
    elif request.param == "stock server":
        theirs = stock_master(timeout=TIMEOUT)
        ours = ddpffi.TCPStore("127.0.0.1", theirs.port, timeout=LONG)
    else:
        theirs = stock.FileStore(str(tmp_path / "store"), 2)
        ours = ddpffi.FileStore(tmp_path / "store", 2, timeout=LONG)
    with ours:
        yield ours, theirs


def test_each_sees_the_others_changes(pair):
    for index, (writer, reader) in enumerate([pair, pair[::-1]]):
        waiting = blocked_in_thread(reader.get, f"late{index}")
        writer.set(f"late{index}", b"\0\xff")
        assert waiting.result(PROMPT) == b"\0\xff"
        writer.multi_set(["a", "b"], ["1", ""])
        writer.append("b", "x")
        assert writer.add("a", 4) == 5
        assert reader.multi_get(["a", "b"]) == [b"5", b"x"]
        assert reader.compare_set("a", "4", "no") == b"5"
        assert reader.compare_set("a", "5", "yes") == b"yes"
        assert reader.compare_set("missing", "expected", "no") == b"expected"
        assert writer.get("a") == b"yes"
        assert writer.delete_key("a")
        assert (reader.check(["b"]), reader.check(["a", "b"])) == (True, False)


def test_prefixes_match(pair):
    ours, theirs = pair
    with ddpffi.PrefixStore("job/", ours) as prefixed:
        prefixed.set("a", "1")
    assert stock.PrefixStore("job/", theirs).check(["a"])


def test_the_limits_are_those_of_the_stock_server():
    theirs = stock_master(timeout=TIMEOUT)
    key, value = "k" * 8191, os.urandom(8 << 20)
    with ddpffi.TCPStore("127.0.0.1", theirs.port) as ours:
        ours.set(key, value)
    assert theirs.get(key) == value
    for too_much in (key + "k", b""), ("k", value + b"!"):
        client = stock_client(theirs.port)
        with pytest.raises(stock.DistNetworkError):
            client.set(*too_much)
            client.num_keys()


def test_a_stock_master_counts_our_worker():
    with reserved_port() as port:
        waiting = blocked_in_thread(stock_master, port=port, world_size=2, timeout=TIMEOUT)
        with ddpffi.TCPStore("127.0.0.1", port, 2):
            assert waiting.result(PROMPT).port == port


def test_a_stock_master_does_not_count_our_client_that_gives_no_size():
    with reserved_port() as port:
        waiting = blocked_in_thread(stock_master, port=port, world_size=2, timeout=TIMEOUT)
        ddpffi.TCPStore("127.0.0.1", port).close()
        assert not futures.wait([waiting], 0.2).done
        with ddpffi.TCPStore("127.0.0.1", port, 2):
            waiting.result(PROMPT)


@pytest.mark.parametrize("held", ["+5", "5\n", " 5"])
def test_a_stock_client_adds_to_what_a_stock_server_takes_for_a_number(master, held):
    theirs = stock_master()
    for port in theirs.port, master.port:
        client = stock_client(port)
        client.set("n", held)
        assert client.add("n", 1) == 6


def test_our_master_counts_a_stock_worker():
    with reserved_port() as port:
        waiting = blocked_in_thread(ddpffi.TCPStore, "127.0.0.1", port, 2, True, LONG)
        stock_client(port, 2)
        with waiting.result(PROMPT) as master:
            assert master.port == port


def test_a_stock_clients_wait_can_time_out(master):
    client = stock_client(master.port)
    with pytest.raises(stock.DistStoreError):
        client.wait(["a"], timedelta(milliseconds=50))
    master.set("a", "1")
    assert (client.add("a", 1), client.num_keys()) == (2, 2)


def test_stock_clients_can_use_queues(master):
    producer = stock_client(master.port)
    consumers = [blocked_in_thread(stock_client(master.port).queue_pop, "q") for _ in range(2)]
    for item in "a", "b":
        producer.queue_push("q", item)
    assert sorted(consumer.result(PROMPT) for consumer in consumers) == [b"a", b"b"]
    for item in "c", "d":
        producer.queue_push("q", item)
    assert (producer.queue_len("q"), producer.queue_pop("q")) == (2, b"c")
    with pytest.raises(stock.QueueEmptyError):
        producer.queue_pop("other", block=False)


@pytest.mark.skipif(not hasattr(stock.Store, "barrier"), reason="this torch has no Store.barrier")
def test_stock_clients_can_use_barriers_and_list_keys(master):
    early = [blocked_in_thread(stock_client(master.port).barrier, "gate", 3) for _ in range(2)]
    assert not early[0].done()
    last = stock_client(master.port)
    last.barrier("gate", 3)
    assert [rank.exception(PROMPT) for rank in early] == [None, None]
    assert last.list_keys() == ["gate"]


@pytest.mark.parametrize("ours_closes_last", [True, False])
def test_the_last_store_of_either_kind_removes_the_file(tmp_path, ours_closes_last):
    with ddpffi.FileStore(tmp_path / "store", 2) as ours:
        theirs = stock.FileStore(str(tmp_path / "store"), 2)
        if ours_closes_last:
            del theirs
        else:
            ours.close()
        assert (tmp_path / "store").exists()
    theirs = None
    assert os.listdir(tmp_path) == []


def test_a_killed_mixed_jobs_file_is_called_stale(tmp_path):
    def open_both(pipe, path):
        stores = ddpffi.FileStore(path, 2), stock.FileStore(path, 2)
        pipe.send(len(stores))
        time.sleep(LONG)

    with Child(open_both, str(tmp_path / "store")) as job:
        job.receive()
    with pytest.raises(OSError, match="is stale"):
        ddpffi.FileStore(tmp_path / "store", 2)


def test_a_timeout_is_torchs_store_error_too(threads):
    with ddpffi.HashStore(timeout=0.01) as store:
        waits = (
            lambda: store.get("absent"),
            lambda: store.wait(["absent"]),
            lambda: ddpffi.ProcessGroup(store, 0, 2, timeout=0.05),
        )
        for wait in waits:
            with pytest.raises(torch.distributed.DistStoreError) as caught:
                wait()
            copy = pickle.loads(pickle.dumps(caught.value))
            assert isinstance(copy, ddpffi.TimeoutError)
            assert type(copy) is type(caught.value)
            assert (str(copy), copy.ranks) == (str(caught.value), caught.value.ranks)

    def receive(group):
        with pytest.raises(ddpffi.TimeoutError) as caught:
            group.irecv(bytearray(1), timeout=0.05).wait(0.01)
        return isinstance(caught.value, torch.distributed.DistStoreError)

    assert threads(lambda group: group.rank or receive(group))[0] is False
