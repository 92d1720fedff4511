"""What a newcomer gets from a job, and what it cannot do to one."""

import os
import signal
import time
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from elastic_support import Holder, close_to, die, job_alone, job_of, numbers_of
from fault_support import PROMPT, SHORT, Job, error_of, run
from hypothesis import given, settings
from hypothesis import strategies as st
from topologies import hosts_or_skip
from torch import nn

import ddpffi
from ddpffi._torch.state_encoding import Encoder, decode

pytestmark = pytest.mark.usefixtures("preloaded_dynamo")


def step_until(job, is_done):
    """Take steps until `is_done` holds on rank 0. Return every group that the job had."""
    groups, done = [job.group], torch.zeros(1)
    while not done:
        with job.attempt():
            job.model(torch.ones(1)).backward()
            job.group.broadcast(done.fill_(job.rank == 0 and is_done()))
        groups += [job.group] if job.group is not groups[-1] else []
        time.sleep(0.005)
    return groups


class Misbehaving(Holder):
    def __init__(self, on_load):
        type(self).on_load = staticmethod(on_load)

    def load_state_dict(self, state):
        self.on_load()


@pytest.mark.parametrize("flaw", ["hangs", "dies", "raises", "model", "options", "unreachable"])
def test_bad_newcomers_leave_the_members_group_as_it_was(flaw):
    def stop():
        me_now.store.add("failed", 1)
        os.kill(os.getpid(), signal.SIGSTOP if flaw == "hangs" else signal.SIGKILL)

    def body(me):
        nonlocal me_now
        me_now, is_member = me, me.rank < 2
        if flaw == "unreachable":
            hosts[not is_member].enter()
        me.await_all_started()
        on_load = {"hangs": stop, "dies": stop, "raises": lambda: {}["mine"]}.get(flaw, int)
        net = nn.Linear(1, 1, bias=is_member or flaw != "model")
        options = {"bucket_cap_mb": 1} if flaw == "options" and not is_member else {}
        state = Misbehaving(int if is_member else on_load)
        if not is_member:
            error = error_of(job_of, me, 2, net, state, timeout=PROMPT, **options)
            me.store.add("failed", 1)
            return error
        with job_of(me, 2, net, state, timeout=SHORT) as job:
            return len(step_until(job, lambda: me.store.add("failed", 0) == 2)), job.size

    me_now = None
    with hosts_or_skip(2 * (flaw == "unreachable")) as hosts:
        if hosts:
            hosts[0].unplug()
        # As many newcomers as members, which would leave the members no majority.
        with Job(body, 4) as job:
            assert job.hear_from(0, 1) == [(1, 2)] * 2
            errors = [] if flaw in ("hangs", "dies") else job.hear_from(2, 3)
    kind, words = {
        "raises": (KeyError, "mine"),
        "model": (ddpffi.MismatchError, "but the job has bias of (1,)"),
        "options": (ddpffi.MismatchError, "bucket_cap_bytes"),
    }.get(flaw, (ddpffi.AbortedError, "turned this process away"))
    assert all(isinstance(error, kind) and words in str(error) for error in errors), errors


def test_a_newcomer_whose_model_only_the_wrapper_can_refuse_fails_alone():
    def body(me):
        net = nn.Linear(1, 1)
        # A second name for a parameter is not in the description that is compared first.
        net.state_dict = dict
        net.load_state_dict = lambda state: None
        net.alias = net.weight if me.rank == 1 else None
        if me.rank == 1:
            return error_of(job_of, me, 1, net), me.store.set("failed", "")
        with job_of(me, 1, net) as job:
            step_until(job, lambda: me.store.check(["failed"]))
            return job.size

    member, (error, _) = run(body, 2)
    assert (member, type(error)) == (1, ddpffi.MismatchError)
    assert "alias" in str(error)


def test_a_good_newcomer_gets_in_although_it_came_with_a_bad_one(backend):
    def body(me):
        if me.rank == 0:
            while me.store.get("ddpffi/newcomers").count(b"backend") < 2:
                time.sleep(0.01)
        state = Misbehaving(die if me.rank == 1 else int)
        with job_of(me, 1, nn.Linear(1, 1), state) as job:
            step_until(job, lambda: job.size == 2)
            return job.size

    with Job(body, 3, backend) as job:
        assert job.hear_from(0, 2) == [2, 2]


def test_saving_and_loading_may_outlast_the_timeout():
    class Slow(Holder):
        def state_dict(self):
            time.sleep(1.5 * SHORT * vars(self).pop("is_slow", False))
            return {}

        def load_state_dict(self, state):
            time.sleep(1.5 * SHORT * self.loads_slowly)

    def body(me):
        me.await_all_started()
        slow = Slow(loads_slowly=me.rank == 3)
        with job_of(me, 3, nn.Linear(1, 1), slow, timeout=PROMPT if me.rank == 3 else SHORT) as job:
            slow.is_slow = me.rank == 0
            step_until(job, lambda: job.size == 4)
            return job.size, job.group.lost_ranks

    assert run(body, 4) == [(4, [])] * 4


