"""The options of `ddpffi run`. Each option of torchrun works, or says what to do instead."""

import argparse
import contextlib
import ipaddress
import os
import re
import signal
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ddpffi._launch import gpus, numa
from ddpffi._launch.environment import usable_cores
from ddpffi._launch.logs import Streams
from ddpffi._launch.supervisor import SHUTDOWN_SECONDS, SHUTDOWN_VARIABLE
from ddpffi._tools.cli.options import UsageError, integer, list_of, seconds

_MAX_RANKS_PER_NODE = 1024
_HOST_NAME = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)
_Invalid = argparse.ArgumentTypeError


def host(text: str) -> str:
    """Parse a host's name or address. IPv6 may be in brackets."""
    text = text.strip()
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(bare)
        return bare
    if len(text) > 253 or not _HOST_NAME.fullmatch(text):
        raise _Invalid(f"{text!r} is not a host's name or address")
    return text


def _endpoint(text: str) -> tuple[str, int | None] | None:
    if not (text := text.strip()):
        return None
    with contextlib.suppress(ValueError, _Invalid):
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text:
            return host(parts.hostname), parts.port
    raise _Invalid(f"{text!r} is not HOST, HOST:PORT or [IPV6]:PORT")


def _rank_count(text: str) -> int:
    word = text.strip().lower()
    if word == "cpu":
        return usable_cores()
    if word == "auto":
        return gpus.count_accelerators() or usable_cores()
    if not word.isidentifier():
        return integer(1, _MAX_RANKS_PER_NODE)(text)
    count = gpus.count() if word == "gpu" else gpus.count_accelerators(word)
    if count == 0:
        raise _Invalid(
            f"{text!r} is not a number, and torch has no such device: use a number, cpu or auto"
        )
    return count


def _node_counts(text: str) -> tuple[int, int]:
    counts = [integer(1, 65536)(part) for part in text.split(":", 1)]
    if counts[0] > counts[-1]:
        raise _Invalid(f"{text!r} is not MIN:MAX, since its first number is the greater")
    return counts[0], counts[-1]


def _switch(text: str) -> bool:
    word = text.strip().lower()
    if word not in ("1", "true", "t", "yes", "y", "0", "false", "f", "no", "n"):
        raise _Invalid(f"{text!r} is neither 1 nor 0")
    return word[0] in "1ty"


def _seconds_or_zero(text: str) -> float:
    return 0.0 if re.fullmatch(r"0+\.?0*", text.strip()) else seconds(text)


def _one_of(*words: str, advice: str = "") -> Callable[[str], str]:
    def parse(text: str) -> str:
        if (word := text.strip().lower()) not in words:
            raise _Invalid(f"{text!r} is not supported: use {advice or ' or '.join(words)}")
        return word

    return parse


def _signal(text: str) -> signal.Signals:
    number = signal.Signals.__members__.get(f"SIG{text.upper().removeprefix('SIG')}")
    if number in (None, signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD):
        raise _Invalid(f"{text!r} is not a signal that the launcher can pass on")
    return signal.Signals(number)


def _streams(text: str) -> Streams:
    try:
        if ":" not in text:
            return Streams(default=integer(0, 3)(text))
        pairs = (item.split(":") for item in text.split(","))
        return Streams(by_rank={integer(0)(rank): integer(0, 3)(mask) for rank, mask in pairs})
    except (ValueError, _Invalid):
        raise _Invalid(
            f"{text!r} is not 0 (none), 1 (stdout), 2 (stderr) or 3 (both), "
            "nor one of those for each local rank, as in 0:1,1:3"
        ) from None


def _local_ranks(text: str) -> list[int]:
    return list_of(integer(0))(text) if text.strip() else []


def _no_filters(text: str) -> None:
    if text:
        raise _Invalid("filtered copies are not supported: use --tee, and grep the ranks' files")


