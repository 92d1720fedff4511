import functools

import pytest
from gpus import making_gpu_tensors


@pytest.fixture(
    params=[
        pytest.param(("cpu", "shm"), id="shm"),
        pytest.param(("cpu", "gloo"), id="gloo"),
        pytest.param(("cuda", "shm"), id="gpu-shm", marks=pytest.mark.gpu),
        pytest.param(("cuda", "auto"), id="nccl", marks=pytest.mark.gpu),
    ]
)
def on_any_device(request):
    """Ranks with each backend and default device: `on_any_device(fn, *args, ranks=2)`."""
    device, backend = request.param
    if device == "cpu":
        return functools.partial(request.getfixturevalue("pool").run, backend=backend)
    on_gpus = request.getfixturevalue("on_gpus")
    return functools.partial(on_gpus, making_gpu_tensors, backend=backend)
