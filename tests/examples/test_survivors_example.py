"""examples/survivors."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
from launching import RUN, run

FOLDER = Path(__file__).parents[2] / "examples/survivors"
STEPS = 30


@pytest.mark.parametrize(
    ("launch", "options", "lines"),
    [
        (
            "--nproc-per-node 3 --on-failure continue",
            "--kill 0 10 --kill 2 20 --backend gloo",
            ["step 10: training on 2 ranks", "step 20: training on 1 ranks"],
        ),
        pytest.param(
            "--nproc-per-node 2 --on-failure replace --max-restarts 1",
            "--kill 0 10 --min-size 2",
            ["rank 0 was killed by SIGKILL; replacement 1 of 1"],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["continue", "replace"],
)
def test_training_ends_as_if_no_rank_had_been_killed(tmp_path, launch, options, lines):
    program = [FOLDER / "train.py", "--steps", STEPS, "--save", tmp_path / "model.pt"]
    said = "".join(run(*RUN, *launch.split(), *program, *options.split()))
    assert [line for line in lines if line not in said] == []

    example = runpy.run_path(str(FOLDER / "train.py"))
    model, optimizer = example["new_model"]()
    for step in range(STEPS):
        inputs, targets = example["batch"](step)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), model.state_dict())


def test_the_c_program_finds_one_process_s_line(tmp_path):
    flags = shlex.split(run(sys.executable, "-m", "ddpffi", "config", "--cflags", "--libs")[0])
    run("cc", "-std=c99", "-Wall", "-Werror", FOLDER / "train.c", "-o", tmp_path / "train", *flags)
    launch = ["--nproc-per-node", 3, "--on-failure", "replace", "--max-restarts", 1, "--no-python"]
    output, error = run(*RUN, *launch, tmp_path / "train", 100, 900)
    assert error.count("was killed by SIGKILL") == 2

    slope = offset = 0.0
    for step in range(2000):
        xs = [(step + 5 * row) % 17 / 17 for row in range(12)]
        misses = [slope * x + offset - (3 * x + 1) for x in xs]
        slope -= 0.01 * sum(miss * x for miss, x in zip(misses, xs, strict=True)) / 12
        offset -= 0.01 * sum(misses) / 12
    found = re.search(r"y = (\S+) x \+ (\S+)", output).groups()
    assert list(map(float, found)) == pytest.approx([slope, offset], abs=1e-8)
