"""Calls every function of the header with bad arguments, and prints what went wrong.

usage: python abi_probe LIBRARY, with tools/ on the path and the variables of a one-rank job

It is a process of its own because it takes over the interrupt check, and may load a library that
was built with a sanitizer.
"""

import re
import sys
import time
import traceback
from types import SimpleNamespace

from calls import RECIPES, TOGETHER, check_functions_that_cannot_fail
from cases import OK, Case, cases, expected_codes
from harness import (
    ALONE,
    BUCKET,
    FREE,
    FUNCTIONS,
    JOB_STATE,
    NULL,
    PATIENCE_MS,
    Scope,
    backward,
    ffi,
    free,
    lib,
    new_groups,
    new_path,
    ok,
    outcome,
    peer_thread,
    take_step,
)


def obvious_argument(scope, name, type_):
    if type_.kind == "primitive":
        return 0
    if type_ == ffi.typeof(scope.group):
        return scope.group
    if name == "release":
        return scope.release
    if name == "user_data":
        return scope.new("char*")
    block = scope.new(type_)
    if name == "options":
        block.struct_size = ffi.sizeof(type_.item)
        if hasattr(block, "release"):
            block.on_failure = scope.host("DdpFailureCallback", lambda *_: 0)
            block.release = scope.release
    else:
        ffi.buffer(block)[:] = b"\xab" * ffi.sizeof(type_.item)
    return block


def takes_release(arguments):
    options = getattr(arguments, "options", NULL)
    if options and hasattr(ffi.new(ffi.typeof(options)), "release"):
        return options.struct_size >= ffi.offsetof(ffi.typeof(options).item, "release") + 8
    return bool(getattr(arguments, "release", NULL))


def make_call(function, case, codes, scope, **lent):
    """Make one rank's call, and check all that it should and should not have done."""
    types = {name: ffi.typeof(spelling) for name, spelling in FUNCTIONS[function].items()}
    with scope:
        recipe = RECIPES[function](scope)
        given = next(recipe) | lent
        arguments = SimpleNamespace()
        for name, type_ in types.items():
            is_result = type_.kind == "pointer" and type_.item in FREE and name != "results"
            usable = name in lent or (name in given and not is_result)
            setattr(
                arguments, name, given[name] if usable else obvious_argument(scope, name, type_)
            )
        case.spoil(arguments, scope)
        before = scope.contents()
        code, message = outcome(getattr(lib, function)(*vars(arguments).values()))
        assert code in codes, f"rank {scope.rank} got code {code}, not {codes}: {message}"
        if code != lib.DDP_OK:
            assert scope.contents() == before, "a failed call wrote to its arguments"
        else:
            for name, type_ in types.items():
                if type_.kind == "pointer" and type_.item in FREE and getattr(arguments, name):
                    handle = scope.own(getattr(arguments, name)[0])
                    if name == "work":
                        ok(lib.Work_wait(handle, 0))
            try:
                recipe.send(arguments)
                raise AssertionError("a recipe yields once")
            except StopIteration:
                pass
    releases = int(code == lib.DDP_OK and takes_release(arguments))
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while len(scope.released) < releases and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(scope.released) == releases, f"release ran {len(scope.released)} times"


def in_a_hook(action):
    """Run `action(bucket)` while a bucket is lent."""
    raised = []

    def hook(_, bucket, pending):
        try:
            action(bucket)
            raised.append(None)
        except Exception as error:
            raised.append(error)
        return NULL

    with Scope([ALONE]) as scope:
        reducer, weight = scope.reducer()
        ok(lib.DDP_register_comm_hook(reducer, scope.host("DdpCommHook", hook), NULL, NULL))
        backward(weight)
    if raised != [None]:
        raise raised[0]


