"""Which torch is installed, found without importing it.

The build runs this file with a torch folder as its argument, to stamp the library.
"""

import importlib.util
import mmap
import re
import sys
from pathlib import Path


def torch_folder() -> Path:
    """Return the folder of the torch that `import torch` gives."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("ddpffi needs PyTorch: pip install torch", name="torch")
    return Path(spec.origin).parent


def torch_identity(folder: Path) -> str:
    """Return all that a library depends on in this torch, such as "2.13.0-cpu-cxx11-cf30153c"."""
    text = (folder / "version.py").read_text(encoding="utf-8")
    facts = dict(re.findall(r"""^(\w+)[^=\n]*= ['"](.*)['"]$""", text, flags=re.MULTILINE))
    with (
        open(folder / "lib/libc10.so", "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as symbols,
    ):
        abi = "cxx11" if symbols.find(b"NSt7__cxx11") >= 0 else "precxx11"
    release = facts["__version__"].partition("+")[0]
    device = f"cuda{facts['cuda']}" if "cuda" in facts else "cpu"
    return f"{release}-{device}-{abi}-{facts.get('git_version', 'unknown')[:8]}"


if __name__ == "__main__":
    print(torch_identity(Path(sys.argv[1])))
