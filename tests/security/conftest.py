import pytest
from topologies import hosts_or_skip


@pytest.fixture(scope="module")
def hosts():
    with hosts_or_skip(3) as made:
        yield made


@pytest.fixture(autouse=True)
def key_file(tmp_path, monkeypatch):
    """Where this test's key is by default. There is none yet."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config/ddpffi/key"
