"""The commands of `ddpffi`. The library itself imports nothing from here."""
