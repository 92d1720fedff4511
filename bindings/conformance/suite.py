"""Reads the conformance cases, and runs them on ranks in any languages. See README.md."""

import itertools
import re
import select
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

import ml_dtypes
import numpy as np

from ddpffi import lib

HERE = Path(__file__).resolve().parent
BUILT = HERE.parents[1] / "build/bindings"
RANKS = 3
COMMANDS: dict[str, list[str | Path]] = {
    "go": [BUILT / "rank-go"],
    "python": [sys.executable, HERE / "rank.py"],
    "ruby": ["ruby", "-w", "-I", HERE.parent / "ruby/lib", HERE / "rank.rb"],
    "rust": [BUILT / "rank-rust"],
}
_REPLY_SECONDS = 60
_TENSOR = re.compile(r"\b([a-z]+\d*)(?:\[([\dx]+)\])?:(\S*)")


@dataclass
class Case:
    """Lines to run in order, on ranks that start with a store and a group."""

    name: str
    lines: list[str] = field(default_factory=list)


def read_cases(path: Path = HERE / "cases.txt") -> list[Case]:
    """Return the cases, with their loops unrolled."""
    cases: list[Case] = []
    for block in re.findall(r"^[^#\s].*(?:\n  .*)*", path.read_text(encoding="utf-8"), re.M):
        head, *body = (line.strip() for line in block.splitlines())
        if head.startswith("case "):
            cases.append(Case(head.removeprefix("case ")))
        elif head.startswith("for "):
            _, name, _, *values = head.split()
            for value, line in itertools.product(values, body):
                cases[-1].lines.append(Template(line).safe_substitute({name: value}))
        else:
            cases[-1].lines.append(head)
    return cases


def _for_rank(text: str, rank: int) -> str:
    return " ".join(re.sub(r"\{(.*?)\}", lambda found: found[1].split("|")[rank], text).split())


def _encode(tensor: re.Match[str], with_shape: bool) -> str:
    name, shape, listed = tensor.groups()
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    read = {"c": complex, "i": int, "u": int, "b": int}.get(dtype.kind, float)
    values = np.array([read(value) for value in listed.split(",") if value], dtype)
    extents = f"{shape or len(values)}:" if with_shape else ""
    return f"{name}:{extents}{values.tobytes().hex()}"


def _command(text: str) -> str:
    return _TENSOR.sub(lambda tensor: _encode(tensor, with_shape=True), text)


def _matches(reply: str, expected: str) -> bool:
    wanted = _TENSOR.sub(lambda tensor: _encode(tensor, with_shape=False), expected).split()
    if wanted[:1] == ["error"]:
        wanted[1] = str(getattr(lib, f"DDP_ERROR_{wanted[1]}"))
    got = reply.partition(" # ")[0].split()
    return got[: len(wanted) - 1] == wanted[:-1] if wanted[-1:] == ["..."] else got == wanted


class Rank:
    """A process that answers each command with one line."""

    def __init__(self, command: Sequence[str | Path]) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0)

    def send(self, command: str) -> None:
        """Start a command."""
        assert self.process.stdin
        self.process.stdin.write(f"{command}\n".encode())

    def reply(self) -> str:
        """Return the answer to the oldest command, or say why there is none."""
        assert self.process.stdout
        if not select.select([self.process.stdout], [], [], _REPLY_SECONDS)[0]:
            return "no reply"
        return self.process.stdout.readline().decode() or f"exit {self.process.wait()}"

    def close(self) -> None:
        """End the process."""
        self.process.kill()
        self.process.communicate()


class Job:
    """Ranks that run one case after another."""

    def __init__(self, languages: Sequence[str], backend: str) -> None:
        self._languages, self._backend = languages, backend
        self._ranks = [Rank(COMMANDS[language]) for language in languages]

    def run(self, case: Case, folder: Path, port: int) -> None:
        """Raise AssertionError at the first line that a rank answers wrongly."""
        start = [
            "file_store path=$FOLDER/store ->",
            "group rank={0|1|2} size=3 backend=$BACKEND -> {0|1|2} 3",
        ]
        variables = {"FOLDER": folder, "PORT": port, "BACKEND": self._backend}
        for line in [*start, *case.lines, "reset ->"]:
            if wrong := list(self._run_line(Template(line).substitute(variables))):
                for rank in range(RANKS):
                    self._restart(rank)
                raise AssertionError("\n".join([f"{case.name}: {line}", *wrong]))

    def _run_line(self, line: str) -> Iterator[str]:
        commands, expected = line.split("->")
        own = [_for_rank(commands, rank) for rank in range(RANKS)]
        for rank, text in enumerate(own):
            if text == "die":
                self._restart(rank)
                own[rank] = ""
        own_lists = [[part for part in text.split(";") if part] for text in own]
        for process, parts in zip(self._ranks, own_lists, strict=True):
            for part in parts:
                process.send(_command(part))
        for rank, parts in enumerate(own_lists):
            reply = " ".join(self._ranks[rank].reply() for _ in parts)
            if not _matches(reply, wanted := _for_rank(expected, rank)):
                yield f"rank {rank} ({self._languages[rank]}) gave {reply!r}, not {wanted!r}"

    def _restart(self, rank: int) -> None:
        self._ranks[rank].close()
        self._ranks[rank] = Rank(COMMANDS[self._languages[rank]])

    def close(self) -> None:
        """End the ranks."""
        for rank in self._ranks:
            rank.close()
