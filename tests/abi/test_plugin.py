"""The library links no torch, and loads its torch plug-in when a call needs it."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
from building import needs_system_gloo
from launching import RUN, run

LIBRARY, CORE, PLUGIN = "libddpffi.so.1", "libddpffi-core.so", "libddpffi-torch.so"
GLOO = "libddpffi-gloo.so"
# Rank 0 runs the first program, and rank 1 the second.
ONE_EACH = ["sh", "-c", 'if [ "$RANK" = 0 ]; then exec "$0" "$2"; else exec "$1" "$2"; fi']

# A binding with nothing but ctypes. It prints what each step gives.
BINDING = """
import ctypes, sys
from ctypes import byref, c_char_p, c_void_p, POINTER
lib = ctypes.CDLL(sys.argv[1])
lib.Error_message.restype = c_char_p
lib.Error_New.restype = lib.ddpffi_info.restype = c_void_p

def show(name):
    value = c_char_p()
    error = c_void_p(lib.ddpffi_info(name, byref(value)))
    print(lib.Error_code(error), (lib.Error_message(error) if error else value.value).decode())
"""


def config(*flags):
    return run(sys.executable, "-m", "ddpffi", "config", *flags)[0].strip()


@pytest.fixture(scope="module")
def built():
    return Path(config("--library")).parent


def ship(built, folder, *names):
    """Return a C program in a folder that has these libraries, and finds no others of ours."""
    folder.mkdir(exist_ok=True)
    for name in names:
        shutil.copy(built / name, folder)
    flags = *shlex.split(config("--cflags")), folder / LIBRARY, "-Wl,-rpath,$ORIGIN"
    run("cc", Path(__file__).with_name("allreduce.c"), "-o", folder / "allreduce", *flags)
    return folder / "allreduce"


def two_ranks(*command, **options):
    return run(*RUN, "--nproc-per-node", 2, "--no-python", *command, **options)


def peaks_in(output):
    """Return the two ranks' peak memory, in bytes."""
    first, second = (line.split() for line in output.splitlines() if line.startswith("VmHWM:"))
    return int(first[1]) * 1024, int(second[1]) * 1024


def test_a_rank_on_one_host_is_small_and_loads_no_torch(built, tmp_path):
    output, _ = two_ranks(ship(built, tmp_path, LIBRARY, CORE, PLUGIN), "auto")
    assert output.count("shm: 5 5 5 5\n") == 2
    assert [name for name in (PLUGIN, "libtorch", "libc10") if name in output] == []
    assert max(peaks_in(output)) < 15e6


def test_gloo_loads_the_plugin_that_lies_beside_the_library(built, tmp_path):
    output, _ = two_ranks(ship(built, tmp_path, LIBRARY, CORE, PLUGIN), "gloo")
    assert output.count("gloo: 5 5 5 5\n") == 2
    assert str(tmp_path / PLUGIN) in output


@needs_system_gloo
@pytest.mark.parametrize(("plugins", "setting"), [([GLOO], ""), ([GLOO, PLUGIN], " System\r\n")])
def test_a_rank_on_the_systems_gloo_is_small(built, tmp_path, monkeypatch, plugins, setting):
    monkeypatch.setenv("DDPFFI_GLOO", setting)
    output, _ = two_ranks(ship(built, tmp_path, LIBRARY, CORE, *plugins), "gloo")
    assert output.count("gloo: 5 5 5 5\n") == 2
    assert "libgloo.so" in output
    assert "libtorch" not in output
    assert max(peaks_in(output)) < 30 << 20


@needs_system_gloo
def test_ranks_with_different_gloos_refuse_each_other(built, tmp_path):
    light = ship(built, tmp_path / "light", LIBRARY, CORE, GLOO)
    whole = ship(built, tmp_path / "whole", LIBRARY, CORE, GLOO, PLUGIN)
    _, error = two_ranks(*ONE_EACH, light, whole, "gloo", code=1)
    assert "rank 0 loaded the system's Gloo" in error
    assert "rank 1 loaded torch's Gloo" in error
    assert "DDPFFI_GLOO=system" in error


