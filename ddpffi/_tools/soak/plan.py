"""What one trial does, drawn from a seed."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

FAULTS = ("kill", "stop", "interrupt", "starve")
# Nothing that works takes this long, even on a busy machine.
HANG_SECONDS = 20.0


class AbandonedError(Exception):
    """The ranks cannot go on. Any arguments are the name of the problem and a text."""


@dataclass(frozen=True)
class Trial:
    """One job, and the one fault that it suffers."""

    number: int
    seed: int
    backend: str
    size: int
    fault: str
    victim: int
    # `delay` counts from the start of the rendezvous, or else from the end of `steps_before`.
    during_rendezvous: bool
    steps_before: int
    delay: float
    rank_0_serves_store: bool
    timeout: float
    # Each rank's host.
    topology: tuple[int, ...]

    def __str__(self) -> str:
        moment = "the rendezvous began" if self.during_rendezvous else f"step {self.steps_before}"
        hosts = f" and the hosts {self.topology}" if any(self.topology) else ""
        return (
            f"trial {self.number} ({self.fault} rank {self.victim} of {self.size} on "
            f"{self.backend}{hosts}, {self.delay * 1000:.1f} ms after {moment})"
        )


def draw_trial(
    seed: int,
    number: int,
    backends: Sequence[str],
    faults: Sequence[str],
    timeout: float,
    hosts: int = 1,
) -> Trial:
    """Return trial `number` of the run with this seed."""
    rng = random.Random(f"{seed}/{number}")
    size, fault = rng.randint(2, 4 if hosts == 1 else 6), rng.choice(faults)
    during_rendezvous = rng.random() < 0.2 and fault != "starve"
    # Where no timeout is needed to end the wait, a short one would only hide a hang.
    needs_timeout = fault == "stop" or during_rendezvous
    backend = rng.choice(backends)
    return Trial(
        number=number,
        seed=rng.getrandbits(32),
        backend="auto" if backend == "shm" and hosts > 1 else backend,
        size=size,
        fault=fault,
        victim=rng.randrange(size),
        during_rendezvous=during_rendezvous,
        steps_before=rng.randrange(4),
        delay=0.1 * rng.random() ** 2,
        rank_0_serves_store=rng.random() < 0.5,
        timeout=timeout if needs_timeout else 10 * HANG_SECONDS,
        topology=tuple(rng.randrange(hosts) for _ in range(size)),
    )
