import torch

import ddpffi

net = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
with ddpffi.ElasticJob(net, optimizer) as job:
    while job.step < 100:
        with job.attempt():
            batch = torch.randn(24, 4, generator=torch.Generator().manual_seed(job.step))
            share = batch[job.rank :: job.size]
            optimizer.zero_grad()
            (job.model(share).square().sum() * job.size / len(batch)).backward()
            optimizer.step()
