"""A port for ranks of the pool to meet at."""

import ddpffi


def shared_port(group):
    """A free port, which rank 0 chooses."""
    port = [None]
    if group.rank == 0:
        with ddpffi.TCPStore("127.0.0.1", 0, is_master=True) as store:
            port = [store.port]
    group.broadcast_object_list(port)
    return port[0]