def in_a_state_callback(which, action):
    """Run `action(state)` while a job's state is lent to its "save" or its "load"."""
    raised = []

    def act(_, state):
        if not raised:
            try:
                action(state)
                raised.append(None)
            except Exception as error:
                raised.append(error)
        return NULL

    with Scope([ALONE]) as scope:
        fields = dict.fromkeys(["save", "load"], scope.host("DdpStateCallback", lambda *_: NULL))
        if which == "load":
            # A job of one rank loads only when it resumes.
            fields |= {"checkpoint": scope.text(new_path()), "checkpoint_every": 1}
            take_step(scope.job(**fields))
        scope.job(**fields | {which: scope.host("DdpStateCallback", act)})
    if raised != [None]:
        raise raised[0]


def run_case(function, case, groups):
    codes = expected_codes(function, case.label)
    scope = Scope(groups, succeeds=codes == OK)
    if function.startswith("GradBucket_"):
        return in_a_hook(lambda bucket: make_call(function, case, codes, scope, bucket=bucket))
    if function.startswith("JobState_"):
        return in_a_state_callback(
            "save" if function in ("JobState_add", "JobState_describe") else "load",
            lambda state: make_call(function, case, codes, scope, state=state),
        )
    # Without its group a call cannot take its turn. Otherwise a refusal must reach the peer.
    has_group = not case.label.startswith(f"{next(iter(FUNCTIONS[function]), '')}=")
    if function not in TOGETHER or not has_group:
        return make_call(function, case, codes, scope)
    # A change that is allowed may be one that the ranks must agree on, unless it is to its memory.
    its_case = (
        case if codes == OK and not re.search("flags=|results=", case.label) else Case("valid")
    )
    its_part = its_case, OK if codes == OK else {lib.DDP_ERROR_MISMATCH}
    # Work would report the mismatch only later.
    blocking = {} if codes == OK else {"work": NULL}
    peer = peer_thread.submit(make_call, function, *its_part, Scope(groups, 1), **blocking)
    try:
        make_call(function, case, codes, scope)
    except AssertionError:
        ok(lib.PG_abort(groups[0]))
        peer.exception()
        raise
    return peer.result()


def probe(functions, backend, live, stale):
    """Return the number of cases run, and of those that failed."""
    count, failures, groups = 0, 0, new_groups(backend.encode(), 2)
    for function in functions:
        for case in cases(function, live, stale):
            # The last such line says where a crash was.
            print(f"trying {function} on {backend}: {case.label}", flush=True)
            count += 1
            try:
                run_case(function, case, groups)
            except Exception as error:
                failures += 1
                line = traceback.extract_tb(error.__traceback__)[-1].line
                print(f"FAILED {function} on {backend}: {case.label}: {error!r} at {line}")
                for group in groups:
                    free(group)
                groups = new_groups(backend.encode(), 2)
    for group in groups:
        free(group)
    return count, failures


def main():
    with Scope([ALONE]) as scope:
        stale = {ffi.typeof(handle): handle for handle in scope.handles()}
    in_a_hook(lambda bucket: stale.update({BUCKET: bucket}))
    in_a_state_callback("save", lambda state: stale.update({JOB_STATE: state}))
    with Scope([ALONE]) as scope:
        live = {ffi.typeof(handle): handle for handle in scope.handles()}
        others = [handle for kind, handle in live.items() if FREE[kind] != "Error_Free"]
        covered = check_functions_that_cannot_fail([*others, 1]) | RECIPES.keys()
        if covered != FUNCTIONS.keys():
            return f"calls.py and the header differ in {sorted(covered ^ FUNCTIONS.keys())}"
        on_shm = probe(RECIPES, "shm", live, stale)
        on_gloo = probe([*sorted(TOGETHER), "PG_send", "PG_recv"], "gloo", live, stale)
        for handle in others:
            ok(getattr(lib, FREE[ffi.typeof(handle)])(handle))
    free(ALONE)
    count, failures = map(sum, zip(on_shm, on_gloo, strict=True))
    print(f"{len(covered)} functions, {count} cases, {failures} failures")
    return 1 if failures else 0


sys.exit(main())
