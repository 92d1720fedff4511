"""Ranks that start on NumPy, and import torch later or never."""

import sys
import textwrap

import pytest
from launching import RUN, run

START = """
import os, sys
import numpy as np
import ddpffi
import ddpffi.distributed as dist

RANK = int(os.environ["RANK"])
"""

# Uses every class that needs no torch. `bucket_values` is how a hook gets the bucket's memory.
NUMPY_PROGRAM = """
import asyncio, pickle

def full(value, size=2):
    return np.full(size, value, "f")

with ddpffi.HashStore(timeout=0.01) as store, ddpffi.PrefixStore("p", store) as part:
    part.set("key", "value")
    assert store.get("p/key") == b"value"
    try:
        store.get("missing")
        raise AssertionError
    except ddpffi.TimeoutError as error:
        assert type(pickle.loads(pickle.dumps(error))) is ddpffi.errors.TimeoutError

with ddpffi.ProcessGroup.from_env(timeout=100) as group:
    x, rows, peer = full(RANK + 1), np.empty((2, 2), "f"), 1 - RANK
    group.all_reduce(x, ddpffi.ReduceOp.PREMUL_SUM(2))
    group.all_gather_into_tensor(rows, x + RANK, async_op=True).wait()
    assert rows.tolist() == [[6, 6], [7, 7]]
    sending = group.isend(full(RANK), peer)
    assert (group.recv(x), x[0], sending.wait()) == (peer, peer, True)
    names = [None, None]
    group.all_gather_object(names, f"rank {RANK}")
    assert names == ["rank 0", "rank 1"]

    async def receive():
        work = group.irecv(x, peer)
        asyncio.get_running_loop().call_soon(group.isend, full(10), peer)
        return await work

    assert asyncio.run(receive())[0].tolist() == [10, 10]
    try:
        group.all_reduce("text")
        raise AssertionError
    except TypeError:
        pass
    with group.split(0, key=-RANK) as reverse:
        assert reverse.rank == peer
        shared = reverse.empty((2, 3), np.int16)
        shared[:] = RANK + 1
        reverse.all_reduce(shared)
    assert (shared.dtype, shared.tolist()) == (np.int16, [[3] * 3] * 2)

    def add_up(group, bucket):
        return group.all_reduce(bucket_values(bucket), async_op=True)

    def fail(state, bucket):
        raise KeyError("from the hook")

    weight, gradient = full(RANK), full(0)
    with ddpffi.ArrayDataParallel({"w": weight}, {"w": gradient}, process_group=group) as ddp:
        assert weight.tolist() == [0, 0]
        for hook, expected in (None, 1.5), (ddpffi.comm_hooks.allreduce_hook, 1.5), (add_up, 3):
            if hook:
                ddp.register_comm_hook(group, hook)
            gradient[:] = RANK + 1
            ddp.mark_ready("w")
            ddp.sync()
            assert gradient.tolist() == [expected] * 2
        ddp.register_comm_hook(None, fail)
        try:
            ddp.mark_ready("w")
            ddp.sync()
            raise AssertionError
        except KeyError:
            pass

dist.init_process_group()
x = full(RANK + 1)
dist.all_reduce(x, group=dist.new_group([0, 1]))
assert x.tolist() == [3, 3]
dist.destroy_process_group()
assert sys.modules.get("torch") is None
"""


def run_ranks(folder, *parts, env=None):
    """Run a program on two ranks, and return the lines that they print."""
    path = folder / "program.py"
    path.write_text("".join(map(textwrap.dedent, (START, *parts, '\nprint("done")\n'))))
    lines = run(*RUN, "--nproc-per-node", 2, path, env=env, cwd=folder)[0].splitlines()
    assert lines.count("done") == 2
    return [line for line in lines if line != "done"]


def test_numpy_ranks_do_not_import_torch(tmp_path):
    run_ranks(tmp_path, "bucket_values = ddpffi.GradBucket.array\n", NUMPY_PROGRAM)


def test_torch_tensors_become_arrays_where_torch_cannot_be_imported(tmp_path):
    hide_torch = """
        sys.modules["torch"] = None

        def bucket_values(bucket):
            assert np.shares_memory(bucket.buffer(), bucket.gradients()[0])
            return bucket.buffer()

        with ddpffi.ProcessGroup(ddpffi.HashStore(), 0, 1) as alone:
            assert alone.empty(3).dtype == np.float32
        assert not hasattr(dist, "init_device_mesh")
    """
    run_ranks(tmp_path, hide_torch, NUMPY_PROGRAM)


def test_a_numpy_rank_takes_at_most_60_mib(tmp_path):
    program = """
        with ddpffi.ProcessGroup.from_env() as group:
            arrays = {"w": np.ones(9)}, {"w": np.ones(9)}
            with ddpffi.ArrayDataParallel(*arrays, process_group=group) as ddp:
                ddp.mark_ready("w")
                ddp.sync()
                print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """
    assert max(map(int, run_ranks(tmp_path, program))) <= 60 * 1024


