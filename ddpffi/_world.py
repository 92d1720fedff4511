"""The default process group, and the subgroups made from it."""

from dataclasses import dataclass, field

from ddpffi.errors import InvalidArgumentError
from ddpffi.process_group import ProcessGroup


@dataclass
class _World:
    group: ProcessGroup | None = None
    subgroups: list[ProcessGroup] = field(default_factory=list)

    @property
    def initialized(self) -> bool:
        # A forked child inherits the parent's group as a closed one, and may make its own.
        return self.group is not None and not self.group.closed

    def default(self) -> ProcessGroup:
        if self.group is None:
            raise InvalidArgumentError(
                "there is no default process group: call ddpffi.distributed.init_process_group()"
            )
        return self.group


world = _World()
