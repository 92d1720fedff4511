"""One valid call of every function, and what must be true after it.

A recipe yields the arguments that are not obvious. It gets back all that were passed, which a case
may have changed, but only if the call succeeded.
"""

import itertools
import os
import stat
import tempfile
import threading

import torch
import torch.distributed
from harness import (
    ALONE,
    NULL,
    PATIENCE_MS,
    Scope,
    abi_record,
    backward,
    contents,
    ffi,
    free,
    get,
    lib,
    new_groups,
    new_path,
    ok,
    outcome,
    peer_thread,
    take_step,
    values,
)

RECIPES = {}
# Both ranks of a group call these.
TOGETHER = set()
# A refused message waits for its counterpart, so no tag serves twice.
TAGS = itertools.count(100)


def call(*names, together=False):
    def register(recipe):
        RECIPES.update(dict.fromkeys(names, recipe))
        TOGETHER.update(names if together else ())
        return recipe

    return register


def code(error):
    return outcome(error)[0]


def stored(store, key=b"k"):
    handle = get("Store_get", store, key)
    value = contents(handle)
    ok(lib.Bytes_Free(handle))
    return value


def check_functions_that_cannot_fail(wrong_handles):
    """Check the functions that return no error, and return their names."""
    version = abi_record.read(abi_record.RECORD.read_text())["constant DDP_ABI_VERSION"]
    assert lib.ddpffi_abi_version() == int(version)
    for unknown in (0, -1, 99, -(2**31), 2**31 - 1):
        assert outcome(lib.Error_New(unknown, b"why")) == (lib.DDP_ERROR_CALLBACK, "why")
    assert outcome(lib.Error_New(5, NULL)) == (lib.DDP_ERROR_TIMEOUT, "a callback failed")
    live = lib.Error_New(lib.DDP_ERROR_TIMEOUT, b"late")
    assert {lib.Error_rank(live, i) for i in (0, -1, -(2**63), 2**63 - 1)} == {-1}
    lib.Error_Free(live)
    for handle in (NULL, live, *wrong_handles):
        error = ffi.cast("DdpError*", handle)
        assert (lib.Error_rank_count(error), lib.Error_rank(error, 0)) == (0, -1)
        assert (lib.Error_errno(error), lib.Error_is_bystander(error)) == (0, 0)
        assert ffi.string(lib.Error_operation(error)) == b""
        wrong = lib.DDP_ERROR_INVALID_ARGUMENT, "not a live error handle"
        assert outcome(error) == (wrong if handle else (lib.DDP_OK, "no error"))
    accessors = "New", "code", "message", "rank_count", "rank", "Free"
    accessors += "errno", "operation", "is_bystander"
    return {"ddpffi_abi_version", *(f"Error_{name}" for name in accessors)}


@call("ddpffi_check_torch", "cuda_empty_cache", "cuda_set_device")
def _(c):
    yield {}


@call("ddpffi_drain_torch_backends", "ddpffi_prepare_exit")
def _(c):
    work = c.work()
    yield {}
    assert get("Work_is_completed", work) == 1


@call("ddpffi_resource_limits")
def _(c):
    a = yield {}
    assert 1 <= a.cpus[0] <= len(os.sched_getaffinity(0))
    assert 0 < a.memory_bytes[0] <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@call("ddpffi_launcher_serves_store")
def _(c):
    a = yield {"port": 29500}
    assert a.serves[0] == 0


@call("ddpffi_local_rank", "ddpffi_world_size")
def _(c):
    ((name, result),) = vars((yield {})).items()
    assert result[0] == int(os.environ.get(name.upper(), -1))


@call("ddpffi_set_plugin_locator")
def _(c):
    c.callback(lambda: ok(lib.ddpffi_set_plugin_locator(NULL, NULL, NULL)))
    yield {"locator": c.host("DdpPluginLocator", lambda *_: NULL)}


@call("ddpffi_set_call_hook")
def _(c):
    c.callback(lambda: ok(lib.ddpffi_set_call_hook(NULL, NULL, NULL)))
    names = []
    a = yield {"hook": c.host("DdpCallHook", lambda _, name: names.append(ffi.string(name)))}
    ok(lib.PG_barrier(c.own(new_groups(b"shm", 1)[0]), NULL, NULL))
    assert names == [b"barrier"] * bool(a.hook)


@call("ddpffi_describe_waits")
def _(c):
    assert b'"threads":[' in contents((yield {}).json[0])


@call("ddpffi_advance_timeouts")
def _(c):
    yield {"elapsed_ms": 1}


