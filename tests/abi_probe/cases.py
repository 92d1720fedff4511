"""The ways to spoil a valid call, which follow from its parameters' types, and their outcomes."""

import functools
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import NamedTuple

from harness import BUCKET, FREE, FUNCTIONS, JOB_STATE, NULL, ffi, lib

OK = {lib.DDP_OK}
INVALID = {lib.DDP_ERROR_INVALID_ARGUMENT}
UNSUPPORTED = {lib.DDP_ERROR_UNSUPPORTED}

# (functions, cases, codes): the first match counts. All other cases are invalid arguments.
# "+" stands for each large positive number, and "|" separates patterns.
OUTCOMES = [
    ("*", "*=stale", {lib.DDP_ERROR_CLOSED}),
    ("*", "options is longer and not zero", UNSUPPORTED),
    ("*", "valid|options=NULL|options is *|user_data=NULL|release=NULL", OK),
    ("*", "timeout_ms=+|options.timeout_ms=+", OK),
    ("*", "*dtype=*|*.device_type=*", INVALID | UNSUPPORTED),
    ("PG_NewJoined", "options.skip_check=*|options.skip_nccl=*", {lib.DDP_ERROR_MISMATCH}),
    ("PG_NewNCCL", "options.skip_nccl=*", INVALID),
    ("*", "options.skip_*|options.device_id=*|options.wait_for_workers=*", OK),
    ("*", "input*.flags=read-only|source.flags=read-only|result.flags=read-only", OK),
    ("PG_send", "tensor.flags=read-only", OK),
    ("ddpffi_set_interrupt_check", "check=NULL", OK),
    ("ddpffi_set_warning_handler", "handler=NULL", OK),
    ("ddpffi_set_thread_order", "order=NULL", OK),
    ("ddpffi_set_plugin_locator", "locator=NULL", OK),
    ("ddpffi_set_call_hook", "hook=NULL", OK),
    ("ddpffi_prepare_exit", "exit_status=*", OK),
    ("Store_add", "amount=*", OK),
    ("Store_New*", "world_size=+|options.world_size=+", OK),
    (
        "Store_NewFile|Store_NewHash|Store_NewFromURL",
        "options.world_size=*|options.is_master=*",
        OK,
    ),
    # The port is that of a live server.
    ("Store_NewTCP", "options.is_master=*", {lib.DDP_ERROR_SYSTEM}),
    ("PG_NewFromURL", "rank=-1|size=-1", OK),
    ("PG_NewGloo|PG_NewShm|PG_NewNCCL", "options.backend=*", OK),
    ("PG_New|PG_NewGloo|PG_NewFrom*", "options.join_stock=*", OK),
    ("PG_NewSplit", "color=*|key=*", OK),
    ("PG_watch_work", "work=NULL", INVALID),
    ("PG_*", "work=NULL|sender=NULL", OK),
    ("PG_broadcast", "options.root_tensor=*", INVALID),
    ("PG_*", "options.root_tensor=*", OK),
    ("PG_broadcast_coalesced", "buffer_size=+", OK),
    ("DDP_New", "options.bucket_cap_bytes=+|options.meet_at_first_sync=*", OK),
    ("DDP_New", "options.gradient_as_bucket_view=*", OK),
    ("DDP_register_presync_hook", "hook=NULL", OK),
    ("PG_recv*|PG_refuse_recv", "source=-1", OK),
    ("PG_broadcast_bytes", "results=NULL", OK),
    ("ddpffi_shard_*", "options.seed=*|options.epoch=*", OK),
    ("ddpffi_shard_length", "options.start=+", OK),
    ("DDP_rebind", "*.tensor.data=NULL", OK),
    ("DDP_*", "enabled=*|divide_by_active=*", OK),
    ("DDP_set_weight", "weight=0|weight=+", OK),
    ("Job_New", "options.step=+max", INVALID),
    ("Job_New", "options.step=+|options.reports_changes=*", OK),
    ("Job_New", "options.min_size=+", {lib.DDP_ERROR_TIMEOUT}),
    ("Job_New", "options.checkpoint=a file", {lib.DDP_ERROR_SYSTEM}),
    ("Job_end_step", "failure=NULL", OK),
    ("Job_on_one_rank", "result=NULL", OK),
    ("JobState_add", "*.flags=read-only", OK),
]
# The probe runs with no GPU in sight.
NEED_CUDA = {"PG_NewNCCL", "cuda_set_device", "cuda_empty_cache"}

