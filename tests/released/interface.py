"""Facts about public names that programs rely on. A later version may add facts, but drop none."""

import argparse
import importlib
import inspect
import pkgutil
import re

# The words that a released option has offered as its choices.
_CHOICES = ("static", "c10d")


def _is_plain(value):
    return value is None or isinstance(value, int | float | str | tuple)


def _signature_facts(function):
    required = []
    for place, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{place}:*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{place}:{name}"
        if parameter.default is parameter.empty:
            required.append(name)
        else:
            yield f"{name}={parameter.default!r}" if _is_plain(parameter.default) else f"{name}=..."
    # As one fact, so that a new required parameter changes it.
    yield f"needs({','.join(required)})"


def _accepts(action, word):
    try:
        return (action.type or str)(word) in (action.choices or [word])
    except (argparse.ArgumentTypeError, ValueError):
        return False


def _defaults_of_run(parser):
    """Its options take their defaults after the environment and each other have been read."""
    defaults = parser.parse_args(["program"])
    importlib.import_module("ddpffi._cli.run_options").complete(defaults)
    defaults.least_nodes, defaults.nnodes = defaults.nnodes
    rendezvous = importlib.import_module("ddpffi._cli.run")._rendezvous(defaults)
    defaults.join_timeout = rendezvous.join_timeout
    defaults.heartbeat_timeout = rendezvous.heartbeat_timeout
    return defaults


def _command_facts(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"ddpffi._cli.{command}").add_arguments(parser)
    defaults = _defaults_of_run(parser) if command == "run" else parser.parse_args([])
    for action in parser._actions:
        default = getattr(defaults, action.dest, None)
        for flag in action.option_strings:
            yield from (flag, f"{flag}={default!r}", f"{flag}={action.default!r}")
            if isinstance(default, float) and default.is_integer():
                yield f"{flag}={default:.0f}"
            yield from (f"{flag}:{word}" for word in _CHOICES if _accepts(action, word))


def facts_of(name):
    """`name` is "module:attribute.attribute", or a command such as "ddpffi run"."""
    if " " in name:
        return list(_command_facts(name.split()[1]))
    value = pkgutil.resolve_name(name)
    if inspect.isclass(value):
        # A class's own module is in its pickles. Private bases and Python's own may change.
        promised = r"builtins|(ddpffi|torch)(\.[a-z]\w*)*"
        bases = [each for each in value.__mro__[1:-1] if re.fullmatch(promised, each.__module__)]
        return [f"is:{each.__module__}.{each.__name__}" for each in [value, *bases]]
    if inspect.isfunction(inspect.unwrap(value)) or inspect.ismethod(value):
        return list(_signature_facts(value))
    if isinstance(value, property):
        return ["readable", "writable"] if value.fset else ["readable"]
    return [repr(value)] if isinstance(value, int | str) and "__version__" not in name else []
