"""Includes point down the list of layers, never in a circle, and only the plug-in knows torch."""

import collections
import graphlib
import re

import pytest
from building import ROOT

# From the top down.
LAYERS = """plugins abi ddp elastic group p2p gpu work collective transport bootstrap diagnostics
control links store net monitor tensor loader base include""".split()  # noqa: SIM905
CSHIM = ROOT / "cshim"
SOURCES = {
    str(path.relative_to(CSHIM)): path.read_text()
    for path in CSHIM.rglob("*")
    if path.suffix in (".h", ".cpp")
}
TORCH_HEADER = re.compile(r"#\s*include\s*<(ATen|c10|torch|gloo|cuda|nccl)")


def includes(text):
    return re.findall(r'#\s*include\s*"(\w+/[^"]+)"', text)


def depth(name):
    return LAYERS.index(name.split("/")[0])


def wrong_includes(sources):
    return [
        (name, included)
        for name, text in sources.items()
        for included in [each for each in includes(text) if depth(each) < depth(name)]
        + (TORCH_HEADER.findall(text) if depth(name) > 0 else [])
    ]


def find_cycle(sources):
    """Return modules that include each other. A header and its .cpp file are one module."""
    graph = collections.defaultdict(set)
    for name, text in sources.items():
        module = name.rpartition(".")[0]
        graph[module] |= {each.rpartition(".")[0] for each in includes(text)} - {module}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return None


def test_no_file_reaches_above_its_layer_or_into_torch():
    assert wrong_includes(SOURCES) == []


def test_no_modules_include_each_other():
    assert find_cycle(SOURCES) is None


def test_no_folder_has_more_than_25_files():
    sizes = collections.Counter(name.rpartition("/")[0] for name in SOURCES)
    assert {folder: size for folder, size in sizes.items() if size > 25} == {}


def test_the_manual_lists_the_layers_in_this_order():
    page = (ROOT / "docs/architecture.md").read_text()
    assert re.findall(r"^\| `([a-z0-9]+)/` \|", page, re.MULTILINE)[: len(LAYERS)] == LAYERS


@pytest.mark.parametrize("line", ['#include "ddp/reducer.h"', "#include <ATen/ATen.h>"])
def test_a_wrong_include_is_found(line):
    assert wrong_includes({"group/group.h": line})


def test_a_cycle_through_a_cpp_file_is_found():
    sources = {"net/a.cpp": '#include "net/b.h"', "net/b.h": '#include "net/a.h"'}
    assert find_cycle(sources) == {"net/a", "net/b"}
