"""Two hosts, made of network namespaces with a virtual cable between them."""

import contextlib
import json
import sys

import pytest
import torch
from launching import RUN, announced, finish, started, write_script
from topologies import hosts_or_skip


class Hosts:
    def __init__(self, cleanup):
        self._cleanup = cleanup
        self.first, self.second = self._both = cleanup.enter_context(hosts_or_skip(2))

    def start(self, host, *command, **settings):
        return self._cleanup.enter_context(
            started(*self._both[host].launcher, *command, **settings)
        )

    def launch(self, host, *words):
        flags = ["--nnodes", 2, "--node-rank", host, "--master-addr", self.first.address]
        return self.start(host, *RUN, *flags, *words)


@pytest.fixture
def hosts():
    with contextlib.ExitStack() as cleanup:
        yield Hosts(cleanup)


def descend(network, batches):
    optimizer = torch.optim.SGD(network.parameters(), lr=0.5)
    for batch in batches:
        optimizer.zero_grad()
        network(batch).square().mean().backward()
        optimizer.step()


def test_auto_picks_gloo_and_training_matches_one_process(tmp_path, hosts):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 2))
    network = network.double()
    batches = torch.randn(4, 12, 5, dtype=torch.float64)
    torch.save((network, batches), tmp_path / "start.pt")
    script = write_script(
        tmp_path,
        """
        import torch, ddpffi, ddpffi.distributed as dist
        dist.init_process_group(timeout=120)
        network, batches = torch.load(HERE / "start.pt", weights_only=False)
        model = ddpffi.DistributedDataParallel(network)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        for batch in batches:
            optimizer.zero_grad()
            model(batch.chunk(3)[RANK]).square().mean().backward()
            optimizer.step()
        torch.save(network.state_dict(), HERE / f"{RANK}.pt")
        print(dist.get_backend())
        """,
    )
    launchers = [hosts.launch(host, "--nproc-per-node", 2 - host, script) for host in (0, 1)]
    assert [finish(launcher)[0] for launcher in launchers] == ["gloo\ngloo\n", "gloo\n"]

    descend(network, batches)
    first, *others = (torch.load(tmp_path / f"{rank}.pt") for rank in range(3))
    torch.testing.assert_close(first, network.state_dict(), rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(others, [first, first], rtol=0, atol=0)


def test_slurm_tasks_find_each_other_by_node_list_and_a_cut_link_names_the_other_rank(
    tmp_path, hosts
):
    script = write_script(
        tmp_path,
        """
        import array, ddpffi
        with ddpffi.ProcessGroup.from_env() as group:
            values = array.array("f", [0] * 1000)
            group.barrier()
            announce(group.rank)
            try:
                while True:
                    group.all_reduce(values, timeout=3)
                    time.sleep(0.01)
            except (ddpffi.PeerLostError, ddpffi.TimeoutError) as error:
                print(json.dumps([group.backend, error.ranks]))
        """,
    )
    step = {
        "SLURM_JOB_ID": "4242",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "2",
        "SLURM_STEP_NODELIST": "10.77.0.[1-2]",
    }
    tasks = [
        hosts.start(host, sys.executable, script, env=step | {"SLURM_PROCID": str(host)})
        for host in (0, 1)
    ]
    announced(tmp_path, 0, 1)
    hosts.second.unplug()
    for rank, task in enumerate(tasks):
        assert json.loads(finish(task)[0]) == ["gloo", [1 - rank]]


@pytest.mark.slow
def test_a_cut_link_ends_both_launchers(tmp_path, hosts):
    script = write_script(tmp_path, "announce(RANK); time.sleep(600)")
    first, second = (hosts.launch(host, "--heartbeat-timeout", 10, script) for host in (0, 1))
    announced(tmp_path, 0, 1)
    hosts.second.unplug()
    assert "node 1 has been silent for 10 s" in finish(first, 1)[1]
    assert f"lost node 0 at {hosts.first.address}" in finish(second, 1)[1]


def test_fsdp2_on_the_torch_backend_matches_one_process(tmp_path, hosts):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(6, 300), torch.nn.Tanh(), torch.nn.Linear(300, 301)]
    network = torch.nn.Sequential(*layers).double()
    batches = torch.randn(3, 12, 6, dtype=torch.float64)
    torch.save((network, batches), tmp_path / "start.pt")
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist, ddpffi.torch_backend
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("ddpffi")
        mesh = dist.device_mesh.init_device_mesh("cpu", (3,))
        network, batches = torch.load(HERE / "start.pt", weights_only=False)
        for part in (network[0], network[2], network):
            fully_shard(part, mesh=mesh)
        optimizer = torch.optim.SGD(network.parameters(), lr=0.5)
        for batch in batches:
            optimizer.zero_grad()
            network(batch.chunk(3)[RANK]).square().mean().backward()
            optimizer.step()
        weights = {name: each.full_tensor() for name, each in network.state_dict().items()}
        torch.save(weights, HERE / f"{RANK}.pt")
        dist.destroy_process_group()
        """,
    )
    for launcher in [hosts.launch(host, "--nproc-per-node", 1 + host, script) for host in (0, 1)]:
        finish(launcher)
    descend(network, batches)
    for rank in range(3):
        found = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(found, network.state_dict(), rtol=1e-10, atol=1e-12)


def test_the_local_rank_needs_no_launcher(tmp_path, hosts):
    script = write_script(
        tmp_path,
        """
        import ddpffi.distributed as dist
        dist.init_process_group()
        print(dist.get_node_local_rank())
        """,
    )
    job = {"WORLD_SIZE": "3", "MASTER_ADDR": hosts.first.address, "MASTER_PORT": "29600"}
    ranks = [
        hosts.start(rank % 2, sys.executable, script, env=job | {"RANK": str(rank)})
        for rank in range(3)
    ]
    assert [finish(rank)[0] for rank in ranks] == ["0\n", "0\n", "1\n"]
