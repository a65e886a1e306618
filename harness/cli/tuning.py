"""The command that searches the built-in kernels' tiles."""

from typer import Typer

app = Typer()
