"""The library's sources: the checkout's, or the copy that an installed package carries.

The build runs this file to learn the build id, so it uses the standard library only.
"""

import functools
import hashlib
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
IN_CHECKOUT = (PACKAGE / "meson.build").is_file()
ROOT = PACKAGE.parent if IN_CHECKOUT else PACKAGE / "_source"
INCLUDE = ROOT / "cshim/include"

SONAME = "libddpffi.so.1"
CORE = "libddpffi-core.so"
PLUGIN = "libddpffi-torch.so"

__version__ = (ROOT / "VERSION").read_text(encoding="utf-8").strip()

_BUILD_FILES = (
    "VERSION",
    "meson.build",
    "meson.options",
    "ddpffi/meson.build",
    "ddpffi/_build/torch_install.py",
    "tools/generate_cffi.py",
)


def digest(*parts: object) -> str:
    """Return a short name for some values."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


@functools.cache
def build_id() -> str:
    """Return a name that changes with any source of the libraries or of the cffi module."""
    if not IN_CHECKOUT:
        return (PACKAGE / "build-id").read_text(encoding="utf-8").strip()
    files = [ROOT / name for name in _BUILD_FILES]
    files += sorted((ROOT / "ddpffi/_core").glob("*.[ch]"))
    files += sorted(
        file
        for file in (ROOT / "cshim").rglob("[!.]*.*[!~]")
        if file.is_file() and file.suffix != ".pyc"
    )
    return digest([(file.name, hashlib.sha256(file.read_bytes()).digest()) for file in files])


if __name__ == "__main__":
    print(build_id())
