import torch

import ddpffi

with ddpffi.ProcessGroup.from_env() as pg:
    x = torch.full((2, 2), pg.rank + 1.0)
    pg.all_reduce(x, ddpffi.ReduceOp.AVG)

    rows = torch.empty(pg.size, 2, 2)
    work = pg.all_gather_into_tensor(rows, x, async_op=True)
    work.wait()
    print(pg.rank, pg.backend, rows.mean().item())
