"""A rank of the conformance suite in Python."""

import contextlib
import sys
import time
from typing import Any

import ml_dtypes
import numpy as np

import ddpffi
from ddpffi import comm_hooks, ffi, lib
from ddpffi._core.arguments import GroupOptions
from ddpffi._core.calls import check, new_options, result, take_bytes, to_error
from ddpffi.parallel._reducer import Changes


class Command:
    """A name, and the values of each key."""

    def __init__(self, text: str) -> None:
        self.name, *words = text.split()
        self._pairs = [word.split("=", 1) for word in words]

    def all(self, key: str) -> list[str]:
        """Return the key's values."""
        return [value for name, value in self._pairs if name == key]

    def __getitem__(self, key: str) -> str:
        return next(iter(self.all(key)), "")

    def number(self, key: str) -> int:
        """Return the key's number, or 0."""
        return int(self[key] or 0)

    def numbers(self, key: str) -> list[int]:
        """Return the key's list of numbers."""
        return [int(word) for word in self[key].split(",") if word]

    def tensors(self, key: str) -> list[Any]:
        """Return the key's values as arrays."""
        return [
            np.frombuffer(bytearray.fromhex(data), getattr(ml_dtypes, dtype, dtype)).reshape(
                [int(extent) for extent in shape.split("x")]
            )
            for dtype, shape, data in (value.split(":") for value in self.all(key))
        ]


