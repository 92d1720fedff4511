"""examples/survivors."""

import runpy
import subprocess
import sys
from pathlib import Path

import torch

SCRIPT = Path(__file__).parents[2] / "examples/survivors/train.py"
STEPS = 30


def test_training_ends_as_if_no_worker_had_been_killed(backend, tmp_path):
    kills = ["--kill", "0", "10", "--kill", "2", "20"]
    options = ["--workers", "4", "--steps", str(STEPS), "--backend", backend]
    command = [sys.executable, SCRIPT, *options, *kills, "--save", tmp_path / "model.pt"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "step 10: training on workers [1, 2, 3]" in output
    assert "step 20: training on workers [1, 3]" in output

    example = runpy.run_path(str(SCRIPT))
    model, optimizer = example["new_model"]()
    for step in range(STEPS):
        inputs, targets = example["batch"](step)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), model.state_dict())
