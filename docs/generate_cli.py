"""Writes docs/cli.md from the commands' own help. Run it as `python docs/generate_cli.py`."""

import inspect
import re
from collections import Counter
from pathlib import Path

from moehunt.harness.cli import COMMANDS, load_command

PAGE = Path(__file__).with_name("cli.md")
INTRODUCTION = """# Commands

`python docs/generate_cli.py` writes this page from the commands' `--help`. Any option can get a default in
the [settings](settings.md). `python -m moehunt.harness` is the same as `moehunt`.

| exit code | meaning |
|---|---|
| 0 | nothing was found |
| 1 | there are findings, or the run [proved nothing](hunting.md#read-the-summary) |
| 2 | wrong usage, bad input, or an internal error of moehunt |
| 3 | a bisection was inconclusive |
| 130 | interrupted with nothing found |
"""
TABLE_HEAD = "| argument | meaning |\n|---|---|"


def escaped(text):
    return re.sub(r"([*|<])", r"\\\1", text)


def row(parameter):
    """How the parameter is typed, and its help."""
    is_option = parameter.param_type_name == "option"
    names = ", ".join([*parameter.opts, *parameter.secondary_opts]) if is_option else parameter.name.upper()
    meaning = parameter.help or ""
    if parameter.required:
        meaning += " [required]"
    elif parameter.default not in (None, False) and parameter.default is not True:
        meaning += f" [default: {parameter.default}]"
    return f"`{names} {parameter.metavar}`" if parameter.metavar else f"`{names}`", escaped(meaning.strip())


def table(rows):
    return "\n".join([TABLE_HEAD, *(f"| {usage} | {meaning} |" for usage, meaning in rows)])


def text():
    commands = {name: load_command(name) for name in COMMANDS}
    rows = {
        name: [row(each) for each in command.params if not each.hidden] for name, command in commands.items()
    }
    # Of several meanings that one name has, only the most common is shared.
    counts = Counter(each for own in rows.values() for each in own)
    meanings = {usage: meaning for (usage, meaning), count in counts.most_common()[::-1] if count > 1}
    shared = [each for each in counts if each in meanings.items()]
    parts = [INTRODUCTION.strip(), "## Shared arguments", table(shared)]
    for name, command in commands.items():
        parts += [f"## {name}", escaped(inspect.cleandoc(command.help))]
        if common := [each[0] for each in rows[name] if each in shared]:
            parts.append(f"Shared: {', '.join(common)}.")
        if own := [each for each in rows[name] if each not in shared]:
            parts.append(table(own))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
