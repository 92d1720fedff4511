"""`ElasticJob(checkpoint=...)`."""

import errno
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from elastic_support import Holder, close_to, job_alone, job_of, numbers_of
from fault_support import Job, error_of, run
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import ddpffi

pytestmark = pytest.mark.usefixtures("preloaded_dynamo")

ROWS = torch.linspace(-1, 1, 60, dtype=torch.float64).view(12, 5).sin()
VERSION_1 = Path(__file__).parents[1] / "released/checkpoints/version-1"


class Training:
    def __init__(self, width=4):
        self.net = nn.Linear(width, 1, dtype=torch.float64)
        nn.init.zeros_(self.net.weight), nn.init.zeros_(self.net.bias)
        self.optimizer = torch.optim.AdamW(self.net.parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 7])
        self.state = self.net, self.optimizer, self.schedule

    def take_step(self, model, rows):
        self.optimizer.zero_grad()
        (model(rows[:, 1:]) - rows[:, :1]).square().mean().backward()
        self.optimizer.step()
        self.schedule.step()

    def run(self, job, after_step=lambda: None):
        """Three epochs of three steps. Return the step that it started from, and the result."""
        first = job.step
        for rows in job.batches(ROWS, 5, epochs=3, shuffle=False):
            with job.attempt():
                self.take_step(job.model, rows)
                after_step()
        return first, numbers_of(*self.net.parameters())


def undisturbed():
    training = Training()
    for rows in ROWS.split(5) * 3:
        training.take_step(training.net, rows)
    return close_to(numbers_of(*training.net.parameters()))


def train(me, folder, every=4, after_step=lambda job: None):
    training = Training()
    with job_of(me, me.size, *training.state, checkpoint=folder, checkpoint_every=every) as job:
        return training.run(job, lambda: after_step(job))


def save_one(folder, every=8):
    training = Training()
    with job_alone(*training.state, checkpoint=folder, checkpoint_every=every) as job:
        training.run(job)
    (path,) = folder.iterdir()
    return path


@pytest.mark.parametrize("size", [1, 3])
def test_a_job_resumes_on_any_number_of_ranks_of_which_one_has_the_file(tmp_path, size):
    assert run(lambda me: train(me, tmp_path / "a b/run", 5), 2) == [(0, undisturbed())] * 2
    assert [path.name for path in (tmp_path / "a b/run").iterdir()] == ["step-5.safetensors"]
    folders = [*(tmp_path / f"empty{rank}" for rank in range(size - 1)), tmp_path / "a b/run"]
    assert run(lambda me: train(me, folders[me.rank], 100), size) == [(5, undisturbed())] * size


def test_checkpoints_and_their_new_folders_are_private_whatever_the_umask(tmp_path):
    tmp_path.chmod(0o755)
    before = os.umask(0)
    try:
        path = save_one(tmp_path / "runs/first")
    finally:
        os.umask(before)
    modes = [each.stat().st_mode & 0o777 for each in (path, *path.parents[:3])]
    assert modes == [0o600, 0o700, 0o700, 0o755]


def test_version_1_keeps_opening(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "run")
    assert run(lambda me: train(me, folder), 2) == [(5, undisturbed())] * 2


def test_safetensors_reads_the_file_and_its_own_copy_resumes(tmp_path):
    training = Training()
    odd = Holder(
        wide=torch.tensor([1 + 2j], dtype=torch.complex128), **{'"é\n': torch.ones(3).bool()}
    )
    with job_alone(*training.state, odd, checkpoint=tmp_path, checkpoint_every=9) as job:
        training.run(job)
    path = tmp_path / "step-9.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    assert numbers_of(tensors["model.weight"], tensors["model.bias"]) == undisturbed()
    assert (metadata["format"], metadata["version"], metadata["step"]) == ("ddpffi-job", "1", "9")

    save_file(tensors, path, metadata)
    again, empty = Training(), Holder()
    with job_alone(*again.state, empty, checkpoint=tmp_path) as job:
        assert again.run(job) == (9, undisturbed())
    assert repr(vars(empty)) == repr(vars(odd))


def test_each_rank_resumes_with_its_own_generator(tmp_path):
    class Noise:
        state_dict, load_state_dict = (
            staticmethod(torch.get_rng_state),
            staticmethod(torch.set_rng_state),
        )

    def body(me, last):
        net = nn.Linear(1, 1)
        torch.manual_seed(me.rank)
        with job_of(me, me.size, net, Noise(), checkpoint=tmp_path, checkpoint_every=3) as job:
            while job.step < last:
                with job.attempt():
                    drawn = torch.rand(1).item()
        return drawn

    def nth(seed, count):
        generator = torch.Generator().manual_seed(seed)
        return [torch.rand(1, generator=generator).item() for _ in range(count)][-1]

    run(lambda me: body(me, 3), 2)
    assert run(lambda me: body(me, 5), 3) == [nth(0, 5), nth(1, 5), nth(2, 2)]


