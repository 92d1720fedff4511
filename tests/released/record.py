"""Writes data/. Run it only with the released version: `python record.py ITS_CHECKOUT`."""

import ast
import importlib
import inspect
import json
import lzma
import pkgutil
import sys
import tempfile
from pathlib import Path

import torch
from interface import facts_of

import ddpffi
from ddpffi._cli import _COMMANDS

DATA = Path(__file__).with_name("data")


def offered_by(module):
    """The names that a module defines or exports again, and does not merely use."""
    if module is ddpffi:
        yield from ddpffi._EXPORTS
        return
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names if alias.asname == alias.name)
        elif isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))


def public_names():
    yield from (f"ddpffi {command}" for command in _COMMANDS)
    modules = [each.name for each in pkgutil.walk_packages(ddpffi.__path__, "ddpffi.")]
    seen = set()
    for module in ["ddpffi", *(name for name in modules if "._" not in name)]:
        for name in filter(is_public, offered_by(importlib.import_module(module))):
            yield f"{module}:{name}"
            value = pkgutil.resolve_name(f"{module}:{name}")
            if inspect.isclass(value) and value not in seen:
                seen.add(value)
                ours = [each for each in value.__mro__ if each.__module__.startswith("ddpffi")]
                members = {member for each in ours for member in vars(each) if is_public(member)}
                yield from (f"{module}:{name}.{member}" for member in sorted(members))


def is_public(name):
    return name[0] != "_" or name in ("__init__", "__enter__", "__exit__", "__version__")


def write_store():
    (DATA / "store").unlink(missing_ok=True)
    with ddpffi.FileStore(DATA / "store") as store, ddpffi.PrefixStore("job", store) as job:
        store.multi_set(["text", "bytes", "empty", "gone"], ["old", bytes(range(256)), b"", "x"])
        store.compare_set("text", "old", "new")
        store.append("text", "er")
        store.add("count", 40)
        store.delete_key("gone")
        job.set("inner", "value")


def write_checkpoint(checkout):
    sys.path.append(f"{checkout}/examples/mnist")
    state = importlib.import_module("state").TrainingState(torch.device("cpu"), 1.0, 0.7)
    # Repeating values, so that 14 MB compress to a few kB.
    for parameter in state.network.parameters():
        pattern = (torch.arange(parameter.numel()) % 7 - 3).reshape(parameter.shape) / 256
        parameter.data, parameter.grad = pattern, pattern.clone()
    state.optimizer.step()
    state.schedule.step()
    state.epoch = 1
    with tempfile.TemporaryDirectory() as folder:
        state.save(path := Path(folder, "last.pt"))
        (DATA / "mnist.pt.xz").write_bytes(lzma.compress(path.read_bytes()))


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(facts_of(name))}" for name in public_names()]
    (DATA / "interface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    write_store()
    write_checkpoint(sys.argv[1])
