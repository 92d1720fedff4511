"""The files through which CMake and pkg-config find a library that pip installed."""

import re
from pathlib import Path

from ddpffi._build.cache import cache_folder, made_once
from ddpffi._build.sources import IN_CHECKOUT, INCLUDE, ROOT, __version__, digest
from ddpffi._build.torch_install import Torch

_PKG_CONFIG = """\
libdir=@libdir@
includedir=@includedir@
torch_dir=@torch_dir@

Name: ddpffi
Description: PyTorch's distributed layer behind a flat C ABI
Version: @version@
Libs: -L${libdir} -Wl,-rpath,${libdir} -lddpffi
Cflags: -I${includedir}
"""


def package_folder(library: Path, torch: Torch | None) -> Path:
    """Return a folder with both. They name this environment's paths, so no wheel can hold them."""
    values = {
        "includedir": str(INCLUDE),
        "libdir": str(library.parent),
        "torch_dir": str(torch.folder) if torch else "",
        "version": __version__,
    }
    escaped = {name: re.sub(r"""([\s#"'\\])""", r"\\\1", text) for name, text in values.items()}
    files = {"ddpffi.pc": _filled(_PKG_CONFIG, escaped)}
    for template in sorted((ROOT / "cshim/package").glob("*.in")):
        files[template.stem] = _filled(template.read_text(encoding="utf-8"), values)

    def write(folder: Path) -> None:
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8", errors="surrogateescape")

    home = ROOT / "build" if IN_CHECKOUT else cache_folder()
    return made_once(home / f"package-{digest(files)}", write)


def _filled(template: str, values: dict[str, str]) -> str:
    return re.sub(r"@(\w+)@", lambda found: values[found[1]], template)
