import importlib
from datetime import timedelta

import pytest
import torch.distributed as dist

LONG = timedelta(minutes=5)


@pytest.fixture
def on_stock(pool, tmp_path):
    """Run `fn(rank, side)` inside a stock default group; `side` is a group of our own."""

    def launch(fn, ranks=2, name="ddpffi", timeout=LONG, **options):
        def rank_main(side):
            module = importlib.import_module("ddpffi.torch_backend")
            dist.init_process_group(
                name,
                (tmp_path / "store").as_uri(),
                timeout,
                side.size,
                side.rank,
                pg_options=module.Options(**options),
            )
            # A test may fail the group at once, which must not reach a peer that still forms it.
            side.barrier()
            try:
                return fn(side.rank, side)
            finally:
                if dist.is_initialized():
                    dist.destroy_process_group()

        return pool.run(rank_main, ranks=ranks)

    return launch