@pytest.mark.parametrize("autoload", ["1", "0"])
def test_torch_and_its_libraries_see_a_job_that_formed_before_the_import(tmp_path, autoload):
    program = """
        dist.init_process_group()
        pair = dist.new_group([0, 1])
        pending = dist.all_reduce(early := np.ones(1), async_op=True)
        assert "torch" not in sys.modules
        # Rank 0 finishes its import before rank 1 starts, so the import cannot wait for a peer.
        if RANK == 1:
            dist.recv(np.empty(1), 0)
        import torch.distributed as stock
        import torch
        if RANK == 0:
            dist.send(np.empty(1), 1)

        assert pending.get_future().wait()[0] is early and early[0] == 2
        assert (stock.get_rank(), stock.get_world_size()) == (RANK, 2)
        x = torch.ones(1)
        with torch.profiler.profile() as profile:
            dist.all_reduce(x)
        assert any("all_reduce" in event.name for event in profile.events())
        stock.all_reduce(x)
        stock.all_reduce(x, group=stock.new_group())
        assert x.item() == 8

        def layer(x):
            y = x + dist.get_rank()
            dist.all_reduce(y, group=pair)
            return y

        assert torch.compile(layer, fullgraph=True, backend="eager")(x).item() == 17

        from torch.distributed import checkpoint
        checkpoint.save({f"part{RANK}": x}, checkpoint_id="saved")
        saved = checkpoint.FileSystemReader("saved").read_metadata().state_dict_metadata
        assert sorted(saved) == ["part0", "part1"]

        model = ddpffi.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.tensor([float(RANK)])).backward()
        assert model.module.weight.grad.item() == 0.5
        dist.destroy_process_group()
        assert not stock.is_initialized()
    """
    run_ranks(tmp_path, program, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": autoload})


@pytest.mark.parametrize(
    "first_use", ["import torch", "import ddpffi.torch_backend", "dist.group.WORLD.as_torch()"]
)
def test_one_rank_alone_imports_torch(tmp_path, first_use):
    program = f"""
        dist.init_process_group()
        weight, gradient, x = np.zeros(1), np.full(1, RANK + 1.0), np.ones(1, "f")
        ddp = ddpffi.ArrayDataParallel({{"w": weight}}, {{"w": gradient}})
        if RANK == 0:
            {first_use}
            torch = sys.modules["torch"]
            assert torch.distributed.group.WORLD is dist.group.WORLD.as_torch()
            assert torch.distributed.get_world_size() == 2
            x = torch.ones(1)
        dist.all_reduce(x)
        ddp.mark_ready("w")
        ddp.sync()
        assert (x.item(), gradient.item()) == (2, 1.5)
        ddp.close()
        dist.destroy_process_group()
        assert ("torch" in sys.modules) == (RANK == 0)
    """
    run_ranks(tmp_path, program)


def test_torch_is_imported_at_once_if_its_start_needs_every_rank(tmp_path):
    program = """
        dist.init_process_group()
        assert sys.modules["torch"].distributed.is_initialized()
    """
    run_ranks(tmp_path, program, env={"TORCH_DIST_INIT_BARRIER": "1"})


@pytest.mark.parametrize(
    "steps",
    [
        "init(also_torch=False)",
        "init(); dist.destroy_process_group()",
        "init(); dist.group.WORLD.close()",
    ],
)
def test_torch_gets_no_default_group_that_was_declined_or_has_ended(steps):
    program = f"""if True:
        import functools, ddpffi.distributed as dist
        alone = {{"store": dist.HashStore(), "rank": 0, "world_size": 1}}
        init = functools.partial(dist.init_process_group, **alone)
        {steps}
        import torch
        print(torch.distributed.is_initialized())
    """
    assert run(sys.executable, "-c", program)[0] == "False\n"


def test_another_thread_imports_torch_during_the_rendezvous():
    program = """if True:
        import threading, ddpffi, ddpffi.distributed as dist
        store = dist.HashStore()

        def peer():
            while store.num_keys() == 0:  # Until the main thread is in the rendezvous.
                pass
            import torch
            with ddpffi.ProcessGroup(store, 1, 2) as group:
                group.barrier()

        threading.Thread(target=peer).start()
        dist.init_process_group(store=store, rank=0, world_size=2)
        dist.barrier()
        import torch
        print(torch.distributed.is_initialized())
    """
    assert run(sys.executable, "-c", program)[0] == "True\n"


def test_an_import_of_torch_that_began_before_ours_is_noticed():
    program = """if True:
        import importlib.machinery, sys, threading, time
        begun = threading.Event()

        class Loader(importlib.machinery.SourceFileLoader):
            # Torch has been found by now, but is not yet in sys.modules.
            def create_module(self, spec):
                begun.set()
                while not any(type(each).__name__ == "_TorchFinder" for each in sys.meta_path):
                    time.sleep(0.01)

        class Finder:
            def find_spec(name, path, target=None):
                if name == "torch":
                    spec = importlib.machinery.PathFinder.find_spec(name)
                    spec.loader = Loader(name, spec.origin)
                    return spec

        sys.meta_path.insert(0, Finder)
        threading.Thread(target=__import__, args=["torch"]).start()
        begun.wait()
        import ddpffi.distributed as dist
        import torch
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
        print(torch.distributed.is_initialized())
    """
    assert run(sys.executable, "-c", program)[0] == "True\n"


def test_a_hook_may_be_the_first_to_need_torch(tmp_path):
    program = """
        def double(state, bucket):
            assert "torch" not in sys.modules
            return bucket.buffer().mul_(2)

        weight, gradient = np.zeros(3), np.ones(3)
        with ddpffi.ProcessGroup.from_env() as group:
            arrays = {"w": weight}, {"w": gradient}
            with ddpffi.ArrayDataParallel(*arrays, process_group=group) as ddp:
                ddp.register_comm_hook(None, double)
                ddp.mark_ready("w")
                ddp.sync()
        assert gradient.tolist() == [2, 2, 2]
    """
    run_ranks(tmp_path, program)
