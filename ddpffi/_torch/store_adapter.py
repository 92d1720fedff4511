"""One of our stores, as torch.distributed's kind."""

from datetime import timedelta

from torch._C import _distributed_c10d as c10d

from ddpffi.store import Store, Value


class TorchStore(c10d.Store):
    """Torch calls these methods from C++. Whoever hands it one must keep it alive."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self.set_timeout(store.timeout)

    def set(self, key: str, value: Value) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        return self._store.get(key)

    def add(self, key: str, value: int) -> int:
        return self._store.add(key, value)

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        return self._store.compare_set(key, expected_value, desired_value)

    def append(self, key: str, value: Value) -> None:
        self._store.append(key, value)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._store.wait(keys, timeout or None)

    def check(self, keys: list[str]) -> bool:
        return self._store.check(keys)

    def delete_key(self, key: str) -> bool:
        return self._store.delete_key(key)

    def num_keys(self) -> int:
        return self._store.num_keys()

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "TorchStore":
        return self  # Ours serves any number of threads.

    # Torch looks for these two under their names in C++.
    deleteKey = delete_key
    getNumKeys = num_keys
