"""Declaring and parsing command-line options."""

import argparse
import contextlib
import math
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

_Item = TypeVar("_Item")


class UsageError(Exception):
    """The options are wrong, or do not fit together."""


def add_option(
    parser: argparse.ArgumentParser,
    flag: str,
    metavar: str,
    parse: Callable[[str], object],
    default: object,
    summary: str,
) -> None:
    """Declare an option that takes a value. The help shows a default that is given as text."""
    summary += f" (default: {default})" if isinstance(default, str) else ""
    parser.add_argument(flag, metavar=metavar, type=parse, default=default, help=summary)


def integer(lowest: int, highest: int = 2**31 - 1) -> Callable[[str], int]:
    """Return an argparse type for a whole number within bounds."""

    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if lowest <= int(text) <= highest:
                return int(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {lowest} to {highest}")

    return parse


def seconds(text: str) -> float:
    """Parse a positive, finite time."""
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def list_of(parse_item: Callable[[str], _Item]) -> Callable[[str], list[_Item]]:
    """Return an argparse type for items between commas, which drops repeats."""
    return lambda text: list(dict.fromkeys(parse_item(item.strip()) for item in text.split(",")))


def some_of(choices: Collection[str]) -> Callable[[str], list[str]]:
    """Return an argparse type for names between commas, or "all"."""

    def parse(text: str) -> list[str]:
        names = list(choices) if text == "all" else list_of(str)(text)
        if unknown := [name for name in names if name not in choices]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not in {', '.join(choices)}")
        return names

    return parse


def output_path(text: str) -> Path:
    """Parse the path of a file to write later, refusing now what would fail then."""
    path = Path(text)
    place = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(place, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {text!r}")
    return path
