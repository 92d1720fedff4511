"""What a job needs must not grow with the square of its size."""

import runpy
from types import SimpleNamespace

import pytest
from building import ROOT, needs_system_gloo
from topologies import hosts_or_skip

scale = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/scale.py")))
pytestmark = needs_system_gloo


@pytest.fixture(autouse=True)
def without_torch(monkeypatch):
    monkeypatch.setenv("DDPFFI_GLOO", "system")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    with hosts_or_skip(1):
        return scale.build(tmp_path_factory.mktemp("scale"))


def test_eight_hosts_of_eight_ranks_need_few_descriptors_and_bytes(program):
    counts = scale.measure(program, 8, 8)
    assert counts.descriptors <= 80
    assert counts.messages == 3
    assert 0 < counts.host_bytes <= 4000


def test_more_ranks_can_form_a_group_than_the_stores_server_has_descriptors(program):
    assert scale.measure(program, 15, 8, file_limit=116).descriptors < 116
