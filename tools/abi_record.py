"""Compares ddpffi.h with the record of the ABI, or extends the record with what the header adds.

usage: abi_record.py check|extend [HEADER [RECORD]]

A C parser reads the declarations, and the C compiler gives the layouts and the constants' values.
"""

import copy
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import pycparser
from pycparser import c_ast, c_generator

HEADER = Path(__file__).resolve().parents[1] / "cshim/include/ddpffi.h"
RECORD = Path(__file__).with_suffix(".txt")
_PREAMBLE = (
    "# The ABI on 64-bit Linux. Written by `python tools/abi_record.py extend`; never edit.\n"
)
_VERSION = "constant DDP_ABI_VERSION"

# What each part of the ABI is, by its kind and name: {"constant DDP_OK": "0", ...}
Abi = dict[str, str]


def _run(*command: object) -> str:
    return subprocess.run([*map(str, command)], check=True, stdout=subprocess.PIPE).stdout.decode()


def _compile(*arguments: object) -> str:
    return _run(*shlex.split(os.environ.get("CC", "cc")), "-std=c99", *arguments)


def preprocess(header: Path) -> tuple[str, list[str]]:
    """Return the header's own declarations, and the names of its macros that have a value."""
    lines, own = [], False
    for line in _compile("-E", "-dD", "-xc", header).splitlines():
        if marker := re.match(r'# \d+ "(.*)"', line):
            own = Path(marker[1]).name == header.name
        elif own:
            lines.append(line)
    macros = [found[1] for line in lines if (found := re.match(r"#define (\w+)\S* +\S", line))]
    return "\n".join(line for line in lines if not line.startswith("#")), macros


def parse(header: Path) -> list[Any]:
    """Return the header's declarations as syntax trees."""
    integers = [f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    source = "".join(f"typedef int {name};" for name in integers) + preprocess(header)[0]
    return list(pycparser.CParser().parse(source).ext[len(integers) :])


def spell(type_: Any) -> str:
    """Return a type as C, without the names of parameters, which are no part of the ABI."""

    def forget_names(node: Any) -> None:
        if isinstance(node, c_ast.TypeDecl):
            node.declname = None
        for child in node:
            forget_names(child)

    nameless = copy.deepcopy(type_)
    forget_names(nameless)
    return str(c_generator.CGenerator().visit(c_ast.Typename(None, [], None, nameless)))


def describe(header: Path) -> Abi:
    """Return the ABI that a header declares."""
    # Each part's text, and a C expression whose value takes the place of its "%lld".
    parts = {f"constant {name}": ("%lld", name) for name in preprocess(header)[1]}
    for node in parse(header):
        inner = node.type.type if isinstance(node.type, c_ast.TypeDecl) else node.type
        if isinstance(inner, c_ast.Enum):
            for item in inner.values.enumerators:
                parts[f"constant {item.name}"] = f"%lld in enum {inner.name}", item.name
        elif isinstance(inner, c_ast.Struct) and inner.decls:
            struct = f"struct {inner.name}"
            if node.name:
                parts[f"typedef {node.name}"] = struct, "0"
            parts[struct] = "%lld bytes", f"sizeof({struct})"
            for field in inner.decls:
                offset = f"offsetof({struct}, {field.name})"
                parts[f"field {inner.name}.{field.name}"] = f"%lld: {spell(field.type)}", offset
        else:
            kind = "function" if isinstance(inner, c_ast.FuncDecl) else "variable"
            kind = "typedef" if isinstance(node, c_ast.Typedef) else kind
            parts[f"{kind} {node.name}"] = spell(node.type), "0"

    prints = (
        f'printf("{name} = {text}\\n", (long long)({n}));' for name, (text, n) in parts.items()
    )
    program = "#include <stddef.h>\n#include <stdio.h>\nint main(void) {" + "\n".join(prints) + "}"
    with tempfile.TemporaryDirectory() as folder:
        source, executable = Path(folder, "describe.c"), Path(folder, "describe")
        source.write_text(program, encoding="utf-8")
        _compile("-w", "-include", header, source, "-o", executable)
        return read(_run(executable))


def read(text: str) -> Abi:
    """Return the ABI that a record's text holds."""
    lines = (line.partition(" = ") for line in text.splitlines() if not line.startswith("#"))
    return {name: value for name, _, value in lines}


def _leading_number(text: str) -> int:
    return int(re.split("[ :]", text)[0])


def breaks(recorded: Abi, current: Abi) -> list[str]:
    """Return what would break a program that was built against the record."""
    growable = {name.split()[1].split(".")[0] for name in recorded if name.endswith(".struct_size")}
    may_rise = {_VERSION, *(f"struct {name}" for name in growable)}
    found = []
    for name, was in recorded.items():
        now = current.get(name)
        if now is None:
            found.append(f"{name} is gone")
        elif now != was and not (name in may_rise and _leading_number(now) > _leading_number(was)):
            found.append(f"{name} was {was}, and is now {now}")
    for name, now in current.items():
        struct = name.split()[1].split(".")[0]
        size = recorded.get(f"struct {struct}")
        # Old programs leave anything in a struct's padding.
        is_new_field = name.startswith("field ") and name not in recorded
        if is_new_field and size and _leading_number(now) < _leading_number(size):
            found.append(f"{name} lies within the recorded {size}")
    return found


def main(action: str, header: str | Path = HEADER, record: str | Path = RECORD) -> str | None:
    """Return what is wrong, if anything."""
    path, current = Path(record), describe(Path(header))
    is_first = action == "extend" and not path.exists()
    recorded = {} if is_first else read(path.read_text(encoding="utf-8"))
    if broken := breaks(recorded, current):
        return "\n".join(["the header breaks the recorded ABI:", *broken])
    if current == recorded:
        return None
    if action == "check":
        added = [name for name in current if current[name] != recorded.get(name)]
        advice = "raise DDP_ABI_VERSION, and run `python tools/abi_record.py extend`"
        return "\n".join([f"the header has more than the record: {advice}", *added])
    if recorded.get(_VERSION) == current[_VERSION]:
        return "the header adds to the ABI: raise DDP_ABI_VERSION first"
    lines = (f"{name} = {value}\n" for name, value in current.items())
    path.write_text(_PREAMBLE + "".join(lines), encoding="utf-8")
    return None


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 4 or sys.argv[1] not in ("check", "extend"):
        sys.exit(__doc__)
    try:
        sys.exit(main(*sys.argv[1:]))
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
