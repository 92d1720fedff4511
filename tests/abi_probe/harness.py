"""The library through bare cffi, and the memory and handles that one call borrows."""

import contextlib
import itertools
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import abi_record
import cffi
import torch
from pycparser import c_ast

ffi = cffi.FFI()
ffi.cdef(abi_record.preprocess(abi_record.HEADER)[0] + "void* malloc(size_t); void free(void*);")
lib, libc = ffi.dlopen(sys.argv[1]), ffi.dlopen(None)
NULL = ffi.NULL
PATIENCE_MS = 60_000

# Each function's parameters, as {name: type}.
FUNCTIONS = {
    node.name: {p.name: abi_record.spell(p.type) for p in node.type.args.params if p.name}
    for node in abi_record.parse(abi_record.HEADER)
    if isinstance(node.type, c_ast.FuncDecl)
}
FREE = {
    ffi.typeof(f"{kind}*"): f"{noun}_Free"
    for kind, noun in {
        "DdpError": "Error",
        "DdpBytes": "Bytes",
        "DdpStore": "Store",
        "DdpGroup": "PG",
        "DdpWork": "Work",
        "DdpOwnedTensor": "OwnedTensor",
        "DdpReducer": "DDP",
        "DdpJob": "Job",
    }.items()
}
# These are lent to callbacks.
BUCKET, JOB_STATE = ffi.typeof("DdpGradBucket*"), ffi.typeof("DdpJobState*")

peer_thread = ThreadPoolExecutor(1)
_scratch = tempfile.TemporaryDirectory()
_numbers = itertools.count()
# Blocks of the exact size, so that a sanitizer sees a step past either end.
_allocate = ffi.new_allocator(libc.malloc, libc.free)


def outcome(error):
    """Free an error, and return its code and message."""
    result = lib.Error_code(error), ffi.string(lib.Error_message(error)).decode(errors="replace")
    lib.Error_Free(error)
    return result


def ok(error):
    code, message = outcome(error)
    assert code == lib.DDP_OK, message


def get(name, *arguments):
    """Call a function that must succeed, and return what it wrote through its last parameter."""
    result = ffi.new([*FUNCTIONS[name].values()][-1])
    ok(getattr(lib, name)(*arguments, result))
    return result[0]


def free(handle):
    """Free a handle, if it is still live."""
    lib.Error_Free(getattr(lib, FREE[ffi.typeof(handle)])(handle) or NULL)


def new_path():
    return str(Path(_scratch.name, str(next(_numbers))))


def new_groups(backend, size):
    name = ffi.new("char[]", backend)
    options = ffi.new("DdpGroupOptions*", [ffi.sizeof("DdpGroupOptions"), PATIENCE_MS, name])
    store = get("Store_NewHash", NULL)
    peers = [peer_thread.submit(get, "PG_New", store, r, size, options) for r in range(1, size)]
    groups = [get("PG_New", store, 0, size, options), *(peer.result() for peer in peers)]
    free(store)
    return groups


class Scope(contextlib.ExitStack):
    """What one rank's call needs. `groups` holds every rank's end of the group."""

    def __init__(self, groups, rank=0, succeeds=True):
        super().__init__()
        self.groups, self.rank, self.group = groups, rank, groups[rank]
        self.succeeds = succeeds
        self.blocks = []
        self.kept = []
        self.released = []
        self.release = self.host("DdpRelease", self.released.append)

    def new(self, type_, value=None):
        self.blocks.append(_allocate(type_, value))
        return self.blocks[-1]

    def contents(self):
        return [bytes(ffi.buffer(block)) for block in self.blocks]

    def host(self, type_, function):
        self.kept.append(ffi.callback(type_, function))
        return self.kept[-1]

    def own(self, handle):
        self.callback(free, handle)
        return handle

    def get(self, name, *arguments):
        return self.own(get(name, *arguments))

    def text(self, value):
        return self.new("char[]", value.encode())

    def tensors(self, *rows):
        """Describe each row as plain memory."""
        described = self.new("DdpTensor[]", len(rows))
        for tensor, row in zip(described, rows, strict=True):
            tensor.data, tensor.shape = self.new("float[]", row), self.new("int64_t[]", [len(row)])
            tensor.dtype, tensor.ndim = lib.DDP_FLOAT32, 1
        return described

    def torch_tensor(self, tensor):
        self.kept.append(tensor)
        fields = {"kind": lib.DDP_TENSOR_IMPL, "data": ffi.cast("void*", tensor._cdata)}
        return self.new("DdpTensor[]", [fields])

    def named(self, name, tensor):
        return self.new("DdpNamedTensor[]", [[self.text(name), self.torch_tensor(tensor)[0]]])

    def plain_named(self, name, row):
        return self.new("DdpNamedTensor[]", [[self.text(name), self.tensors(row)[0]]])

    def store(self, **values):
        store = self.get("Store_NewHash", NULL)
        for key, value in values.items():
            ok(lib.Store_set(store, key.encode(), value, len(value)))
        return store

    def work(self):
        """Return a receive from rank 1 that has ended."""
        work = self.get("PG_recv", self.groups[0], self.tensors([0]), 1, 0, NULL, NULL)
        ok(lib.PG_send(self.groups[1], self.tensors([1]), 0, 0, NULL, NULL))
        ok(lib.Work_wait(work, 0))
        return work

    def reducer(self):
        """Return a reducer on a group of one, and the parameter that it watches."""
        weight = torch.ones(2, requires_grad=True)
        return self.get("DDP_New", ALONE, self.named("w", weight), 1, NULL, 0, NULL), weight

    def plain_reducer(self, group, row, **fields):
        """Return a reducer of the parameter "w" in plain memory, and its gradient."""
        named = self.plain_named("w", row)
        size = {"struct_size": ffi.sizeof("DdpReducerOptions")}
        options, gradient = self.new("DdpReducerOptions*", size | fields), self.tensors(row)
        reducer = self.get("DDP_New", group, named, 1, NULL, 0, options)
        ok(lib.DDP_set_gradient(reducer, b"w", gradient))
        return reducer, gradient

    def job(self, **fields):
        """Return a job of one rank, whose state is the tensor "w", which holds [1, 2]."""
        fields = {"struct_size": ffi.sizeof("DdpJobOptions"), "size": 1} | fields
        options = self.new("DdpJobOptions*", {"store": self.store()} | fields)
        return self.get("Job_New", self.plain_named("w", [1, 2]), 1, options)

    def handles(self):
        """Return a live handle of each kind that can be freed."""
        return [
            self.own(lib.Error_New(lib.DDP_ERROR_TIMEOUT, b"late")),
            self.get("Store_get", self.store(k=b"v"), b"k"),
            self.store(),
            self.own(new_groups(b"shm", 1)[0]),
            self.get("PG_barrier", ALONE, NULL),
            self.get("PG_empty", ALONE, lib.DDP_FLOAT32, [2], 1),
            self.reducer()[0],
            self.job(),
        ]


def values(tensor):
    return list(ffi.cast("float*", tensor.data)[0 : tensor.shape[0]])


def contents(handle):
    view = get("Bytes_view", handle)
    return bytes(ffi.buffer(view.data, view.size))


def take_step(job):
    ok(lib.Job_begin_step(job))
    ok(lib.Job_end_step(job, NULL))


def backward(weight):
    """Run a backward that gives the gradient [3, 4]."""
    weight.backward(torch.tensor([3.0, 4.0]))


(ALONE,) = new_groups(b"shm", 1)
