"""Writes the build's lists of the functions that ddpffi.h declares.

usage: exports.py version-script|link-stub HEADER OUTPUT
"""

import re
import sys
from pathlib import Path


def function_names(header: str) -> list[str]:
    """Return the functions that the header's text declares, in order."""
    code = re.sub(r"/\*.*?\*/", "", header, flags=re.DOTALL)
    return re.findall(r"^(?!typedef)\w[\w *]*?(\w+)\(", code, flags=re.MULTILINE)


def main(kind: str, header: str, output: str) -> None:
    """Write the linker's version script, or C that defines each name and does nothing."""
    names = function_names(Path(header).read_text(encoding="utf-8"))
    texts = {
        "version-script": "{\nglobal:\n" + "".join(f"  {n};\n" for n in names) + "local: *;\n};\n",
        "link-stub": "".join(f"void {name}(void) {{}}\n" for name in names),
    }
    Path(output).write_text(texts[kind], encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
