"""The manual's samples run, its links lead somewhere, and everything public is described."""

import inspect
import json
import re
import shlex
import shutil
import sys

import pytest
import torch
import yaml
from launching import RUN, run
from manual import MANUAL, ROOT, Reader, assert_prints, blocks_of, commands_of
from topologies import hosts_or_skip
from waiting import wait_until

import ddpffi

slow = pytest.mark.slow
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
PAGES += [*ROOT.glob("examples/**/README.md"), *ROOT.glob("bindings/*/README.md")]
PAGES = [page for page in PAGES if "node_modules" not in page.parts]
PROGRAMS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(blocks_of(page))
    if block.language in ("python", "c") and not block.file_name
]
RUN_HERE = "embedding fine-tuning kubernetes launching security slurm stuck switching"
RUN_HERE += " testing tutorial"
# The commands of these pages build, install, measure or need root, so tests/install, tests/tools,
# tests/gpu and tests/network have them.
RUN_ELSEWHERE = "README benchmarking cuda install networks performance"


@pytest.fixture
def reader(tmp_path):
    """One who has done the tutorial, whose files the other pages use."""
    reader = Reader(tmp_path)
    reader.save_files_of("tutorial")
    return reader


@pytest.fixture
def hosts():
    with hosts_or_skip(2) as hosts:
        yield hosts


@pytest.mark.parametrize("block", PROGRAMS)
def test_a_sample_runs_on_two_ranks(tmp_path, block):
    path = tmp_path / ("sample.py" if block.language == "python" else "sample.c")
    path.write_text(block.text)
    command = [path]
    if block.language == "c":
        flags = shlex.split(run(sys.executable, "-m", "ddpffi", "config", "--cflags", "--libs")[0])
        run("cc", "-std=c99", "-Wall", "-Werror", path, "-o", tmp_path / "sample", *flags)
        command = ["--no-python", tmp_path / "sample"]
    output, error = run(*RUN, "--nproc-per-node", 2, *command, cwd=tmp_path)
    assert "Traceback" not in error
    if block.text in PAGES[0].read_text():
        assert output.count("has 3") == 2


def test_every_page_with_commands_has_a_test():
    names = {page.stem for page in MANUAL if commands_of(page.stem)}
    assert names <= {*RUN_HERE.split(), *RUN_ELSEWHERE.split()}


def independent_commands(name, marks=()):
    return [
        pytest.param(name, block, id=f"{name}-{number}", marks=slow if block.needs_hosts else marks)
        for number, block in enumerate(commands_of(name))
    ]


@pytest.mark.parametrize(
    ("name", "block"), independent_commands("tutorial") + independent_commands("launching", slow)
)
def test_a_command_prints_what_its_page_shows(request, reader, name, block):
    reader.save_files_of(name)
    if block.needs_hosts:
        reader.use_hosts(request.getfixturevalue("hosts"))
    if block.text.startswith("mpirun") and not shutil.which("mpirun", path=reader.env["PATH"]):
        pytest.skip("needs mpirun")
    reader.follow(block)


def test_the_tutorial_and_the_cluster_guides_show_one_loss():
    blocks = [block for name in ("tutorial", "slurm", "kubernetes") for block in commands_of(name)]
    losses = re.findall(r"loss .*", "".join(block.output for block in blocks))
    assert len(losses) == 7
    assert len(set(losses)) == 1


@pytest.mark.parametrize("name", ["embedding", pytest.param("switching", marks=slow)])
def test_a_guide_can_be_followed(reader, name):
    reader.save_files_of(name)
    for block in commands_of(name):
        reader.follow(block)


