"""`moehunt accept`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.cases.errors import InvalidInput
from moehunt.harness.cli.arguments import (
    Known,
    TargetOption,
)
from moehunt.harness.config.editing import add_known
from moehunt.harness.config.known import known_from
from moehunt.harness.config.table import find_settings
from moehunt.harness.hunt.baseline import filed_findings, own_file
from moehunt.harness.targets.resolve import split_name
from moehunt.reports.records.findings import load_case
from moehunt.reports.records.known import save_known

app = Typer(add_completion=False, rich_markup_mode=None)


def accept(finding: Path, *, target: str, reason: str, known: Path | None) -> int:
    if not finding.is_file():
        raise InvalidInput(f"{finding} is no file; name a finding's, as in its replay command")
    saved, settings = load_case(finding), find_settings(Path.cwd())
    split_name(target)
    if not reason.strip():
        raise InvalidInput("--reason must say why the finding is accepted")
    entry = known_from(saved, finding, reason.strip(), target)
    file = known or (settings.known and settings.file) or own_file(target, "known", settings)
    if file.suffix == ".toml":
        add_known(file, entry, target)
    else:
        # A user's own file replaces the one shipped with an adapter, so it starts from that one.
        earlier = () if known and not known.exists() else filed_findings(target, known, settings)
        save_known((*(each for each in earlier if each.id != entry.id), entry), file)
    print(f"{entry.id} is now a known finding in {file}")
    return 0


@app.command("accept")
def command(
    finding: Annotated[Path, Argument(help="A finding's case file.")],
    reason: Annotated[str, Option(help="Why it is accepted.")],
    target: TargetOption = "triton",
    known: Known = None,
) -> int:
    """Add a finding to the known ones, which are shown but do not fail a run."""

    return accept(finding, target=target, reason=reason, known=known)
