"""Every kind of store against a dict, and ours mixed with torch.distributed's."""

import contextlib
import re
import tempfile
from pathlib import Path

import pytest
import torch.distributed as stock
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from store_support import stock_master

import ddpffi

INT64 = range(-(2**63), 2**63)
PREFIXES = ["", "", "p/", "p/q/"]

keys = st.sampled_from(["", "a", "/", "-/a", "init/", "refcount/", "p/a", "q/a", "é\n"])
amounts = st.sampled_from([0, 1, -1, 7, 2**63 - 1, -(2**63)])
values = st.one_of(
    st.sampled_from([b"", b"\0", b"5", b"-3", b"5x", b" 5", b"+5\n", b"+-5", b"9" * 19]),
    st.just(70_000).map(bytes),
    st.binary(max_size=4),
)
views = st.integers(0, len(PREFIXES) - 1)


def open_hash(_cleanup):
    store = ddpffi.HashStore()
    return store, store


def open_file(cleanup):
    path = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "store"
    return ddpffi.FileStore(path, 2), ddpffi.FileStore(path, 2)


def open_tcp(_cleanup):
    master = ddpffi.TCPStore("127.0.0.1", 0, is_master=True)
    return master, ddpffi.TCPStore("127.0.0.1", master.port)


def open_on_stock_server(cleanup, use_libuv=True):
    server = stock_master(use_libuv=use_libuv)
    cleanup.callback(lambda: server)
    return ddpffi.TCPStore("127.0.0.1", server.port), ddpffi.TCPStore("127.0.0.1", server.port)


def open_on_legacy_stock_server(cleanup):
    return open_on_stock_server(cleanup, use_libuv=False)


class StoreMachine(RuleBasedStateMachine):
    """Two stores on the same keys, and two nested prefix stores on them."""

    def __init__(self, open_pair):
        super().__init__()
        self.cleanup = contextlib.ExitStack()
        first, second = open_pair(self.cleanup)
        prefixed = ddpffi.PrefixStore("p", second)
        self.stores = [first, second, prefixed, ddpffi.PrefixStore("q", prefixed)]
        for store in self.stores:
            self.cleanup.enter_context(store)
        self.model = {}

    def teardown(self):
        self.cleanup.close()

    @rule(view=views, key=keys, value=values)
    def set(self, view, key, value):
        self.stores[view].set(key, value)
        self.model[PREFIXES[view] + key] = value

    @rule(view=views, entries=st.lists(st.tuples(keys, values), max_size=3))
    def multi_set(self, view, entries):
        self.stores[view].multi_set([key for key, _ in entries], [value for _, value in entries])
        self.model.update((PREFIXES[view] + key, value) for key, value in entries)

    @rule(view=views, key=keys, value=values)
    def append(self, view, key, value):
        self.stores[view].append(key, value)
        full = PREFIXES[view] + key
        self.model[full] = self.model.get(full, b"") + value

    @rule(view=views, key=keys, amount=amounts)
    def add(self, view, key, amount):
        full = PREFIXES[view] + key
        held = self.model.get(full) or b"0"
        is_counter = re.fullmatch(rb"[ \t\r\n]*[-+]?[0-9]+[ \t\r\n]*", held) and int(held) in INT64
        if is_counter and int(held) + amount in INT64:
            assert self.stores[view].add(key, amount) == int(held) + amount
            self.model[full] = b"%d" % (int(held) + amount)
        else:
            with pytest.raises(ValueError, match="overflows" if is_counter else "decimal number"):
                self.stores[view].add(key, amount)

    @rule(view=views, key=keys, expected=st.none() | values, desired=values)
    def compare_set(self, view, key, expected, desired):
        full = PREFIXES[view] + key
        if expected is None:
            expected = self.model.get(full, b"")
        if self.model.get(full, b"") == expected:
            self.model[full] = desired
        current = self.stores[view].compare_set(key, expected, desired)
        assert current == self.model.get(full, expected)

    @rule(view=views, key=keys)
    def delete_key(self, view, key):
        existed = self.model.pop(PREFIXES[view] + key, None) is not None
        assert self.stores[view].delete_key(key) is existed

    @rule(view=views, asked=st.lists(keys, max_size=3))
    def read(self, view, asked):
        store = self.stores[view]
        full = [PREFIXES[view] + key for key in asked]
        missing = [key for key in full if key not in self.model]
        assert store.check(asked) is (not missing)
        if missing:
            with pytest.raises(TimeoutError, match=re.escape(missing[0].replace("\n", "?") + '"')):
                store.wait(asked, 0)
        else:
            store.wait(asked)
            assert store.multi_get(asked) == [self.model[key] for key in full]

    @invariant()
    def all_views_agree(self):
        assert {key: self.stores[1].get(key) for key in self.model} == self.model
        for store, prefix in zip(self.stores, PREFIXES, strict=True):
            if not prefix or self.counts_by_prefix:
                assert store.num_keys() == sum(key.startswith(prefix) for key in self.model)


@pytest.mark.parametrize(
    "open_pair", [open_hash, open_file, open_tcp, open_on_stock_server, open_on_legacy_stock_server]
)
def test_behaves_like_a_dict(open_pair):
    def make_machine():
        machine = StoreMachine(open_pair)
        on_stock = open_pair in (open_on_stock_server, open_on_legacy_stock_server)
        machine.counts_by_prefix = not on_stock or hasattr(stock.Store, "list_keys")
        return machine

    run_state_machine_as_test(
        make_machine,
        settings=settings(
            max_examples=4 if open_pair is open_on_legacy_stock_server else 15,
            stateful_step_count=30,
            deadline=None,
            derandomize=True,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
