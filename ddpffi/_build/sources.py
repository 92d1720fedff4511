"""The library's sources: the checkout's, or the copy that an installed package carries."""

import hashlib
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
IN_CHECKOUT = (PACKAGE / "meson.build").is_file()
ROOT = PACKAGE.parent if IN_CHECKOUT else PACKAGE / "_source"
INCLUDE = ROOT / "cshim/include"

__version__ = (ROOT / "VERSION").read_text(encoding="utf-8").strip()

_BUILD_FILES = ("VERSION", "meson.build", "meson.options", "ddpffi/_build/torch_install.py")
_BINDING_FILES = ("ddpffi/meson.build", "tools/generate_cffi.py")


def digest(*parts: object) -> str:
    """Return a short name for some values."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def source_digest() -> str:
    """Return a name that changes with anything that the build reads here."""
    files = [ROOT / name for name in _BUILD_FILES + (_BINDING_FILES if IN_CHECKOUT else ())]
    files += sorted((ROOT / "ddpffi/_ffi").glob("*.[ch]"))
    files += sorted(
        file
        for file in (ROOT / "cshim").rglob("[!.]*.*[!~]")
        if file.is_file() and file.suffix != ".pyc"
    )
    return digest([(file.name, hashlib.sha256(file.read_bytes()).digest()) for file in files])
