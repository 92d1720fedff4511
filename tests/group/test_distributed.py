"""ddpffi.distributed, with stock torch.distributed as the oracle and as a peer."""

import inspect

import pytest
import torch
import torch.distributed as stock
from launching import reserved_port

import ddpffi
import ddpffi.distributed as ours

FUNCTIONS = [
    name
    for name, value in vars(ours).items()
    if inspect.isfunction(value) and inspect.isfunction(getattr(stock, name, None))
]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arguments_have_torchs_names_and_order(name):
    def positional(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY and p.name[0] != "_"]

    theirs = positional(stock)
    # Other releases of torch have fewer arguments, or more.
    common = None if torch.__version__.startswith("2.13.") else 2
    assert positional(ours)[:common] == theirs[:common]


def values(dist, *shape, dtype=torch.float32):
    count = torch.Size(shape).numel()
    return ((torch.arange(count) * 3 + dist.get_rank() * 5) % 7 + 1).reshape(shape).to(dtype)


def reductions(dist, group, root, size):
    kinds = {
        "SUM AVG PRODUCT MIN MAX": [torch.float16, torch.bfloat16, torch.float32, torch.float64],
        "SUM PRODUCT MIN MAX BAND BOR BXOR": [torch.int8, torch.uint8, torch.int32, torch.int64],
        "SUM AVG": [torch.complex64, torch.complex128],
    }
    for names, dtypes in kinds.items():
        for name, dtype in ((name, dtype) for name in names.split() for dtype in dtypes):
            op, tensor = getattr(dist.ReduceOp, name), values(dist, 2, 3, dtype=dtype)
            dist.all_reduce(tensor, op, group)
            yield f"all_reduce {name} {dtype}", tensor
    for name in ("SUM", "AVG", "MAX"):
        op, tensor, part = getattr(dist.ReduceOp, name), values(dist, 3000), torch.zeros(2)
        dist.reduce(tensor, root, op, group)
        # Stock leaves partial results on the other ranks.
        yield f"reduce {name}", tensor if dist.get_rank() == root else None
        dist.reduce_scatter(part, list(values(dist, size, 2)), op, group)
        yield f"reduce_scatter {name}", part.clone()
        dist.reduce_scatter_tensor(part, values(dist, size * 2), op, group, True).wait()
        yield f"reduce_scatter_tensor {name}", part
        tensors = [values(dist, 2), values(dist, 3, 2)]
        dist.all_reduce_coalesced(tensors, op, group)
        yield f"all_reduce_coalesced {name}", tensors


def moves(dist, group, root, size):
    is_root, own = dist.get_rank() == root, dist.get_rank(group)
    for dtype in (torch.float32, torch.int8):
        tensor, rows = values(dist, 3, dtype=dtype), torch.zeros(size, 3, dtype=dtype)
        dist.all_gather(list(rows), tensor, group)
        yield f"all_gather {dtype}", rows.clone()
        dist.all_gather_into_tensor(rows.view(-1), tensor + 1, group)
        yield f"all_gather_into_tensor {dtype}", rows.clone()
        dist.gather(tensor + 2, list(rows) if is_root else None, root, group)
        yield f"gather {dtype}", rows.clone()
        dist.all_to_all_single(rows, values(dist, size, 3, dtype=dtype), group=group)
        yield f"all_to_all_single {dtype}", rows.clone()
        # The stock Gloo backend of older releases lacks it.
        if torch.__version__ >= "2.12":
            dist.all_to_all(list(rows), list(values(dist, size, 3, dtype=dtype) + 1), group)
            yield f"all_to_all {dtype}", rows.clone()
        dist.broadcast(tensor, group=group, group_src=size - 1)
        yield f"broadcast {dtype}", tensor.clone()
        dist.scatter(tensor, list(rows) if is_root else None, root, group)
        yield f"scatter {dtype}", tensor
    splits = [(own + rank) % 3 for rank in range(size)]
    received = torch.zeros(sum(splits), 2)
    dist.all_to_all_single(received, values(dist, sum(splits), 2), splits, splits, group)
    yield "uneven all_to_all_single", received
    dist.barrier(group)


