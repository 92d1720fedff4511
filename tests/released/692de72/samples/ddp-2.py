import torch
import ddpffi


def average(group, bucket):
    work = group.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda done: done.value()[0] / group.size)


with ddpffi.ProcessGroup.from_env() as group:
    with ddpffi.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group) as model:
        model.register_comm_hook(group, average)
        model(torch.ones(1)).backward()
