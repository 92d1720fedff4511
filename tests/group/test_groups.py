"""Making, dividing and closing groups."""

import pytest
import torch
from leaks import assert_no_more_than, resources

import ddpffi
import ddpffi.distributed as dist


def members(group):
    """The global ranks that a collective really reaches, in order."""
    found = torch.empty(group.size, dtype=torch.int64)
    group.all_gather_into_tensor(found, torch.tensor(group.global_ranks[group.rank]))
    assert found.tolist() == group.global_ranks
    return group.global_ranks


@pytest.mark.parametrize(
    ("way", "name", "chosen"),
    [
        ("env", None, "shm"),
        ("tcp", "GLOO", "gloo"),
        ("file", "Shm", "shm"),
        ("store", "aUtO", "shm"),
    ],
)
def test_each_way_to_the_default_group(pool, tmp_path, port, way, name, chosen):
    def initialise(outer):
        numbers = {"rank": outer.rank, "world_size": 2}
        assert dist.is_available()
        assert not dist.is_initialized()
        with pytest.MonkeyPatch.context() as patch, ddpffi.FileStore(tmp_path / "own") as store:
            variables = {"master_addr": "127.0.0.1", "master_port": port, **numbers}
            for variable, value in variables.items() if way == "env" else ():
                patch.setenv(variable.upper(), str(value))
            options = {
                "env": {},
                "tcp": {"init_method": f"tcp://127.0.0.1:{port}", **numbers},
                "file": {"init_method": f"file://{tmp_path}/rendezvous", **numbers},
                "store": {"store": store, **numbers},
            }
            dist.init_process_group(name, **options[way])
            with pytest.raises(ValueError, match="exists already"):
                dist.init_process_group(name, **options[way])
            assert dist.is_initialized()
            assert torch.distributed.get_rank() == outer.rank
            world, subgroup = dist.group.WORLD, dist.new_group()
            facts = dist.get_rank(), dist.get_world_size(), dist.get_backend(), members(world)
            dist.destroy_process_group()
        assert (dist.is_initialized(), world.closed, subgroup.closed) == (False, True, True)
        assert not torch.distributed.is_initialized()
        with pytest.raises(ValueError, match="init_process_group"):
            dist.barrier()
        return facts

    assert pool.run(initialise, ranks=2) == [(rank, 2, chosen, [0, 1]) for rank in range(2)]


def test_the_names_of_backends():
    assert dist.get_default_backend_for_device("cpu") == dist.Backend.AUTO
    assert dist.get_default_backend_for_device(torch.device("cuda:1")) == dist.Backend.NCCL
    with pytest.raises(ddpffi.UnsupportedError, match="meta"):
        dist.get_default_backend_for_device("meta")
    assert dist.is_gloo_available()
    assert dist.is_backend_available("SHM")
    assert not dist.is_mpi_available()
    with ddpffi.HashStore() as store, pytest.raises(ValueError, match="glue"):
        ddpffi.ProcessGroup(store, 0, 1, "glue")


def use_everything(group):
    shared = group.empty(5000).fill_(1)
    group.all_reduce(shared, async_op=True).get_future().wait()
    work = group.isend(shared, 1 - group.rank)
    group.recv(torch.empty(5000))
    work.wait()
    return shared[-1].item()


@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_twenty_rounds_on_one_store_give_everything_back(pool, backend, tmp_path, port, kind):
    def rounds(outer):
        if kind == "tcp":
            store = ddpffi.TCPStore("127.0.0.1", port, 2, outer.rank == 0, wait_for_workers=True)
        else:
            store = ddpffi.FileStore(tmp_path / "store", 2)
        with store:
            store.add("both have connected", 1)
            outer.barrier()
            before, keys = resources(), store.num_keys()
            outer.barrier()
            for _ in range(20):
                dist.init_process_group(backend, store=store, rank=outer.rank, world_size=2)
                assert use_everything(dist.group.WORLD) == use_everything(dist.new_group()) == 2
                dist.destroy_process_group()
            outer.barrier()
            assert store.num_keys() == keys
            assert_no_more_than(before)
            outer.barrier()

    pool.run(rounds, ranks=2, backend="shm", timeout=200)


def test_subgroups_and_splits(pool, backend):
    def divide(group):
        rank = group.rank
        with group.split(rank % 2, key=-rank) as half, group.split(0, backend="gloo") as same:
            chosen, lonely = group.new_group([3, 0, 2]), half.split(half.rank or None)
            assert (half.backend, same.backend) == (backend, "gloo")
            found = [each and members(each) for each in (half, same, chosen, lonely)]
        # A subgroup goes on after its parent.
        assert lonely is None or members(lonely) == [rank]
        for each in filter(None, (chosen, lonely)):
            each.close()
        return found

    everyone = [0, 1, 2, 3]
    assert pool.run(divide, backend=backend) == [
        [[2, 0], everyone, [3, 0, 2], [0]],
        [[3, 1], everyone, None, [1]],
        [[2, 0], everyone, [3, 0, 2], None],
        [[3, 1], everyone, [3, 0, 2], None],
    ]


def test_bad_subgroups_leave_the_parent_working(pool, backend):
    def divide(group):
        for ranks in ([0, 0], [0, 2], [-1]):
            with pytest.raises(ddpffi.InvalidArgumentError, match="rank"):
                group.new_group(ranks)
        with pytest.raises(ddpffi.MismatchError):
            group.new_group([group.rank])
        return members(group)

    assert pool.run(divide, ranks=2, backend=backend) == [[0, 1]] * 2