def messages(dist, group, root, size):
    own, received = dist.get_rank(group), torch.zeros(4)
    after, before = (dist.get_global_rank(group, (own + step) % size) for step in (1, -1))
    work = dist.isend(values(dist, 4), after, group, 5)
    yield "recv", (dist.recv(received, None, group, 5), received.clone())
    work.wait()
    operations = [
        dist.P2POp(dist.isend, values(dist, 4) + 1, after, group),
        dist.P2POp(dist.irecv, received, before, group),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    yield "batch_isend_irecv", received


def objects(dist, group, root, size):
    rank = dist.get_rank()
    shared, everyone, gathered, scattered = [rank, [rank]], [0] * size, [0] * size, [0]
    dist.broadcast_object_list(shared, root, group)
    dist.all_gather_object(everyone, [rank] * rank, group)
    dist.gather_object(rank, gathered if rank == root else None, root, group)
    dist.scatter_object_list(scattered, everyone if rank == root else None, root, group)
    yield "objects", (shared, everyone, gathered, scattered)
    if dist.get_rank(group) == 0:
        dist.send_object_list([rank, [9]], group=group, group_dst=1)
    elif dist.get_rank(group) == 1:
        sender = dist.recv_object_list(received := [0, 0], group=group, group_src=0)
        yield "recv_object_list", (sender, received)


def numbering(dist):
    def describe(group):
        if group is None or group == dist.GroupMember.NON_GROUP_MEMBER:
            return group and (dist.get_rank(group), dist.get_world_size(group))
        ranks = dist.get_process_group_ranks(group)
        return dist.get_rank(group), ranks, [dist.get_group_rank(group, rank) for rank in ranks]

    for name, (own, groups) in {
        "new_subgroups": dist.new_subgroups(2),
        "new_subgroups_by_enumeration": dist.new_subgroups_by_enumeration([[3, 0], [1]]),
    }.items():
        yield name, [describe(group) for group in (own, *groups)]
    if "sort_ranks" in inspect.signature(stock.new_group).parameters:
        yield "unsorted", describe(dist.new_group([2, 0], sort_ranks=False))


def run_program(outer, modules, backend, parts, subgroups=False, **options):
    """Run one program on each rank's module, and return what it saw, by name."""
    dist = [ours, stock][modules[outer.rank] == "s"]
    options = options if dist is ours else {}
    with reserved_port() as port:
        outer.broadcast_object_list(url := [f"tcp://127.0.0.1:{port}"])
        dist.init_process_group(backend, *url, rank=outer.rank, world_size=outer.size, **options)
    try:
        groups = {"world": dist.group.WORLD}
        seen = dict(numbering(dist)) if subgroups else {}
        if subgroups:
            groups["some"] = dist.new_group([3, 1, 2])
        for place, group in groups.items():
            if dist.get_rank(group) >= 0:
                for part in parts:
                    found = part(dist, group, 2, dist.get_world_size(group))
                    seen.update((f"{name} in {place}", value) for name, value in found)
            else:
                seen["outside"] = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        outer.barrier()
        return seen
    finally:
        dist.destroy_process_group()


def assert_alike(found, expected, place="the results"):
    if isinstance(expected, torch.Tensor):
        # Stock rounds half types after each term.
        tolerance = 0.02 if expected.dtype in (torch.float16, torch.bfloat16) else 0
        assert torch.allclose(found, expected, rtol=tolerance, atol=0), place
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name in expected:
            assert_alike(found[name], expected[name], name)
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair, place)
    else:
        assert found == expected, place


PARTS = [reductions, moves, messages, objects]


@pytest.fixture(scope="module")
def stock_results(pool):
    yield pool.run(run_program, "ssss", "gloo", PARTS, True)
    # Stock torch.distributed leaves threads and hooks behind.
    pool.restart()


def test_a_program_sees_what_it_would_with_stock(pool, stock_results, backend):
    assert_alike(pool.run(run_program, "oooo", backend, PARTS, True), stock_results)


@pytest.mark.parametrize("modules", ["osss", "ssoo"])
def test_ranks_join_a_stock_job(pool, stock_results, modules):
    def join(outer):
        return run_program(outer, modules, "gloo", PARTS, join_stock=True)

    expected = [{k: v for k, v in seen.items() if k.endswith("world")} for seen in stock_results]
    assert_alike(pool.run(join), expected)


def test_what_stock_ranks_cannot_do_is_refused(pool, stock_results):
    def refused(dist, group, root, size):
        calls = [
            lambda: group.all_reduce(torch.ones(2, dtype=torch.int16)),
            lambda: group.all_reduce([torch.ones(2), torch.ones(2)]),
            lambda: group.all_reduce(torch.eye(2).to_sparse()),
            lambda: group.all_gather([torch.ones(1), torch.ones(2)], torch.ones(2)),
            lambda: group.broadcast_coalesced([torch.ones(2)]),
            lambda: group.split(0),
        ]
        for call in calls if dist is ours else ():
            with pytest.raises(ddpffi.UnsupportedError, match="stock"):
                call()
        dist.all_reduce(total := torch.tensor(1))
        yield "total", total.item()

    def join(outer):
        return run_program(outer, "so", "gloo", [refused], join_stock=True)

    assert pool.run(join, ranks=2) == [{"total in world": 2}] * 2


def test_split_group_orders_ranks_as_the_parent_does(pool):
    def split(dist, *_):
        own = dist.split_group(split_ranks=[[2, 0], [1]])
        with pytest.raises(ValueError, match="distinct ranks"):
            dist.split_group(split_ranks=[[0, 1], [1]])
        yield "ranks", own and dist.get_process_group_ranks(own)

    found = [seen["ranks in world"] for seen in pool.run(run_program, "oooo", "shm", [split])]
    assert found == [[0, 2], [1], [0, 2], None]
