"""The `rank_pool` fixture. Pytest loads this in every session, so it imports little until used."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ddpffi.testing import RankPool


def pytest_addoption(parser: pytest.Parser) -> None:
    """Declare the pool's settings."""
    parser.addini("ddpffi_pool_size", "the number of ranks in rank_pool", default="4")
    parser.addini("ddpffi_pool_timeout", "the limit of a run of rank_pool in seconds", default="60")
    parser.addini("ddpffi_pool_preload", "modules that rank_pool's ranks start with", type="args")


def _setting(config: pytest.Config, name: str, kind: type[int] | type[float]) -> float:
    text = config.getini(name)
    try:
        return kind(text)
    except ValueError:
        raise pytest.UsageError(f"{name} must be a number, but is {text!r}") from None


@pytest.fixture(scope="session")
def rank_pool(pytestconfig: pytest.Config) -> Iterator["RankPool"]:
    """Give the session's `ddpffi.testing.RankPool`."""
    from ddpffi.testing import RankPool

    with RankPool(
        int(_setting(pytestconfig, "ddpffi_pool_size", int)),
        timeout=_setting(pytestconfig, "ddpffi_pool_timeout", float),
        preload=pytestconfig.getini("ddpffi_pool_preload"),
    ) as pool:
        yield pool