@pytest.mark.parametrize(
    ("number", "stop"),
    [
        (signal.SIGTERM, "SystemExit(143)"),
        (signal.SIGHUP, "SystemExit(129)"),
        (signal.SIGINT, "KeyboardInterrupt()"),
    ],
)
def test_a_signal_saves_that_step_and_only_the_ranks_that_got_it_leave(tmp_path, number, stop):
    default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL

    def body(me):
        def after_step(job):
            if job.step == 2 + 3 * me.rank:
                os.kill(os.getpid(), number)

        signal.signal(number, default)
        with pytest.raises((SystemExit, KeyboardInterrupt)) as stopped:
            train(me, tmp_path, 100, after_step)
        return repr(stopped.value), signal.getsignal(number) == default

    assert run(body, 2) == [(stop, True)] * 2
    assert run(lambda me: train(me, tmp_path), 1) == [(6, undisturbed())]


def test_a_resumed_job_repeats_no_call_between_loops_and_sigterm_in_a_call_saves(tmp_path):
    def body(me, stops):
        with job_of(me, 1, nn.Linear(1, 1), checkpoint=tmp_path) as job:
            for loop in range(3):
                for _ in job.batches(ROWS, 6):
                    with job.attempt():
                        pass
                job.on_one_rank(
                    lambda loop=loop: stops and loop == 2 and signal.raise_signal(signal.SIGTERM)
                )
                me.say(job.on_one_rank(lambda: job.step))

    for stops, said in (True, [2, 4, 6]), (False, [None, None, 6]):
        with Job(lambda me, stops=stops: body(me, stops), 1) as job:
            assert [job.hear(0) for _ in said] == said
            job.processes[0].join()
            assert job.processes[0].exitcode == -signal.SIGTERM * stops


def test_a_checkpoint_of_a_compiled_model_fits_the_plain_one(tmp_path):
    def body(me, compiles):
        training = Training()
        net = torch.compile(training.net, backend="eager") if compiles else training.net
        with job_of(
            me, 1, net, *training.state[1:], checkpoint=tmp_path, checkpoint_every=7
        ) as job:
            return training.run(job)

    assert run(lambda me: body(me, True), 1) == [(0, undisturbed())]
    assert run(lambda me: body(me, False), 1) == [(7, undisturbed())]


@pytest.mark.parametrize("is_killed", [False, True], ids=["full disk", "kill"])
def test_a_save_that_is_cut_short_leaves_the_one_before(tmp_path, is_killed):
    def body(me):
        def after_step(job):
            if job.step == 6 and me.rank == 0:
                signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))

        return error_of(train, me, tmp_path, 4, after_step)

    with Job(body, 1 if is_killed else 2) as job:
        if is_killed:
            job.processes[0].join()
        else:
            writer, other = job.hear_from()
            assert (type(writer), writer.errno) == (ddpffi.SystemCallError, errno.EFBIG)
            assert (type(other), other.ranks) == (ddpffi.SystemCallError, (0,))
            assert "step-8.safetensors: File too large" in str(other)
    assert len(list(tmp_path.iterdir())) == 1 + is_killed
    assert run(lambda me: train(me, tmp_path, 9), 1) == [(4, undisturbed())]
    assert [path.name for path in tmp_path.iterdir()] == ["step-9.safetensors"]


@pytest.mark.parametrize(
    ("damage", "kind", "words"),
    [
        (lambda data: data[:-1], ddpffi.InvalidArgumentError, "cut short"),
        (lambda data: b"", ddpffi.InvalidArgumentError, "cut short"),
        (lambda data: b"not a checkpoint", ddpffi.InvalidArgumentError, "no safetensors file"),
        (lambda data: data.replace(b"[1,4]", b"[9,4]"), ddpffi.InvalidArgumentError, "its shape"),
        (
            lambda data: data.replace(b'on":"1"', b'on":"2"'),
            ddpffi.UnsupportedError,
            "later release",
        ),
        (lambda data: data.replace(b"ddpffi-job", b"other-tool"), ValueError, "not a checkpoint"),
    ],
)
def test_a_bad_file_is_refused_and_kept(tmp_path, damage, kind, words):
    path = save_one(tmp_path)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(kind, match=words) as refusal:
        job_alone(*Training().state, checkpoint=tmp_path)
    assert str(path) in str(refusal.value)
    assert path.read_bytes() == damaged


def test_no_rank_starts_afresh_because_the_one_with_the_file_cannot_read_it(tmp_path):
    save_one(tmp_path / "0").write_bytes(b"")
    reader, other = run(lambda me: error_of(train, me, tmp_path / str(me.rank)), 2)
    assert isinstance(reader, ddpffi.InvalidArgumentError)
    assert "can read the checkpoint of step 8" in str(other)


def test_another_model_other_batches_and_a_bad_folder_are_refused(tmp_path):
    path = save_one(tmp_path)
    with pytest.raises(
        ddpffi.MismatchError, match=r"weight of \(1, 3\).*step-8.*weight of \(1, 4\)"
    ):
        job_alone(*Training(3).state, checkpoint=tmp_path)
    with (
        job_alone(*Training().state, checkpoint=tmp_path) as job,
        pytest.raises(
            ddpffi.MismatchError, match="batch_size of these batches is 4, but the job's is 5"
        ),
    ):
        next(job.batches(ROWS, 4, shuffle=False))
    with pytest.raises(ddpffi.SystemCallError, match="cannot keep checkpoints in"):
        job_alone(*Training().state, checkpoint=path / "below")
