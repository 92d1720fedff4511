"""Fine-tunes a language model on a text file, while ranks are lost and added."""

import argparse
import math
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    get_linear_schedule_with_warmup,
)

import ddpffi

# The model's loss leaves out labels with this value.
NO_LABEL = -100

Batch = dict[str, torch.Tensor]


def parse_arguments() -> argparse.Namespace:
    """Return the command line's options."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    manual = Path(__file__).resolve().parent / "../../docs/launching.md"
    add("--text", type=Path, default=manual, help="paragraphs, with blank lines between them")
    add("--model", default="distilbert/distilgpt2", help="a model's name, or its folder")
    add("--output", type=Path, default="finetuned", help="a folder for checkpoints and the model")
    add("--epochs", type=int, default=3, help="passes over the text")
    add("--batch-size", type=int, default=8, help="sequences in a step, on all ranks together")
    add("--max-length", type=int, default=128, help="tokens in a sequence")
    add("--lr", type=float, default=5e-5, help="the greatest learning rate")
    add("--no-dropout", action="store_true", help="make the result independent of random numbers")
    add("--eval-every", type=int, default=10, help="steps between evaluations")
    add("--checkpoint-every", type=int, default=100, help="steps between checkpoints")
    add("--min-size", type=int, default=1, help="with fewer ranks, wait for new ones")
    return parser.parse_args()


def read_sequences(
    path: Path, tokenizer: PreTrainedTokenizerBase, max_length: int
) -> list[torch.Tensor]:
    """Return the tokens of each paragraph. A long paragraph gives several sequences."""
    sequences = []
    for paragraph in path.read_text(encoding="utf-8").split("\n\n"):
        tokens = tokenizer(paragraph.strip(), verbose=False)["input_ids"]
        sequences += torch.tensor(tokens, dtype=torch.int64).split(max_length)
    # A single token leaves nothing to predict.
    return [sequence for sequence in sequences if len(sequence) > 1]


def collate(sequences: list[torch.Tensor]) -> Batch:
    """Pad sequences to one length, and return them as the model's arguments."""
    labels = pad_sequence(sequences, batch_first=True, padding_value=NO_LABEL)
    mask = labels != NO_LABEL
    return {"input_ids": labels * mask, "attention_mask": mask, "labels": labels}


def count_targets(batch: Batch) -> int:
    """Return how many tokens the loss is a mean over. Nothing predicts a sequence's first."""
    return int(batch["attention_mask"][:, 1:].sum())


@torch.no_grad()
def evaluate(model: PreTrainedModel, sequences: list[torch.Tensor], step: int) -> None:
    """Print the perplexity of the sequences."""
    was_training = model.training
    model.eval()
    batches = [collate([sequence]) for sequence in sequences]
    total = sum(model(**batch).loss.item() * count_targets(batch) for batch in batches)
    model.train(was_training)
    perplexity = math.exp(total / sum(map(count_targets, batches)))
    print(f"after step {step}: held-out perplexity {perplexity:.3f}", flush=True)


def main() -> None:
    """Run one rank."""
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    sequences = read_sequences(args.text, tokenizer, args.max_length)
    if len(sequences) < 2:
        raise SystemExit(f"{args.text} is too short to train on")
    held_out = sequences[::10]
    training = [sequence for index, sequence in enumerate(sequences) if index % 10]

    model = AutoModelForCausalLM.from_pretrained(args.model).train(not args.no_dropout)
    steps = args.epochs * math.ceil(len(training) / args.batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, eps=1e-6)
    scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    def finish() -> None:
        evaluate(model, held_out, steps)
        model.save_pretrained(args.output / "model")
        tokenizer.save_pretrained(args.output / "model")
        print(f"saved {args.output / 'model'}", flush=True)

    with ddpffi.ElasticJob(
        model,
        optimizer,
        scheduler,
        min_size=args.min_size,
        checkpoint=args.output / "checkpoints",
        checkpoint_every=args.checkpoint_every,
    ) as job:
        for batch in job.batches(training, args.batch_size, args.epochs, collate_fn=collate):
            with job.attempt():
                # The ranks have different numbers of tokens, and each token must count equally.
                job.weight = count_targets(batch)
                optimizer.zero_grad()
                loss = job.model(**batch).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                if job.rank == 0:
                    progress = f"step {job.step + 1} of {steps} on {job.size} ranks"
                    print(f"{progress}: rank 0's loss is {loss.item():.3f}", flush=True)
            if job.step % args.eval_every == 0 and job.step < steps:
                job.on_one_rank(lambda: evaluate(model, held_out, job.step))
        job.on_one_rank(finish)


if __name__ == "__main__":
    main()
