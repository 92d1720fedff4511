"""Random faults against real ranks, for `ddpffi soak`."""
