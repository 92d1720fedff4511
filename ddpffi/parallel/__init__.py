"""Data-parallel training: a model whose gradients are averaged across the ranks."""

from ddpffi._exports import export_lazily

export_lazily(globals())
