"""Tools for testing distributed code on real ranks. They need the extra `ddpffi[testing]`."""

from ddpffi.testing._pool import RankPool as RankPool
from ddpffi.testing._threads import run_in_threads as run_in_threads
