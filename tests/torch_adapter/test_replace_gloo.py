"""Programs that ask for Gloo run on ddpffi, unedited."""

import importlib.metadata
import importlib.util
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from gpus import take_gpu
from launching import RUN, finish, reserved_port, run, started, write_script
from topologies import hosts_or_skip

import ddpffi

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
ANNOUNCEMENT = "ddpffi: replacing Gloo"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
(ENTRY_POINT,) = importlib.metadata.entry_points(group="torch.backends", name="ddpffi")


def test_every_kind_of_group_is_ours_and_keeps_its_name(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh

        def show(group):
            total = torch.tensor([RANK + 1])
            dist.all_reduce(total, group=group)
            dist.barrier(group)
            if RANK == 1:
                names = dist.get_backend(group), dist.get_backend_config(group)
                print(group._get_backend(torch.device("cpu")).name(), *names, total.item())

        dist.init_process_group("GLOO")
        mesh = init_device_mesh("cpu", (1, 2))
        for group in dist.group.WORLD, dist.new_group(backend="cpu:gloo"), *mesh.get_all_groups():
            show(group)
        if (alone := dist.new_group([1])) != dist.GroupMember.NON_GROUP_MEMBER:
            show(alone)
        dist.monitored_barrier()
        dist.destroy_process_group()
        if not torch.backends.cuda.is_built():  # There the default is NCCL.
            dist.init_process_group(init_method=(HERE / "store").as_uri(), rank=RANK, world_size=2)
            show(dist.group.WORLD)
            dist.destroy_process_group()
        """,
    )
    command = [*RUN, "--nproc-per-node", 2]
    stock, _ = run(*command, script, env=LOOPBACK)
    ours, error = run(*command, "--replace-gloo", script)
    assert len(stock.splitlines()) >= 5
    assert ours.splitlines() == [line.replace("gloo", "ddpffi", 1) for line in stock.splitlines()]
    assert error.count(ANNOUNCEMENT) == 1
    assert "Warning" not in error


@pytest.mark.parametrize("value", [None, "1"])
def test_importing_torch_loads_no_library_and_patches_only_when_asked(value):
    program = """if True:
        import sys, ddpffi
        before = set(sys.modules)
        import torch.distributed.distributed_c10d as c10d
        print(hasattr(c10d._new_process_group_helper, "__wrapped__"), "cffi" in sys.modules)
        print("libddpffi" in open("/proc/self/maps").read())
        print(*(name for name in sys.modules.keys() - before if name.startswith("ddpffi")))
    """
    output, _ = run(sys.executable, "-c", program, env={"DDPFFI_REPLACE_GLOO": value})
    is_patched, has_cffi, has_library, *modules = output.split()
    assert (is_patched, has_cffi, has_library) == (str(bool(value)), "False", "False")
    # Every `import torch` pays for these: the entry point's module, and the packages above it.
    assert value or all(ENTRY_POINT.module.startswith(name) for name in modules)


def switched(work):
    """Run `work(rank)` in two processes in which Gloo is replaced."""

    def rank_main(rank):
        os.environ["DDPFFI_REPLACE_GLOO"] = "1"
        ENTRY_POINT.load()()
        try:
            return work(rank)
        finally:
            dist.destroy_process_group()

    return ddpffi.spawn(rank_main, nprocs=2)


@pytest.mark.parametrize("ranks_with_gpus", [[], [1]], ids=str)
def test_gloo_keeps_gpu_tensors_if_any_member_has_a_gpu(ranks_with_gpus, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def work(rank):
        torch.cuda.device_count = lambda: int(rank in ranks_with_gpus)
        dist.init_process_group("gloo")
        backends = {
            d.type: dist.group.WORLD._get_backend(d) for d in dist.group.WORLD._device_types
        }
        totals = {}
        for _, backend in sorted(backends.items()):
            total = torch.ones(1)  # Stands in for a GPU's tensor.
            backend.allreduce([total]).wait()
            totals[backend.name()] = total.item()
        return {device: backend.name() for device, backend in backends.items()}, totals

    names = {"cpu": "ddpffi", "cuda": "gloo"} if ranks_with_gpus else {"cpu": "ddpffi"}
    assert switched(work) == [(names, dict.fromkeys(names.values(), 2))] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gloo", "cpu:gloo,cuda:nccl", "cpu:ddpffi,cuda:nccl"])
def test_the_backend_for_gpus_is_left_alone(name):
    def work(rank):
        import ddpffi.torch_backend  # noqa: F401

        take_gpu(rank)
        dist.init_process_group(name)
        totals = {}
        for device in CPU, CUDA:
            total = torch.ones(1, device=device)
            dist.all_reduce(total)
            totals[dist.group.WORLD._get_backend(device).name()] = total.item()
        return dist.get_backend(), totals

    assert switched(work) == [(name, {"ddpffi": 2, name.split(":")[-1]: 2})] * 2


@pytest.mark.parametrize("name", ["cpu:gloo,cuda:nccl", "cpu:ddpffi,cuda:nccl"])
def test_a_stand_in_for_nccl_is_left_alone(name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def work(rank):
        import ddpffi.torch_backend  # noqa: F401

        class StandIn(dist.ProcessGroupGloo):
            def __init__(self, store, rank, size, options):
                super().__init__(store, rank, size, timedelta(minutes=5))

        class Options:
            pass

        StandIn.Options = Options
        c10d = dist.distributed_c10d
        c10d.ProcessGroupNCCL, c10d.is_nccl_available = StandIn, lambda: True
        # Newer releases make NCCL as they do any registered backend.
        dist.Backend._plugins["NCCL"] = dist.Backend._BackendPlugin(StandIn, False)
        dist.init_process_group(name)
        group, total = dist.new_group(), torch.ones(1)
        dist.all_reduce(total, group=group)
        kinds = group._get_backend(CPU).name(), group._get_backend(CUDA).name(), group.name()
        return dist.get_backend(group), kinds, total.item()

    assert switched(work) == [(name, ("ddpffi", "gloo", "nccl"), 2)] * 2


def test_a_torch_that_has_changed_is_named(monkeypatch):
    monkeypatch.setattr(
        dist.distributed_c10d, "_new_process_group_helper", lambda size, store: None
    )
    monkeypatch.setenv("DDPFFI_REPLACE_GLOO", "1")
    with pytest.raises(ddpffi.UnsupportedError, match=r"torch 2\..* no .*helper\(backend\)"):
        ENTRY_POINT.load()()


def test_a_switch_that_would_do_nothing_is_refused(monkeypatch):
    no_autoload = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    _, error = run(*RUN, "--replace-gloo", "-m", "program", env=no_autoload, code=2)
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD" in error
    monkeypatch.setenv("DDPFFI_REPLACE_GLOO", "please")
    with pytest.raises(ValueError, match="DDPFFI_REPLACE_GLOO must be 1 or 0"):
        ENTRY_POINT.load()()


SLOW = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    "framework",
    ["accelerate", pytest.param("trainer", marks=SLOW), pytest.param("lightning", marks=SLOW)],
)
def test_a_framework_trains_to_the_weights_that_it_does_on_gloo(framework, tmp_path):
    def train(name, *flags):
        program = Path(__file__).with_name("framework_programs.py")
        (folder := tmp_path / name).mkdir()
        run(*RUN, "--nproc-per-node", 2, *flags, program, framework, env=LOOPBACK, cwd=folder)
        return [torch.load(folder / f"{rank}.pt") for rank in range(2)]

    stock, ours = train("stock"), train("ours", "--replace-gloo")
    assert [rank["backend"] for rank in stock + ours] == ["gloo"] * 2 + ["ddpffi"] * 2
    for rank in ours:
        torch.testing.assert_close(rank["weights"], stock[0]["weights"], rtol=0, atol=0)
        assert not torch.equal(rank["weights"], rank["initial"])


def test_a_gloo_that_is_constructed_directly_is_ours_and_trains():
    from torch.distributed import ProcessGroupGloo  # Before the switch, as a library would.

    def work(rank):
        ddpffi.replace_gloo()
        os.environ["TORCHELASTIC_RUN_ID"] = f"job {rank}"
        store, _, size = next(dist.rendezvous("env://"))
        backend = ProcessGroupGloo(store, rank, size, timeout=timedelta(seconds=60))
        backend._set_sequence_number_for_group()
        backend._set_default_timeout(timedelta(seconds=50))
        backend.options.group_name = "direct"
        kind = dist.ProcessGroup.BackendType.GLOO
        group, other = (dist.ProcessGroup(store, rank, size) for _ in range(2))
        group._set_default_backend(kind)
        group._register_backend(CPU, kind, backend)
        other._register_backend(CPU, kind, backend)
        other._set_default_backend(kind)
        # Stock DDP's logger would cast a backend of Gloo's type.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(1, 1), process_group=group, init_sync=False
        )
        model(torch.tensor([[rank + 1.0]])).backward()
        other.barrier().wait()
        names = backend.name(), group.name(), other.name()
        return names, isinstance(backend, ProcessGroupGloo), model.module.weight.grad.item()

    assert ddpffi.spawn(work, nprocs=2) == [(("ddpffi", "custom", "custom"), True, 1.5)] * 2


def test_gloo_stays_for_a_subclass_and_for_chosen_devices(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def work(rank):
        ddpffi.replace_gloo()
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(interface="lo")]
        subclass = type("Subclass", (dist.ProcessGroupGloo,), {})
        made = (
            dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options),
            subclass(dist.HashStore(), 0, 1),
        )
        return [each.name() for each in made], os.environ["DDPFFI_REPLACE_GLOO"]

    assert ddpffi.spawn(work) == [(["gloo", "gloo"], "1")]


def test_a_script_may_choose_its_own_port_under_the_launcher(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist, ddpffi

        def show(all_reduce):
            all_reduce(total := torch.tensor([RANK + 1]))
            print(total.item())

        ports = iter(sys.argv[1:])
        for own_variable in False, True:
            url = "env://" if own_variable else f"tcp://127.0.0.1:{next(ports)}"
            own_variable and os.environ.update(MASTER_PORT=next(ports))
            dist.init_process_group("gloo", url, rank=RANK, world_size=2)
            show(dist.all_reduce)
            dist.destroy_process_group()
        os.environ["MASTER_PORT"] = next(ports)
        with ddpffi.ProcessGroup.from_env() as group:
            show(group.all_reduce)
        """,
    )
    with reserved_port() as first, reserved_port() as second, reserved_port() as third:
        output, _ = run(*RUN, "--nproc-per-node", 2, "--replace-gloo", script, first, second, third)
    assert output == "3\n" * 6


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_torchft_trains_two_jobs_to_the_weights_that_it_does_on_gloo(tmp_path):
    if importlib.util.find_spec("torchft") is None:
        pytest.skip("needs torchft")
    script = write_script(
        tmp_path,
        """
        import torch, torchft

        replica = int(sys.argv[1])
        torch.manual_seed(replica)
        net = torch.nn.Linear(4, 2)
        inner = torch.optim.SGD(net.parameters(), lr=0.1)
        group = torchft.ProcessGroupGloo()
        manager = torchft.Manager(
            group,
            load_state_dict=net.load_state_dict,
            state_dict=net.state_dict,
            min_replica_size=2,
            use_async_quorum=False,
            replica_id=str(replica),
            hostname="127.0.0.1",
        )
        model = torchft.DistributedDataParallel(manager, net)
        optimizer = torchft.Optimizer(manager, inner)
        while manager.current_step() < 5:
            optimizer.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
        backend = group.parent._get_backend(torch.device("cpu")).name()
        print("RESULT", json.dumps([backend, net.weight.tolist()]))
        manager.shutdown()
        """,
    )

    lighthouse = """if True:
        import time, torchft.coordination
        server = torchft.coordination.LighthouseServer(bind="127.0.0.1:29510", min_replicas=2)
        print(flush=True)
        time.sleep(600)
    """

    def train(*flags):
        env = LOOPBACK | {"TORCHFT_LIGHTHOUSE": "http://127.0.0.1:29510"}
        # torchft listens on every interface, and gives its peers the host's name.
        with hosts_or_skip(1) as (host,):
            named = ["unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"]
            job = [*host.launcher, *named, *RUN, *flags, script]
            with started(*host.launcher, sys.executable, "-c", lighthouse) as server:
                server.stdout.readline()
                with started(*job, 0, env=env) as first:
                    outputs = run(*job, 1, env=env)[0], finish(first)[0]
        return [json.loads(output.partition("RESULT")[2].splitlines()[0]) for output in outputs]

    stock, ours = train(), train("--replace-gloo")
    assert [backend for backend, _ in stock + ours] == ["gloo"] * 2 + ["ddpffi"] * 2
    assert [weights for _, weights in ours] == [stock[0][1]] * 2
