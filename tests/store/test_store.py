"""What every kind of store does: limits, waits, threads, signals, forks and closing."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
from leaks import assert_no_more_than, resources
from store_support import LONG, PROMPT, Child
from waiting import blocked_in_thread, in_thread

import ddpffi
from ddpffi import ffi, lib

MAX_KEY = 8 * 1024 - 1
MAX_VALUE = 8 << 20


@pytest.fixture(params=["hash", "file", "tcp", "prefix"])
def open_store(request, tmp_path):
    """Opens any number of stores on the same keys."""
    with contextlib.ExitStack() as cleanup:
        if request.param == "hash":
            shared = cleanup.enter_context(ddpffi.HashStore(timeout=LONG))
            yield lambda: shared
        elif request.param == "file":
            yield lambda: cleanup.enter_context(ddpffi.FileStore(tmp_path / "store", timeout=LONG))
        else:
            master = ddpffi.TCPStore("127.0.0.1", 0, is_master=True, timeout=LONG)
            cleanup.enter_context(master)
            if request.param == "prefix":
                yield lambda: cleanup.enter_context(ddpffi.PrefixStore("", master))
            else:
                port = master.port
                yield lambda: cleanup.enter_context(
                    ddpffi.TCPStore("127.0.0.1", port, timeout=LONG)
                )


@pytest.fixture
def store(open_store):
    return open_store()


def test_values_are_text_or_any_bytes(store):
    values = ["é", bytes(range(256)), bytearray(b"a\0b"), memoryview(b"abcd")[::2], b""]
    store.multi_set(list("vwxyz"), values)
    assert store.multi_get(iter("vwxyz")) == [b"\xc3\xa9", bytes(range(256)), b"a\0b", b"ac", b""]


def test_limits_are_exact_and_a_refusal_writes_nothing(store):
    longest = "k" * (MAX_KEY - isinstance(store, ddpffi.PrefixStore))
    largest = os.urandom(MAX_VALUE)
    store.set(longest, largest)
    too_large = largest + b"!"
    for refused, cause in [
        (lambda: store.set(longest + "k", ""), "keys of at most 8191 bytes"),
        (lambda: store.get(longest + "k"), "keys of at most 8191 bytes"),
        (lambda: store.set("a", too_large), "8 MiB"),
        (lambda: store.append(longest, too_large), "8 MiB"),
        (lambda: store.compare_set("a", "", too_large), "8 MiB"),
        (lambda: store.multi_set(["a", "b"], ["", too_large]), "8 MiB"),
        (lambda: store.multi_set(["a", longest + "k"], ["", ""]), "keys of at most"),
    ]:
        with pytest.raises(ddpffi.InvalidArgumentError, match=cause):
            refused()
    assert store.num_keys() == 1
    store.append(longest, "!")
    assert store.multi_get([longest, longest]) == [too_large, too_large]


def test_the_maximum_of_keys_in_one_call():
    keys = [b"%d" % number for number in range(128 << 10)]
    with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as store:
        store.multi_set(keys, keys)
        assert store.multi_get(keys) == keys
        with pytest.raises(ValueError, match="at most 131072 keys"):
            store.check([*keys, "more"])
        assert store.num_keys() == len(keys)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda store: store.set("a\0b", ""), ValueError, "NUL"),
        (lambda store: store.set(1, ""), TypeError, "key must be a str"),
        (lambda store: store.set("a", 1), TypeError, "str or bytes"),
        (lambda store: store.add("a", 1.5), TypeError, "integer"),
        (lambda store: store.add("a", 2**63), ValueError, "64 bits"),
        (lambda store: store.wait("abc"), TypeError, "must be a list"),
        (lambda store: store.wait(["a"], -1), ValueError, "timeout"),
        (lambda store: store.multi_set(["a", "b"], ["1"]), ValueError, "2 keys but 1 values"),
        (lambda store: store.multi_set(["a", "b"], "12"), TypeError, "must be a list"),
        (lambda store: ddpffi.PrefixStore("p", {}), TypeError, "ddpffi store"),
        (lambda store: ddpffi.Store(), TypeError, "TCPStore"),
        (pickle.dumps, TypeError, "pickled"),
    ],
)
def test_bad_arguments(call, error, cause):
    with ddpffi.HashStore() as store:
        with pytest.raises(error, match=cause):
            call(store)
        assert store.num_keys() == 0


def test_bad_arguments_through_the_c_abi():
    number = ffi.new("int64_t*")
    with ddpffi.HashStore() as store:
        for error, message in [
            (lib.Store_set(ffi.NULL, b"a", b"", 0), b"the store handle is NULL"),
            (lib.Store_set(store.handle, ffi.NULL, b"", 0), b"key is NULL"),
            (lib.Store_set(store.handle, b"a", ffi.NULL, 1), b"value is NULL"),
            (lib.Store_set(store.handle, b"a", b"", -1), b"cannot be negative"),
            (lib.Store_set(store.handle, b"a", b"", 2**62), b"8 MiB"),
            (lib.Store_add(store.handle, b"a", 1, ffi.NULL), b"total is NULL"),
            (lib.Store_wait(store.handle, ffi.NULL, 1, 0), b"keys is NULL"),
            (lib.Store_set_timeout(store.handle, -1), b"cannot be negative"),
            (lib.Store_port(store.handle, number), b"only a TCP store has a port"),
        ]:
            assert message in ffi.string(lib.Error_message(error))
            lib.Error_Free(error)
        assert store.num_keys() == 0


def test_a_wait_times_out_and_names_its_key(store, capfd):
    store.set("there", "1")
    store.set_timeout(timedelta(milliseconds=150))
    assert store.timeout == timedelta(milliseconds=150)
    started = time.monotonic()
    with pytest.raises(ddpffi.TimeoutError, match=r'after 0\.15 s .* "/?absent"'):
        store.multi_get(["there", "absent", "later"])
    assert 0.15 <= time.monotonic() - started < PROMPT
    store.wait(["there"], 0)
    assert store.get("there") == b"1"
    assert capfd.readouterr() == ("", "")


def test_waiting_threads_sleep_and_do_not_block_the_store(store):
    one = blocked_in_thread(store.get, "a")
    both = blocked_in_thread(store.multi_get, ["a", "b"])
    cpu_before = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - cpu_before < 0.1
    assert store.add("a", 4) == 4
    assert one.result(PROMPT) == b"4"
    assert not both.done()
    store.append("b", "x")
    assert both.result(PROMPT) == [b"4", b"x"]


def test_changes_are_atomic_across_threads_and_stores(open_store):
    def contend(store, name):
        totals = []
        for round_number in range(40):
            totals.append(store.add("counter", 1))
            store.append("log", name)
            if store.compare_set(f"lock{round_number}", "", name) == name:
                store.add("winners", 1)
        return totals

    stores = [open_store(), open_store()] * 2
    threads = [in_thread(contend, store, b"%d" % index) for index, store in enumerate(stores)]
    assert sorted(total for thread in threads for total in thread.result(LONG)) == [*range(1, 161)]
    assert bytes(sorted(stores[0].get("log"))) == bytes(sorted(b"0123" * 40))
    assert stores[0].get("winners") == b"40"


def test_closing_ends_its_own_waits_only(store):
    with ddpffi.PrefixStore("p", store) as child:
        own = blocked_in_thread(store.get, "a")
        childs = blocked_in_thread(child.get, "a")
        store.close()
        assert isinstance(own.exception(PROMPT), ddpffi.ClosedError)
        with pytest.raises(ddpffi.ClosedError):
            store.num_keys()
        child.set("a", "1")
        assert childs.result(PROMPT) == b"1"


def test_a_prefix_store_shares_its_parents_timeout():
    with ddpffi.HashStore() as parent, ddpffi.PrefixStore("p", parent) as child:
        assert child.timeout == timedelta(minutes=30)
        child.set_timeout(2)
        assert parent.timeout == timedelta(seconds=2)


def test_a_signal_handler_may_use_the_store_that_it_interrupts(store):
    calls = []

    def handle(*_):
        calls.append(None)
        if len(calls) == 3:
            store.set("a", "from the handler")

    before = signal.signal(signal.SIGUSR1, handle)
    signalling = True

    def keep_signalling():
        while signalling:
            os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.002)

    thread = in_thread(keep_signalling)
    try:
        assert store.get("a") == b"from the handler"
    finally:
        signalling = False
        thread.result(PROMPT)
        signal.signal(signal.SIGUSR1, before)


def test_a_forked_child_gets_an_error_and_harms_nothing(store):
    def use_inherited(pipe):
        with pytest.raises(ddpffi.ClosedError) as caught:
            store.set("a", "child")
        store.close()
        pipe.send(str(caught.value))

    store.set("a", "parent")
    with Child(use_inherited) as child:
        assert "forked" in child.receive()
    assert store.get("a") == b"parent"


def test_closing_returns_descriptors_and_threads(tmp_path):
    def count_around_use(pipe):
        before = resources()
        with (
            ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as master,
            ddpffi.TCPStore("localhost", master.port) as client,
            ddpffi.FileStore(tmp_path / "store", 1),
        ):
            with pytest.raises(TimeoutError):
                client.wait(["a"], 0.05)
            during = resources() - before
        assert_no_more_than(before)
        pipe.send(during)

    with Child(count_around_use) as child:
        assert child.receive().keys() >= {"socket", "thread"}


def test_dropping_an_open_store_warns():
    with pytest.warns(ResourceWarning, match="unclosed HashStore"):
        ddpffi.HashStore()


@pytest.mark.parametrize("leak", ["", "import atexit; atexit._clear()"])
def test_exit_with_stores_open_and_threads_waiting(tmp_path, leak):
    program = f"""
import contextlib, sys, threading, time, ddpffi
def wait(store):
    with contextlib.suppress(ddpffi.Error):
        store.get("never")
master = ddpffi.TCPStore("127.0.0.1", 0, is_master=True)
stores = [master, ddpffi.TCPStore("127.0.0.1", master.port), ddpffi.FileStore(sys.argv[1], 1)]
for store in [*stores, ddpffi.HashStore()]:
    threading.Thread(target=wait, args=(store,), daemon=True).start()
time.sleep(0.1)
{leak}
"""
    command = [sys.executable, "-c", program, tmp_path / "store"]
    ran = subprocess.run(command, capture_output=True, timeout=LONG, check=False)
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, b"", b"")
