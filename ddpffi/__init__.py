"""PyTorch's distributed layer, through a flat C ABI.

Names are imported on first use, so that the command-line tools start without torch.
"""

import builtins
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ddpffi import comm_hooks as comm_hooks
    from ddpffi import cuda as cuda
    from ddpffi import distributed as distributed
    from ddpffi import errors as errors
    from ddpffi._build.sources import __version__ as __version__
    from ddpffi._ffi.native import ffi as ffi
    from ddpffi._ffi.native import lib as lib
    from ddpffi._spawn import spawn as spawn
    from ddpffi.comm_hooks import GradBucket as GradBucket
    from ddpffi.elastic import ElasticJob as ElasticJob
    from ddpffi.errors import AbortedError as AbortedError
    from ddpffi.errors import CallbackError as CallbackError
    from ddpffi.errors import ClosedError as ClosedError
    from ddpffi.errors import DivergenceWarning as DivergenceWarning
    from ddpffi.errors import Error as Error
    from ddpffi.errors import InternalError as InternalError
    from ddpffi.errors import InterruptedError as InterruptedError
    from ddpffi.errors import InvalidArgumentError as InvalidArgumentError
    from ddpffi.errors import MismatchError as MismatchError
    from ddpffi.errors import PeerLostError as PeerLostError
    from ddpffi.errors import RankFailedError as RankFailedError
    from ddpffi.errors import SystemCallError as SystemCallError
    from ddpffi.errors import TimeoutError as TimeoutError
    from ddpffi.errors import UnsupportedError as UnsupportedError
    from ddpffi.parallel import ArrayDataParallel as ArrayDataParallel
    from ddpffi.parallel import DistributedDataParallel as DistributedDataParallel
    from ddpffi.process_group import ProcessGroup as ProcessGroup
    from ddpffi.reduce_op import ReduceOp as ReduceOp
    from ddpffi.sampler import DistributedSampler as DistributedSampler
    from ddpffi.store import FileStore as FileStore
    from ddpffi.store import HashStore as HashStore
    from ddpffi.store import PrefixStore as PrefixStore
    from ddpffi.store import Store as Store
    from ddpffi.store import TCPStore as TCPStore
    from ddpffi.work import Work as Work

# Each public name and its module, as above. A name that equals its module is that module.
_EXPORTS = {
    "AbortedError": "errors",
    "ArrayDataParallel": "parallel",
    "CallbackError": "errors",
    "ClosedError": "errors",
    "DistributedDataParallel": "parallel",
    "DistributedSampler": "sampler",
    "DivergenceWarning": "errors",
    "ElasticJob": "elastic",
    "Error": "errors",
    "FileStore": "store",
    "GradBucket": "comm_hooks",
    "HashStore": "store",
    "InternalError": "errors",
    "InterruptedError": "errors",
    "InvalidArgumentError": "errors",
    "MismatchError": "errors",
    "PeerLostError": "errors",
    "PrefixStore": "store",
    "ProcessGroup": "process_group",
    "RankFailedError": "errors",
    "ReduceOp": "reduce_op",
    "Store": "store",
    "SystemCallError": "errors",
    "TCPStore": "store",
    "TimeoutError": "errors",
    "UnsupportedError": "errors",
    "Work": "work",
    "__version__": "_build.sources",
    "comm_hooks": "comm_hooks",
    "cuda": "cuda",
    "distributed": "distributed",
    "errors": "errors",
    "ffi": "_ffi.native",
    "lib": "_ffi.native",
    "spawn": "_spawn",
}

if not TYPE_CHECKING:
    # A star import must not hide the built-in exceptions.
    __all__ = [name for name in _EXPORTS if not hasattr(builtins, name) and name[0] != "_"]

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_EXPORTS[name]}")
        value = globals()[name] = module if name == _EXPORTS[name] else getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_EXPORTS})
