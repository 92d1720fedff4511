import torch

import ddpffi


def work(rank, scale):
    with ddpffi.ProcessGroup.from_env() as group:
        total = torch.tensor([rank * scale])
        group.all_reduce(total)
        return total


if __name__ == "__main__":
    print(ddpffi.spawn(work, args=(10,), nprocs=2))
