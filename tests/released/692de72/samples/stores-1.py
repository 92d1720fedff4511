import os

import ddpffi

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

# The launcher hosts this store, so every rank is a client.
with ddpffi.TCPStore(*address, timeout=60) as root, ddpffi.PrefixStore("hello", root) as store:
    store.set(f"pid/{rank}", str(os.getpid()))
    print(store.multi_get([f"pid/{peer}" for peer in range(size)]))
