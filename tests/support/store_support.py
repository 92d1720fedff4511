"""Processes and sockets for the tests of the stores."""

import contextlib
import multiprocessing
import os
import socket

from waiting import send_signal

import ddpffi

# A wait that must end early gets the first as its timeout, and must take less than the second.
LONG = 120
PROMPT = 20

FORK = multiprocessing.get_context("fork")


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def stock_master(*, port=0, **options):
    """torch.distributed's server, which by itself would listen on every interface."""
    import torch.distributed

    listener = socket.create_server(("127.0.0.1", port))
    address = listener.getsockname()
    return torch.distributed.TCPStore(
        *address, is_master=True, master_listen_fd=listener.detach(), **options
    )


def listening_hosts(port):
    """The addresses on which this process listens on `port`."""
    hosts = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(name))) as found:
                listens = found.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and found.family != socket.AF_UNIX and found.getsockname()[1] == port:
                    hosts.append(found.getsockname()[0])
    return hosts


class Child:
    """A forked process that runs `function(pipe, *args)`, and is killed when the block ends."""

    def __init__(self, function, *args):
        ddpffi.lib  # noqa: B018 - loads the library once, here
        self.pipe, far_end = FORK.Pipe()
        self.process = FORK.Process(target=function, args=(far_end, *args))
        self.process.start()
        far_end.close()

    def receive(self):
        assert self.pipe.poll(LONG)
        return self.pipe.recv()

    def signal(self, number):
        send_signal(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.pipe.close()
