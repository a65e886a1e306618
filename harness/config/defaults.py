"""Settings as the defaults of one command line."""

import sys
from collections.abc import Sequence
from typing import Any

from moehunt.harness.config.table import Settings, overridden

_HUNTING = ("hunt", "fingerprint", "bisect", "nightly")
# Any other setting goes to each command that has such an option. These mean something else to some.
_COMMANDS_OF = {
    **dict.fromkeys(("examples", "time", "seed", "cases"), ("hunt",)),
    "only": _HUNTING,
    "workers": (*_HUNTING, "faults"),
    "timeout": (*_HUNTING, "replay", "check"),
}
_WITHOUT_PYTHON = ("bisect", "nightly", "bench")  # they run the target, but only in this environment


def with_settings(settings: Settings, command: Any, words: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The command's words, and a value for each option that they leave to the settings."""
    typed = command.make_context(command.name, list(words), resilient_parsing=True)
    given = {
        name: value
        for name, value in typed.params.items()
        if typed.get_parameter_source(name).name == "COMMANDLINE" and value not in ((), [])
    }
    names = {each.name for each in command.params}
    usual = settings.options.get("target")
    target = given.get("target") or next(iter(given.get("targets") or ()), None) or usual or "triton"
    if command.name in _WITHOUT_PYTHON and "python" in settings.for_target(settings.options, target):
        print(
            f"moehunt: warning: {command.name} does not use the python of {settings.file}, "
            "so the target runs in moehunt's own environment",
            file=sys.stderr,
        )
    shared = {
        name: value
        for name, value in settings.options.items()
        if name in names and command.name in _COMMANDS_OF.get(name, [command.name])
    }
    options = overridden(
        settings.for_target(overridden(shared, settings.commands.get(command.name, {})), target), given
    )
    if command.name == "bisect" and {"case", "bench"} & options.keys():  # there is nothing to narrow
        options.pop("only", None)
    # click takes no default for a list of arguments.
    first = [usual] if usual and "targets" in names - given.keys() else []
    return [*first, *words], {name: value for name, value in options.items() if name not in given}
