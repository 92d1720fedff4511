import ddpffi

data = range(10)
three = [ddpffi.DistributedSampler(data, 3, rank) for rank in range(3)]
taken = [index for sampler in three for index in list(sampler)[:2]]

start = len(taken)
for rank, sampler in enumerate(three[:2]):
    sampler.resume(start, num_replicas=2, rank=rank)
    taken += sampler
assert sorted(taken) == list(data)
