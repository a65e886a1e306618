"""The commands that read and add to the history."""

from typer import Typer

app = Typer()
