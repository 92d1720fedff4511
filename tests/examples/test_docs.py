"""The manual's programs run, its links lead somewhere, and everything public is described."""

import inspect
import re
import shlex
import sys
from pathlib import Path

import pytest
from launching import RUN, run

import ddpffi

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/README.md")]
PAGES += ROOT.glob("bindings/*/README.md")
PROGRAMS = [
    pytest.param(*block.groups(), id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(
        re.finditer(r"^```(python|c)\n(.*?)^```", page.read_text(), re.M | re.S)
    )
]


@pytest.mark.parametrize(("language", "source"), PROGRAMS)
def test_a_sample_runs_on_two_ranks(tmp_path, language, source):
    path = tmp_path / ("sample.py" if language == "python" else "sample.c")
    path.write_text(source)
    command = [path]
    if language == "c":
        flags = shlex.split(run(sys.executable, "-m", "ddpffi", "config", "--cflags", "--libs")[0])
        run("cc", "-std=c99", "-Wall", "-Werror", path, "-o", tmp_path / "sample", *flags)
        command = ["--no-python", tmp_path / "sample"]
    output, error = run(*RUN, "--nproc-per-node", 2, *command, cwd=tmp_path)
    assert "Traceback" not in error
    if source in PAGES[0].read_text():
        assert output.count("has 3") == 2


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
