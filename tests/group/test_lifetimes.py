"""Stores, groups and work, made, used, closed and dropped in any order and from any thread."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, initialize, multiple, rule

import ddpffi

THREADS = st.integers(0, 2)


class Modelled:
    """One object for each rank, and whether they should be open."""

    def __init__(self, objects):
        self.objects, self.open = list(objects), True

    def usable(self):
        return contextlib.nullcontext() if self.open else pytest.raises(ddpffi.ClosedError)


class Lifetimes(RuleBasedStateMachine):
    stores, groups, works = Bundle("stores"), Bundle("groups"), Bundle("works")

    def __init__(self):
        super().__init__()
        self.threads = [ThreadPoolExecutor(1) for _ in range(3)]
        self.made, self.numbers = [], itertools.count()

    def on_threads(self, first, calls):
        """Make the calls at once, each on a thread of its own."""
        futures = [self.threads[(first + n) % 3].submit(call) for n, call in enumerate(calls)]
        for future in futures:
            future.exception(60)
        return [future.result() for future in futures]

    def make(self, parent, thread, calls):
        """A closed parent must refuse, and then nothing is made."""
        with parent.usable():
            self.made.append(Modelled(self.on_threads(thread, calls)))
            return self.made[-1]
        return multiple()

    @initialize(target=stores)
    def first_store(self):
        return self.new_store()

    @rule(target=stores)
    def new_store(self):
        self.made.append(Modelled([ddpffi.HashStore()]))
        return self.made[-1]

    @rule(target=stores, parent=stores, thread=THREADS)
    def new_prefix_store(self, parent, thread):
        return self.make(parent, thread, [lambda: ddpffi.PrefixStore("p", parent.objects[0])])

    @rule(store=stores, thread=THREADS)
    def use_store(self, store, thread):
        key = str(next(self.numbers))
        with store.usable():
            assert self.on_threads(thread, [lambda: store.objects[0].add(key, 2)]) == [2]

    @rule(target=groups, store=stores, backend=st.sampled_from(["shm", "gloo"]), thread=THREADS)
    def new_group(self, store, backend, thread):
        def form(rank):
            return lambda: ddpffi.ProcessGroup(store.objects[0], rank, 2, backend, 60)

        return self.make(store, thread, [form(0), form(1)])

    @rule(target=groups, parent=groups, thread=THREADS)
    def split(self, parent, thread):
        return self.make(parent, thread, [lambda g=g: g.split(0) for g in parent.objects])

    @rule(target=works, group=groups, thread=THREADS)
    def start(self, group, thread):
        calls = [
            lambda g=g: g.all_reduce(np.full(9, g.rank + 1), async_op=True) for g in group.objects
        ]
        return self.make(group, thread, calls)

    @rule(group=groups, thread=THREADS)
    def use_group(self, group, thread):
        values = [np.array(1), np.array(2)]
        calls = [lambda r=r: group.objects[r].all_reduce(values[r]) for r in range(2)]
        with group.usable():
            self.on_threads(thread, calls)
            assert values == [3, 3]

    @rule(work=works, thread=THREADS)
    def wait(self, work, thread):
        with work.usable():
            results = self.on_threads(thread, [each.result for each in work.objects])
            assert [outputs[0].tolist() for outputs in results] == [[3] * 9] * 2

    @rule(thing=stores | groups | works, thread=THREADS, at_once=st.booleans())
    def close(self, thing, thread, at_once):
        self.settle(thing)
        for each in thing.objects:
            self.on_threads(thread, [each.close] * (3 if at_once else 1))
            assert each.closed
        thing.open = False

    @rule(thing=consumes(stores) | consumes(groups) | consumes(works), thread=THREADS)
    def drop(self, thing, thread):
        self.settle(thing)
        self.on_threads(thread, [thing.objects.clear])

    def settle(self, thing):
        """Closing aborts work that is a second late, and a test must not depend on speed."""
        if thing.open and isinstance(thing.objects[0], ddpffi.ProcessGroup):
            self.on_threads(0, [group.barrier for group in thing.objects])

    def teardown(self):
        for thing in self.made:
            for each in thing.objects:
                each.close()
        for thread in self.threads:
            thread.shutdown()


TestLifetimes = pytest.mark.filterwarnings("ignore::ResourceWarning")(Lifetimes.TestCase)
TestLifetimes.settings = settings(max_examples=40, stateful_step_count=25)


def test_a_dropped_group_warns_and_is_released():
    with ddpffi.HashStore() as store:
        group = ddpffi.ProcessGroup(store, 0, 1)
        handle = group.handle
        with pytest.warns(ResourceWarning, match="ProcessGroup"):
            del group
    error = ddpffi.lib.PG_abort(handle)
    assert ddpffi.lib.Error_code(error) == ddpffi.ClosedError.code
    ddpffi.lib.Error_Free(error)