@call("ddpffi_set_thread_order")
def _(c):
    c.callback(lambda: ok(lib.ddpffi_set_thread_order(NULL, NULL, NULL)))
    asked = []
    a = yield {"order": c.host("DdpThreadOrder", lambda _: asked.append(1) or 1)}
    ok(lib.PG_barrier(c.own(new_groups(b"shm", 1)[0]), NULL, NULL))
    assert len(asked) == bool(a.order)


@call("cuda_is_available", "cuda_device_count")
def _(c):
    (result,) = vars((yield {})).values()
    assert result[0] == 0


@call("ddpffi_info")
def _(c):
    a = yield {"name": c.text("torch_version")}
    assert torch.__version__.startswith(ffi.string(a.value[0]).decode())


@call("ddpffi_set_interrupt_check")
def _(c):
    c.callback(lambda: ok(lib.ddpffi_set_interrupt_check(NULL, NULL, NULL)))
    a = yield {"check": c.host("DdpInterruptCheck", lambda _: 1)}
    waited = code(lib.Store_wait(c.store(), [c.text("k")], 1, PATIENCE_MS if a.check else 1))
    assert waited == (lib.DDP_ERROR_INTERRUPTED if a.check else lib.DDP_ERROR_TIMEOUT)


@call("ddpffi_set_warning_handler")
def _(c):
    c.callback(lambda: ok(lib.ddpffi_set_warning_handler(NULL, NULL, NULL)))
    heard = []
    a = yield {"handler": c.host("DdpWarningHandler", lambda _, kind, text: heard.append(kind))}

    def sync_apart(rank):
        with Scope(c.groups, rank) as own:
            reducer, _ = own.plain_reducer(
                own.group,
                [rank, rank],
                skip_init_broadcast=1,
                on_divergence=lib.DDP_DIVERGENCE_WARN,
            )
            ok(lib.DDP_sync(reducer))

    with tempfile.TemporaryFile() as written, os.fdopen(os.dup(2)) as stderr:
        os.dup2(written.fileno(), 2)
        try:
            peer = peer_thread.submit(sync_apart, 1)
            sync_apart(0), peer.result()
        finally:
            os.dup2(stderr.fileno(), 2)
        written.seek(0)
        lines = [line.split(b" differ")[0] for line in written]
    assert heard == [lib.DDP_WARNING_DIVERGENCE] * (2 if a.handler else 0)
    assert lines == [b"ddpffi: the ranks' parameters"] * (0 if a.handler else 2)


@call("ddpffi_alias_tensor")
def _(c):
    target, source = torch.zeros(1), torch.ones(2)
    yield {"target": c.torch_tensor(target), "source": c.torch_tensor(source)}
    assert (target.data_ptr(), target.shape) == (source.data_ptr(), (2,))


@call("ddpffi_attach_torch_backend", "ddpffi_attach_torch_subgroup", "PG_attach_to_torch")
def _(c):
    c10d, name = torch._C._distributed_c10d, new_path()
    group = torch.distributed.ProcessGroup(torch.distributed.HashStore(), 0, 1)
    c10d._register_process_group(name, group)
    c.callback(c10d._unregister_process_group, name)
    ours = c.own(new_groups(b"shm", 1)[0])
    yield {"group_name": c.text(name), "ranks": c.new("int64_t[]", [5]), "count": 1, "group": ours}
    tensor = torch.ones(2)
    group.allreduce([tensor]).wait()
    assert tensor.tolist() == [1, 1]


@call("Store_NewFromTorch")
def _(c):
    c10d, name, theirs = torch._C._distributed_c10d, new_path(), torch.distributed.HashStore()
    group = torch.distributed.ProcessGroup(theirs, 0, 1)
    c10d._register_process_group(name, group)
    c.callback(c10d._unregister_process_group, name)
    theirs.set("k", "v")
    assert stored((yield {"group_name": c.text(name)}).store[0]) == b"v"


def freeing(name, parameter, make):
    @call(name)
    def _(c):
        handle = make(c)
        yield {parameter: handle}
        assert code(getattr(lib, name)(handle)) == lib.DDP_ERROR_CLOSED


freeing("Bytes_Free", "bytes", lambda c: c.get("Store_get", c.store(k=b"v"), b"k"))
freeing("Store_Free", "store", lambda c: c.store())
for _name in ("PG_Free", "PG_FreeAfterError", "PG_FreeInFinalizer"):
    freeing(_name, "group", lambda c: c.own(new_groups(b"shm", 1)[0]))
