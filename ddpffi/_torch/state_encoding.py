"""A state dict as named tensors and JSON, so that reading it back can run no code.

In the JSON, a list, a string, a number, a bool or null stands for itself. Any other value is an
object with a "type".
"""

import importlib
import json
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ddpffi._core.job import Entry
from ddpffi._core.native import lib
from ddpffi.errors import InvalidArgumentError, UnsupportedError

_PLAIN = (type(None), bool, int, float, str)
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, OrderedDict, Counter, defaultdict)
}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
# How each of these becomes JSON, and back.
_SIMPLE: dict[type, tuple[Callable[[Any], object], Callable[[Any], object]]] = {
    bytes: (bytes.hex, bytes.fromhex),
    bytearray: (bytearray.hex, bytearray.fromhex),
    complex: (repr, complex),
    range: (lambda value: [value.start, value.stop, value.step], lambda ends: range(*ends)),
    torch.device: (str, torch.device),
    torch.dtype: (str, lambda name: _torch_constant(name, torch.dtype)),
}
_SIMPLE_BY_NAME = {kind.__name__: read for kind, (_, read) in _SIMPLE.items()}
# The sizes of the states of torch's generators, for the CPU and for a GPU.
_GENERATOR_SIZES = (torch.Generator().get_state().numel(), 16)
_MERSENNE_TWISTER_WORDS = 625
# An unknown object may share a small tensor with others, so that is not overwritten in place.
_SMALL_BYTES = 1 << 20


def _torch_constant(name: str, kind: type) -> Any:
    value = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"{name} is not a {kind.__name__} of this torch")
    return value


def _is_generator_state(value: object) -> bool:
    """Return whether this has the form of a generator's state in torch, NumPy or `random`."""
    if isinstance(value, torch.Tensor):
        return value.dtype == torch.uint8 and value.dim() == 1 and len(value) in _GENERATOR_SIZES
    if isinstance(value, dict):
        return "bit_generator" in value
    if not isinstance(value, tuple) or len(value) < 3:
        return False
    is_numpys = isinstance(value[0], str) and value[0] == "MT19937"
    return is_numpys or (isinstance(value[1], tuple) and len(value[1]) == _MERSENNE_TWISTER_WORDS)


