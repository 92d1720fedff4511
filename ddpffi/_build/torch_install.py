"""Facts about an installed torch, found without importing it.

The build runs this file on a torch folder and reads the `name=value` lines that it prints, so it
uses the standard library only.
"""

import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

OLDEST_RELEASE = (2, 9)
NEWEST_RELEASE = (2, 16)

# One header from each package that torch's CUDA headers and NCCL need.
_CUDA_HEADERS = (
    "cuda_runtime_api.h",
    "cublas_v2.h",
    "cusolverDn.h",
    "cusparse.h",
    "nccl.h",
    "crt/host_config.h",
    "nv/target",
)


class BuildError(ImportError):
    """A library is missing, and cannot be built. The message says what to do."""


@dataclass(frozen=True)
class Torch:
    """A torch wheel's folder, or the C++ distribution's."""

    folder: Path
    release: str
    commit: str
    cuda_major: int | None

    @property
    def series(self) -> tuple[int, ...]:
        """The first two numbers of the release."""
        return tuple(int(number) for number in self.release.split(".")[:2])

    def plugin_tag(self, *, cuda: bool) -> str:
        """Name all that a plug-in depends on in this torch, and whether it has CUDA itself."""
        device = f"cu{self.cuda_major}" if self.cuda_major else "cpu"
        return f"torch-{self.release}-{device}-{self.commit}{'-nccl' if cuda else ''}"


@dataclass(frozen=True)
class CudaHeaders:
    """The include folders for a CUDA build, or why there cannot be one."""

    folders: tuple[Path, ...] = ()
    obstacle: str = ""


def _search(pattern: str, *files: Path) -> str | None:
    for file in files:
        if file.is_file() and (match := re.search(pattern.encode(), file.read_bytes())):
            return match[1].decode()
    return None


def read_torch(folder: Path) -> Torch:
    """Describe the torch in a folder, refusing one that cannot be supported."""
    headers = folder / "include/torch"
    release = _search(
        r'(?:__version__ = |define TORCH_VERSION[\s\\]+)["\'](\d+\.\d+\.\d+)',
        folder / "version.py",
        headers / "headeronly/version.h",
        headers / "csrc/api/include/torch/version.h",
    )
    if release is None or not (folder / "lib/libc10.so").is_file():
        raise BuildError(f"{folder} is not a torch folder: it needs include/ and lib/libc10.so")
    commit = _search(r"\b([0-9a-f]{8})[0-9a-f]{32}\b", folder / "version.py", folder / "build-hash")
    cuda_major = _search(r"libcudart[-\w]*\.so\.(\d+)", folder / "lib/libc10_cuda.so")
    torch = Torch(folder, release, commit or "unknown", int(cuda_major) if cuda_major else None)
    if torch.series < OLDEST_RELEASE:
        oldest = "{}.{}".format(*OLDEST_RELEASE)
        raise BuildError(
            f"ddpffi needs torch {oldest} or newer, but {folder} is {release}: "
            f"run pip install 'torch>={oldest}'"
        )
    return torch


def find_torch() -> Torch | None:
    """Describe the torch that `import torch` gives, if there is one."""
    spec = importlib.util.find_spec("torch")
    return read_torch(Path(spec.origin).parent.resolve()) if spec and spec.origin else None


def installed_torch() -> Torch:
    """Describe that torch, which must be there."""
    if torch := find_torch():
        return torch
    raise BuildError("the torch plug-in needs PyTorch, which is not installed: pip install torch")


def _cuda_include_candidates(torch: Torch) -> list[Path]:
    """Return where CUDA headers may be, best first: NVIDIA's wheels, then toolkits."""
    folders: list[Path] = []
    for site in (torch.folder.parent, Path(sysconfig.get_path("purelib"))):
        # CUDA 12's wheels have a folder each; later ones share one for each major version.
        own = f"cu{torch.cuda_major}" if torch.cuda_major != 12 else "cuda_runtime"
        wheels = sorted(site.glob("nvidia/*/include"))
        folders += sorted(
            wheels, key=lambda path: (path.parent.name != own, path.parent.name[2:].isdigit())
        )
    nvcc = shutil.which("nvcc")
    roots = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "NCCL_HOME")]
    roots += [nvcc and str(Path(nvcc).resolve().parents[1]), "/usr/local/cuda"]
    return [*folders, *(Path(root, "include") for root in roots if root), Path("/usr/include")]


def find_cuda_headers(torch: Torch) -> CudaHeaders:
    """Look for all that a CUDA build of the plug-in includes."""
    if torch.cuda_major is None:
        return CudaHeaders(obstacle="the installed torch has no CUDA")
    if os.environ.get("DDPFFI_NO_CUDA", "0") not in ("", "0"):
        return CudaHeaders(obstacle="DDPFFI_NO_CUDA is set")
    candidates = _cuda_include_candidates(torch)
    homes = {
        header: next((folder for folder in candidates if (folder / header).is_file()), None)
        for header in _CUDA_HEADERS
    }
    if missing := [header for header, home in homes.items() if home is None]:
        return CudaHeaders(
            obstacle=f"the CUDA headers {', '.join(missing)} were not found: run "
            "pip install nvidia-cuda-crt nvidia-cuda-cccl, or set CUDA_HOME to a CUDA toolkit"
        )
    folders = [folder for folder in dict.fromkeys(candidates) if folder in homes.values()]
    runtimes = (folder / "cuda_runtime_api.h" for folder in folders)
    major = _search(r"define CUDART_VERSION\s+(\d+)\d{3}\b", *runtimes)
    if major != str(torch.cuda_major):
        return CudaHeaders(
            obstacle=f"torch uses CUDA {torch.cuda_major}, but the headers in "
            f"{homes['cuda_runtime_api.h']} are CUDA {major}'s: set CUDA_HOME to a matching toolkit"
        )
    # The compiler searches /usr/include last anyway, and naming it breaks #include_next.
    return CudaHeaders(tuple(folder for folder in folders if folder != Path("/usr/include")))


def _print_for_the_build(folder: str) -> None:
    torch = read_torch(Path(folder))
    headers = find_cuda_headers(torch)
    print(f"cpu_tag={torch.plugin_tag(cuda=False)}")
    print(f"cuda_tag={torch.plugin_tag(cuda=True)}")
    print(f"cuda_obstacle={headers.obstacle}")
    print(f"cuda_includes={os.pathsep.join(map(str, headers.folders))}")


if __name__ == "__main__":
    try:
        _print_for_the_build(sys.argv[1])
    except BuildError as error:
        sys.exit(str(error))
