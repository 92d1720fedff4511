"""The examples where `make embed` does not go: on aarch64, and under torch.rb."""

import os
import re
import shutil
import signal
import subprocess
import sys

import installing
import numpy as np
import pytest
import torch
from embedding import library_variables
from launching import RUN, finish, reserved_port, run, started
from test_embed import DIGITS, EXAMPLES, ROOT, check_job, rank_variables

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CROSS_FILE = """
[binaries]
cpp = 'aarch64-linux-gnu-g++'
ar = 'aarch64-linux-gnu-ar'
strip = 'aarch64-linux-gnu-strip'

[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
"""


@pytest.fixture(scope="module", autouse=True)
def digits():
    if not DIGITS.exists():
        DIGITS.parent.mkdir(parents=True, exist_ok=True)
        run(sys.executable, EXAMPLES / "export_digits.py", DIGITS)


def train_in_c(folder, compiler, flags, *emulator):
    program = folder / "train"
    run(compiler, "-std=c99", "-O2", EXAMPLES / "c/train.c", "-o", program, *flags, "-lm")
    command = *emulator, program, DIGITS, folder
    with (
        reserved_port() as port,
        started(*command, env=rank_variables(0, port)) as first,
        started(*command, env=rank_variables(1, port)) as second,
    ):
        check_job(finish(second)[0] + finish(first)[0], folder, ["c", "c"], "shm")


def test_the_library_without_torch_cross_compiles_and_runs_on_aarch64(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    (tmp_path / "cross.ini").write_text(CROSS_FILE)
    build, prefix = tmp_path / "build", tmp_path / "prefix"
    options = "-Dtorch=disabled", f"--prefix={prefix}", "--libdir=lib"
    installing.run("meson", "setup", build, ROOT, "--cross-file", tmp_path / "cross.ini", *options)
    installing.run("ninja", "-C", build, f"-j{min(len(os.sched_getaffinity(0)), 8)}", "install")
    flags = f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lddpffi"
    emulator = "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"
    train_in_c(tmp_path, "aarch64-linux-gnu-gcc", flags, *emulator)


@pytest.fixture(scope="module")
def gem():
    look = "ruby", "-e", 'require "torch"'
    if not shutil.which("ruby") or subprocess.run(look, capture_output=True).returncode != 0:
        pytest.skip("needs torch.rb: see examples/embed/torch-rb/README.md")
    paths = filter(None, [str(ROOT / "bindings/ruby/lib"), os.environ.get("RUBYLIB")])
    return library_variables() | {"OMP_NUM_THREADS": "1", "RUBYLIB": os.pathsep.join(paths)}


def two_rubies(gem, *arguments):
    return run(*RUN, "--nproc-per-node", 2, "--no-python", "ruby", *arguments, env=gem)[0]


@pytest.fixture
def train(gem, tmp_path):
    def two_ranks(*options):
        output = two_rubies(gem, EXAMPLES / "torch-rb/train.rb", DIGITS, tmp_path, *options)
        weights = [np.fromfile(tmp_path / f"rank-{rank}.f32", np.float32) for rank in range(2)]
        assert weights[0].tobytes() == weights[1].tobytes()
        return torch.from_numpy(weights[0]), float(re.search(r"accuracy ([\d.]+)", output)[1])

    return two_ranks


def test_torch_rb_trains_as_one_process_of_torch_does(train):
    nn, (start, _) = torch.nn, train("--epochs", 0)
    features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    head = nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10)
    network = nn.Sequential(*features, *head)
    nn.utils.vector_to_parameters(start.clone(), network.parameters())
    digits = torch.from_numpy(np.fromfile(DIGITS, np.uint8)).view(5000, 785)
    optimizer = torch.optim.Adadelta(network.parameters())
    for batch in torch.randperm(4000, generator=torch.Generator().manual_seed(0)).view(-1, 50)[:3]:
        optimizer.zero_grad()
        logits = network(digits[batch, 1:].view(-1, 1, 28, 28) / 255)
        nn.functional.cross_entropy(logits, digits[batch, 0].long()).backward()
        optimizer.step()
    expected = nn.utils.parameters_to_vector(network.parameters()).detach()

    furthest = (train("--epochs", 1, "--batches", 3, "--no-dropout")[0] - expected).abs().max()
    assert furthest < 1e-4 < (expected - start).abs().max() / 100
    accuracy = train()[1]
    assert accuracy > 85
    print(f"\nwithin {furthest:.0e} of one process; {accuracy}% after the default run")


