import torch
import ddpffi

ddpffi.distributed.init_process_group(also_torch=True)
data = torch.utils.data.TensorDataset(torch.randn(64, 8), torch.randn(64, 1))
loader = torch.utils.data.DataLoader(data, 8, sampler=ddpffi.DistributedSampler(data))

with ddpffi.DistributedDataParallel(torch.nn.Linear(8, 1)) as model:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
ddpffi.distributed.destroy_process_group()
