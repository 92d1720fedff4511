"""Torch's tools and private calls work on "ddpffi" as they do on "gloo"."""

import gc
import json
import pickle
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from launching import RUN, run, wait_until, write_script
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import init_device_mesh

import ddpffi

RECORDER = pytest.mark.skipif(torch.__version__ >= "2.16", reason="torch records by itself")


def test_the_profiler_shows_the_events_that_it_shows_on_gloo(on_stock):
    def profile(rank, side):
        found = {}
        for name in ("gloo", "ddpffi"):
            group, x = dist.new_group(backend=name), torch.ones(2, 3)
            with torch.profiler.profile(record_shapes=True) as profiler:
                dist.all_reduce(x, group=group)
                dist.broadcast(x, 0, group, async_op=True).wait()
                dist.all_gather([torch.empty(5), torch.empty(5)], torch.ones(5), group)
                (dist.recv if rank else dist.send)(x, 1 - rank, group)
                dist.barrier(group)
            found[name] = [
                (event.name.removeprefix(name), event.input_shapes, event.is_async)
                for event in profiler.events()
                if event.name.startswith(f"{name}:")
            ]
        return found

    for found in on_stock(profile):
        assert len(found["gloo"]) == 5
        assert found["ddpffi"] == found["gloo"]


def test_a_profiler_event_lasts_until_the_straggler_has_come(on_stock):
    def profile(rank, side):
        with torch.profiler.profile() as profiler:
            work = None if rank else dist.all_reduce(torch.ones(1), async_op=True)
            side.barrier()
            time.sleep(0.2 * rank)
            (work or dist.all_reduce(torch.ones(1), async_op=True)).get_future().wait()
        (event,) = (event for event in profiler.events() if event.name == "ddpffi:all_reduce")
        return event.time_range.elapsed_us()

    assert on_stock(profile)[0] >= 190_000


@RECORDER
def test_the_flight_recorder_shows_which_call_is_stuck(tmp_path):
    script = write_script(
        tmp_path,
        """
        import pickle, torch, torch.distributed as dist, ddpffi.torch_backend
        dump = lambda: torch._C._distributed_c10d._dump_fr_trace()
        dist.init_process_group("ddpffi")
        dist.all_reduce(torch.ones(2, 3))
        alone = dist.new_group([1])
        if RANK == 1:
            dist.barrier(alone)
            work = dist.broadcast(torch.ones(7), 0, async_op=True)
            while sum(entry["retired"] for entry in pickle.loads(dump())["entries"]) < 2:
                time.sleep(0.01)
            (HERE / "trace").write_bytes(dump())
            announce("dumped")
        else:
            await_files("dumped")
            dist.broadcast(torch.ones(7), 0)
        dist.destroy_process_group()
        """,
    )
    run(*RUN, "--nproc-per-node", 2, script, env={"TORCH_FR_BUFFER_SIZE": "10"})
    trace = pickle.loads((tmp_path / "trace").read_bytes())
    fields = ("profiling_name", "collective_seq_id", "input_sizes", "retired")
    assert [[entry[field] for field in fields] for entry in trace["entries"]] == [
        ["gloo:all_reduce", 1, [[2, 3]], True],
        ["gloo:barrier", 1, [], True],
        ["gloo:broadcast", 2, [[7]], False],
    ]
    groups = [trace["pg_config"][entry["process_group"][0]] for entry in trace["entries"]]
    assert [json.loads(group["ranks"]) for group in groups] == [[0, 1], [1], [0, 1]]
    assert str(script) in [frame["filename"] for frame in trace["entries"][-1]["frames"]]


def test_sequence_numbers_count_collectives(on_stock):
    def count(rank, side):
        before = dist.group.WORLD._get_sequence_number_for_group()
        dist.monitored_barrier()
        dist.all_reduce(torch.ones(1))
        return dist.group.WORLD._get_sequence_number_for_group() - before

    assert on_stock(count) == [2, 2]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("way", ["zero", "monitored", "set"])