def test_a_resumed_torch_rb_run_ends_with_the_same_bits(train, tmp_path):
    short, saved = ("--batches", 3), ("--checkpoint", tmp_path / "last.pt")
    unbroken = train(*short, "--epochs", 3)[0]
    halfway = train(*short, *saved, "--epochs", 2)[0]
    assert train(*short, *saved, "--epochs", 0)[0].equal(halfway)
    assert train(*short, *saved, "--epochs", 3)[0].equal(unbroken)
    assert not halfway.equal(unbroken)


def test_a_torch_rb_checkpoint_that_fails_does_so_on_all_ranks_and_changes_nothing(gem, tmp_path):
    script = """
        Dir.chdir(ARGV[0])
        DDPFFI::Group.from_env do |group|
          model, wider = Torch::NN::Linear.new(1, 1), Torch::NN::Linear.new(2, 1)
          before = wider.bias.item
          DDPFFI::Checkpoint.new("good", group, model:).save(epoch: 1)
          [["absent/file", :save], ["damaged", :load], ["good", :load]].each do |path, action|
            DDPFFI::Checkpoint.new(path, group, model: wider).public_send(action)
          rescue DDPFFI::Error => e
            print "#{e.message[/[^:,]*/]} #{wider.bias.item == before}\\n"
          end
        end
    """
    (tmp_path / "damaged").write_text("PK")
    lines = two_rubies(gem, "-rddpffi/torch", "-e", script, tmp_path).splitlines()
    expected = ["cannot write absent/file", "damaged is damaged", "good is for another model"]
    assert sorted(lines) == [f"{text} true" for text in sorted(expected * 2)]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["damaged", "good"]


def test_torch_rb_shares_strided_tensors_and_gradients_that_one_rank_lacks(gem):
    script = """
        DDPFFI::Group.from_env do |group|
          grid = Torch.tensor([[1, 2], [3, 4]])
          group.all_reduce(grid.t[0])
          layers = Torch::NN::Sequential.new(*Array.new(3) { Torch::NN::Linear.new(1, 1) })
          DDPFFI::DistributedDataParallel.wrap(layers, group) do |model|
            layers.children[group.rank].call(Torch.ones(1)).sum.backward
            model.sync
          end
          print "#{grid.to_a} #{layers.children.map { |layer| layer.bias.grad&.item }}\\n"
        end
    """
    lines = two_rubies(gem, "-rddpffi/torch", "-e", script).splitlines()
    assert lines == ["[[2, 2], [6, 4]] [0.5, 0.5, nil]"] * 2


def test_torch_rb_accumulates_and_follows_buffers_and_replaced_parameters(gem):
    script = """
        DDPFFI::Group.from_env do |group|
          norm, linear = Torch::NN::BatchNorm1d.new(1), Torch::NN::Linear.new(1, 1)
          DDPFFI::DistributedDataParallel.wrap(Torch::NN::Sequential.new(norm), group) do |model|
            model.call(Torch.full([2, 1], 10.0 * (group.rank + 1))).sum.backward
            print "mean #{norm.named_buffers["running_mean"].item.round(3)}\\n"
          end
          DDPFFI::DistributedDataParallel.wrap(linear, group) do |model|
            model.double
            step = -> { model.call(Torch.tensor([group.rank + 1.0], dtype: :float64)).sum.backward }
            model.no_sync(&step)
            print "own #{linear.weight.grad.item}\\n"
            step.call
            print "averaged #{linear.weight.grad.item}\\n"
          end
        end
    """
    lines = sorted(two_rubies(gem, "-rddpffi/torch", "-e", script).splitlines())
    assert lines == [*["averaged 3.0"] * 2, *["mean 1.0"] * 2, "own 1.0", "own 2.0"]


def test_a_torch_rb_rank_that_waits_for_gradients_lets_threads_run_and_stops_at_ctrl_c(gem):
    script = """
        DDPFFI::Group.from_env do |group|
          model = DDPFFI::DistributedDataParallel.new(Torch::NN::Linear.new(1, 1), group)
          next $stdin.read if group.rank == 0
          loss = model.call(Torch.ones(1)).sum
          Thread.new { sleep 1; puts "running"; $stdout.flush }
          loss.backward
        rescue Interrupt
          puts "interrupted"
        end
    """
    ruby = "env", "--default-signal=INT", "ruby", "-rddpffi/torch", "-e", script
    with (
        reserved_port() as port,
        started(*ruby, env=gem | rank_variables(0, port), stdin=subprocess.PIPE) as peer,
        started(*ruby, env=gem | rank_variables(1, port)) as rank,
    ):
        assert rank.stdout.readline() == "running\n"
        rank.send_signal(signal.SIGINT)
        assert finish(rank)[0] == "interrupted\n"
        finish(peer)
