"""Time the steps of a Hugging Face Trainer on a small GPT-2. The program knows nothing of ddpffi.

Run it under `ddpffi run --nproc-per-node 2`, with and without `--replace-gloo`.
"""

import itertools
import statistics
import tempfile
import time
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

STEPS, WARMUP, TOKENS = 23, 3, 64


class Clock(TrainerCallback):
    """Notes when each step ends."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """Read the clock."""
        self.times.append(time.perf_counter())


def main() -> None:
    """Train on random tokens, and print the median step."""
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=8192, n_embd=384, n_layer=6, n_head=6)  # 14 million weights.
    texts = [{"input_ids": row, "labels": row} for row in torch.randint(1000, (256, TOKENS))]
    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            ddp_backend="gloo",
            max_steps=STEPS,
            per_device_train_batch_size=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        Trainer(GPT2LMHeadModel(config), arguments, train_dataset=texts, callbacks=[clock]).train()
    steps = [end - start for start, end in itertools.pairwise(clock.times[WARMUP - 1 :])]
    if torch.distributed.get_rank() == 0:
        print(f"median step: {1000 * statistics.median(steps):.0f} ms")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
