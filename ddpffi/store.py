"""Key-value stores for the ranks' rendezvous, with torch.distributed's method names."""

import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, TypeAlias

from ddpffi._core import calls
from ddpffi._core.calls import CData, Timeout, new_options, to_int64, to_milliseconds, to_text
from ddpffi._core.native import ffi, lib, quick
from ddpffi._core.resource import Resource
from ddpffi._core.store_timeout import waiting_on_store

Key: TypeAlias = str | bytes
Value: TypeAlias = str | bytes | bytearray | memoryview


def _lend_value(value: Value) -> tuple[int, int, CData]:
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    elif isinstance(value, memoryview) and not value.c_contiguous:
        value = value.tobytes()
    elif not isinstance(value, bytes | bytearray | memoryview):
        raise TypeError(f"a value must be str or bytes, not {type(value).__name__}")
    data = ffi.from_buffer(value)
    return calls.address_of(data), len(data), data


def _check(error: CData) -> None:
    with waiting_on_store():
        calls.check(error)


quick.connect(
    lend_value=_lend_value,
    raise_store_error=lambda address: _check(ffi.cast("DdpError*", address)),
)


def _result(c_type: str, function: Any, *arguments: object) -> Any:
    with waiting_on_store():
        return calls.result(c_type, function, *arguments)


def _to_world_size(world_size: int | None) -> int:
    # torch.distributed spells "unknown" as None or -1, and the ABI as 0.
    return 0 if world_size is None or world_size == -1 else to_int64(world_size, "world_size")


class Store(Resource):
    """What all stores can do. Values go in as `str` or bytes, and come out as `bytes`.

    Keys are text without NUL. Any thread may call any method, also while another thread waits. If
    another thread closes the store, a wait raises `ClosedError`. A `TimeoutError` for a key is also
    a `torch.distributed.DistStoreError`, once torch is imported. A server, or the holder of a
    file's lock, gets at least a second to answer. A call that is too large writes nothing.
    """

    _free = lib.Store_Free

    def __init__(self) -> None:
        raise TypeError("make a TCPStore, FileStore, HashStore or PrefixStore")

    def set(self, key: Key, value: Value) -> None:
        """Store `value` under `key`. Every rank can see it when this returns."""
        quick.store_set(self._address, key, value)

    def get(self, key: Key) -> bytes:
        """Wait until `key` exists, and return its value."""
        return quick.store_get(self._address, key)  # type: ignore[no-any-return]

    def add(self, key: Key, amount: int) -> int:
        """Add to a counter kept as decimal text, which starts at 0, and return the total.

        The text may have spaces around it and a plus sign, and an empty value is 0. Any other value
        is refused, and so is an overflow of 64 bits. On a stock server, the counter wraps around
        before the overflow is reported, and a non-number that another rank has just written costs
        this client its connection. A stock client loses its connection to our server in both cases.
        """
        return quick.store_add(self._address, key, amount)  # type: ignore[no-any-return]

    def compare_set(self, key: Key, expected_value: Value, desired_value: Value) -> bytes:
        """Store `desired_value` if the key holds `expected_value`, or is missing and that is empty.

        Returns what the key holds afterwards, or `expected_value` if it is still missing.
        """
        return quick.store_compare_set(self._address, key, expected_value, desired_value)  # type: ignore[no-any-return]

    def append(self, key: Key, value: Value) -> None:
        """Add `value` to the end of the key's value, or set the key if it is missing."""
        quick.store_append(self._address, key, value)

    def wait(self, keys: Iterable[Key], timeout: Timeout = None) -> None:
        """Wait until all `keys` exist, for `timeout` or else the store's timeout."""
        quick.store_wait(self._address, keys, timeout)

    def check(self, keys: Iterable[Key]) -> bool:
        """Return whether all `keys` exist, without waiting for them."""
        return quick.store_check(self._address, keys)  # type: ignore[no-any-return]

    def delete_key(self, key: Key) -> bool:
        """Delete `key`, and return whether it existed."""
        return quick.store_delete_key(self._address, key)  # type: ignore[no-any-return]

    def num_keys(self) -> int:
        """Return how many keys this store can see. Its own bookkeeping does not count."""
        return int(_result("int64_t", lib.Store_num_keys, self._handle))

    def multi_get(self, keys: Iterable[Key]) -> list[bytes]:
        """Wait until all `keys` exist, and return their values."""
        return quick.store_multi_get(self._address, keys)  # type: ignore[no-any-return]

    def multi_set(self, keys: Iterable[Key], values: Iterable[Value]) -> None:
        """Store each value under its key. If one is refused, none is stored."""
        quick.store_multi_set(self._address, keys, values)

    def set_timeout(self, timeout: Timeout) -> None:
        """Set how long later calls wait. A prefix store and its parent share one timeout."""
        _check(lib.Store_set_timeout(self._handle, to_milliseconds(timeout)))

    @property
    def timeout(self) -> timedelta:
        """How long calls wait."""
        return timedelta(milliseconds=_result("int64_t", lib.Store_timeout, self._handle))


