"""Starting, supervising and stopping ranks, for `ddpffi run` and `ddpffi.spawn`."""
