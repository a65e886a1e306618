"""The command that lists the targets."""

from typer import Typer

app = Typer()


@app.command()
def targets() -> int:
    """List the adapters and the targets that packages add, with what is installed here."""
    from moehunt.harness.commands.targets import list_targets

    return list_targets()