@slow
@pytest.mark.parametrize("number", [0, 1], ids=["deadlock", "recovery"])
def test_the_testing_guide_finds_a_bug_that_its_fix_mends(reader, number):
    def without_chance(text):
        # Hypothesis may stop shrinking at the same call of another rank.
        return re.sub(r"rank \d: Fault\(.*?\)", "Fault", text.replace(f"{reader.folder}/", ""))

    reader.save_files_of("testing")
    reader.env["PYTEST_PLUGINS"] = "ddpffi.pytest_plugin"
    block = commands_of("testing")[number]
    assert_prints(without_chance(reader.type(f"! {block.text}")), without_chance(block.output))
    fixes = re.findall(r"Change `(.*?)` to `(.*?)`", (ROOT / "docs/testing.md").read_text())
    file = reader.folder / block.text.split()[-1]
    file.write_text(file.read_text().replace(*fixes[number]))
    assert "1 passed" in reader.type(block.text)


@slow
def test_the_resumed_fine_tune_ends_where_one_process_does(reader):
    reader.save_files_of("fine-tuning")
    output = reader.follow(*commands_of("fine-tuning"))

    task = {}
    exec((reader.folder / "task.py").read_text(), task)
    net, generator = task["net"], torch.Generator().manual_seed(0)
    training, validation = torch.utils.data.random_split(task["dataset"], [192, 64], generator)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
    for step in range(30):
        epoch, batch = divmod(step, 4)
        order = torch.randperm(192, generator=generator.manual_seed(epoch))
        x, y = training[order.split(48)[batch].tolist()]
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(net(x), y).backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        optimizer.step()
    saved = torch.load(reader.folder / "checkpoint.pt")["model"]
    torch.testing.assert_close(list(saved.values()), list(net.state_dict().values()))
    x, y = validation[:]
    assert f"step 30: loss {torch.nn.functional.mse_loss(net(x), y):.4f} on 64" in output


@slow
@pytest.mark.parametrize("block", commands_of("slurm"), ids=["tasks", "launchers"])
def test_a_batch_script_runs_with_slurms_variables(reader, hosts, block):
    reader.save_files_of("slurm")
    reader.use_hosts(hosts)
    reader.provide("scontrol", '[ "$*" = "show hostnames node[0-1]" ]; echo node0; echo node1')
    reader.provide(
        "sbatch",
        f"""
        grep -qx '#SBATCH --nodes=2' "$1"
        export SLURM_NTASKS_PER_NODE=$(sed -n 's/#SBATCH --ntasks-per-node=//p' "$1")
        export SLURM_JOB_ID=4242 SLURM_JOB_NAME=$1
        export SLURM_JOB_NUM_NODES=2 SLURM_JOB_NODELIST='node[0-1]'
        export SLURM_NTASKS=$((2 * SLURM_NTASKS_PER_NODE)) SLURM_PROCID=0 SLURM_LOCALID=0
        exec {reader.on_host(0)} bash "$1"
        """,
    )
    reader.provide(
        "srun",
        f"""
        while [[ $1 == --* ]]; do shift; done
        export SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=$SLURM_NTASKS SLURM_STEP_NUM_NODES=2
        export SLURM_STEP_NODELIST=$SLURM_JOB_NODELIST
        for ((SLURM_PROCID = 0; SLURM_PROCID < SLURM_NTASKS; SLURM_PROCID++)); do
          SLURM_LOCALID=$((SLURM_PROCID % SLURM_NTASKS_PER_NODE))
          if ((SLURM_PROCID < SLURM_NTASKS_PER_NODE)); then {reader.on_host(0)} "$@" &
          else {reader.on_host(1)} "$@" & fi
          tasks+=($!)
        done
        for task in "${{tasks[@]}}"; do wait "$task"; done
        """,
    )
    reader.follow(block)


