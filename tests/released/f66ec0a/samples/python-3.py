import torch

import ddpffi.distributed as dist

dist.init_process_group(also_torch=True)
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total, dist.ReduceOp.SUM)
print(total.item(), dist.get_backend())
dist.destroy_process_group()
