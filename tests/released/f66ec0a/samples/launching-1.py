import torch

import ddpffi.distributed as dist

dist.init_process_group(also_torch=True)
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"rank {dist.get_rank()} on {dist.get_backend()}: {total.item()}")
dist.destroy_process_group()