freeing("Work_Free", "work", lambda c: c.work())
freeing("OwnedTensor_Free", "tensor", lambda c: c.get("PG_empty", ALONE, lib.DDP_INT8, [2], 1))
freeing("DDP_Free", "reducer", lambda c: c.reducer()[0])
freeing("Job_Free", "job", lambda c: c.job())


@call("Work_FreeAndRelease")
def _(c):
    work = c.work()
    ok(lib.Work_wait(work, 0))
    yield {"work": work}
    assert code(lib.Work_Free(work)) == lib.DDP_ERROR_CLOSED


@call("Bytes_view")
def _(c):
    a = yield {"bytes": c.get("Store_get", c.store(k=b"value"), b"k")}
    assert ffi.buffer(a.view.data, a.view.size)[:] == b"value"


@call("OwnedTensor_view")
def _(c):
    a = yield {"tensor": c.get("PG_empty", ALONE, lib.DDP_FLOAT32, [3], 1)}
    assert (len(values(a.view.memory)), a.view.aten.kind) == (3, lib.DDP_TENSOR_ATEN)


def server(c):
    fields = {"struct_size": ffi.sizeof("DdpStoreOptions"), "is_master": 1}
    return c.get("Store_NewTCP", b"127.0.0.1", 0, c.new("DdpStoreOptions*", fields))


@call("Store_NewTCP")
def _(c):
    master = server(c)
    a = yield {"host": c.text("127.0.0.1"), "port": get("Store_port", master)}
    ok(lib.Store_set(master, b"k", b"v", 1))
    assert stored(a.store[0]) == b"v"


@call("Store_NewFile", "Store_NewHash")
def _(c):
    a = yield {"path": c.text(new_path()), "world_size": 1}
    assert get("Store_add", a.store[0], b"k", 2) == 2


@call("Store_NewFromURL")
def _(c):
    found = {name: c.new("int64_t*", -1) for name in ("rank", "size")}
    a = yield {"url": c.text(f"file://{new_path()}?rank=2&world_size=3"), **found}
    assert (a.rank[0], a.size[0], get("Store_add", a.store[0], b"k", 2)) == (2, 3, 2)


@call("Store_NewPrefix")
def _(c):
    a = yield {"prefix": c.text("p"), "parent": c.store(**{"p/k": b"v"})}
    assert stored(a.store[0]) == b"v"


@call("Store_port")
def _(c):
    a = yield {"store": server(c)}
    assert 0 < a.port[0] < 2**16


def store_call(name, check, **given):
    """A call on a store in which "k" holds "0"."""

    @call(name)
    def _(c):
        key, arguments = c.text("k"), {}
        for parameter, value in given.items():
            arguments[parameter] = c.new("char[]", len(value)) if type(value) is bytes else value
            if type(value) is bytes:
                ffi.memmove(arguments[parameter], value, len(value))
        keys = {"key": key, "keys": c.new("char*[]", [key])}
        assert check((yield {"store": c.store(k=b"0"), **keys, **arguments}))


store_call("Store_set", lambda a: stored(a.store) == b"ab", value=b"ab", size=2)
store_call("Store_append", lambda a: stored(a.store) == b"0ab", value=b"ab", size=2)
store_call("Store_get", lambda a: contents(a.value[0]) == b"0")
store_call("Store_add", lambda a: a.total[0] == a.amount == int(stored(a.store)), amount=5)
store_call(
    "Store_compare_set",
    lambda a: contents(a.current[0]) == stored(a.store) == b"ab",
    expected=b"0",
    expected_size=1,
    desired=b"ab",
    desired_size=2,
)
store_call("Store_wait", lambda a: stored(a.store) == b"0", count=1)
store_call("Store_check", lambda a: a.all_exist[0] == 1, count=1)
store_call("Store_delete_key", lambda a: (a.existed[0], get("Store_num_keys", a.store)) == (1, 0))
store_call("Store_num_keys", lambda a: a.count[0] == 1)
store_call("Store_multi_get", lambda a: contents(a.values[0]) == b"0", count=1)
store_call("Store_timeout", lambda a: a.timeout_ms[0] == 30 * 60_000)
store_call(
    "Store_set_timeout",
    lambda a: min(a.timeout_ms, 2**40) <= get("Store_timeout", a.store) <= a.timeout_ms,
    timeout_ms=7,
)


@call("Store_multi_set")
def _(c):
    keys, slices = c.new("char*[]", [c.text("k")]), c.new("DdpSlice[]", [[c.text("ab"), 2]])
    a = yield {"store": c.store(), "keys": keys, "values": slices, "count": 1}
    assert stored(a.store) == b"ab"


