"""Starting, watching and stopping ranks: what `ddpffi run` and `ddpffi.spawn` are made of."""