def show(value: Any) -> str:
    """Return a result as the suite writes it."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype}:{value.tobytes().hex()}"
    if isinstance(value, list | tuple):
        return " ".join(map(show, value))
    if isinstance(value, bytes):
        return f"'{value.decode()}'"
    return "" if value is None else str(value).lower()


def commas(numbers: Any) -> str:
    """Return a list of numbers as one word."""
    return ",".join(map(str, numbers))


def start_call(group: Any, c: Command, out: list[Any], is_async: bool) -> Any:
    """Make a call on tensors. Return its work, or what the blocking call returns."""
    ins, root, tag = c.tensors("in"), c.number("root"), c.number("tag")
    op = ddpffi.ReduceOp.__members__.get(c["op"].upper())
    reduction = ddpffi.ReduceOp.PREMUL_SUM(float(c["factor"])) if c["factor"] else op
    one, given = next(iter(out), None), next(iter(ins), None)
    if c.name == "send":
        return (group.isend if is_async else group.send)(given, c.number("peer"), tag)
    if c.name == "recv":
        source = c.number("peer") if c["peer"] else None
        return (group.irecv if is_async else group.recv)(one, source, tag)
    arguments: dict[str, Any] = {
        "all_reduce": (one, reduction),
        "all_reduce_coalesced": (out, reduction),
        "broadcast": (one, root),
        "broadcast_coalesced": (out, 0, root),
        "reduce": (one, root, reduction),
        "all_gather": (out, given),
        "all_gather_into_tensor": (one, given),
        "gather": (given, out, root),
        "scatter": (one, ins, root),
        "reduce_scatter": (one, ins, reduction),
        "reduce_scatter_tensor": (one, given, reduction),
        "all_to_all": (out, ins),
        "all_to_all_single": (one, given, c.numbers("out_rows"), c.numbers("in_rows")),
        "barrier": (),
    }
    return getattr(group, c.name)(*arguments[c.name], async_op=is_async)


class Rank:
    """What the commands work on."""

    store: Any
    group: Any
    job: Any
    reducer: Any

    def __init__(self) -> None:
        self._opened = contextlib.ExitStack()

    def run(self, line: str) -> Any:
        """Run a line, and return its results."""
        mode, _, rest = line.partition(" ")
        commands = [
            Command(text) for text in (rest if mode in ("block", "start") else line).split("&")
        ]
        for kind in (self._on_store, self._on_group, self._on_bytes, self._on_model):
            if (results := kind(commands[0])) is not NotImplemented:
                return results
        outputs = [c.tensors("out") for c in commands]
        calls = zip(commands, outputs, strict=True)
        senders = [start_call(self.group, c, out, mode == "start") for c, out in calls]
        if mode == "start":
            works = zip(commands, senders, strict=True)
            senders = [w.source_rank() if w.wait() and c.name == "recv" else None for c, w in works]
        return list(zip(outputs, senders, strict=True))

    def _on_store(self, c: Command) -> Any:
        keep, key = self._opened.enter_context, c["key"]
        match c.name:
            case "reset":
                self._opened.close()
            case "file_store":
                self.store = keep(ddpffi.FileStore(c["path"]))
            case "tcp_store":
                place = "127.0.0.1", c.number("port")
                self.store = keep(ddpffi.TCPStore(*place, is_master=c["master"] == "1"))
            case "prefix":
                self.store = keep(ddpffi.PrefixStore(key, self.store))
            case "store_timeout":
                self.store.set_timeout(c.number("timeout") / 1000)
            case "set" | "append" | "compare_set" | "get":
                return getattr(self.store, c.name)(key, *c.all("value"))
            case "wait" | "multi_get":
                return getattr(self.store, c.name)(c.all("key"))
            case "multi_set":
                self.store.multi_set(c.all("key"), c.all("value"))
            case "add":
                return self.store.add(key, c.number("amount"))
            case "has":
                return self.store.check(c.all("key"))
            case "delete":
                return self.store.delete_key(key)
            case _:
                return NotImplemented
        return None

    def _move_to(self, group: Any) -> list[Any]:
        self.group = self._opened.enter_context(group)
        return [group.rank, group.size]

    def _on_group(self, c: Command) -> Any:
        match c.name:
            case "group":
                place, timeout = (c.number("rank"), c.number("size")), c.number("timeout") / 1000
                return self._move_to(
                    ddpffi.ProcessGroup(self.store, *place, c["backend"], timeout or None)
                )
            case "join":
                return self._move_to(ddpffi.ProcessGroup.join(self.store, c["backend"]))
            case "grow":
                while not (grown := self.group.grow(self.store)):
                    time.sleep(0.01)
                return self._move_to(grown)
            case "shrink":
                return self._move_to(self.group.shrink()), commas(self.group.lost_ranks)
            case "split" | "subgroup":
                if c.name == "split":
                    part = self.group.split(c.number("color"), c.number("key"))
                else:
                    part = self.group.new_group(c.numbers("ranks"))
                return (self._move_to(part), commas(part.global_ranks)) if part else "none"
            case "abort" | "close":
                return getattr(self.group, c.name)()
            case "shard":
                data: Any = range(c.number("samples"))
                tail = c["tail"]
                order = c["shuffle"] == "1", c.number("seed"), tail == "drop"
                sampler = ddpffi.DistributedSampler(
                    data, c.number("size"), c.number("rank"), *order, uneven=tail == "uneven"
                )
                sampler.set_epoch(c.number("epoch"))
                sampler.resume(c.number("start"))
                return commas(sampler)
        return NotImplemented

    # Python's form of these calls carries pickles, which other languages could not read.
    def _on_bytes(self, c: Command) -> Any:
        if not c.name.endswith("_bytes"):
            return NotImplemented
        values = [ffi.from_buffer(value.encode()) for value in c.all("value")]
        mine = ffi.new("DdpSlice[]", [(value, len(value)) for value in values])
        root, size, sender = c.number("root"), self.group.size, ffi.new("int64_t*")
        gathered, tag = size if self.group.rank == root else 0, c.number("tag")
        calls: dict[str, Any] = {
            "all_gather_bytes": (size, lib.PG_allgather_bytes, mine, size, ffi.NULL),
            "gather_bytes": (gathered, lib.PG_gather_bytes, mine, gathered, root, ffi.NULL),
            "broadcast_bytes": (1, lib.PG_broadcast_bytes, mine, 1, root, ffi.NULL),
            "scatter_bytes": (1, lib.PG_scatter_bytes, mine, len(values), root, ffi.NULL),
            "recv_bytes": (1, lib.PG_recv_bytes, 1, lib.DDP_ANY_SOURCE, tag, ffi.NULL, sender),
        }
        if c.name == "send_bytes":
            check(lib.PG_send_bytes(self.group.handle, mine, 1, c.number("peer"), tag, ffi.NULL))
            return None
        count, function, *arguments = calls[c.name]
        handles = ffi.new("DdpBytes*[]", count)
        check(function(self.group.handle, *arguments, handles))
        return take_bytes(handles, bytes), sender[0] if c.name == "recv_bytes" else None

    def _on_model(self, c: Command) -> Any:
        match c.name:
            case "reducer":
                self.values = {f"p{i}": each for i, each in enumerate(c.tensors("out"))}
                self.gradients = {name: np.zeros_like(each) for name, each in self.values.items()}
                self.buffers = {f"b{i}": each for i, each in enumerate(c.tensors("buffer"))}
                self.hook, self.reducer = c["hook"], None
            case "attach":
                self._attach(self.group)
                return [*self.values.values(), *self.buffers.values()]
            case "sync":
                self._sync(c, c.numbers("mark"))
                return [*self.gradients.values(), *map(self.reducer.has_gradient, self.gradients)]
            case "weight":
                check(lib.DDP_set_weight(self.reducer.handle, float(c["value"])))
            case "join_reducer":
                with self.reducer.join():
                    pass
                return result("int64_t", lib.DDP_last_to_join, self.reducer.handle)
            case "job":
                self._open_job(c)
                return [result("int64_t", lib.Job_step, self.job), *self.values.values()]
            case "step":
                self._step(c)
                steps = result("int64_t", lib.Job_step, self.job)
                return [steps, self.group.size, *self.values.values()]
            case "on_one_rank":
                value = ffi.from_buffer(c["value"].encode())

                def give(_: Any, returned: Any) -> Any:
                    returned.data, returned.size = value, len(value)
                    return ffi.NULL

                call = lib.Job_on_one_rank, self.job, ffi.callback("DdpJobFunction", give), ffi.NULL
                return take_bytes([result("DdpBytes*", *call)], bytes)
            case _:
                return NotImplemented
        return None

    def _attach(self, group: Any) -> None:
        if self.reducer is not None:
            if self.reducer.group is not group:
                self.reducer.set_process_group(group)
            return
        model = self.values, self.gradients, self.buffers
        self.reducer = self._opened.enter_context(
            ddpffi.ArrayDataParallel(*model, process_group=group)
        )

        def own_hook(_: object, bucket: Any) -> None:
            if self.hook == "failing":
                raise ddpffi.CallbackError("this hook fails")
            group.all_reduce(bucket.array(), ddpffi.ReduceOp.MAX)

        self.reducer.register_comm_hook(None, getattr(comm_hooks, f"{self.hook}_hook", own_hook))

    def _sync(self, c: Command, marks: list[int]) -> None:
        for gradient, values in zip(self.gradients.values(), c.tensors("in"), strict=True):
            gradient.flat = values
        self.reducer.mark_ready(*(f"p{index}" for index in marks))
        self.reducer.sync()

    # ElasticJob takes torch's objects, so a job of plain arrays goes through the C ABI.
    def _open_job(self, c: Command) -> None:
        def on_group(_: Any, handle: Any) -> Any:
            self.group = self._opened.enter_context(ddpffi.ProcessGroup._adopt(handle))
            return ffi.NULL

        borrowed: list[object] = []
        tensors, count, _, _ = Changes(dict(self.values), {}).describe(borrowed)
        group, folder = (
            GroupOptions(c["backend"], None),
            ffi.new("char[]", c["checkpoint"].encode()),
        )
        callback = ffi.callback("DdpGroupCallback", on_group)
        options = new_options(
            "DdpJobOptions",
            group=group.struct,
            store=self.store.handle,
            checkpoint=folder,
            on_group=callback,
            **{key: c.number(key) for key in ("rank", "size", "min_size")},
        )
        self.job = result("DdpJob*", lib.Job_New, tensors, count, options)
        self._opened.callback(lambda job, _: check(lib.Job_Free(job)), self.job, callback)

    def _step(self, c: Command) -> None:
        check(lib.Job_begin_step(self.job))
        failure = ffi.NULL
        try:
            self._attach(self.group)
            self._sync(c, [0])
            self.values["p0"] += self.gradients["p0"]
            if c["then"] == "fail":
                raise ddpffi.CallbackError("this step fails")
            if c["then"] == "stop":
                check(lib.Job_request_stop(self.job))
        except ddpffi.Error as error:
            failure = to_error(error)
        check(lib.Job_end_step(self.job, failure))


if __name__ == "__main__":
    rank = Rank()
    for line in sys.stdin:
        try:
            print(show(rank.run(line.strip())), flush=True)
        except ddpffi.Error as error:
            message = str(error).replace("\n", " ")
            print("error", error.code, commas(error.ranks), "#", message, flush=True)
