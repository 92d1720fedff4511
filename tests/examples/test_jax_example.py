"""examples/jax against one process, and JAX's arrays in the calls that return their results."""

import importlib.util
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from launching import RUN, run, write_script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX"),
]
EXAMPLE = Path(__file__).parents[2] / "examples/jax"


@pytest.fixture
def without_torch(tmp_path):
    # Hiding torch would make a checkout build the library a second time.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def refuse(event, details):\n"
        "    if event == 'import' and details[0].partition('.')[0] == 'torch':\n"
        "        sys.exit('torch was imported')\n"
        "sys.addaudithook(refuse)\n"
    )
    paths = [tmp_path, EXAMPLE, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), "JAX_PLATFORMS": "cpu"}


def test_two_ranks_train_as_one_process_does(tmp_path, without_torch):
    alone = """
        import jax, numpy as np, train
        parameters, gradient_of = train.initial_parameters(), jax.jit(jax.grad(train.loss_of))
        for step in range(train.STEPS):
            gradients = gradient_of(parameters, *train.batch_of(step))
            parameters = {k: p - train.LEARNING_RATE * gradients[k] for k, p in parameters.items()}
        np.savez(HERE / "alone.npz", **parameters)
    """
    run(sys.executable, write_script(tmp_path, alone), env=without_torch)
    output, _ = run(*RUN, "--nproc-per-node", 2, EXAMPLE / "train.py", tmp_path, env=without_torch)
    assert float(output.split()[-1]) < 0.05
    expected, *ranks = (np.load(tmp_path / f"{name}.npz") for name in ("alone", "rank-0", "rank-1"))
    for name, values in expected.items():
        assert ranks[0][name].tobytes() == ranks[1][name].tobytes()
        np.testing.assert_allclose(ranks[0][name], values, rtol=0, atol=1e-5)


def test_results_are_jax_arrays_in_jaxs_containers(tmp_path, without_torch):
    script = """
        import dataclasses, ddpffi, jax, jax.numpy as jnp

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class Layer:
            weight: object
            rest: object

        with ddpffi.ProcessGroup.from_env() as group:
            mine = Layer(jnp.full(2, RANK + 1, jnp.bfloat16), {"count": jnp.int32(RANK + 5)})
            total = group.all_reduce_tree([mine])[0]
            parts = group.all_gather_ragged(jnp.arange(RANK + 1, dtype=jnp.bfloat16))
            for each in (total.weight, total.rest["count"], mine.weight - RANK, *parts):
                assert isinstance(each, jax.Array)
                if RANK == 1:
                    print(each.dtype, each.tolist())
    """
    output, _ = run(*RUN, "--nproc-per-node", 2, write_script(tmp_path, script), env=without_torch)
    assert output.splitlines() == [
        "bfloat16 [3.0, 3.0]",
        "int32 11",
        "bfloat16 [1.0, 1.0]",
        "bfloat16 [0.0]",
        "bfloat16 [0.0, 1.0]",
    ]