def test_a_short_timeout_takes_the_place_of_the_groups(on_stock, way):
    def wait_alone(rank, side):
        if rank == 0:
            options = c10d.BarrierOptions()
            with pytest.raises(ddpffi.TimeoutError) as caught:
                if way == "monitored":
                    dist.monitored_barrier(timeout=timedelta(0))
                elif way == "zero":
                    options.timeout = timedelta(0)
                else:
                    c10d._set_pg_timeout(timedelta(milliseconds=50))
                dist.group.WORLD.barrier(options).wait()
            assert caught.value.ranks == (1,)
        side.barrier()

    on_stock(wait_alone)


def test_a_mesh_takes_the_options(on_stock):
    def make_mesh(rank, side):
        from ddpffi.torch_backend import Options

        override = {0: ("ddpffi", Options(backend="pigeon"))}
        with pytest.raises(ddpffi.InvalidArgumentError, match="pigeon"):
            init_device_mesh("cpu", (2,), backend_override=override)
        mesh = init_device_mesh("cpu", (2,), backend_override={0: ("ddpffi", Options(check=False))})
        total = torch.ones(1)
        dist.all_reduce(total, group=mesh.get_group())
        return total.item()

    assert on_stock(make_mesh) == [2, 2]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_coalesced_gathers_future_has_a_list_for_each_rank(on_stock):
    def gather(rank, side):
        outputs = [[torch.empty(1), torch.empty(2)] for _ in range(2)]
        inputs = [torch.full((size,), float(rank)) for size in (1, 2)]
        future = dist.all_gather_coalesced(outputs, inputs, async_op=True)
        return [[tensor.tolist() for tensor in row] for row in future.wait()]

    assert on_stock(gather) == [[[[0], [0, 0]], [[1], [1, 1]]]] * 2


@pytest.mark.parametrize("async_ops", [False, True])
def test_coalescing_with_a_device_waits_for_all_its_calls(on_stock, async_ops):
    def coalesce(rank, side):
        x, y, received = torch.ones(1), torch.ones(2), torch.zeros(1)
        with c10d._coalescing_manager(device=torch.device("cpu"), async_ops=async_ops) as manager:
            dist.irecv(received, 1 - rank)
            dist.all_reduce(x)
            dist.all_reduce(y)
            dist.isend(torch.tensor([rank + 5.0]), 1 - rank)
        manager.wait()
        return x.tolist(), y.tolist(), received.item()

    assert on_stock(coalesce) == [([2], [2, 2], 6), ([2], [2, 2], 5)]


def test_a_wait_takes_a_work_off_the_list_for_compiled_graphs(on_stock):
    def count(rank, side):
        from torch.distributed import _functional_collectives as functional

        size = torch._C._distributed_c10d._get_work_registry_size
        with functional.allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(torch.ones(1))
            work = dist.all_reduce(torch.ones(1), async_op=True)
            pending = size()
            work.wait()
            return pending, size()

    assert on_stock(count) == [(1, 0)] * 2


@pytest.mark.parametrize("name", ["ddpffi", "gloo"])
def test_stock_forms_groups_through_our_stores(pool, tmp_path, name):
    def form(side):
        import ddpffi.torch_backend

        with ddpffi.FileStore(tmp_path / "store") as store:
            dist.init_process_group(name, store=store, rank=side.rank, world_size=side.size)
            gc.collect()
            total = torch.ones(1)
            dist.all_reduce(total, group=dist.new_group())
            keys = c10d._get_default_store()
            keys.multi_set([f"key{side.rank}"], ["value"])
            wait_until(lambda: keys.check(["key0", "key1"]))
            found = keys.multi_get(["key0", "key1"]), keys.num_keys() == store.num_keys()
            side.barrier()
            dist.destroy_process_group()
        return total.item(), *found

    assert pool.run(form, ranks=2) == [(2, [b"value"] * 2, True)] * 2
