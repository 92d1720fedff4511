"""The header and the library against the record of the ABI."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from launching import run

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "tools"))
import abi_record  # noqa: E402

HEADER = abi_record.HEADER.read_text()
RECORDED = abi_record.read(abi_record.RECORD.read_text())
VERSION = int(RECORDED["constant DDP_ABI_VERSION"])
END_OF_CALL_OPTIONS = "} DdpCallOptions;"


def changed_header(folder, old, new, version=VERSION):
    assert old in HEADER
    text = re.sub(r"(?<=define DDP_ABI_VERSION )\d+", str(version), HEADER.replace(old, new, 1))
    (folder / "ddpffi.h").write_text(text)
    return folder / "ddpffi.h"


@pytest.fixture
def record(tmp_path):
    return Path(shutil.copy(abi_record.RECORD, tmp_path))


def test_the_header_is_as_recorded():
    run(sys.executable, abi_record.__file__, "check")


def test_the_library_exports_the_recorded_functions_and_nothing_else():
    library = run(sys.executable, "-m", "ddpffi", "config", "--library")[0].strip()
    symbols, _ = run("nm", "--dynamic", "--defined-only", "--format=posix", library)
    exported = {tuple(line.split()[:2]) for line in symbols.splitlines()}
    assert exported == {(name.split()[1], "T") for name in RECORDED if name.startswith("function ")}
    assert "[libddpffi.so.1]" in run("readelf", "--dynamic", library)[0]


@pytest.mark.parametrize("standard", ["c99", "c17", "c++98", "c++20"])
def test_the_header_is_clean(standard):
    warnings = ["-Wall", "-Wextra", "-Wshadow", "-Wundef", "-pedantic-errors", "-Werror"]
    if standard.startswith("c++"):
        compiler = ["c++", "-xc++", "-Wold-style-cast"]
    else:
        compiler = ["cc", "-xc", "-Wstrict-prototypes", "-Wc++-compat"]
    twice = ["-include", abi_record.HEADER, abi_record.HEADER]
    run(*compiler, f"-std={standard}", *warnings, "-fsyntax-only", *twice)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("DdpError* PG_abort(DdpGroup* group);", "", "function PG_abort is gone"),
        ("cuda_set_device(int64_t", "cuda_set_device(int32_t", "function cuda_set_device was"),
        ("int32_t Error_code(", "int64_t Error_code(", "function Error_code was"),
        ("(*DdpRelease)(void* user_data", "(*DdpRelease)(void*, int", "typedef DdpRelease was"),
        ("DDP_BOR = 6", "DDP_BOR = 9", "constant DDP_BOR was 6"),
        ("DDP_BOR = 6,", "", "constant DDP_BOR is gone"),
        ("double premul_factor", "int64_t premul_factor", "DdpCallOptions.premul_factor was"),
        ("int32_t dtype; ", "int32_t dtype, lanes; ", "field DdpTensor.shape was 24"),
        ("} DdpSlice;", "int64_t more; } DdpSlice;", "struct DdpSlice was 16 bytes"),
    ],
)
def test_a_change_is_caught_and_cannot_be_recorded(tmp_path, record, old, new, named):
    header = changed_header(tmp_path, old, new, VERSION + 1)
    assert named in abi_record.main("check", header, record)
    assert named in abi_record.main("extend", header, record)
    assert record.read_text() == abi_record.RECORD.read_text()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("DdpError* PG_abort(", "void PG_more(void); DdpError* PG_abort(", "function PG_more"),
        ("DDP_BOR = 6,", "DDP_BOR = 6, DDP_MORE = 99,", "constant DDP_MORE"),
        ("#include <stdint.h>", "#include <stdint.h>\n#define DDP_MORE 2", "constant DDP_MORE"),
        (END_OF_CALL_OPTIONS, f"int32_t more; {END_OF_CALL_OPTIONS}", "field DdpCallOptions.more"),
    ],
)
def test_an_addition_passes_only_once_recorded(tmp_path, record, old, new, named):
    header = changed_header(tmp_path, old, new)
    assert named in abi_record.main("check", header, record)
    assert "raise DDP_ABI_VERSION" in abi_record.main("extend", header, record)
    header = changed_header(tmp_path, old, new, VERSION + 1)
    assert abi_record.main("extend", header, record) is None
    assert abi_record.main("check", header, record) is None
    assert f"{named} is gone" in abi_record.main("check", abi_record.HEADER, record)


def test_a_new_option_may_not_hide_in_padding(tmp_path, record):
    padded = changed_header(tmp_path, END_OF_CALL_OPTIONS, f"int32_t a; {END_OF_CALL_OPTIONS}", 98)
    assert abi_record.main("extend", padded, record) is None
    full = changed_header(tmp_path, END_OF_CALL_OPTIONS, f"int32_t a, b; {END_OF_CALL_OPTIONS}", 99)
    assert "DdpCallOptions.b lies within" in abi_record.main("extend", full, record)


def test_a_parameter_may_be_renamed(tmp_path, record):
    header = changed_header(tmp_path, "PG_abort(DdpGroup* group)", "PG_abort(DdpGroup * which)")
    assert abi_record.main("check", header, record) is None
