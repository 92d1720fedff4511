"""Helpers for tests of `ElasticJob`."""

import os
import signal

import pytest
import torch
from fault_support import LONG

import ddpffi


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def job_of(me, size, *state, **options):
    """The first `size` of a test's ranks form the job, and the others join it."""
    place = {"rank": me.rank, "world_size": size} if me.rank < size else {}
    options = {"store": me.store, "backend": me.backend, "timeout": LONG, **place, **options}
    return ddpffi.ElasticJob(*state, **options)


def job_alone(*state, **options):
    with ddpffi.HashStore() as store:
        return ddpffi.ElasticJob(*state, store=store, rank=0, world_size=1, **options)


def numbers_of(*tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors]).tolist()


def close_to(numbers):
    return pytest.approx(numbers, rel=1e-9, abs=1e-11)


class Holder:
    """State whose dict is its attributes."""

    def __init__(self, **values):
        vars(self).update(values)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)
