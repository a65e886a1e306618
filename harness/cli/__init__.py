"""The `moehunt` command. Each command imports its own code, so that `--help` stays quick."""

import signal
import sys
from importlib import import_module
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup
from typer.main import get_command, get_group

_HELP = ["-h", "--help"]

# Each is a module of this package, which is imported only when the command is used.
COMMANDS = {
    "hunt": "Generate cases, judge them, and shrink and save what fails.",
    "check": "Put one layer of a real checkpoint through the target and the reference.",
    "fingerprint": "Read from its outputs where the target rounds, on each code path.",
    "accept": "Add a finding to the known ones, which are shown but do not fail a run.",
    "faults": "Plant known bugs in a copy of the built-in kernels, and show which the hunt catches.",
    "replay": "Rerun saved cases: fixed, or still failing.",
    "bench": "Judge targets on real model shapes, then time them side by side.",
    "tune": "Search the built-in kernels' tiles on this GPU, and write the table that the layer reads.",
    "bisect": "Find the commit or release that brought a finding, a changed rounding or a slowdown.",
    "report": "Write one offline page from the stored runs: the last night's verdict, and the history.",
    "nightly": "Hunt, time the target and plant the faults, then add all to the history and write its page.",
    "targets": "List the adapters and the targets that packages add, with what is installed here.",
}


def load_command(name: str) -> Any:
    """The click command of this name, with its options."""
    return get_command(import_module(f"{__name__}.{name}").app)


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, name: str) -> Any:
        return TyperCommand(name, short_help=COMMANDS[name]) if name in COMMANDS else None

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        self.commands = {name: self.get_command(ctx, name) for name in COMMANDS}  # for "did you mean"
        name, _, rest = super().resolve_command(ctx, args)
        return name, load_command(str(name)), rest


app = typer.Typer(
    cls=_Commands,
    help="A differential tester and regression hunter for fused Mixture-of-Experts layers.\n\n"
    "Start with `moehunt hunt kernel.py:my_moe`. Defaults may live in [tool.moehunt] of pyproject.toml.\n\n"
    "Exit 0: nothing found. 1: findings. 2: wrong usage, bad input or a fault of moehunt's own.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": _HELP},
)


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
    if name not in COMMANDS or set(_HELP) & set(rest):
        return group.main(words, prog_name="moehunt", standalone_mode=False)
    from moehunt.harness.config.defaults import with_settings
    from moehunt.harness.config.table import find_settings

    settings = find_settings(Path.cwd())
    rest, defaults = with_settings(settings, load_command(name), rest) if settings.file else (rest, {})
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
