"""Ranks that make different calls, or ask for different groups."""

from multiprocessing.connection import wait

import pytest
import torch
from fault_support import PROMPT, Job, assert_blames, error_of, run, total_of_ranks

import ddpffi

MAX = ddpffi.ReduceOp.MAX


def seven(*shape, dtype=torch.float32):
    return torch.full(shape, 7, dtype=dtype)


# For ranks 0 and 1, then for rank 2: the call, its tensor, its options, and words that describe it.
DIFFERENCES = {
    "operation": [
        ("all_reduce", seven(4), {}, "all_reduce"),
        ("broadcast", seven(4), {}, "broadcast"),
    ],
    "dtype": [
        ("all_reduce", seven(4), {}, "float32"),
        ("all_reduce", seven(4, dtype=torch.int32), {}, "int32"),
    ],
    "size": [("all_reduce", seven(100, 8), {}, "100"), ("all_reduce", seven(200, 8), {}, "200")],
    "shape": [("all_reduce", seven(23, 5), {}, "23, 5"), ("all_reduce", seven(5, 23), {}, "5, 23")],
    "many rounds": [
        ("all_reduce", seven(900_000), {}, "900000"),
        ("all_reduce", seven(1), {}, "[1]"),
    ],
    "root": [("broadcast", seven(4), {"src": 0}, "0"), ("broadcast", seven(4), {"src": 1}, "1")],
    "reduce op": [
        ("all_reduce", seven(4), {}, "SUM"),
        ("all_reduce", seven(4), {"op": MAX}, "MAX"),
    ],
}


@pytest.mark.parametrize("async_op", [False, True])
def test_a_different_call_fails_everywhere_writes_nothing_and_harms_nothing(backend, async_op):
    def body(me):
        group, seen = me.form(), {}
        for name, calls in DIFFERENCES.items():
            method, tensor, options, _ = calls[me.rank == 2]
            tensor = tensor + me.rank

            def call(method=method, tensor=tensor, options=options):
                work = getattr(group, method)(tensor, async_op=async_op, **options)
                return work and work.wait()

            seen[name] = error_of(call), tensor.unique().tolist(), total_of_ranks(group)
        return seen

    for rank, seen in enumerate(run(body, 3, backend)):
        for name, (common, odd) in DIFFERENCES.items():
            error, values, total = seen[name]
            assert_blames(error, ddpffi.MismatchError, 2)
            majority, _, minority = str(error).partition("; rank 2 called ")
            assert common[3] in majority.partition("rank 0 and rank 1 called ")[2], error
            assert odd[3] in minority, error
            assert (values, total) == ([7 + rank], 6)


def test_a_send_that_does_not_fit_fails_on_both_ranks(backend):
    pairs = [(seven(8), seven(4)), (seven(4), seven(8)), (seven(500_000), seven(4))]
    pairs += [(seven(4), seven(4, dtype=torch.int32)), (seven(500_000), seven(500_001))]

    def body(me):
        group = me.form()
        if me.rank == 0:
            errors = [error_of(group.send, sent + 1, 1) for sent, _ in pairs]
        else:
            errors = [error_of(group.recv, into, 0) for _, into in pairs]
        return errors, all(bool((into == 7).all()) for _, into in pairs), total_of_ranks(group)

    for rank, (errors, untouched, total) in enumerate(run(body, 2, backend)):
        for error in errors:
            assert_blames(error, ddpffi.MismatchError, 1 - rank)
        assert untouched
        assert total == 3


@pytest.mark.parametrize(
    "invalid",
    [
        lambda group: group.broadcast(seven(4), src=9),
        lambda group: group.broadcast("no tensor"),
        lambda group: group.new_group([0, 0]),
    ],
    ids=["in the library", "in Python", "subgroup"],
)
def test_a_call_that_one_rank_refuses_does_not_keep_the_others_waiting(backend, invalid):
    def body(me):
        group = me.form()
        error = error_of(invalid, group) if me.rank == 1 else error_of(group.broadcast, seven(4))
        return error, total_of_ranks(group)

    (error, total), (refusal, _) = run(body, 2, backend)
    assert isinstance(refusal, ValueError | TypeError)
    assert_blames(error, ddpffi.MismatchError, 1)
    assert str(refusal) in str(error)
    assert total == 3


