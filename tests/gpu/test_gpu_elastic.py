"""An `ElasticJob` whose state is on a GPU."""

import time

import pytest
import torch
from elastic_support import close_to, die, job_of, numbers_of
from fault_support import Job, run
from gpus import take_gpu
from torch import nn

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("preloaded_dynamo")]

ROWS = torch.linspace(-1, 1, 85, dtype=torch.float64).view(17, 5).sin()
BATCH, EPOCHS = 8, 3


class Training:
    def __init__(self, device):
        torch.manual_seed(0)
        self.device = device
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(
            device, torch.float64
        )
        self.optimizer = torch.optim.Adam(self.net.parameters(), 0.05)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.state = self.net, self.optimizer, self.schedule

    def take_step(self, model, rows, after_update=lambda: None):
        rows = rows.to(self.device)
        self.optimizer.zero_grad()
        (model(rows[:, 1:]) - rows[:, :1]).square().mean().backward()
        self.optimizer.step()
        after_update()
        self.schedule.step()


@pytest.mark.parametrize("backend", ["auto", "shm"])
def test_a_job_goes_through_a_loss_and_a_newcomer_and_resumes_on_the_cpu(tmp_path, backend):
    def body(me, device="cuda"):
        device == "cuda" and take_gpu(me.rank)
        training, size = Training(device), min(3, me.size)
        options = {"min_size": size, "checkpoint": tmp_path, "checkpoint_every": 7}
        me.rank == 3 and me.store.wait(["dying"])
        with job_of(me, size, *training.state, bucket_cap_mb=1e-4, **options) as job:

            def after_update():
                if (me.rank, job.step, device) == (0, 4, "cuda"):
                    me.store.set("dying", ""), time.sleep(0.5), die()
                job.group.barrier()

            first = job.step
            for rows in job.batches(ROWS, BATCH, EPOCHS, shuffle=False):
                with job.attempt():
                    training.take_step(job.model, rows, after_update)
        return first, numbers_of(*training.net.parameters())

    with Job(body, 4, backend) as job:
        results = job.hear_from(1, 2, 3)

    def undisturbed(me):
        oracle = Training("cpu")
        for rows in ROWS.split(BATCH) * EPOCHS:
            oracle.take_step(oracle.net, rows)
        return numbers_of(*oracle.net.parameters())

    # In a process of its own, since one that has run backward beside a GPU cannot fork ranks.
    expected = close_to(run(undisturbed, 1)[0])
    assert results == [(0, expected), (0, expected), (4, expected)]
    assert run(lambda me: body(me, "cpu"), 1) == [(7, expected)]
