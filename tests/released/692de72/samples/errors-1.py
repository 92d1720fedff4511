import torch

import ddpffi

with ddpffi.ProcessGroup.from_env() as group:
    try:
        group.all_reduce(torch.ones(100 * (group.rank + 1), 8))
    except ddpffi.MismatchError as error:
        print(error)  # Says what each rank called.
    group.all_reduce(torch.ones(100, 8))  # The group still works.
