"""`moehunt accept`."""

from pathlib import Path

import msgspec

from moehunt.cases.errors import InvalidInput
from moehunt.harness.hunt.terms import Terms, own_file
from moehunt.reports.findings import load_case
from moehunt.reports.known import KnownFinding, save_known


def accept(finding: Path, *, target: str, reason: str, known: Path | None) -> int:
    saved, file = load_case(finding), known or own_file(target, "known")
    if not reason.strip():
        raise InvalidInput("--reason must say why the finding is accepted")
    if saved.failure is None:
        raise InvalidInput(f"{finding} is a case, but records no failure to accept")
    if saved.failure.check == "contract":
        raise InvalidInput(
            f"{finding} is a change of contract; accept it with `moehunt fingerprint {target} --pin`"
        )
    if saved.source is not None:
        raise InvalidInput(
            f"{finding} needs the checkpoint {saved.source.checkpoint}, which a hunt does not run"
        )
    # A user's own file replaces the one shipped with an adapter, so it starts from that one.
    earlier = () if known and not known.exists() else Terms.of(target, known=known).known
    entry = KnownFinding(
        id=finding.stem,
        reason=reason.strip(),
        case=saved.case,
        after=saved.after,
        failure=msgspec.structs.replace(saved.failure, evidence=""),
    )
    save_known((*(each for each in earlier if each.id != entry.id), entry), file)
    print(f"{entry.id} is now a known finding in {file}")
    return 0