@pytest.mark.parametrize(
    ("sender_refuses", "tensor"),
    [(True, "no tensor"), (True, torch.ones(2).to_sparse()), (False, None), (False, bytes(8))],
)
@pytest.mark.parametrize("count", [2, 500_000])
def test_a_refused_message_fails_its_counterpart_alone(backend, sender_refuses, tensor, count):
    def body(me):
        group, refuses, later = me.form(), (me.rank == 0) == sender_refuses, seven(4) + me.rank
        call = group.recv if me.rank else group.send
        error = error_of(call, tensor if refuses else seven(count), 1 - me.rank, 3)
        call(later, 1 - me.rank, 3)
        return error, later.tolist()

    results = run(body, 2, backend)
    (refusal, _), (error, _) = results if sender_refuses else reversed(results)
    assert_blames(error, ddpffi.MismatchError, 0 if sender_refuses else 1)
    assert str(refusal) in str(error)
    assert [later for _, later in results] == [[7] * 4] * 2


@pytest.mark.parametrize("refusing", [[0], [2], [0, 1, 2]])
def test_invalid_options_on_one_rank_are_named_to_the_others(refusing):
    def body(me):
        me.form().close()  # So that all come within a moment.
        error = error_of(me.form, backend="smh" if me.rank in refusing else "shm")
        return error, total_of_ranks(me.form())

    for rank, (error, total) in enumerate(run(body, 3)):
        assert "unknown backend 'smh'" in str(error)
        if rank in refusing:
            assert isinstance(error, ddpffi.InvalidArgumentError)
        else:
            assert_blames(error, ddpffi.MismatchError, refusing[0])
        assert total == 6


def test_a_subgroup_whose_ranks_differ_in_checks_leaves_its_parent_working():
    def body(me):
        group, made = me.form(), ddpffi.ffi.new("DdpGroup**")
        options = ddpffi.ffi.new("DdpGroupOptions*", {"skip_check": me.rank})
        options.struct_size = ddpffi.ffi.sizeof(options[0])
        error = ddpffi.lib.PG_NewSplit(group.handle, 0, 0, options, made)
        return ddpffi.lib.Error_code(error), total_of_ranks(group)

    assert run(body, 2) == [(ddpffi.MismatchError.code, 3)] * 2


def test_a_subgroups_failure_gives_the_ranks_number_in_the_whole_job(backend):
    def body(me):
        group = me.form()
        part = group.new_group([0, 2])
        group.barrier()
        return error_of(part.abort if me.rank == 2 else part.barrier) if part else None

    error = run(body, 3, backend)[0]
    assert_blames(error, ddpffi.AbortedError, 1)
    assert str(error).endswith("aborted the group (in the whole job: rank 2)")


@pytest.mark.parametrize(
    ("size", "rank_0_asks", "others_ask", "words"),
    [
        (3, {"backend": "gloo"}, {"backend": "shm"}, ["backend gloo", "backend shm"]),
        (2, {"check": False}, {}, ["no checks"]),
        (2, {"size": 2}, {"size": 3}, ["2 ranks", "3 ranks"]),
        (2, {"size": 3}, {"size": 2}, ["2 ranks", "3 ranks"]),
    ],
)
def test_ranks_that_ask_for_different_groups_are_told_and_can_try_again(
    size, rank_0_asks, others_ask, words
):
    def body(me):
        error = error_of(me.form, **(others_ask if me.rank else rank_0_asks))
        return error, total_of_ranks(me.form())

    for error, total in run(body, size):
        assert isinstance(error, ddpffi.MismatchError), repr(error)
        assert all(word in str(error) for word in words), error
        assert total == size * (size + 1) / 2


@pytest.mark.parametrize("duplicate", [0, 1])
def test_two_processes_with_one_rank_are_told(duplicate):
    def body(me):
        if me.rank and duplicate:
            # A conflict that is noticed before rank 0 has come cannot be reported to it.
            me.store.wait(["ddpffi/meeting"])
        return error_of(me.form, rank=duplicate if me.rank == 2 else me.rank)

    with Job(body, 3) as job:
        # Each process with rank 0 starts a rendezvous, and the later one hears of no conflict.
        if duplicate == 0:
            errors = [pipe.recv() for pipe in wait([job.pipes[0], job.pipes[2]], PROMPT)[:1]]
        else:
            errors = job.hear_from()
    assert errors
    for error in errors:
        assert_blames(error, ddpffi.MismatchError, duplicate)
        assert "two processes" in str(error)


def test_a_rank_that_refuses_its_call_and_closes_leaves_its_reason(backend):
    def body(me):
        with me.form() as group:
            if me.rank == 0:
                me.store.get("closed")
            error = error_of(group.broadcast, seven(4), src=9 * me.rank)
        me.store.set("closed", "")
        return error

    error, refusal = run(body, 2, backend)
    assert_blames(error, ddpffi.AbortedError, 1)
    assert str(refusal) in str(error)