# The keys of --rdzv-conf. Some are accepted and ignored, since they tune only torchrun's own
# rendezvous or store.
_CONFIGURATION: dict[str, Callable[[str], Any]] = {
    "join_timeout": seconds,
    "timeout": seconds,
    "is_host": _switch,
    "keep_alive_interval": seconds,
    "keep_alive_max_attempt": integer(1),
    "read_timeout": seconds,
    "last_call_timeout": _seconds_or_zero,
    "close_timeout": seconds,
    "heartbeat_timeout": seconds,
    "store_type": _one_of("tcp"),
    "use_libuv": _switch,
}


def _configuration(text: str) -> dict[str, Any]:
    settings = {}
    for item in filter(str.strip, text.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if key.lower() not in _CONFIGURATION:
            raise _Invalid(f"{key!r} is not supported: use {', '.join(_CONFIGURATION)}")
        try:
            settings[key.lower()] = _CONFIGURATION[key.lower()](value)
        except _Invalid as error:
            raise _Invalid(f"{key}: {error}") from None
    return settings


class _Option(NamedTuple):
    """The last of `flags` is the long form. An option with no `metavar` takes no value."""

    flags: str
    metavar: str
    parse: Callable[[str], Any]
    default: str | None
    summary: str

    @property
    def name(self) -> str:
        return self.flags.rpartition("--")[2].replace("-", "_")


def _flag(flags: str, summary: str) -> _Option:
    return _Option(flags, "", _switch, "0", summary)


_HIDDEN = argparse.SUPPRESS
# fmt: off
_OPTIONS = [
    _Option("--nproc-per-node", "N", _rank_count, "1",
            "ranks on this host; also cpu, gpu, xpu or auto"),
    _flag("-m --module", "PROGRAM is a Python module"),
    _flag("--no-python", "PROGRAM is any executable"),
    _flag("--run-path", "PROGRAM is a Python script, whatever the two above say"),
    _flag("--replace-gloo", "run on ddpffi every torch.distributed group that would use Gloo"),
    _Option("--role", "NAME", str, "default", "the ROLE_NAME within which ROLE_RANK counts"),
    _Option("--numa-binding", "MODE", _one_of(*numa.MODES), None,
            f"bind each rank to CPUs: {', '.join(numa.MODES)}"),
    _flag("--virtual-local-rank", "show each rank only its own GPU, with a LOCAL_RANK of 0"),

    _flag("--standalone", "one host, on a free loopback port"),
    _Option("--nnodes", "N", _node_counts, "1", "hosts in the job, or MIN:MAX if some come late"),
    _Option("--node-rank", "N", integer(0), None, "this host's number (default: order of arrival)"),
    _Option("--master-addr", "HOST", str, "127.0.0.1", "node 0's address"),
    _Option("--master-port", "PORT", integer(0, 65535), None,
            "node 0's port (default: a free one, or 29500 with several nodes)"),
    _Option("--rdzv-endpoint", "HOST[:PORT]", _endpoint, None, "takes the place of the two above"),
    _Option("--local-addr", "HOST", host, None, "on node 0, the address of the ranks' store"),
    _Option("--rdzv-id", "ID", str, None, "the job's name, which all its nodes must give"),
    _Option("--rdzv-backend", "NAME", _one_of("static", "c10d"), None,
            "static or c10d, which mean the same here"),
    _Option("--rdzv-conf", "KEY=VALUE,...", _configuration, "", "torchrun's rendezvous settings"),
    _Option("--join-timeout", "SECONDS", seconds, None,
            "how long to wait for the other nodes (default: 600)"),
    _Option("--heartbeat-timeout", "SECONDS", seconds, None,
            "silence after which a node is lost (default: 60)"),

    _Option("--on-failure", "ACTION", _one_of("restart", "replace", "continue"), "restart",
            "restart all ranks, replace the one that failed, or continue without it"),
    _Option("--max-restarts", "N", integer(0), "0",
            "how often to restart all ranks, or to replace one"),
    _Option("--monitor-interval", "SECONDS", seconds, "0.1", "time between checks of the ranks"),
    _Option("--shutdown-timeout", "SECONDS", _seconds_or_zero, str(SHUTDOWN_SECONDS),
            "how long the job's processes have to exit, once it has ended or is told to"),
    _Option("--signals-to-handle", "NAME,...", list_of(_signal), None,
            "more signals that go to the ranks and end the job"),

    _flag("--prefix-output", "start each line of output with its rank"),
    _Option("--log-dir", "FOLDER", str, None, "where the files of --redirects and --tee go"),
    _Option("-r --redirects", "STREAMS", _streams, "0",
            "write to files instead: 1 is stdout, 2 stderr and 3 both; or by rank, as in 0:1,1:3"),
    _Option("-t --tee", "STREAMS", _streams, "0", "write to files as well"),
    _Option("--log-line-prefix-template", "TEXT", str, "[${role_name}${local_rank}]:",
            "starts each line of --tee; may also hold ${rank} and ${hostname}"),
    _Option("--local-ranks-filter", "N,...", _local_ranks, "", "show only these ranks' output"),

    # Every rank is a new process, so the start method changes nothing.
    _Option("--start-method", "NAME", _one_of("spawn", "fork", "forkserver"), None, _HIDDEN),
    # A node waits for the others for as long as they live.
    _Option("--exit-barrier-timeout", "SECONDS", _seconds_or_zero, None, _HIDDEN),
    _Option("--print-completion", "SHELL", _one_of(advice="--help"), None, _HIDDEN),
    _Option("--logs-specs", "NAME", _one_of("default", advice="--log-dir, --redirects and --tee"),
            None, _HIDDEN),
    _Option("--event-log-handler", "NAME", _one_of("null", advice="the launcher's standard error"),
            None, _HIDDEN),
    _Option("--duplicate-stdout-filters", "TEXT", _no_filters, None, _HIDDEN),
    _Option("--duplicate-stderr-filters", "TEXT", _no_filters, None, _HIDDEN),
]
# fmt: on
_OLDER_VARIABLES = {
    "shutdown_timeout": [SHUTDOWN_VARIABLE],
    "log_line_prefix_template": ["TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"],
}
# torchrun's variables that ask for what this launcher lacks.
_REFUSED_VARIABLES = {
    "TORCHELASTIC_ENABLE_FILE_TIMER": "a watchdog for torch's timers",
    "TORCHELASTIC_HEALTH_CHECK_PORT": "a health check server",
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": "a watch for ranks in uninterruptible sleep",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "a store that rank 0 serves",
}


def declare(parser: argparse.ArgumentParser) -> None:
    """Declare the options. Those that are not given are left to `complete`."""
    for option in _OPTIONS:
        settings: dict[str, Any] = {"dest": option.name, "default": argparse.SUPPRESS}
        summary = option.summary
        if not option.metavar:
            settings["action"] = "store_true"
        else:
            settings.update(metavar=option.metavar, type=option.parse)
            summary += f" (default: {option.default})" if option.default else ""
        parser.add_argument(*option.flags.split(), help=summary, **settings)
        if "_" in option.name:
            parser.add_argument(f"--{option.name}", help=_HIDDEN, **settings)


def complete(args: argparse.Namespace) -> None:
    """Give each missing option the value of its `PET_` variable, or else its default."""
    for name, feature in _REFUSED_VARIABLES.items():
        if not re.fullmatch(r"0*\.?0*", os.environ.get(name, "").strip()):
            raise UsageError(
                f"{name} asks for {feature}, which is not supported: use torchrun, or unset it"
            )
    for option in _OPTIONS:
        if hasattr(args, option.name):
            continue
        variables = [f"PET_{option.name.upper()}", *_OLDER_VARIABLES.get(option.name, [])]
        variable = next((name for name in variables if os.environ.get(name, "").strip()), None)
        text = os.environ[variable].strip("\r\n") if variable else option.default
        try:
            setattr(args, option.name, None if text is None else option.parse(text))
        except _Invalid as error:
            raise UsageError(f"the environment variable {variable}: {error}") from None