@call("PG_New", "PG_NewGloo", "PG_NewShm", "PG_NewNCCL", "PG_NewFromEnv", "PG_NewFromURL")
def _(c):
    assert os.environ["WORLD_SIZE"] == "1"
    a = yield {"store": c.store(), "url": c.text(f"file://{new_path()}"), "size": 1}
    assert (get("PG_rank", a.group[0]), get("PG_size", a.group[0])) == (0, 1)
    ok(lib.PG_barrier(a.group[0], NULL, NULL))


@call("PG_NewSplit", together=True)
def _(c):
    a = yield {"parent": c.group}
    assert a.group[0] == NULL if a.color < 0 else get("PG_rank", a.group[0]) == c.rank


@call("PG_NewSubgroup", together=True)
def _(c):
    a = yield {"parent": c.group, "ranks": c.new("int64_t[]", [1, 0]), "count": 2}
    assert get("PG_rank", a.group[0]) == 1 - c.rank


@call("PG_NewShrunk")
def _(c):
    a = yield {"parent": c.own(new_groups(b"shm", 1)[0])}
    assert get("PG_size", a.group[0]) == get("PG_has_failed", a.parent) == 1


@call("PG_NewGrown")
def _(c):
    a = yield {"parent": c.own(new_groups(b"shm", 1)[0]), "store": c.store()}
    assert a.group[0] == NULL


@call("PG_NewJoined")
def _(c):
    store, group, done = c.store(), c.own(new_groups(b"auto", 1)[0]), threading.Event()

    def admit():
        while not done.wait(0.001):
            if grown := get("PG_NewGrown", group, store):
                return free(grown)

    admitting = peer_thread.submit(admit)
    c.callback(admitting.result)
    c.callback(done.set)
    assert get("PG_rank", (yield {"store": store}).group[0]) == 1


@call("PG_lost_ranks")
def _(c):
    stays, leaves = new_groups(b"shm", 2)
    free(leaves)
    a = yield {"group": c.own(get("PG_NewShrunk", c.own(stays), 0))}
    assert (a.count[0], a.ranks[0][0]) == (1, 1)


@call("PG_has_failed")
def _(c):
    assert (yield {}).has_failed[0] == 0


@call("PG_id")
def _(c):
    found = (yield {"group": c.groups[0]}).id[0]
    assert get("PG_id", c.groups[1]) == found != get("PG_id", ALONE)


@call("PG_abort")
def _(c):
    a = yield {"group": c.own(new_groups(b"shm", 1)[0])}
    assert code(lib.PG_barrier(a.group, NULL, NULL)) == lib.DDP_ERROR_ABORTED


@call("PG_rank")
def _(c):
    assert (yield {"group": c.groups[1]}).rank[0] == 1


@call("PG_size")
def _(c):
    assert (yield {}).size[0] == 2


@call("PG_local_rank")
def _(c):
    assert (yield {"group": c.groups[1]}).rank[0] == 1


@call("PG_local_size")
def _(c):
    assert (yield {}).size[0] == 2


@call("PG_stats")
def _(c):
    assert b'"history":[' in contents((yield {}).json[0])


@call("PG_backend")
def _(c):
    assert ffi.string((yield {"group": ALONE}).backend[0]) == b"shm"


@call("PG_global_rank")
def _(c):
    assert (yield {"rank": 1}).global_rank[0] == 1


@call("PG_refuse")
def _(c):
    yield {"reason": c.text("no such array")}
    result, message = outcome(lib.PG_barrier(c.groups[1], NULL, NULL))
    assert result == lib.DDP_ERROR_MISMATCH
    assert "no such array" in message


@call("PG_refuse_send")
def _(c):
    yield {"destination": 1, "tag": 5, "reason": c.text("no such array")}
    result, message = outcome(lib.PG_recv(c.groups[1], c.tensors([0]), 0, 5, NULL, NULL, NULL))
    assert result == lib.DDP_ERROR_MISMATCH
    assert "no such array" in message


@call("PG_refuse_recv")
def _(c):
    yield {"source": 1, "tag": 5, "reason": c.text("no such array")}
    result, message = outcome(lib.PG_send(c.groups[1], c.tensors([0]), 0, 5, NULL, NULL))
    assert result == lib.DDP_ERROR_MISMATCH
    assert "no such array" in message


@call("PG_empty", together=True)
def _(c):
    a = yield {"dtype": lib.DDP_FLOAT32, "shape": c.new("int64_t[]", [2, 2**16]), "ndim": 2}
    memory = get("OwnedTensor_view", a.tensor[0]).memory
    assert list(memory.shape[0 : memory.ndim]) == [2, 2**16]


