"""One rank through the ddpffi package."""

import softmax

import ddpffi

digits, output_folder, backend = softmax.read_arguments()
with ddpffi.ProcessGroup.from_env(backend=backend) as group:
    weights = softmax.train(
        digits,
        group.rank,
        group.size,
        lambda values: group.broadcast(values, src=0),
        lambda values: group.all_reduce(values, ddpffi.ReduceOp.AVG),
    )
    who = f"Python rank {group.rank} of {group.size} on {group.backend}"
    softmax.report(who, digits, weights, output_folder / f"rank-{group.rank}.f32")