@pytest.mark.parametrize(
    ("setting", "message"),
    [("debian", "must be torch or system"), ("torch", "needs the torch plug-in")],
)
def test_a_gloo_that_cannot_be_had_is_refused(built, tmp_path, monkeypatch, setting, message):
    monkeypatch.setenv("DDPFFI_GLOO", setting)
    program = ship(built, tmp_path, LIBRARY, CORE)
    assert message in run(*RUN, "--no-python", program, "gloo", code=1)[1]


def test_a_missing_plugin_is_named_only_by_a_call_that_needs_it(built, tmp_path):
    without = ship(built, tmp_path / "without", LIBRARY, CORE)
    whole = ship(built, tmp_path / "whole", LIBRARY, CORE, PLUGIN)
    assert two_ranks(*ONE_EACH, without, whole, "auto")[0].count("shm: 5 5 5 5\n") == 2
    _, error = run(*RUN, "--no-python", without, "gloo", code=1)
    assert f"needs Gloo, but there is no {without.with_name(GLOO)}: " in error
    assert "libgloo-dev" in error
    assert "`ddpffi config --library`" in error


def test_a_plugin_from_other_sources_is_refused(built, tmp_path):
    program = ship(built, tmp_path, LIBRARY, CORE)
    plugin = (built / PLUGIN).read_bytes()
    start = plugin.index(b"DDPFFI_BUILD_")
    version = plugin[start : plugin.index(b"\0", start)]
    (tmp_path / PLUGIN).write_bytes(plugin.replace(version, version[:-4] + b"else"))
    _, error = run(*RUN, "--no-python", program, "gloo", code=1)
    assert f"cannot load the torch plug-in {tmp_path / PLUGIN}" in error
    assert "else' not found" in error
    assert "must be built from the same sources" in error


def test_a_locator_says_where_the_plugin_is_until_that_has_worked(built, tmp_path):
    ship(built, tmp_path, LIBRARY, CORE)
    script = f"""{BINDING}
answers = [None, "error", b"/nowhere.so", {bytes(built / PLUGIN)!r}]
kept = list(answers)

@ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p, POINTER(c_char_p))
def locate(_, name, path):
    assert name == b"torch"
    if (answer := answers.pop(0)) == "error":
        return lib.Error_New(9, b"no disk")
    path[0] = answer

lib.ddpffi_set_plugin_locator(locate, None, None)
for name in b"vector_level", *[b"backends"] * 5:
    show(name)
"""
    output, errors = run(sys.executable, "-c", script, tmp_path / LIBRARY)
    _, none, failed, wrong, found, again = output.splitlines()
    assert (none, failed, errors) == ("0 shm", "9 no disk", "")
    assert wrong.startswith("3 cannot load the torch plug-in /nowhere.so")
    assert found == again
    assert found.startswith("0 shm,gloo")


def test_a_program_may_have_its_own_namespace_ddpffi(built):
    symbols, _ = run("nm", "--dynamic", "--defined-only", "--demangle", built / CORE)
    names = [line.split(maxsplit=2)[2] for line in symbols.splitlines()]
    assert len(names) > 100
    assert [n for n in names if "ddpffi_private::" not in n and "DDPFFI_BUILD_" not in n] == []


def test_no_variable_of_the_core_has_a_second_copy(built):
    """An inline variable in a header would exist once in each library that uses it."""

    def is_ours(symbol):
        # DW.ref symbols only point at type information.
        return "ddpffi_private" in symbol and not symbol.startswith("DW.ref.")

    def variables(name):
        rows = [line.split() for line in run("objdump", "--syms", built / name)[0].splitlines()]
        writable = {".data", ".bss", ".tdata", ".tbss"}
        return {row[-1] for row in rows if writable & set(row) and is_ours(row[-1])}

    assert any("loaded_torch_plugin" in name for name in variables(CORE))
    assert variables(CORE) & (variables(LIBRARY) | variables(PLUGIN)) == set()
