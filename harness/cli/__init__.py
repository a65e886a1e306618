"""The `moehunt` command. Each command imports its own code, so that `--help` stays quick."""

import signal
import sys
from typing import NoReturn

import typer

from moehunt.harness.cli import benching, bisecting, hunting, replaying, reporting, tuning

app = typer.Typer(
    help="A differential tester and regression hunter for fused Mixture-of-Experts layers.\n\n"
    "Exit 0: nothing found. 1: findings. 2: wrong usage, bad input or a fault of moehunt's own.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _commands in (hunting, replaying, benching, tuning, bisecting, reporting):
    app.add_typer(_commands.app)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a CI job's timeout keeps the findings too
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="moehunt", standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:  # noqa: BLE001 (exit 1 means findings, so nothing may leave by Python's default)
        _fail(error)


def _fail(error: Exception) -> NoReturn:
    import traceback

    from moehunt.cases.errors import InvalidInput

    if hasattr(error, "format_message"):  # a usage error, of whichever click typer has
        message = error.format_message()
    elif isinstance(error, InvalidInput | OSError):
        message = str(error)
    else:
        traceback.print_exception(error)
        message = f"a fault of moehunt's own: {error}"
    print(f"moehunt: {' '.join(message.split())}", file=sys.stderr)
    sys.exit(2)
