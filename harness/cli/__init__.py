"""The `moehunt` command. Each command imports its own code, so that `--help` stays quick."""

import signal
import sys
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.main import get_group

from moehunt.harness.cli import benching, bisecting, hunting, listing, replaying, reporting, tuning

_HELP = ["-h", "--help"]

app = typer.Typer(
    help="A differential tester and regression hunter for fused Mixture-of-Experts layers.\n\n"
    "Start with `moehunt hunt kernel.py:my_moe`. Defaults may live in [tool.moehunt] of pyproject.toml.\n\n"
    "Exit 0: nothing found. 1: findings. 2: wrong usage, bad input or a fault of moehunt's own.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": _HELP},
)
for _commands in (hunting, replaying, benching, tuning, bisecting, reporting, listing):
    app.add_typer(_commands.app)
    for _command in _commands.app.registered_commands:  # whole, where click would cut it short
        _command.short_help = (_command.callback.__doc__ or "").partition("\n")[0]


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"moehunt {version('moehunt')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None: ...


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a CI job's timeout keeps the findings too
    if isinstance(sys.stdout, TextIOWrapper) and (
        sys.stdout.errors == "strict" or sys.stdout.encoding == "ascii"
    ):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may have letters that the locale lacks
    try:
        sys.exit(run(sys.argv[1:] or ["--help"]))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:  # noqa: BLE001 (exit 1 means findings, so nothing may leave by Python's default)
        _fail(error)


def run(words: list[str]) -> Any:
    """The command's exit code. What the words leave open comes from `[tool.moehunt]`."""
    group, (name, *rest) = get_group(app), words
    if name not in group.commands or set(_HELP) & set(rest):
        return group.main(words, prog_name="moehunt", standalone_mode=False)
    from moehunt.harness.settings.defaults import with_settings
    from moehunt.harness.settings.table import find_settings

    settings = find_settings(Path.cwd())
    rest, defaults = with_settings(settings, group.commands[name], rest) if settings.file else (rest, {})
    try:
        return group.main([name, *rest], "moehunt", standalone_mode=False, default_map={name: defaults})
    except typer.BadParameter as error:
        if error.param and error.param.name in defaults:
            error.param_hint = f"{error.param.name} in [tool.moehunt.{name}] of {settings.file}"
        raise


def _fail(error: Exception) -> NoReturn:
    from moehunt.cases.errors import InvalidInput

    if hasattr(error, "format_message"):  # a usage error, of whichever click typer has
        command = getattr(getattr(error, "ctx", None), "command_path", "moehunt")
        message = f"{error.format_message().rstrip('.')} (see `{command} --help`)"
    elif isinstance(error, InvalidInput | OSError):
        message = str(error)
    else:
        message = f"a fault of moehunt's own: {str(error) or type(error).__name__}; {_traceback_kept(error)}"
    print(f"moehunt: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(2)


def _traceback_kept(error: Exception) -> str:
    import tempfile
    import traceback

    try:
        with tempfile.NamedTemporaryFile(
            "w", prefix="moehunt-fault-", suffix=".txt", delete=False, errors="backslashreplace"
        ) as file:
            traceback.print_exception(error, file=file)
    except OSError:
        traceback.print_exception(error)
        return "report it with the traceback above"
    return f"report it with {file.name}"
