import functools
import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

from ddpffi._launch.environment import usable_cores

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
# For a hunt with new examples: HYPOTHESIS_PROFILE=random.
settings.register_profile("random", settings.get_profile("seeded"), derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))


def pytest_configure(config):
    """Keeps the tests away from the user's own key, and from the name of a job that they run in."""
    folder = tempfile.TemporaryDirectory(prefix="ddpffi-config-")
    config.add_cleanup(folder.cleanup)
    os.environ["XDG_CONFIG_HOME"] = folder.name
    for name in list(os.environ):
        if name.startswith(("DDPFFI_KEY", "TORCH_TCPSTORE_TLS_", "TORCHELASTIC_RUN_ID")):
            del os.environ[name]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    # xdist's own count ignores a container's quota. One more fills in while tests wait.
    return usable_cores() + 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        from gpus import has_a_gpu

        if not has_a_gpu():
            pytest.skip("needs a CUDA build and a GPU")


@pytest.fixture(scope="session")
def preloaded_dynamo():
    """For tests that fork ranks: optimizers import this, which would take each rank seconds."""
    import torch._dynamo  # noqa: F401


@pytest.fixture(scope="session")
def pool():
    """Four process ranks: `pool.run(fn, *args, ranks=2, backend=backend)`."""
    from ddpffi.testing import RankPool

    preload = ["hypothesis.stateful", "numpy", "pytest", "torch._dynamo"]
    with RankPool(4, preload=preload, default_groups=False) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def on_hosts(rank_pool):
    """Process ranks, given each one's host: `on_hosts(fn, *args, topology=(0, 0, 1))`."""

    def run(fn, *args, topology, **options):
        return rank_pool.run(fn, *args, ranks=len(topology), hosts=topology, **options)

    return run


@pytest.fixture(scope="session")
def on_gpus():
    """Three process ranks that have taken a GPU: `on_gpus(fn, *args, ranks=2, backend="auto")`."""
    from gpus import with_a_gpu

    from ddpffi.testing import RankPool

    with RankPool(3, preload=["numpy", "pytest"], default_groups=False) as ranks:
        yield functools.partial(ranks.run, with_a_gpu)


@pytest.fixture(scope="session")
def threads():
    """Ranks as threads: `threads(fn, *args, ranks=2, backend=backend)`."""
    from ddpffi.testing import run_in_threads

    return run_in_threads


@pytest.fixture
def port():
    """A loopback port on which nobody listens yet, and which no other program will be given."""
    from launching import reserved_port

    with reserved_port() as number:
        yield number


@pytest.fixture(params=["shm", "gloo"])
def backend(request):
    return request.param
