"""Stock torch.distributed and its launcher beside ours, on two hosts that check the key."""

import contextlib
import os
import sys
from types import SimpleNamespace

import pytest
from connecting import KEY, OTHER_KEY, connect, on, serve
from launching import RUN, finish, run, started, write_script

import ddpffi

SUM = """
    import torch
    dist.init_process_group("gloo", **OPTIONS)
    dist.all_reduce(total := torch.ones(100_000))
    print(total[0].item())
    dist.destroy_process_group()
"""
STOCK = "    import torch.distributed as dist; OPTIONS = {}" + SUM
OURS = "    import ddpffi.distributed as dist; OPTIONS = {}" + SUM
JOINING = "    import ddpffi.distributed as dist; OPTIONS = {'join_stock': True}" + SUM
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def run_on_both(hosts, commands, variables=({}, {})):
    with contextlib.ExitStack() as cleanup:
        processes = [
            cleanup.enter_context(
                started(*host.launcher, *command, env=own | {"GLOO_SOCKET_IFNAME": "cable"})
            )
            for host, command, own in zip(hosts[:2], commands, variables, strict=True)
        ]
        return [finish(process)[0] for process in processes]


def launch(hosts, launcher, *words):
    flags = ["--nnodes", 2, "--master-addr", hosts[0].address]
    return run_on_both(hosts, [[*launcher, *flags, "--node-rank", n, *words] for n in range(2)])


def test_an_unedited_program_under_the_switch(hosts, tmp_path):
    program = STOCK.replace("    print(", "    assert 'ddpffi' in sys.modules\n    print(")
    assert launch(hosts, RUN, "--replace-gloo", write_script(tmp_path, program)) == ["2.0\n"] * 2


@pytest.mark.slow
def test_a_stock_program_under_our_launcher_also_after_a_restart(hosts, tmp_path):
    script = write_script(tmp_path, "    if ATTEMPT == 0: sys.exit(1)\n" + STOCK)
    assert launch(hosts, RUN, "--max-restarts", 1, script) == ["2.0\n"] * 2


@pytest.mark.slow
def test_our_program_under_torchrun(hosts, tmp_path):
    assert launch(hosts, TORCHRUN, write_script(tmp_path, OURS)) == ["2.0\n"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("programs", [(JOINING, STOCK), (STOCK, JOINING)], ids=["ours", "stock"])
def test_join_stock_needs_no_key_whoever_serves(hosts, tmp_path, key_file, programs):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29600"}
    scripts = [write_script(tmp_path, text, f"rank{n}.py") for n, text in enumerate(programs)]
    commands = [[sys.executable, script] for script in scripts]
    assert run_on_both(hosts, commands, [job | {"RANK": n} for n in "01"]) == ["2.0\n"] * 2
    assert not key_file.exists()


def test_a_launcher_with_another_key_is_refused_and_the_job_goes_on(hosts):
    def node(number):
        flags = ["--nnodes", 2, "--node-rank", number, "--master-addr", hosts[0].address]
        return *hosts[number].launcher, *RUN, *flags, "--no-python", "true"

    with started(*node(0), env={"DDPFFI_KEY": KEY}) as first:
        _, error = run(*node(1), env={"DDPFFI_KEY": OTHER_KEY}, code=1)
        assert "has another key" in error
        assert "DDPFFI_KEY" in error
        assert "DDPFFI_KEY" in first.stderr.readline()
        run(*node(1), env={"DDPFFI_KEY": KEY})
        finish(first)


@pytest.fixture(scope="module")
def tls_python():
    """An interpreter whose torch has a store with TLS."""
    python = os.environ.get("DDPFFI_TEST_TLS_PYTHON", sys.executable)
    if run(python, "-c", "import torch; print(torch.__version__ >= '2.16')")[0] != "True\n":
        pytest.skip("needs torch 2.16, here or in the interpreter DDPFFI_TEST_TLS_PYTHON")
    return python


TORCH_STORE = """
import datetime, sys, torch.distributed as dist
address, port = sys.argv[1], int(sys.argv[2])
store = dist.TCPStore(address, port, is_master=port == 0, timeout=datetime.timedelta(seconds=20))
print(store.port, flush=True)
store.set("answer", store.get("question")[::-1])
store.wait(["done"])
"""


def converse(store):
    store.set("question", question := os.urandom(1 << 20))
    assert store.get("answer") == question[::-1]
    # A stock server may exit before it has confirmed this.
    with contextlib.suppress(ddpffi.PeerLostError):
        store.set("done", "")


@pytest.fixture(params=["TORCH_TCPSTORE_TLS_PSK", "TORCH_TCPSTORE_TLS_PSK_FILE", "DDPFFI_KEY"])
def torchs_variables(request, monkeypatch, tmp_path):
    """Gives this process the key in one of three ways, and returns the same for torch."""
    if request.param.endswith("_FILE"):
        (path := tmp_path / "psk").write_text(KEY + "\n")
        path.chmod(0o600)
        monkeypatch.setenv(request.param, str(path))
        return {}
    monkeypatch.setenv(request.param, KEY)
    return {"TORCH_TCPSTORE_TLS_PSK": KEY}


@pytest.mark.slow
def test_torchs_tls_client_on_our_server(hosts, tls_python, torchs_variables):
    with serve(hosts[0]) as server:
        command = [*hosts[1].launcher, tls_python, "-c", TORCH_STORE, server.host, server.port]
        wrong = {"TORCH_TCPSTORE_TLS_PSK": OTHER_KEY, "TORCH_TCPSTORE_TLS_PSK_FILE": None}
        assert "TLS" in run(*command, env=wrong, code=1)[1]
        with started(*command, env=torchs_variables) as client:
            on(hosts[0], converse, server)
            finish(client)


@pytest.mark.slow
def test_our_client_on_torchs_tls_server(hosts, tls_python, torchs_variables, monkeypatch):
    command = [*hosts[0].launcher, tls_python, "-c", TORCH_STORE, hosts[0].address, 0]
    with started(*command, env=torchs_variables) as process:
        server = SimpleNamespace(host=hosts[0].address, port=int(process.stdout.readline()))
        with monkeypatch.context() as changed:
            changed.setenv("TORCH_TCPSTORE_TLS_PSK", OTHER_KEY)
            with pytest.raises(ddpffi.MismatchError, match="has another key"):
                connect(hosts[1], server)
        with connect(hosts[1], server) as client:
            on(hosts[1], converse, client)
        finish(process)
