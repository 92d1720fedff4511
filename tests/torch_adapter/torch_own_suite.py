"""A rank that runs the distributed tests which ship with torch, one after another.

Usage: torch_own_suite.py FOLDER [TEST ...]. It writes each outcome to FOLDER/TEST.RANK. Torch's
runner would start new processes for each test, which takes most of the time.
"""

import faulthandler
import gc
import importlib
import os
import sys
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

FOLDER = Path(sys.argv[1])
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LONGEST_TEST_SECONDS = 200
# The first takes many minutes without a GPU. The second hangs without NCCL, on Gloo too.
LEFT_OUT = {"test_ddp_uneven_inputs", "test_nccl_high_priority_stream"}
os.environ.update(BACKEND="gloo", TEMP_DIR=str(FOLDER))

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing._internal import common_distributed  # noqa: E402

import ddpffi  # noqa: E402

common_distributed.skip_if_no_gpu = lambda test: test
common_distributed.skip_if_lt_x_gpu = lambda *_, **__: lambda test: test
suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")

SKIP_CODES = {skip.exit_code for skip in common_distributed.TEST_SKIPS.values()}


class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    world_size = SIZE


def show_our_profiler_events_as_gloos():
    find = suite.get_profiling_event

    def find_renamed(name, *rest, **options):
        events = find(name.replace("gloo:", "ddpffi:"), *rest, **options)
        for event in events:
            event.name = event.name.replace("ddpffi:", "gloo:")
        return events

    suite.get_profiling_event = find_renamed


class OnTheCpu(torch.overrides.TorchFunctionMode):
    """Most tests that ask for GPUs test nothing about them, so they get the CPU instead."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "cuda":
            return args[0]
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        if name in ("to", "_parse_to"):
            args = [
                "cpu" if isinstance(a, int | str | torch.device) and not isinstance(a, bool) else a
                for a in args
            ]
        if function is torch.device:
            args, kwargs = ["cpu"], {}
        return function(*args, **kwargs)


def pretend_to_have_gpus():
    ddp = torch.nn.parallel.DistributedDataParallel
    construct = ddp.__init__

    def construct_without_devices(self, module, device_ids=None, output_device=None, *rest, **more):
        construct(self, module, None, None, *rest, **more)

    ddp.__init__ = construct_without_devices
    torch.cuda.set_device = lambda device: None
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.current_device = lambda: RANK
    suite.init_multigpu_helper = lambda size, backend: {rank: [rank] for rank in range(size)}


def run(name):
    folder = FOLDER / f"{name}-files"
    for part in ("barrier", "test_dir", "init_dir"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    os.environ["TEMP_DIR"] = str(folder)
    suite.INIT_METHOD = (folder / "init_dir/store").as_uri()
    suite.Barrier.barrier_id = 0
    test = Tests(name)
    test.rank, test.file_name = RANK, str(folder / "store")
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, 60))
    dist.init_process_group("gloo", test.init_method, timeout, SIZE, RANK)
    try:
        torch.manual_seed(0)
        with OnTheCpu():
            getattr(Tests, name)(test)
        return "passed"
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as request:
        return "skipped" if request.code in SKIP_CODES else traceback.format_exc()
    except Exception:
        return traceback.format_exc()


def main():
    if os.environ.get("DDPFFI_REPLACE_GLOO"):
        show_our_profiler_events_as_gloos()
    pretend_to_have_gpus()
    names = sys.argv[2:] or sorted(
        name for name in dir(Tests) if name.startswith("test_") and name not in LEFT_OUT
    )
    store = ddpffi.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))

    def barrier(step):
        store.set(f"{step}/{RANK}", "")
        store.wait([f"{step}/{rank}" for rank in range(SIZE)])

    # After a crash, a restart goes on with the next test.
    names = [name for name in names if not (FOLDER / f"{name}.0").exists()]
    environment = dict(os.environ)
    for name in names:
        barrier(f"{name}/start")
        outcome = FOLDER / f"{name}.{RANK}"
        outcome.write_text("crashed or hung")
        faulthandler.dump_traceback_later(LONGEST_TEST_SECONDS, exit=True)
        result = run(name)
        outcome.write_text(result)
        if result in ("passed", "skipped"):
            barrier(f"{name}/end")
        else:  # Leaving the group ends the peers' waits.
            store.set(f"{name}/end/{RANK}", "")
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.set_debug_level(dist.DebugLevel.OFF)
        os.environ.clear()
        os.environ.update(environment)
        gc.collect(0)
    store.close()


if __name__ == "__main__":
    main()
