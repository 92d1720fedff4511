"""PyTorch's distributed layer, through a flat C ABI.

__init__.pyi lists the public names. Each is imported on first use, so a program loads torch only if
it uses a name that needs torch.
"""

from ddpffi._exports import export_lazily

export_lazily(globals())
