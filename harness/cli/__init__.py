"""The `moehunt` command. A subcommand's module is imported only when it runs, so `--help` stays quick."""

import sys
import tempfile
import traceback
from importlib import import_module, metadata
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any, NoReturn, get_type_hints

import typer
from typer.core import TyperCommand
from typer.main import get_command

from moehunt.cases.errors import InvalidInput
from moehunt.harness.cli.common.interrupts import interruptible

_HELP = ["-h", "--help"]

# Each is a module of this package.
COMMANDS = {
    "hunt": "Generate cases, judge them, and shrink and save what fails.",
    "compare": "Run the same cases through an old and a new target, and say what changed.",
    "check": "Run one layer of a real checkpoint through the target and the reference.",
    "describe": "Say how a model's MoE layers are read, from its config.json alone.",
    "fingerprint": "Infer from its outputs where the target rounds, on each code path.",
    "accept": "Add a finding to the known ones, which are shown but do not fail a run.",
    "faults": "Plant known bugs in a copy of the built-in kernels, and show which the hunt catches.",
    "replay": "Rerun saved cases, and say which are fixed and which still fail.",
    "bench": "Check targets on real model shapes, then time them side by side.",
    "tune": "Search the built-in kernels' tiles on this GPU, and write the table that the layer reads.",
    "bisect": "Find the commit or release that introduced a finding, a changed rounding or a slowdown.",
    "report": "Write one offline page from the stored runs: the latest nightly verdict, and the history.",
    "nightly": "Hunt, time the target and plant the faults, then add all to the history and write its page.",
    "targets": "List the adapters and the targets that packages add, with what is installed here.",
}


def load_command(name: str) -> Any:
    """Imports the subcommand `name`, and returns its click command."""
    return get_command(import_module(f"{__name__}.{name}").app)


def option_types(name: str) -> dict[str, Any]:
    """The keys of `[tool.moehunt.NAME]`: the subcommand's options, except the target, which all share."""
    command = load_command(name)
    types = get_type_hints(command.callback)
    options = (each.name for each in command.params if each.param_type_name == "option")
    return {option: types[option] for option in options if option != "target"}


class _LazyCommand(TyperCommand):
    """A subcommand's line in the help. When it is run, it loads the real one and applies the settings."""

    def make_context(self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any) -> Any:
        from moehunt.harness.config.table import Settings, find_settings, overridden

        name, command = str(self.name), load_command(str(self.name))
        settings = Settings() if set(_HELP) & set(args) else find_settings(Path.cwd(), option_types)
        parameters = {each.name: each for each in command.params}
        defaults = settings.for_command(name, parameters)
        try:
            context = command.make_context(info_name, args, parent, default_map=defaults)
        except typer.BadParameter as error:
            if error.param and error.ctx and _source(error.ctx, str(error.param.name)) == "DEFAULT_MAP":
                error.param_hint = f"{error.param.name} in [tool.moehunt.{name}] of {settings.file}"
            raise
        values, default_target = context.params, settings.options.get("target")
        if default_target and "targets" in values and not values["targets"]:
            values["targets"] = [default_target]  # click takes no default for a list of arguments
        # Which settings apply depends on the target and on the other flags, which are known only now.
        named = (values.get("targets") or ())[-1 if name == "compare" else 0 :]  # NEW comes last
        target = values.get("target") or next(iter(named), default_target or "triton")
        given = {each: values[each] for each in values if _source(context, each) == "COMMANDLINE"}
        applicable = overridden(settings.for_target(defaults, target), given)
        if name == "bisect" and {"case", "bench"} & applicable.keys() and "only" not in given:
            applicable.pop("only", None)  # it narrows a hunt, and these run none
        values |= {each: parameters[each].default for each in defaults.keys() - applicable.keys()}
        return context


def _source(context: Any, parameter: str) -> str:
    return str(context.get_parameter_source(parameter).name)


app = typer.Typer(
    help="A differential tester and regression hunter for fused Mixture-of-Experts layers.\n\n"
    "Start with `moehunt hunt kernel.py:my_moe`. Defaults may live in [tool.moehunt] of pyproject.toml.\n\n"
    "Exit 0: nothing found. 1: findings. 2: wrong usage, bad input or an internal error.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": _HELP},
)
for _name, _summary in COMMANDS.items():
    app.command(_name, cls=_LazyCommand, short_help=_summary)(lambda: None)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"moehunt {metadata.version('moehunt')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None: ...


def run(words: list[str]) -> Any:
    """Runs the command line `words`, and returns its exit code. Errors are raised, not printed."""
    return get_command(app).main(words, prog_name="moehunt", standalone_mode=False)


def main() -> NoReturn:
    if isinstance(sys.stdout, TextIOWrapper) and (
        sys.stdout.errors == "strict" or sys.stdout.encoding == "ascii"
    ):
        sys.stdout.reconfigure(errors="backslashreplace")  # a path may have letters that the locale lacks
    words = sys.argv[1:] or ["--help"]
    try:
        with interruptible():
            sys.exit(run(words))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except typer.TyperException as error:
        command = f"moehunt {words[0]}" if words[0] in COMMANDS else "moehunt"
        message = f"{error.format_message().rstrip('.')} (see `{command} --help`)"
    except (InvalidInput, OSError) as error:
        message = str(error)
    except Exception as error:  # noqa: BLE001 (Python would exit with 1, which means findings)
        message = f"internal error: {str(error) or type(error).__name__}; report it with {_saved(error)}"
    print(f"moehunt: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(2)


def _saved(error: Exception) -> str:
    """Writes the traceback to a temporary file, or to stderr on a full disk, and says where it is."""
    try:
        with tempfile.NamedTemporaryFile(
            "w", prefix="moehunt-error-", suffix=".txt", delete=False, errors="backslashreplace"
        ) as file:
            traceback.print_exception(error, file=file)
    except OSError:
        traceback.print_exception(error)
        return "the traceback above"
    return file.name
