"""A ddpffi store as a `torch.distributed.Store`."""

from datetime import timedelta

from torch._C import _distributed_c10d as c10d

from ddpffi.store import Store


class TorchStore(c10d.Store):
    """Torch calls these methods from C++. Whoever gives torch this object must keep it alive."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self.set_timeout(store.timeout)
        for name in "set", "get", "add", "compare_set", "append", "check", "delete_key", "num_keys":
            setattr(self, name, getattr(store, name))
        # Torch looks for these two under their names in C++.
        self.deleteKey, self.getNumKeys = store.delete_key, store.num_keys

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._store.wait(keys, timeout or None)

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "TorchStore":
        return self  # A ddpffi store is thread-safe.