def collective(name, result, expected, **given):
    """`given` and `expected` hold each rank's value; a list of rows is a list of tensors."""

    @call(name, together=True)
    def _(c):
        arguments = {}
        for parameter, by_rank in given.items():
            mine = by_rank[c.rank] if isinstance(by_rank, tuple) else by_rank
            if isinstance(mine, list):
                mine = c.new("int64_t[]", mine) if "splits" in parameter else c.tensors(*mine)
            arguments[parameter] = mine
        a = yield arguments
        assert [values(tensor) for tensor in getattr(a, result, [])] == expected[c.rank]


A, B, SUM, BLANK = [1, 2], [10, 20], [11, 22], [0, 0]
EACH = [A], [B]
for name in ("PG_allreduce", "PG_allreduce_coalesced"):
    collective(name, "tensors", ([SUM], [SUM]), tensors=EACH, count=1)
for name in ("PG_broadcast", "PG_broadcast_coalesced"):
    collective(name, "tensors", ([B], [B]), tensors=EACH, count=1, root=1)
collective("PG_reduce", "tensor", ([SUM], [B]), tensor=EACH)
collective("PG_allgather", "outputs", [[A, B]] * 2, outputs=[BLANK] * 2, count=2, input=EACH)
collective("PG_allgather_into_tensor", "output", [[A + B]] * 2, output=[BLANK * 2], input=EACH)
collective(
    "PG_gather", "outputs", ([A, B], []), outputs=([BLANK] * 2, []), count=(2, 0), input=EACH
)
collective("PG_scatter", "output", EACH, output=[BLANK], inputs=([A, B], []), count=(2, 0))
collective(
    "PG_reduce_scatter",
    "output",
    ([SUM], [B]),
    output=[BLANK],
    inputs=([A, B], [B, BLANK]),
    count=2,
)
collective("PG_reduce_scatter_tensor", "output", ([[11]], [[22]]), output=[[0]], input=EACH)
collective(
    "PG_alltoall",
    "outputs",
    ([A, SUM], [B, A]),
    outputs=[BLANK] * 2,
    output_count=2,
    inputs=([A, B], [SUM, A]),
    input_count=2,
)
collective(
    "PG_alltoall_single",
    "output",
    ([[1, 10]], [[2, 20]]),
    output=[BLANK],
    input=EACH,
    output_splits=[1, 1],
    output_split_count=2,
    input_splits=[1, 1],
    input_split_count=2,
)
collective("PG_barrier", "nothing", ([], []))


@call("PG_send")
def _(c):
    received, tag = c.tensors(BLANK), next(TAGS)
    work = c.succeeds and c.get("PG_recv", c.groups[1], received, 0, tag, NULL, NULL)
    yield {"tensor": c.tensors(A), "destination": 1, "tag": tag}
    ok(lib.Work_wait(work, 0))
    assert values(received[0]) == A


@call("PG_recv")
def _(c):
    tag = next(TAGS)
    work = c.succeeds and c.get("PG_send", c.groups[1], c.tensors(B), 0, tag, NULL)
    a = yield {"tensor": c.tensors(BLANK), "source": 1, "tag": tag}
    ok(lib.Work_wait(work, 0))
    assert values(a.tensor[0]) == B
    assert a.work or a.sender[0] == 1


def slices(c, *texts):
    return c.new("DdpSlice[]", [[c.text(text), len(text)] for text in texts])


def handed_over(c, handles):
    return [contents(c.own(handle)).decode() for handle in handles]


TEXTS = ["a", "bcd"]


@call("PG_allgather_bytes", together=True)
def _(c):
    a = yield {"value": slices(c, TEXTS[c.rank]), "count": 2, "results": c.new("DdpBytes*[]", 2)}
    assert handed_over(c, a.results) == TEXTS


@call("PG_gather_bytes", together=True)
def _(c):
    count = 0 if c.rank else 2
    results = c.new("DdpBytes*[]", 2) if count else NULL
    a = yield {"value": slices(c, TEXTS[c.rank]), "count": count, "results": results}
    assert c.rank or handed_over(c, a.results) == TEXTS


@call("PG_broadcast_bytes", together=True)
def _(c):
    a = yield {"values": slices(c, *TEXTS), "count": 2, "results": c.new("DdpBytes*[]", 2)}
    assert (c.rank == 0 and not a.results) or handed_over(c, a.results) == TEXTS


@call("PG_scatter_bytes", together=True)
def _(c):
    a = yield {"values": NULL, "count": 0} if c.rank else {"values": slices(c, *TEXTS), "count": 2}
    assert contents(a.result[0]).decode() == TEXTS[c.rank]


