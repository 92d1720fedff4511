"""Tools for testing distributed code on real ranks. They need the `testing` extra."""

from ddpffi.testing import strategies as strategies
from ddpffi.testing._deadlock import DeadlockError as DeadlockError
from ddpffi.testing._faults import Fault as Fault
from ddpffi.testing._oracle import assert_reduced as assert_reduced
from ddpffi.testing._oracle import assert_same as assert_same
from ddpffi.testing._oracle import expected_reduction as expected_reduction
from ddpffi.testing._oracle import is_reducible as is_reducible
from ddpffi.testing._pool import RankPool as RankPool
from ddpffi.testing._threads import run_in_threads as run_in_threads
from ddpffi.testing._values import DTYPES as DTYPES
from ddpffi.testing._values import Guarded as Guarded
from ddpffi.testing._values import Layout as Layout
from ddpffi.testing._values import random_tensor as random_tensor
