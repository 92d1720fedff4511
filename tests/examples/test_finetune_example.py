"""examples/finetune."""

import contextlib
import math
import os
import random
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from launching import RUN, children, started
from torch.utils.data import DistributedSampler
from waiting import wait_until

SCRIPT = Path(__file__).parents[2] / "examples/finetune/train.py"
MODEL = "distilbert/distilgpt2"
# 25 paragraphs are trained on, so an epoch's last batch has one, and some ranks get fillers.
PARAGRAPHS, BATCH_SIZE, EPOCHS, STEPS = 28, 6, 3, 15
LEARNING_RATE = 1e-4
PATIENCE = 600


@pytest.fixture
def pretrained():
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        return transformers.AutoModelForCausalLM.from_pretrained(MODEL), tokenizer
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}: {error}")


@pytest.fixture
def output(tmp_path):
    """A folder that is removed afterwards, because a checkpoint takes a gigabyte."""
    yield tmp_path / "output"
    shutil.rmtree(tmp_path / "output", ignore_errors=True)


def mean_loss(model, sequences):
    """The mean over all tokens, with no padding."""
    total = sum(
        torch.nn.functional.cross_entropy(model(row[None]).logits[0, :-1], row[1:], reduction="sum")
        for row in sequences
    )
    return total / sum(len(row) - 1 for row in sequences)


def train_alone(model, sequences):
    """Train with plain torch. In evaluation mode, the model has no dropout."""
    model.eval()
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-6)
    sampler, step, warmup = DistributedSampler(sequences, 1, 0), 0, STEPS // 10
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for indices in torch.tensor(list(sampler)).split(BATCH_SIZE):
            factor = min(step / warmup, (STEPS - step) / (STEPS - warmup))
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * factor
            optimizer.zero_grad()
            mean_loss(model, [sequences[index] for index in indices]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            step += 1
    assert step == STEPS


class Node:
    """A running launcher, and what its ranks have printed."""

    def __init__(self, process, log):
        self.process, self.log = process, log

    def steps(self):
        """Return the number of each step that was reported, and its number of ranks."""
        found = re.findall(r"step (\d+) of \d+ on (\d+) ranks", self.log.read_text())
        return [(int(step), int(size)) for step, size in found]

    def await_steps(self, count):
        """Wait until that many more steps have been reported."""
        total = len(self.steps()) + count
        wait_until(
            lambda: len(self.steps()) >= total or self.process.poll() is not None,
            PATIENCE,
            self.log.read_text,
        )
        assert self.process.poll() is None, self.log.read_text()

    def kill_rank(self, rank):
        (pid,) = (
            pid
            for pid in children(self.process.pid)
            if f"RANK={rank}".encode() in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        )
        os.kill(pid, signal.SIGKILL)

    def finish(self, code):
        assert self.process.wait(PATIENCE) == code, self.log.read_text()
        return self.log.read_text()


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_kills_a_preemption_and_a_new_node_leave_the_weights_of_one_process(
    pretrained, output, tmp_path, port
):
    words = ["the", "rank", "job", "saves", "loses", "a", "step", "and", "then", "waits"]
    choose = random.Random(0)
    paragraphs = [
        " ".join(choose.choices(words, k=choose.randint(3, 20))) for _ in range(PARAGRAPHS)
    ]
    (tmp_path / "text.txt").write_text("\n\n".join(paragraphs))
    program = [SCRIPT, "--text", tmp_path / "text.txt", "--output", output, "--no-dropout"]
    program += ["--batch-size", BATCH_SIZE, "--epochs", EPOCHS, "--lr", LEARNING_RATE]
    # With this --min-size the job waits for each new process, however slowly that starts.
    program += ["--eval-every", 4, "--min-size", 2]

    @contextlib.contextmanager
    def node(name, *options):
        command = [*RUN, "--nproc-per-node", 2, "--shutdown-timeout", PATIENCE, *options, *program]
        with (
            open(tmp_path / name, "w") as log,
            started(*command, stdout=log, stderr=subprocess.STDOUT) as process,
        ):
            yield Node(process, tmp_path / name)

    with node("before.log", "--on-failure", "replace", "--max-restarts", 1) as before:
        before.await_steps(2)
        before.kill_rank(0)
        before.await_steps(3)
        before.process.terminate()
        assert "rank 0 was killed by SIGKILL; replacement 1" in before.finish(128 + signal.SIGTERM)
    stopped_at = before.steps()[-1][0]
    assert [path.name for path in output.glob("*/*")] == [f"step-{stopped_at}.safetensors"]

    job = ["--nnodes", "1:2", "--master-port", port, "--on-failure", "continue"]
    with node("first.log", *job, "--node-rank", 0) as first:
        first.await_steps(2)
        first.kill_rank(1)
        with node("second.log", *job, "--node-rank", 1) as second:
            said = first.finish(0)
            second.finish(0)
    assert re.search("rank 1 on .* was killed by SIGKILL; going on", said)
    assert first.steps()[0] == (stopped_at + 1, 2)
    assert first.steps()[-1] in [(STEPS, 2), (STEPS, 3)]

    model, tokenizer = pretrained
    sequences = [torch.tensor(tokenizer(paragraph)["input_ids"]) for paragraph in paragraphs]
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    train_alone(model, [row for index, row in enumerate(sequences) if index % 10])
    expected, found = (
        torch.nn.utils.parameters_to_vector(each.parameters()).detach()
        for each in (model, type(model).from_pretrained(output / "model"))
    )
    moved, difference = expected - start, found - expected
    print(f"moved: greatest {moved.abs().max():.3g}, norm {moved.norm():.3g}")
    print(f"difference: greatest {difference.abs().max():.3g}, norm {difference.norm():.3g}")
    # Adam magnifies the rounding of a gradient that is close to zero, so this limit is looser.
    assert difference.abs().max() < moved.abs().max() / 20
    assert difference.norm() < moved.norm() / 1000

    (perplexity,) = re.findall(rf"after step {STEPS}: held-out perplexity (\S+)", said)
    expected_loss = mean_loss(model, sequences[::10]).item()
    assert float(perplexity) == pytest.approx(math.exp(expected_loss), rel=1e-3)