@slow
def test_the_manifests_command_runs_with_its_secret(reader, hosts):
    create, apply = commands_of("kubernetes")
    reader.save_files_of("kubernetes")
    reader.provide("kubectl", 'echo "$@"')
    *_, secret, literal = reader.type(create.text).split()
    manifest = reader.folder / reader.type(apply.text).split()[-1]
    service, job = yaml.safe_load_all(manifest.read_text())
    pod, name = job["spec"]["template"]["spec"], job["metadata"]["name"]
    assert service["spec"]["selector"] == {"job-name": name}
    assert pod["subdomain"] == service["metadata"]["name"]
    pods = range(job["spec"]["completions"])
    reader.use_hosts(hosts, [f"{name}-{index}.{pod['subdomain']}" for index in pods])

    (container,) = pod["containers"]
    (variable,) = container["env"]
    _, entry, key = literal.split("=")
    assert variable["valueFrom"]["secretKeyRef"] == {"name": secret, "key": entry}
    command = shlex.join(container["command"])
    script = "".join(
        f"env XDG_CONFIG_HOME={reader.folder}/pod{index} "
        f"{command.replace('$(JOB_COMPLETION_INDEX)', str(index))} # on node{index}\n"
        for index in pods
    )
    assert_prints(reader.type(script, **{variable["name"]: key}), apply.output)


@slow
def test_hosts_with_their_own_home_folders_meet_once_the_key_is_copied(reader, hosts):
    homes = [reader.folder / "home0", reader.folder / "home1"]
    for home in homes:
        home.mkdir()
    reader.provide("ssh", f'shift; cd "{homes[1]}"; exec "$@"')
    (copy,) = commands_of("security")
    reader.type(copy.text, HOME=str(homes[0]))

    reader.use_hosts(hosts)
    launch = next(block for block in commands_of("tutorial") if block.needs_hosts)
    lines = zip(homes, launch.text.splitlines(keepends=True), strict=True)
    script = "".join(f"env XDG_CONFIG_HOME={home}/.config {line}" for home, line in lines)
    assert_prints(reader.type(script), launch.output)


@slow
def test_the_stuck_rank_is_found(reader):
    def without_measurements(text):
        varying = r"\d+%|[\d.]+ s\b|\b\d+(?= +(waiting|running|\(idle))|/\S+/python\S*"
        return re.sub(r" +", " ", re.sub(varying, "N", text))

    reader.save_files_of("stuck")
    hang, status, timeline = commands_of("stuck")
    log = reader.folder / "log"
    log.touch()
    with reader.start(f"exec {hang.text.strip().rstrip('&')} 2>log", DDPFFI_WARN_AFTER="2"):
        wait_until(lambda: "in all_reduce #3" in log.read_text())
        table = reader.type(status.text)
        reader.type(timeline.text)
    assert_prints(without_measurements(log.read_text()), without_measurements(hang.output))
    assert_prints(without_measurements(table), without_measurements(status.output))
    assert "all_reduce" in str(json.loads((reader.folder / "calls.json").read_text()))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for link, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}#{anchor}"
    assert [
        p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in PAGES[0].read_text()
    ] == []


def is_offered(module, name, member):
    """Whether a module defines the name or exports it again, and does not merely use it."""
    defined_there = member.__module__ == module.__name__
    return defined_there or f"import {name} as {name}\n" in inspect.getsource(module)


def undocumented(owner, path):
    for name in dir(owner):
        member = inspect.getattr_static(owner, name, None) or getattr(owner, name)
        member = getattr(member, "fget", getattr(member, "__func__", member))
        is_module = inspect.ismodule(member) and owner is ddpffi
        # Its functions are C's, which the header documents.
        if member is ddpffi.lib:
            continue
        is_ours = str(getattr(member, "__module__", "")).startswith("ddpffi")
        if name.startswith("_") or not (is_module or (is_ours and callable(member))):
            continue
        if inspect.ismodule(owner) and owner is not ddpffi and not is_offered(owner, name, member):
            continue
        if not inspect.getdoc(member):
            yield f"{path}.{name}"
        if inspect.isclass(member) or (is_module and member.__name__.startswith("ddpffi")):
            yield from undocumented(member, f"{path}.{name}")


@pytest.mark.filterwarnings("ignore:`torch.distributed.reduce_op` is deprecated")
def test_every_public_name_has_a_docstring():
    assert list(undocumented(ddpffi, "ddpffi")) == []
