"""The command that measures speed."""

from typer import Typer

app = Typer()