class TCPStore(Store):
    """A store on a server, which the master runs. Stock clients and servers work with it.

    A master given port 0 takes a free one; see `port`. With a `world_size` and `wait_for_workers`,
    the master returns once that many stores have connected, itself included. It listens on
    `bind_address`: by default loopback if `host_name` is loopback, and else every interface.
    `use_libuv` is accepted for torch.distributed's scripts, and changes nothing.

    A client retries until the master is there, and a master fails at once if its port is busy. A
    stock master counts only the clients that give a `world_size`. An IPv6 host may be in brackets.

    Another user's client raises `SystemCallError`, and one with another key `MismatchError`. If the
    server is out of descriptors, a new client raises `PeerLostError`, as does a rendezvous among
    the others, and the master's next call raises `SystemCallError`.
    """

    def __init__(
        self,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        timeout: Timeout = None,
        wait_for_workers: bool = True,
        *,
        bind_address: str | None = None,
        use_libuv: bool | None = None,
    ) -> None:
        bound = ffi.NULL
        if bind_address is not None:
            bound = ffi.new("char[]", to_text(bind_address, "bind_address"))
        options = new_options(
            "DdpStoreOptions",
            timeout_ms=to_milliseconds(timeout),
            world_size=_to_world_size(world_size),
            bind_address=bound,
            is_master=bool(is_master),
            wait_for_workers=bool(wait_for_workers),
        )
        address = to_text(host_name, "host_name"), to_int64(port, "port")
        self._own(_result("DdpStore*", lib.Store_NewTCP, *address, options))
        self._host = host_name

    @property
    def host(self) -> str:
        """The server's host, as it was given."""
        return self._host

    @property
    def port(self) -> int:
        """The server's port."""
        return int(_result("int64_t", lib.Store_port, self._handle))


class FileStore(Store):
    """A store in a file that all ranks can reach.

    The last of `world_size` stores to close removes the file. Until then, a rank that opens it late
    sees what the others have left. A file left by a dead job of this host starts fresh. With a
    `world_size` of -1, the file and its values always stay.

    Opening the file takes away other users' access to it. A file that belongs to another user, or
    that is not a store's, is refused and left as it is. A "<file_name>.lock" that was there before
    is used, but not changed or removed.
    """

    def __init__(
        self,
        file_name: str | os.PathLike[str],
        world_size: int | None = -1,
        *,
        timeout: Timeout = None,
    ) -> None:
        self._path = os.fsdecode(file_name)
        options = new_options("DdpStoreOptions", timeout_ms=to_milliseconds(timeout))
        arguments = to_text(os.fsencode(file_name), "file_name"), _to_world_size(world_size)
        self._own(_result("DdpStore*", lib.Store_NewFile, *arguments, options))

    @property
    def path(self) -> str:
        """The file's path, as it was given."""
        return self._path


class HashStore(Store):
    """A store in this process's memory, for ranks that are threads."""

    def __init__(self, *, timeout: Timeout = None) -> None:
        options = new_options("DdpStoreOptions", timeout_ms=to_milliseconds(timeout))
        self._own(_result("DdpStore*", lib.Store_NewHash, options))


class PrefixStore(Store):
    """The keys of `store` that start with `prefix` and a slash. It can outlive `store`."""

    def __init__(self, prefix: str, store: Store) -> None:
        if not isinstance(store, Store):
            kind = f"{type(store).__module__}.{type(store).__name__}"
            raise TypeError(f"store must be a ddpffi store, not {kind}")
        self._own(
            _result("DdpStore*", lib.Store_NewPrefix, to_text(prefix, "prefix"), store.handle)
        )
        # Otherwise `PrefixStore("a", HashStore())` would warn at once of an unclosed store.
        self._parent = store