@call("PG_send_bytes")
def _(c):
    results, tag = c.new("DdpBytes*[]", 2), next(TAGS)
    receive = lib.PG_recv_bytes, c.groups[1], 2, 0, tag, NULL, NULL, results
    peer = c.succeeds and peer_thread.submit(*receive)
    yield {"values": slices(c, *TEXTS), "count": 2, "destination": 1, "tag": tag}
    ok(peer.result())
    assert handed_over(c, results) == TEXTS


@call("PG_recv_bytes")
def _(c):
    tag = next(TAGS)
    send = lib.PG_send_bytes, c.groups[1], slices(c, *TEXTS), 2, 0, tag, NULL
    peer = c.succeeds and peer_thread.submit(*send)
    a = yield {"count": 2, "source": 1, "tag": tag, "results": c.new("DdpBytes*[]", 2)}
    ok(peer.result())
    assert handed_over(c, a.results) == TEXTS
    assert not a.sender or a.sender[0] == 1


@call("ddpffi_shard_length")
def _(c):
    a = yield {"sample_count": 6, "rank": 1, "size": 2}
    is_over = a.options and a.options.struct_size > 24 and a.options.start
    assert a.length[0] == (0 if is_over else 3)


@call("ddpffi_shard_indices")
def _(c):
    a = yield {"sample_count": 3, "size": 1, "length": 3, "indices": c.new("int64_t[]", 3)}
    assert sorted(a.indices) == [0, 1, 2]


@call("PG_completion_fd")
def _(c):
    assert stat.S_ISFIFO(os.fstat((yield {}).fd[0]).st_mode)


@call("PG_watch_work")
def _(c):
    a = yield {"work": c.work()}
    assert get("PG_collect_work", a.group) == a.work


@call("PG_collect_work")
def _(c):
    work = c.work()
    if c.succeeds:
        ok(lib.PG_watch_work(c.group, work))
    assert (yield {}).ended[0] == work


@call("Work_wait_for", "Work_progress")
def _(c):
    assert (yield {"work": c.work()}).completed[0] == 1


@call("Work_wait")
def _(c):
    a = yield {"work": c.get("PG_barrier", ALONE, NULL)}
    assert get("Work_is_completed", a.work) == 1


@call("Work_is_completed", "Work_source_rank")
def _(c):
    _, result = vars((yield {"work": c.work()})).values()
    assert result[0] == 1


@call("Work_on_completion")
def _(c):
    called = threading.Event()
    yield {"work": c.work(), "callback": c.host("DdpWorkCallback", lambda *_: called.set())}
    assert called.wait(PATIENCE_MS / 1000)


@call("DDP_New", together=True)
def _(c):
    weight, buffer = torch.full([2], c.rank + 1.0, requires_grad=True), torch.full([2], c.rank + 1)
    tensors = {"parameters": c.named("w", weight), "buffers": c.named("b", buffer)}
    a = yield {**tensors, "parameter_count": 1, "buffer_count": 1}
    size = a.options.struct_size if a.options else 0
    kept_own = (size > 20 and a.options.skip_init_broadcast) or (
        size > 48 and a.options.meet_at_first_sync
    )
    assert weight.tolist() == buffer.tolist() == [c.rank + 1 if kept_own else 1] * 2


def count_hooks(c, reducer):
    calls = []
    hook = c.host("DdpCommHook", lambda *_: calls.append(None) or NULL)
    ok(lib.DDP_register_comm_hook(reducer, hook, NULL, NULL))
    return calls


@call("DDP_rebind")
def _(c):
    (reducer, _), weight = c.reducer(), torch.ones(2, requires_grad=True)
    calls = count_hooks(c, reducer)
    tensors = {"parameters": c.named("w", weight), "buffers": c.named("b", torch.ones(1))}
    a = yield {"reducer": reducer, **tensors, "parameter_count": 1, "buffer_count": 1}
    backward(weight)
    assert len(calls) == (1 if a.parameters[0].tensor.data else 0)


@call("DDP_set_sync_enabled")
def _(c):
    reducer, weight = c.reducer()
    calls = count_hooks(c, reducer)
    a = yield {"reducer": reducer}
    backward(weight)
    assert len(calls) == (1 if a.enabled else 0)


