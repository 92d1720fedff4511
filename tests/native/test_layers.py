"""Includes point down the list of layers, and only one layer knows torch."""

import re

import pytest
from building import ROOT

CSHIM = ROOT / "cshim"
SOURCES = sorted(path for path in CSHIM.rglob("*") if path.suffix in (".h", ".cpp"))
TORCH_HEADER = re.compile(r"#\s*include\s*<(ATen|c10|torch|gloo|cuda|nccl)")


def documented_layers():
    """Return the folders of the manual's table, from the top layer down."""
    page = (ROOT / "docs/architecture.md").read_text()
    return re.findall(r"^\| `(\w+)/` \|", page, re.MULTILINE)


def problems(layer, text):
    layers = documented_layers()
    allowed = layers[layers.index(layer) :]
    found = [
        folder for folder in re.findall(r'#\s*include\s*"(\w+)/', text) if folder not in allowed
    ]
    return found + (TORCH_HEADER.findall(text) if layer != "torch" else [])


def test_the_manual_lists_every_layer():
    folders = {path.relative_to(CSHIM).parts[0] for path in SOURCES}
    assert folders == set(documented_layers())


def test_no_file_reaches_above_its_layer_or_into_torch():
    found = {path: problems(path.relative_to(CSHIM).parts[0], path.read_text()) for path in SOURCES}
    assert {path: wrong for path, wrong in found.items() if wrong} == {}


@pytest.mark.parametrize("line", ['#include "ddp/reducer.h"', "#include <ATen/ATen.h>"])
def test_a_wrong_include_is_found(line):
    assert problems("group", line)
