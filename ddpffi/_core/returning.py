"""The methods of `ProcessGroup` that return their results, for arrays that cannot be changed."""

import copy
import importlib
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from ddpffi._core.arguments import AnyReduceOp, Arguments
from ddpffi._core.calls import Timeout
from ddpffi._core.torch_import import imported_torch
from ddpffi.errors import MismatchError
from ddpffi.reduce_op import ReduceOp

_Build = Callable[[Iterator[Any]], Any]


def _is_torch_tensor(value: object) -> bool:
    return (torch := imported_torch()) is not None and isinstance(value, torch.Tensor)


def _to_array(value: Any, must_copy: bool) -> Any:
    """Return a leaf as something that calls take."""
    if _is_torch_tensor(value):
        return value.detach().clone() if must_copy else value.detach()
    if not (isinstance(value, int | float | complex) or hasattr(value, "__array__")):
        raise TypeError(f"expected an array or a number, not {type(value).__name__}")
    if (masks := sys.modules.get("numpy.ma")) and isinstance(value, masks.MaskedArray):
        raise TypeError("a masked array would lose its mask: pass its filled() or compressed()")
    numpy = importlib.import_module("numpy")
    return numpy.array(value, order="C") if must_copy else numpy.asarray(value)


def _like(model: Any, array: Any) -> Any:
    """Return a result as the kind of value that `model` is, on its device."""
    if _is_torch_tensor(model):
        return array
    numpy = importlib.import_module("numpy")
    if isinstance(model, numpy.generic):
        return array[()]
    if isinstance(model, int | float | complex):
        return array.item()
    if isinstance(model, numpy.ndarray) or not hasattr(model, "__array_namespace__"):
        return array
    return model.__array_namespace__().asarray(array, device=model.device)


def _children(node: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]] | None:
    """Return a container's items in an order that all ranks share, and how to rebuild it."""
    if node is None:
        return {}, lambda _: None
    if isinstance(node, dict):
        keys = sorted(node, key=repr)

        def rebuild(values: list[Any]) -> Any:
            rebuilt = copy.copy(node)
            for key, value in zip(keys, values, strict=True):
                rebuilt[key] = value
            return rebuilt

        return {key: node[key] for key in keys}, rebuild
    if isinstance(node, list | tuple):
        return dict(enumerate(node)), getattr(node, "_make", type(node))
    if jax := sys.modules.get("jax"):
        items, form = jax.tree_util.tree_flatten_with_path(node, lambda each: each is not node)
        if [path for path, _ in items] != [()]:
            return {jax.tree_util.keystr(path): child for path, child in items}, form.unflatten
    return None


def _flatten(node: Any, path: str, leaves: list[tuple[str, Any]]) -> _Build:
    """Add the leaves with their paths, and return a function that builds the like from others."""
    if (container := _children(node)) is None:
        leaves.append((path, node))
        return next
    children, rebuild = container
    builders = [_flatten(child, f"{path}/{key!r}", leaves) for key, child in children.items()]
    return lambda values: rebuild([build(values) for build in builders])


def all_reduce_tree(
    group: Any, tree: Any, op: AnyReduceOp = ReduceOp.SUM, *, timeout: Timeout = None
) -> Any:
    """Return the reduction of nested dicts, lists and tuples of arrays and numbers, in one call.

    The result has the structure and the kinds of values of `tree`, which is not changed. Any
    container that JAX knows works too, and a JAX array stays on its device. An `int` counts as
    int64 and a `float` as float64, so 0 on one rank and 0.0 on another is a mismatch. The order of
    a dict's keys does not matter. This call needs NumPy. Like `all_gather_ragged`, it refuses a
    masked array, whose mask would be lost.
    """
    with Arguments(group):
        leaves: list[tuple[str, Any]] = []
        build = _flatten(tree, "", leaves)
        arrays = [_to_array(leaf, must_copy=True) for _, leaf in leaves]
        paths = [path for path, _ in leaves]
        # The ranks compare shapes, so this empty array makes them compare the paths too.
        shape = 0, zlib.crc32(repr(paths).encode())
        if arrays and _is_torch_tensor(arrays[0]):
            marker = arrays[0].new_empty(shape)
        else:
            marker = importlib.import_module("numpy").empty(
                shape, arrays[0].dtype if arrays else "f"
            )
    try:
        group.all_reduce_coalesced([*arrays, marker], op, timeout=timeout)
    except MismatchError as error:
        error.args = (f"{error}; the last shape stands for the tree's paths, here {paths!s:.400}",)
        raise
    return build(_like(leaf, array) for (_, leaf), array in zip(leaves, arrays, strict=True))


def all_gather_ragged(group: Any, array: Any, *, timeout: Timeout = None) -> list[Any]:
    """Return every rank's `array`. They need one dtype and number of axes, but any shapes."""
    with Arguments(group):
        numpy, mine = importlib.import_module("numpy"), _to_array(array, must_copy=False)
        shapes = numpy.empty((group.size, mine.ndim), numpy.int64)
    group.all_gather_into_tensor(shapes, numpy.array(mine.shape, numpy.int64), timeout=timeout)
    with Arguments(group):
        outputs = [
            mine.new_empty(shape) if _is_torch_tensor(mine) else numpy.empty(shape, mine.dtype)
            for shape in shapes.tolist()
        ]
    group.all_gather(outputs, mine, timeout=timeout)
    return [_like(array, output) for output in outputs]