NUMBERS = {
    # The very largest would be a valid dtype: DDP_TAGGED_BYTE with a tag.
    "int32_t": {"-1": -1, "min": -(2**31), "+99": 99, "+large": 2**31 - 2},
    # The third would pass as 0 if it were cut to 32 bits, or multiplied by a size.
    "int64_t": {"-1": -1, "min": -(2**63), "+2^62": 2**62, "+max": 2**63 - 1},
    "double": {"-1": -1, "0": 0, "+1e300": 1e300, "inf": float("inf"), "nan": float("nan")},
}


class Case(NamedTuple):
    label: str
    # Changes the arguments, given them and the call's Scope.
    spoil: Callable = lambda arguments, scope: None


def expected_codes(function, label):
    def matches(text, patterns):
        return any(fnmatchcase(text, p.replace("+", "+*")) for p in patterns.split("|"))

    found = (
        c for names, labels, c in OUTCOMES if matches(function, names) and matches(label, labels)
    )
    codes = next(found, INVALID)
    return (codes - OK) | UNSUPPORTED if function in NEED_CUDA else codes


def follow(arguments, path):
    return functools.reduce(
        lambda at, step: getattr(at, step) if isinstance(step, str) else at[step], path, arguments
    )


def setting(path, shown, value):
    """A case that sets what `path` leads to. `value` may be a function of the Scope."""

    def spoil(arguments, scope):
        *steps, last = path
        place = follow(arguments, steps)
        given = value(scope) if isinstance(value, type(spoil)) else value
        setattr(place, last, given) if isinstance(last, str) else place.__setitem__(last, given)

    return Case(".".join(step for step in path if isinstance(step, str)) + f"={shown}", spoil)


def numbers(path, type_):
    return [setting(path, shown, value) for shown, value in NUMBERS.get(type_, {}).items()]


def descriptors(path, needs_torch):
    yield from numbers([*path, "kind"], "int32_t")
    yield setting([*path, "flags"], "unknown", 2)
    yield setting([*path, "flags"], "read-only", lib.DDP_TENSOR_READ_ONLY)
    yield setting([*path, "data"], "NULL", NULL)
    if needs_torch:
        yield setting([*path, "kind"], "memory", lib.DDP_TENSOR_MEMORY)
        return
    for field in ("dtype", "ndim", "device_type"):
        yield from numbers([*path, field], "int32_t")
    yield setting([*path, "dtype"], "0", 0)
    yield setting([*path, "device_type"], "cuda", lib.DDP_DEVICE_CUDA)
    yield setting([*path, "shape"], "NULL", NULL)
    yield from numbers([*path, "shape", 0], "int64_t")

    def huge(strides):
        def spoil(arguments, scope):
            tensor = follow(arguments, path)
            tensor.ndim, tensor.shape = (
                2,
                scope.new("int64_t[]", [2, 2] if strides else [2**32] * 2),
            )
            tensor.strides = scope.new("int64_t[]", [strides, 1]) if strides else NULL

        return spoil

    yield Case(f"{path[0]} has 2^64 elements", huge(0))
    yield Case(f"{path[0]}.strides=min", huge(-(2**63)))
    yield Case(f"{path[0]}.strides=max", huge(2**63 - 1))


