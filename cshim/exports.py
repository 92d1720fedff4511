"""Writes the linker's version scripts for libddpffi.so.1 and for the private library under it.

usage: exports.py HEADER BUILD_ID ABI_SCRIPT CORE_SCRIPT
"""

import re
import sys
from pathlib import Path

# The mangled names in our namespace: functions, variables, virtual tables and type information.
_PRIVATE_NAMES = ["_ZN14ddpffi_private*", "_ZNK14ddpffi_private*", "_ZT?N14ddpffi_private*"]


def function_names(header: str) -> list[str]:
    """Return the functions that the header's text declares, in order."""
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    return re.findall(r"^(?!typedef)\w[\w *]*?(\w+)\(", code, flags=re.MULTILINE)


def _script(version: str, names: list[str]) -> str:
    return f"{version} {{\nglobal:\n" + "".join(f"  {n};\n" for n in names) + "local: *;\n};\n"


def main(header: Path, build_id: Path, abi_script: Path, core_script: Path) -> None:
    """Write both. The version on the private names makes the loader refuse a mix of builds."""
    abi_script.write_text(_script("", function_names(header.read_text("utf-8"))), "utf-8")
    version = f"DDPFFI_BUILD_{build_id.read_text('utf-8').strip()}"
    core_script.write_text(_script(version, _PRIVATE_NAMES), "utf-8")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
