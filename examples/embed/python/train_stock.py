"""One rank of stock torch.distributed, which knows nothing of ddpffi."""

from array import array

import softmax
import torch
import torch.distributed as dist


def broadcast(values: "array[float]") -> None:
    """Replace the values with rank 0's."""
    dist.broadcast(torch.frombuffer(values, dtype=torch.float32), src=0)


def average(values: "array[float]") -> None:
    """Replace the values with their mean over all ranks."""
    tensor = torch.frombuffer(values, dtype=torch.float32)
    dist.all_reduce(tensor)
    tensor /= dist.get_world_size()


digits, output_folder, _ = softmax.read_arguments()
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
weights = softmax.train(digits, rank, size, broadcast, average)
dist.destroy_process_group()
who = f"stock rank {rank} of {size} on gloo"
softmax.report(who, digits, weights, output_folder / f"rank-{rank}.f32")
