"""PyTorch's distributed layer, through a flat C ABI.

__init__.pyi lists the public names. Each is imported on first use, so a program loads torch only if
it uses a name that needs torch. Those are `DistributedDataParallel`, `DistributedSampler`,
`ElasticJob`, `spawn`, `cuda`, `ProcessGroup.as_torch` and `Work.get_future`. A `device_id` that is
not a number imports torch too, and so does `ProcessGroup.empty` with no dtype.
"""

from ddpffi._exports import export_lazily

export_lazily(globals())
