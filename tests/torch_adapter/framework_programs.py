"""Ordinary training programs, which know nothing of ddpffi. Usage: framework_programs.py NAME."""

import sys

import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader


class NextToken(torch.nn.Module):
    """Takes and returns what a model of transformers does, without needing that package."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(64, 32), torch.nn.Linear(32, 64)

    def forward(self, input_ids, labels):
        logits = self.head(self.embedding(input_ids[:, :-1]).tanh())
        return {"loss": torch.nn.functional.cross_entropy(logits.mT, labels[:, 1:])}


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2))


def trainer(model, texts):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "output",
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        report_to=[],
    )
    job = Trainer(model, arguments, train_dataset=texts, eval_dataset=texts)
    job.train()
    job.evaluate()


def accelerate(model, texts):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(texts, 2))
    for batch in batches:
        optimizer.zero_grad()
        loss = model(**batch)["loss"]
        accelerator.backward(loss)
        optimizer.step()
        assert len(accelerator.gather(loss.detach())) == 2


def lightning(model, texts):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    job = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False
    )
    job.fit(Module(), DataLoader(texts, 2))


if __name__ == "__main__":
    torch.manual_seed(0)
    network = NextToken() if sys.argv[1] == "accelerate" else gpt2()
    initial = parameters_to_vector(network.parameters()).detach()
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (32, 16))]
    globals()[sys.argv[1]](network, rows)
    outcome = {
        "initial": initial,
        "weights": parameters_to_vector(network.parameters()).detach(),
        "backend": dist.group.WORLD._get_backend(torch.device("cpu")).name(),
    }
    torch.save(outcome, f"{dist.get_rank()}.pt")
    dist.barrier()
