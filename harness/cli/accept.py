"""`moehunt accept`."""

from itertools import count
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Argument, Option, Typer

from moehunt.cases.errors import InvalidInput
from moehunt.harness.cli.common import arguments as args
from moehunt.harness.config.editing import add_known
from moehunt.harness.config.table import find_settings, known_from, read_settings
from moehunt.harness.hunt.baseline import Baseline, known_in_json, own_file
from moehunt.harness.targets.resolve import split_name
from moehunt.reports.records.findings import load_case
from moehunt.reports.records.known import save_known

app = Typer(add_completion=False, rich_markup_mode=None)


@app.command("accept")
def command(
    finding: Annotated[Path, Argument(help="A finding's case file.")],
    reason: Annotated[str, Option(help="Why it is accepted.")],
    target: args.TargetOption = "triton",
    known: args.Known = None,
) -> int:
    """Add a finding to the known ones, which are shown but do not fail a run."""
    if not finding.is_file():
        raise InvalidInput(f"{finding} is no file; name the case file from a finding's replay command")
    saved, settings = load_case(finding), find_settings(Path.cwd())
    split_name(target)  # raises if it is misspelt
    if not reason.strip():
        raise InvalidInput("--reason must say why the finding is accepted")
    accepted = known_from(saved, finding, reason.strip(), target)
    file = known or (settings.known and settings.file) or own_file(target, "known", settings)
    if file.suffix == ".toml":
        earlier = read_settings(file).known_findings(target) if file.exists() else ()
    else:  # a user's own file replaces the one shipped with an adapter, so it starts as a copy of that one
        earlier = () if known and not known.exists() else known_in_json(target, known, settings)
    in_use = earlier if known else (*earlier, *Baseline.of(target, settings=settings).known)
    taken = {each.id for each in in_use if not each.is_same_finding(accepted)}
    if accepted.id in taken:
        name = next(name for number in count(2) if (name := f"{accepted.id}-{number}") not in taken)
        print(f"{accepted.id} already names a different known finding, which stays; this one is {name}")
        accepted = replace(accepted, id=name)
    if file.suffix == ".toml":
        add_known(file, accepted, target)
    else:
        save_known((*(each for each in earlier if each.id != accepted.id), accepted), file)
    print(f"{accepted.id} is now a known finding in {file}")
    return 0
