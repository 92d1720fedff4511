"""The build backend: meson-python, except for editable installs.

meson-python's editable loader runs ninja in every process that imports the package, with no lock,
which a job of many ranks cannot bear. Ours only puts the checkout on the path; `ddpffi._build`
then keeps its build up to date.
"""

import base64
import hashlib
import sys
import zipfile
from pathlib import Path

from mesonpy import (
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)
from pyproject_metadata import StandardMetadata

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
]


def _record_line(name: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    return f"{name},sha256={digest},{len(content)}\n"


def build_editable(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    """Write a wheel that points at this checkout, and return its file name (PEP 660)."""
    root = Path(__file__).resolve().parents[1]
    pyproject = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))
    version = (root / "VERSION").read_text(encoding="utf-8").strip()
    pyproject["project"].update(version=version, dynamic=[])
    metadata = StandardMetadata.from_pyproject(pyproject, root)

    info = f"ddpffi-{version}.dist-info"
    entry_points = "".join(
        f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
        for group, entries in {"console_scripts": metadata.scripts, **metadata.entrypoints}.items()
    )
    files = {
        "ddpffi-editable.pth": bytes(root) + b"\n",
        f"{info}/METADATA": bytes(metadata.as_rfc822()),
        f"{info}/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": entry_points.encode(),
    }
    record = "".join(_record_line(name, content) for name, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    wheel_name = f"ddpffi-{version}-py3-none-any.whl"
    with zipfile.ZipFile(Path(wheel_directory, wheel_name), "w") as wheel:
        for name, content in files.items():
            wheel.writestr(name, content)
    return wheel_name
