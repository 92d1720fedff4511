import pytest
from topologies import hosts_or_skip


@pytest.fixture
def hosts(monkeypatch):
    """Two hosts that the test may change."""
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with hosts_or_skip(2) as made:
        yield made
