"""Ranks on simulated hosts. A topology gives each rank's host, as in (0, 0, 1)."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import ddpffi
from ddpffi._tools.simulated_hosts import simulated_hosts


@contextlib.contextmanager
def hosts_or_skip(count, **options):
    with contextlib.ExitStack() as cleanup:
        try:
            hosts = cleanup.enter_context(simulated_hosts(count, **options))
        except ddpffi.UnsupportedError as error:
            pytest.skip(str(error))
        yield hosts


def run_on_hosts(hosts, function, *args, topology, backend="auto", timeout=60, **options):
    """Return what `function(group, *args)` gives on each rank. The ranks are threads."""

    def run(store, rank):
        hosts[topology[rank]].enter()
        with ddpffi.ProcessGroup(store, rank, len(topology), backend, timeout, **options) as group:
            return function(group, *args)

    with ddpffi.HashStore() as store, ThreadPoolExecutor(len(topology)) as threads:
        ranks = [threads.submit(run, store, rank) for rank in range(len(topology))]
    errors = [error for rank in ranks if (error := rank.exception())]
    if errors:
        raise min(errors, key=lambda error: getattr(error, "is_bystander", False))
    return [rank.result() for rank in ranks]