def options(type_):
    def resized(size, tail=0):
        def spoil(arguments, scope):
            block = scope.new("unsigned char[]", size)
            ffi.memmove(block, arguments.options, min(size, ffi.sizeof(type_.item)))
            block[size - 1] |= tail
            arguments.options = ffi.cast(type_, block)
            arguments.options.struct_size = size

        return spoil

    whole = ffi.sizeof(type_.item)
    for size in range(8, whole, 8):
        yield Case(f"options is only {size} bytes", resized(size))
    yield Case("options is longer", resized(whole + 16))
    yield Case("options is longer and not zero", resized(whole + 16, tail=1))
    for size in (0, 4, 20, whole - 1):
        yield setting(["options", "struct_size"], size, size)
    for name, field in type_.item.fields:
        # Only one reduction reads this, and it takes any value.
        if name != "premul_factor":
            yield from numbers(["options", name], field.type.cname)
        if name == "backend":
            yield setting(["options", name], "unknown", lambda scope: scope.text("pigeon"))


def wrong_handles(path, type_, live, stale):
    wrong = {kind.item.cname: handle for kind, handle in live.items() if kind != type_}
    wrong |= {"stale": stale[type_], "1": 1, "an address": id(live), "all ones": -1}
    return [setting(path, shown, ffi.cast(type_, handle)) for shown, handle in wrong.items()]


def job_options(live, stale):
    def placed(rank, size):
        def spoil(arguments, scope):
            given = arguments.options
            given.store, given.rank, given.size = scope.store(), rank, size

        return Case(f"options has rank {rank} of {size}", spoil)

    def callback(scope):
        return scope.host("DdpStateCallback", lambda *_: NULL)

    yield from wrong_handles(["options", "store"], ffi.typeof("DdpStore*"), live, stale)
    for rank, size in (1, 1), (-1, 1), (1, 0), (-1, 0), (0, 2**62):
        yield placed(rank, size)
    yield setting(["options", "save"], "alone", callback)
    yield setting(["options", "load"], "alone", callback)
    yield setting(["options", "checkpoint"], "empty", lambda scope: scope.text(""))
    yield setting(["options", "checkpoint"], "a file", lambda scope: scope.text(__file__))
    yield setting(["options", "group", "struct_size"], 4, 4)


def cases(function, live, stale):
    """Yield the cases of a function, given a live and a stale handle of each type."""
    yield Case("valid")
    for name, spelling in FUNCTIONS[function].items():
        type_ = ffi.typeof(spelling)
        if type_.kind == "primitive":
            assert type_.cname in NUMBERS, f"no cases for the type of {function}'s {name}"
            yield from numbers([name], type_.cname)
            continue
        yield setting([name], "NULL", NULL)
        if type_ in FREE or type_ in (BUCKET, JOB_STATE):
            yield from wrong_handles([name], type_, live, stale)
        elif name == "options":
            yield from options(type_)
            if function == "Job_New":
                yield from job_options(live, stale)
        elif spelling == "const DdpTensor *":
            yield from descriptors([name, 0], needs_torch=function == "ddpffi_alias_tensor")
        elif spelling == "const DdpNamedTensor *":
            yield setting([name, 0, "name"], "NULL", NULL)
            is_state = function.startswith("Job")
            yield from descriptors([name, 0, "tensor"], needs_torch=not is_state)
            if is_state:
                yield setting([name, 0, "name"], "reserved", lambda scope: scope.text("#w"))
        elif spelling == "const DdpSlice *":
            yield setting([name, 0, "data"], "NULL", NULL)
            yield from numbers([name, 0, "size"], "int64_t")
        elif spelling == "const int64_t *":
            yield from numbers([name, 0], "int64_t")
        elif spelling == "const char * const *":
            yield setting([name, 0], "[NULL]", NULL)
        elif name in ("name", "url", "group_name") and spelling == "const char *":
            yield setting([name], "unknown", lambda scope: scope.text("pigeon"))
