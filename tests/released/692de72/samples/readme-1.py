import torch
import ddpffi

with ddpffi.ProcessGroup.from_env() as group:
    x = torch.tensor([group.rank + 1.0])
    group.all_reduce(x)
    print(f"rank {group.rank} of {group.size} has {x.item():g}")

    model = ddpffi.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    model(x).sum().backward()  # The gradients are now averaged.
