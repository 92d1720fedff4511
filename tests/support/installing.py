"""Real wheels and new virtual environments, outside the checkout."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from ddpffi._build.torch_install import installed_torch

ROOT = Path(__file__).resolve().parents[2]
TORCH = installed_torch()


def run(*command, check=True, cwd="/", **variables):
    """Run a command with none of the user's settings for ddpffi, other than `variables`."""
    env = {k: v for k, v in os.environ.items() if not k.startswith(("DDPFFI_", "PYTHONPATH"))}
    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), env["PATH"]])
    env.update({name: str(value) for name, value in variables.items()})
    done = subprocess.run([*map(str, command)], env=env, cwd=cwd, capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def build_wheel(folder, *pip_options, source=ROOT):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, *pip_options, source)
    (wheel,) = Path(folder).glob("*.whl")
    return wheel


def machine_paths_in(wheel):
    """Return the wheel's files that name a folder of this machine."""
    folders = [ROOT, TORCH.folder.parent, sys.prefix, sysconfig.get_path("include"), "/tmp/pip-"]
    with zipfile.ZipFile(wheel) as archive:
        return [
            (name, folder)
            for name in archive.namelist()
            for folder in folders
            if os.fsencode(folder) in archive.read(name)
        ]


def run_through_cmake(source, folder, *options, version=""):
    """Build a C program against ddpffi::ddpffi, run it, and return what it printed."""
    folder.mkdir(exist_ok=True)
    (folder / "program.c").write_text(source)
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.19)\n"
        "project(program C)\n"
        f"find_package(ddpffi {version} REQUIRED)\n"
        "add_executable(program program.c)\n"
        "target_link_libraries(program PRIVATE ddpffi::ddpffi)\n"
    )
    run("cmake", "-S", folder, "-B", folder / "build", *options)
    run("cmake", "--build", folder / "build")
    return run(folder / "build/program").stdout


class Environment:
    """A new virtual environment. It borrows this one's packages, but not ddpffi."""

    def __init__(self, folder, *, cache, borrow=True):
        venv.create(folder, with_pip=not borrow, symlinks=True)
        self.folder = folder
        self.cache = cache
        self.python = folder / "bin/python"
        (self.site,) = folder.glob("lib/python*/site-packages")
        self.package = self.site / "ddpffi"
        if borrow:
            self.borrowed = folder / "borrowed"
            self.borrowed.mkdir()
            for entry in TORCH.folder.parent.iterdir():
                if not entry.name.startswith("ddpffi"):
                    (self.borrowed / entry.name).symlink_to(entry)
            (self.site / "borrowed.pth").write_text(f"{self.borrowed}\n")

    def unpack(self, wheel):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(self.site)

    def run(self, *arguments, **options):
        return run(self.python, *arguments, **{"DDPFFI_CACHE_DIR": self.cache, **options})

    def ddpffi(self, *arguments, **options):
        return self.run("-m", "ddpffi", *arguments, **options)
