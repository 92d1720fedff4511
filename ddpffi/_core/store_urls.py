"""Opening the store that a URL or the launcher names."""

import os

from ddpffi._core.calls import Timeout, new_options, result, to_int64, to_milliseconds, to_text
from ddpffi._core.native import ffi, lib
from ddpffi._core.store_timeout import waiting_on_store
from ddpffi.errors import InvalidArgumentError
from ddpffi.store import Store


def store_at(url: str | None, rank: int, size: int, timeout: Timeout) -> tuple[Store, int, int]:
    """Return the store, rank and size that `ProcessGroup.from_url` would use."""
    found_rank = ffi.new("int64_t*", to_int64(rank, "rank"))
    found_size = ffi.new("int64_t*", to_int64(size, "world_size"))
    options = new_options("DdpStoreOptions", timeout_ms=to_milliseconds(timeout))
    arguments = to_text(url or "env://", "url"), found_rank, found_size, options
    with waiting_on_store():
        store = Store._adopt(result("DdpStore*", lib.Store_NewFromURL, *arguments))
    return store, found_rank[0], found_size[0]


def store_or_launchers(store: Store | None, timeout: Timeout = None) -> Store:
    """Return `store`, or else a connection to the launcher's that closes when it is dropped."""
    if store is None:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            raise InvalidArgumentError("give a store, since no launcher serves one")
        store, _, _ = store_at("env://", -1, -1, timeout)
        store._warns_if_dropped = False
    if not isinstance(store, Store):
        raise TypeError(f"expected a ddpffi store, not {type(store).__qualname__}")
    return store