@call("DDP_set_weight")
def _(c):
    def sync(reducer):
        ok(lib.DDP_mark_ready(reducer, b"w"))
        ok(lib.DDP_sync(reducer))

    alone = {"meet_at_first_sync": 1, "on_divergence": lib.DDP_DIVERGENCE_IGNORE}
    ours, gradient = c.plain_reducer(c.groups[0], [4, 8], **alone)
    theirs, _ = c.plain_reducer(c.groups[1], BLANK, **alone)
    a = yield {"reducer": ours, "weight": 3}
    peer = peer_thread.submit(sync, theirs)
    sync(ours), peer.result()
    assert values(gradient[0]) == [each * (a.weight / (a.weight + 1)) for each in (4, 8)]


@call("DDP_sync")
def _(c):
    reducer, weight = c.reducer()
    calls = count_hooks(c, reducer)
    ok(lib.DDP_set_sync_enabled(reducer, 0))
    backward(weight)
    ok(lib.DDP_set_sync_enabled(reducer, 1))
    yield {"reducer": reducer}
    assert len(calls) == 1


@call("DDP_last_to_join")
def _(c):
    reducer, _ = c.reducer()
    ok(lib.DDP_join(reducer, 0))
    assert (yield {"reducer": reducer}).rank[0] == -1


@call("DDP_join", "DDP_join_step", "DDP_update_buffers", "DDP_register_builtin_comm_hook")
def _(c):
    reducer, weight = c.reducer()
    yield {"reducer": reducer}
    backward(weight)
    assert weight.grad.tolist() == [3, 4]


@call("DDP_set_group")
def _(c):
    (reducer, weight), old = c.reducer(), c.own(new_groups(b"shm", 1)[0])
    ok(lib.DDP_set_group(reducer, old))
    ok(lib.PG_abort(old))
    yield {"reducer": reducer, "group": c.own(new_groups(b"shm", 1)[0])}
    backward(weight)
    assert weight.grad.tolist() == [3, 4]


@call("DDP_gradient_count")
def _(c):
    reducer, weight = c.reducer()
    backward(weight), backward(torch.ones(2, requires_grad=True))
    assert (yield {"reducer": reducer}).count[0] == 1


@call("DDP_register_presync_hook")
def _(c):
    (reducer, _), seen = c.reducer(), []
    hook = c.host("DdpPresyncHook", lambda data: seen.append(data) or lib.Error_New(10, b"no"))
    a = yield {"reducer": reducer, "hook": hook}
    assert code(lib.DDP_sync(reducer)) == (lib.DDP_ERROR_CALLBACK if a.hook else lib.DDP_OK)
    assert seen == ([a.user_data] if a.hook else [])


@call("DDP_set_gradient")
def _(c):
    (reducer, _), shown = c.plain_reducer(ALONE, A), []

    def hook(_, bucket, pending):
        shown.append(values(get("GradBucket_buffer", bucket).memory))
        return NULL

    ok(lib.DDP_register_comm_hook(reducer, c.host("DdpCommHook", hook), NULL, NULL))
    yield {"reducer": reducer, "name": c.text("w"), "gradient": c.tensors(B)}
    ok(lib.DDP_mark_ready(reducer, b"w"))
    ok(lib.DDP_sync(reducer))
    assert shown == [B]


@call("DDP_mark_ready")
def _(c):
    a = yield {"reducer": c.plain_reducer(ALONE, A)[0], "name": c.text("w")}
    assert get("DDP_has_gradient", a.reducer, b"w") == 1


@call("DDP_has_gradient")
def _(c):
    a = yield {"reducer": c.plain_reducer(ALONE, A)[0], "name": c.text("w")}
    assert a.has_gradient[0] == 0


@call("DDP_register_comm_hook")
def _(c):
    (reducer, weight), seen = c.reducer(), []
    hook = c.host("DdpCommHook", lambda user_data, *_: seen.append(user_data) or NULL)
    a = yield {"reducer": reducer, "hook": hook}
    backward(weight)
    assert seen == [a.user_data]


def bucket_call(name, check):
    """A call inside a hook, on the one bucket, which holds the gradient [3, 4] of "w"."""

    @call(name)
    def _(c):
        assert check((yield {}))


bucket_call("GradBucket_index", lambda a: a.index[0] == 0)
bucket_call("GradBucket_is_last", lambda a: a.is_last[0] == 1)
bucket_call("GradBucket_buffer", lambda a: values(a.buffer.memory) == [3, 4])
bucket_call("GradBucket_parameter_count", lambda a: a.count[0] == 1)
bucket_call("GradBucket_gradient", lambda a: values(a.gradient.memory) == [3, 4])
bucket_call(
    "GradBucket_parameter",
    lambda a: (ffi.string(a.name[0]), values(a.parameter.memory)) == (b"w", [1, 1]),
)


