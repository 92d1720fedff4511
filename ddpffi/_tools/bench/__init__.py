"""The parts of `ddpffi bench`."""
