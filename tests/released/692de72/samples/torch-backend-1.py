import torch
import torch.distributed as dist

import ddpffi.torch_backend  # From torch 2.14 on, torch finds the backend without this line.

dist.init_process_group("ddpffi")  # Was "gloo".
x = torch.ones(4)
dist.all_reduce(x)
assert x.tolist() == [dist.get_world_size()] * 4
dist.destroy_process_group()
