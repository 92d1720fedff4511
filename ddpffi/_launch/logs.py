"""Which of the ranks' streams are shown, and which go to files, in torchrun's layout."""

import os
import socket
import string
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ddpffi._launch.environment import Placement

_FILE_NAMES = {1: "stdout.log", 2: "stderr.log"}


@dataclass(frozen=True)
class Streams:
    """A mask for each local rank, in which 1 selects standard output and 2 standard error."""

    default: int = 0
    by_rank: Mapping[int, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.default or any(self.by_rank.values()))

    def include(self, local_rank: int, descriptor: int) -> bool:
        return bool(self.by_rank.get(local_rank, self.default) & descriptor)


class Route(NamedTuple):
    """Where one stream of one rank goes."""

    shown: bool
    prefix: str
    file: Path | None


@dataclass
class Logs:
    """The options for output. An empty `shown_ranks` shows every rank."""

    parent: str | None
    redirects: Streams
    tee: Streams
    shown_ranks: Collection[int]
    prefixed: bool
    tee_prefix: str
    folder: Path | None = None

    def make_folder(self, run_id: str) -> None:
        """Make a new folder for this run, if it needs one."""
        if self.parent == os.devnull or not (self.parent or self.redirects or self.tee):
            return
        if self.parent:
            os.makedirs(self.parent, exist_ok=True)
        name = run_id.replace("/", "_")[:50]
        self.folder = Path(tempfile.mkdtemp(prefix=f"{name}_", dir=self.parent or None)).absolute()

    def rank_folder(self, placement: Placement, rank: int) -> Path | None:
        if self.folder is None:
            return None
        return self.folder / f"attempt_{placement.restart_count}" / str(placement.ranks.index(rank))

    def route(self, placement: Placement, rank: int, descriptor: int) -> Route:
        local_rank = placement.ranks.index(rank)
        shown = not self.shown_ranks or local_rank in self.shown_ranks
        prefix = f"[rank {rank}] " if self.prefixed else ""
        folder = self.rank_folder(placement, rank)
        if folder and self.tee.include(local_rank, descriptor):
            prefix = prefix or string.Template(self.tee_prefix).safe_substitute(
                role_name=placement.role.name,
                rank=rank,
                local_rank=local_rank,
                hostname=socket.gethostname(),
            )
            return Route(shown, prefix, folder / _FILE_NAMES[descriptor])
        if folder and self.redirects.include(local_rank, descriptor):
            return Route(False, "", folder / _FILE_NAMES[descriptor])
        return Route(shown, prefix, None)
