"""A real model, against stock DDP."""

import copy

import pytest
import torch

import ddpffi


def losses(wrapped, rank):
    optimizer = torch.optim.AdamW(wrapped.parameters(), 1e-3)
    # The same dropout in both runs, and other text on each rank.
    torch.manual_seed(rank)
    tokens, found = torch.randint(wrapped.module.config.vocab_size, (2, 32)), []
    for _ in range(4):
        optimizer.zero_grad()
        loss = wrapped(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_distilgpt2_has_the_losses_that_it_has_under_stock_ddp(pool, backend, tmp_path):
    def rank(group):
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
        torch.distributed.init_process_group(
            "gloo", f"file://{tmp_path}/store", rank=group.rank, world_size=2
        )
        try:
            stock = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
            expected = losses(stock, group.rank)
        finally:
            torch.distributed.destroy_process_group()
        ours = ddpffi.DistributedDataParallel(model, process_group=group)
        return losses(ours, group.rank), expected

    for found, expected in pool.run(rank, ranks=2, backend=backend, timeout=850):
        assert found == pytest.approx(expected, rel=1e-5)
        assert found[-1] < found[0]