class Encoder:
    """Collects the entries of several state dicts."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        # Tied weights are sent once.
        self._names: dict[object, str] = {}

    def add(self, name: str, state: object, flags: int, special: Mapping[str, int] = {}) -> None:
        """Add a state dict. `special` has other flags for some of its keys.

        If `flags` let it differ by rank, each of its values gets an entry, so that it can differ
        alone.
        """
        self._special = {f"{name}.{key}": own for key, own in special.items()}
        self._add_json(name, self._encode(state, name, flags, splits=bool(flags)), flags)

    def _add_entry(self, path: str, tensor: torch.Tensor, flags: int) -> str:
        name = path if path not in self.entries else f"{path}#{len(self.entries)}"
        self.entries[name] = Entry(name, tensor, flags)
        return name

    def _add_json(self, path: str, node: object, flags: int) -> str:
        text = torch.frombuffer(bytearray(json.dumps(node).encode()), dtype=torch.uint8)
        return self._add_entry(f"{path}#json", text, flags)

    def _encode(self, value: Any, path: str, flags: int, splits: bool = False) -> object:
        kind = type(value)
        is_in_generator = flags & lib.DDP_STATE_MAY_START_DIFFERENT
        if flags and not is_in_generator and _is_generator_state(value):
            flags |= lib.DDP_STATE_MAY_START_DIFFERENT
            # A rank must keep all of it or none, so it is a single entry.
            if not isinstance(value, torch.Tensor):
                return self._encode_as_entry(value, path, flags)
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value.detach(), path, self._special.get(path, flags))
        if _MAPPINGS.get(kind.__name__) is kind:
            return self._encode_mapping(value, path, flags, splits)
        if splits:
            return self._encode_as_entry(value, path, flags)
        if kind in _PLAIN:
            return value
        if kind in (list, deque) or _SEQUENCES.get(kind.__name__) is kind:
            items = [
                item if type(item) in _PLAIN else self._encode(item, f"{path}.{index}", flags)
                for index, item in enumerate(value)
            ]
            limit = {"limit": value.maxlen} if kind is deque else {}
            return items if kind is list else {"type": kind.__name__, "items": items, **limit}
        if kind in _SIMPLE:
            return {"type": kind.__name__, "value": _SIMPLE[kind][0](value)}
        numpy = sys.modules.get("numpy")
        if (
            numpy
            and isinstance(value, numpy.ndarray | numpy.generic)
            and value.dtype.kind in "biufc"
        ):
            if is_in_generator:
                return {"type": "words", "dtype": value.dtype.name, "items": value.tolist()}
            array = numpy.array(value, value.dtype.newbyteorder("="), order="C")
            node = self._encode_tensor(torch.from_numpy(array), path, flags)
            return {"type": "array" if kind is numpy.ndarray else "scalar", "value": node}
        raise UnsupportedError(
            f"the job's state has a {kind.__qualname__} at {path}, which could only be sent by "
            "pickling: have state_dict give tensors, arrays, numbers, strings and containers"
        )

    def _encode_as_entry(self, value: object, path: str, flags: int) -> object:
        return {
            "type": "entry",
            "name": self._add_json(path, self._encode(value, path, flags), flags),
        }

    def _encode_mapping(self, value: Any, path: str, flags: int, splits: bool) -> object:
        items = [
            [self._encode(key, path, 0), self._encode(item, f"{path}.{key}", flags, splits)]
            for key, item in value.items()
        ]
        node: dict[str, object] = {"type": type(value).__name__, "items": items}
        if factory := getattr(value, "default_factory", None):
            if factory not in _FACTORIES.values():
                return self._encode(factory, f"{path}.default_factory", flags)
            node["factory"] = factory.__name__
        # A module's state dict keeps its version numbers here.
        if hasattr(value, "_metadata"):
            node["metadata"] = self._encode(value._metadata, path, 0)
        return node

    def _encode_tensor(self, tensor: torch.Tensor, path: str, flags: int) -> object:
        if tensor.layout != torch.strided:
            sparse = tensor.to_sparse(layout=torch.sparse_coo).coalesce()
            parts = self._encode([sparse.indices(), sparse.values()], path, flags)
            return {
                "type": "sparse",
                "layout": str(tensor.layout),
                "shape": tensor.shape,
                "parts": parts,
            }
        if type(tensor) is not torch.Tensor or tensor.is_quantized:
            raise UnsupportedError(f"the job's state has a tensor with no plain values at {path}")
        identity = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj()
        if identity not in self._names or not identity[0]:
            is_shared = flags and tensor.nbytes < _SMALL_BYTES
            flags |= lib.DDP_TENSOR_READ_ONLY if is_shared or 0 in tensor.stride() else 0
            self._names[identity] = self._add_entry(path, tensor, flags)
        node: dict[str, object] = {"type": "tensor", "name": self._names[identity]}
        if not tensor.is_cpu:
            node["device"] = tensor.device.type
        # Fused optimizers need their state to be laid out as the parameters are.
        if not tensor.is_contiguous():
            node["order"] = tensor.dim_order()
        return node


def decode(name: str, tensors: Mapping[str, torch.Tensor]) -> Any:
    """Return the state dict that `Encoder.add` was given under `name`."""
    return _decode({"type": "entry", "name": f"{name}#json"}, tensors)


def _decode(node: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(node, list):
        return [_decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    kind, items = node["type"], _decode(node.get("items"), tensors)
    if kind == "entry":
        return _decode(json.loads(bytes(tensors[node["name"]].tolist())), tensors)
    if kind == "tensor":
        return _decode_tensor(tensors[node["name"]], node)
    if kind in _MAPPINGS:
        mapping = _MAPPINGS[kind](*([_FACTORIES[node["factory"]]] if "factory" in node else []))
        for key, item in items:
            mapping[key] = item
        if "metadata" in node:
            mapping._metadata = _decode(node["metadata"], tensors)
        return mapping
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](items)
    if kind == "deque":
        return deque(items, node["limit"])
    if kind in _SIMPLE_BY_NAME:
        return _SIMPLE_BY_NAME[kind](node["value"])
    if kind == "words":
        return importlib.import_module("numpy").array(items, node["dtype"])
    if kind in ("array", "scalar"):
        array = _decode(node["value"], tensors).numpy()
        return array if kind == "array" else array[()]
    if kind == "sparse":
        indices, values = _decode(node["parts"], tensors)
        sparse = torch.sparse_coo_tensor(indices, values, node["shape"], check_invariants=True)
        return sparse.coalesce().to_sparse(layout=_torch_constant(node["layout"], torch.layout))
    raise InvalidArgumentError(f"the job's state has a value of the unknown type {kind!r}")


def _decode_tensor(tensor: torch.Tensor, node: Any) -> torch.Tensor:
    if "device" in node and tensor.is_cpu and torch.cuda.is_available():
        tensor = tensor.to(node["device"])
    order = node.get("order")
    if order and not tensor.permute(order).is_contiguous():
        laid_out = torch.empty_permuted(
            tensor.shape, order, dtype=tensor.dtype, device=tensor.device
        )
        return laid_out.copy_(tensor)
    return tensor