class Unfreezing(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(2, 2, 2).to(torch.float64, memory_format=torch.channels_last)
        self.first.requires_grad_(False)
        self.norm = nn.BatchNorm2d(2, affine=False, dtype=torch.float64)
        self.last = nn.Linear(2, 2, dtype=torch.float64)
        self.tied = nn.Linear(2, 2, dtype=torch.float64)
        self.tied.weight = self.last.weight
        self.register_buffer("history", torch.zeros(0))
        self.register_buffer("late", None)
        self.register_buffer("cache", torch.zeros(os.getpid() % 7 + 1), persistent=False)

    def forward(self, step):
        images = torch.randn(
            3, 2, 3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(step)
        )
        self.history, self.late = torch.arange(step + 1.0), torch.tensor(step)
        return self.tied(self.last(self.norm(self.first(images)))).square().mean()

    def take_step(self, model, optimizer, step):
        if step == 2:
            self.first.requires_grad_(True)
            self.norm.eval()
            optimizer.add_param_group({"params": self.first.parameters(), "lr": 0.01})
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()


def test_what_steps_have_changed_reaches_the_newcomer(backend):
    def start():
        net = Unfreezing()
        return net, torch.optim.Adam([*net.last.parameters(), net.tied.bias], 0.1, fused=True)

    def body(me):
        net, optimizer = start()
        me.rank == 1 and me.store.wait(["unfrozen"])
        with job_of(me, 1, net, optimizer) as job:
            last = None
            while job.step != last:
                last = last or (job.size == 2 and job.step + 3) or None
                with job.attempt():
                    net.take_step(job.model, optimizer, job.step)
                job.step == 4 and me.store.set("unfrozen", "")
                time.sleep(0.01)
        return job.step, numbers_of(*net.state_dict().values())

    results = run(body, 2, backend)
    net, optimizer = start()
    for step in range(results[0][0]):
        net.take_step(net, optimizer, step)
    assert results == [(results[0][0], close_to(numbers_of(*net.state_dict().values())))] * 2


def test_members_need_no_memory_for_a_transfer(backend):
    def mebibytes(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    def body(me):
        net = nn.Linear(1, 1)
        tables = (torch.full([8 << 20], me.rank, dtype=torch.uint8) for _ in range(12))
        net.tables = nn.ParameterList(nn.Parameter(table, requires_grad=False) for table in tables)
        me.rank == 2 and me.store.wait(["measuring"])
        with job_of(me, 2, net) as job:
            Path("/proc/self/clear_refs").write_text("5")
            before = mebibytes("VmRSS")
            me.store.set("measuring", "")
            step_until(job, lambda: job.size == 3)
            return mebibytes("VmHWM") - before < 40, max(int(table.max()) for table in net.tables)

    assert run(body, 3, backend) == [(True, 0)] * 3


def test_a_store_that_is_silent_or_gone_holds_up_no_step():
    def body(me):
        if me.rank == 2:
            with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as server:
                me.store.set("port", str(server.port))
                return me.idle()
        store = ddpffi.TCPStore("127.0.0.1", int(me.store.get("port")))
        with job_of(me, 2, nn.Linear(1, 1), store=store) as job:
            for _ in range(2):
                me.idle()
                # A second for each would be far more than the test waits.
                last = job.step + 100
                step_until(job, lambda last=last: job.step >= last)
            return job.size

    with Job(body, 3) as job:
        job.await_blocked()
        job.signal(2, signal.SIGSTOP)
        job.tell(0, 1)
        job.await_blocked(0, 1)
        job.signal(2, signal.SIGKILL)
        job.tell(0, 1)
        assert job.hear_from(0, 1) == [2, 2]


def sent_and_decoded(value, flags=0):
    encoder = Encoder()
    encoder.add("x", value, flags)
    arrived = {name: entry.tensor.clone().contiguous() for name, entry in encoder.entries.items()}
    return decode("x", arrived)


KEYS = (
    st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
)
VALUES = st.recursive(
    KEYS | st.complex_numbers(allow_nan=False) | st.frozensets(KEYS) | st.sets(KEYS),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS | st.tuples(KEYS), inner)
    ),
    max_leaves=12,
)


@settings(max_examples=40)
@given(VALUES, st.sampled_from([0, ddpffi.lib.DDP_STATE_MAY_DIFFER]))
def test_plain_values_arrive_as_they_were(value, flags):
    arrived = sent_and_decoded(value, flags)
    assert (type(arrived), arrived) == (type(value), value)


@pytest.mark.parametrize(
    "value",
    [
        Counter({3: 1, 7: 2}),
        OrderedDict(b=1, a=float("inf")),
        defaultdict(list, a=[1]),
        deque([1, 2], maxlen=5),
        [range(1, 9, 2), torch.Size([2]), torch.bfloat16, torch.device("cpu"), float("nan")],
        np.float32(1.5),
        np.arange(6, dtype=np.uint32).reshape(2, 3).T,
        torch.eye(3).to_sparse(),
        torch.tensor([1 + 2j]).conj(),
        {
            "a": {"b": torch.ones(1)},
            "a.b": torch.zeros(1),
            "c": torch.zeros(0),
            "d": torch.zeros(0, 2),
        },
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_values_of_libraries_arrive_as_they_were(value):
    assert repr(sent_and_decoded(value)) == repr(value)


def test_state_that_only_pickling_could_send_is_refused_at_the_start():
    with pytest.raises(ddpffi.UnsupportedError, match=r"PosixPath at state0\.folder"):
        job_alone(nn.Linear(1, 1), Holder(folder=Path("runs")))
