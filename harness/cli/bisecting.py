"""The command that finds the guilty commit."""

from typer import Typer

app = Typer()
