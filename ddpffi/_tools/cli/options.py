"""Types for command-line options."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

_Item = TypeVar("_Item")


def integer(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    """Return an argparse type for a whole number within bounds."""

    def parse(text: str) -> int:
        try:
            if lowest <= int(text) <= highest:
                return int(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {lowest} to {highest}")

    return parse


def seconds(text: str) -> float:
    """Parse a positive, finite time."""
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def list_of(parse_item: Callable[[str], _Item]) -> Callable[[str], list[_Item]]:
    """Return an argparse type for items between commas, which drops repeats."""
    return lambda text: list(dict.fromkeys(parse_item(item.strip()) for item in text.split(",")))


def output_path(text: str) -> Path:
    """Parse the path of a file to write later, refusing now what would fail then."""
    path = Path(text)
    place = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path
