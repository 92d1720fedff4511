"""Stock clients under stock torchrun compute on "ddpffi" what they do on "gloo"."""

import sys
from pathlib import Path

import pytest
import torch
from launching import reserved_port, run
from stock_clients import SIZE

EXACT = {"rtol": 0, "atol": 0}
ROUNDED = {"rtol": 1e-5, "atol": 1e-6}
CLIENTS = {
    "collectives": EXACT,
    "coalesced_collectives": EXACT,
    "shapes_that_differ_between_ranks": EXACT,
    "point_to_point": EXACT,
    "subgroups": EXACT,
    "objects": EXACT,
    "monitored_barrier": EXACT,
    "futures": EXACT,
    "ddp": ROUNDED,
    # Gloo rounds to half precision after every addition.
    "ddp_fp16_hook": {"rtol": 0, "atol": 1e-4},
    "ddp_power_sgd_hook": {"rtol": 0, "atol": 1e-4},
    "tensor_parallelism": ROUNDED,
    "dtensor_redistribution": EXACT,
    "fsdp2": ROUNDED,
    "checkpoints": ROUNDED,
    "compiled_with_aot_eager": EXACT,
}

pytestmark = pytest.mark.timeout(600)


def outcomes_on(backend, folder, clients):
    script = Path(__file__).with_name("stock_clients.py")
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={SIZE}"]
    with reserved_port() as port:
        place = ["--master-addr=127.0.0.1", f"--master-port={port}"]
        settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        run(*torchrun, *place, script, backend, folder, *clients, env=settings)
    ranks = [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in range(SIZE)]
    assert [rank["backend"] for rank in ranks] == [backend] * SIZE
    return ranks


def outcomes_on_both(folders, clients):
    return [outcomes_on(name, folders.mktemp(name), clients) for name in ("ddpffi", "gloo")]


def assert_same(outcomes, client, tolerance):
    for ours, stock in zip(*outcomes, strict=True):
        for outcome in (stock[client], ours[client]):
            if isinstance(outcome, Exception):
                raise outcome
        if isinstance(stock[client], str):
            assert ours[client] == stock[client]
        else:
            torch.testing.assert_close(ours[client], stock[client], **tolerance)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return outcomes_on_both(tmp_path_factory, CLIENTS)


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_computes_what_it_does_on_gloo(outcomes, client):
    assert_same(outcomes, client, CLIENTS[client])


def test_power_sgd_had_several_buckets(outcomes):
    _, buckets = outcomes[0][0]["ddp_power_sgd_hook"]
    assert buckets >= 3


@pytest.mark.slow
def test_collectives_compiled_by_inductor(tmp_path_factory):
    client = "compiled_with_inductor"
    assert_same(outcomes_on_both(tmp_path_factory, [client]), client, EXACT)