@call("GradBucket_set_buffer")
def _(c):
    a = yield {"result": c.tensors([5, 6])}
    assert values(get("GradBucket_buffer", a.bucket).memory) == [5, 6]


@call("Job_New")
def _(c):
    # The wait for min_size lasts this long.
    timeout_ms = PATIENCE_MS if c.succeeds else 500
    group = c.new("DdpGroupOptions*", [ffi.sizeof("DdpGroupOptions"), timeout_ms])
    options = c.new("DdpJobOptions*", [ffi.sizeof("DdpJobOptions"), group])
    a = yield {"tensors": c.plain_named("w", A), "count": 1, "options": options}
    take_step(a.job[0])
    assert get("Job_step", a.job[0]) == options.step + 1
    assert values(a.tensors[0].tensor) == A


@call("Job_group")
def _(c):
    a = yield {"job": c.job()}
    assert get("PG_size", a.group[0]) == 1
    ok(lib.Job_Free(a.job))
    assert code(lib.PG_barrier(a.group[0], NULL, NULL)) == lib.DDP_ERROR_CLOSED


@call("Job_step")
def _(c):
    assert (yield {"job": c.job(step=7)}).step[0] == 7


@call("Job_admit")
def _(c):
    a = yield {"job": c.job()}
    ok(lib.Job_begin_step(a.job))
    assert code(lib.Job_admit(a.job)) == lib.DDP_ERROR_INVALID_ARGUMENT


@call("Job_begin_step")
def _(c):
    a = yield {"job": c.job()}
    assert code(lib.Job_begin_step(a.job)) == lib.DDP_ERROR_INVALID_ARGUMENT
    failure = lib.Error_New(lib.DDP_ERROR_CALLBACK, b"no")
    assert outcome(lib.Job_end_step(a.job, failure)) == (lib.DDP_ERROR_CALLBACK, "no")
    assert get("Job_step", a.job) == 0


@call("Job_end_step")
def _(c):
    job = c.job()
    ok(lib.Job_begin_step(job))
    yield {"job": job, "failure": NULL}
    assert code(lib.Job_end_step(job, NULL)) == lib.DDP_ERROR_INVALID_ARGUMENT
    assert get("Job_step", job) == 1


@call("Job_mark_changed")
def _(c):
    job = c.job(reports_changes=1)
    ok(lib.Job_begin_step(job))
    yield {"job": job}
    ok(lib.Job_end_step(job, NULL))
    assert get("Job_step", job) == 1


@call("Job_request_stop")
def _(c):
    a = yield {"job": c.job()}
    ok(lib.Job_begin_step(a.job))
    assert code(lib.Job_end_step(a.job, NULL)) == lib.DDP_ERROR_INTERRUPTED


@call("Job_on_one_rank")
def _(c):
    seen, returned = [], slices(c, "abc")

    def function(user_data, result):
        seen.append(user_data)
        result[0] = returned[0]
        return NULL

    a = yield {"job": c.job(), "function": c.host("DdpJobFunction", function)}
    assert seen == [a.user_data]
    assert not a.result or contents(a.result[0]) == b"abc"
    returned[0].size = -1
    error = lib.Job_on_one_rank(a.job, a.function, NULL, NULL)
    assert code(error) == lib.DDP_ERROR_INVALID_ARGUMENT


# These four run inside a callback, whose state starts with the tensor "w".


@call("JobState_add")
def _(c):
    a = yield {"tensors": c.plain_named("v", B), "count": 1}
    assert code(lib.JobState_add(a.state, a.tensors, 1)) == lib.DDP_ERROR_INVALID_ARGUMENT
    assert get("JobState_count", a.state) == 2
    # A list with a bad entry adds nothing.
    twice = c.new("DdpNamedTensor[]", [c.plain_named("u", B)[0]] * 2)
    assert code(lib.JobState_add(a.state, twice, 2)) == lib.DDP_ERROR_INVALID_ARGUMENT
    assert get("JobState_count", a.state) == 2


@call("JobState_describe")
def _(c):
    a = yield {"lines": c.text("two layers")}
    assert get("JobState_count", a.state) == 1


@call("JobState_count")
def _(c):
    a = yield {}
    assert a.count[0] == 1
    for error in lib.JobState_add(a.state, NULL, 0), lib.JobState_describe(a.state, b"x"):
        assert code(error) == lib.DDP_ERROR_INVALID_ARGUMENT


@call("JobState_get")
def _(c):
    a = yield {}
    assert (ffi.string(a.name[0]), values(a.tensor.memory)) == (b"w", A)
