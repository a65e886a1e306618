"""A failure, the finding that it becomes, and the case file that keeps it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.fields import parse_value
from moehunt.cases.files import read_object
from moehunt.cases.search.constraints import check_sizes, validate
from moehunt.cases.versioned import decode, store
from moehunt.reports.records.extent import Extent
from moehunt.reports.records.migration import error_ratio_of_v1, mistake_code_of_v1, relative_error_of_v1

# Which of the judge's checks failed.
Check = Literal[
    "exception",
    "crash",
    "hang",
    "output",
    "inputs",
    "bounds",
    "repeat",
    "finite",
    "budget",
    "rms",
    "mean",
    "rounding",
    "contract",
    "claim",
    "damage",
    "recorded",
    "refusal",
    "bits",
]
DIFFERENCES = ("refusal", "bits")  # these two are between OLD and NEW, and no bug of either

# The values of `Failure.kind` and `Failure.stage` that code tests for. They are stored, so they never change.
CAST, CHANGED_ROUNDING = "cast", "changed rounding"
WRONG_RESULT, NONDETERMINISM = "wrong result", "nondeterminism"
LOADING_STAGE, BACKWARD_STAGE = "loading", "backward"
EITHER_PASS = "forward or backward"  # a crash, a hang or a GPU's late error does not show which

_NAMED_BY_SITE = ("output", "inputs", "rounding", "contract", "claim", "damage")

ERROR_LEVELS = (1, 10, 100, 1000)  # multiples of the error budget


def printable(text: str) -> str:
    """`text` with NULs, other control characters and surrogates replaced, so that any file can hold it."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text)


class ErrorMap(Struct, frozen=True):
    """An output's errors, downsampled. A digit is how many `ERROR_LEVELS` are exceeded; 5 is NaN or inf."""

    tokens: int
    columns: int
    rows: tuple[Annotated[str, Meta(pattern="^[0-5]+$")], ...]


class Failure(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What went wrong on one case.

    `check`, `code`, `kind`, `stage` and `site` are identifiers, and never change their spelling.
    `summary`, `evidence` and `mistake` are for people, and may be reworded: never compare them.
    """

    check: Check
    code: str = ""  # the code of `mistake` if there is one; otherwise filled in from `check`
    kind: str  # the diagnosis: "cast", "dropped option", "memory" and so on
    summary: str
    evidence: str = ""
    stage: str = ""
    site: str = ""  # tells apart failures of one check: an exception's type and line, a signal, a claim
    mistake: str = ""  # the change to the reference that reproduces the output
    error_ratio: float | None = None  # error over budget of the worst element, where that is finite
    relative_error: float | None = None  # error over expected value of that element, unless that is 0
    rounds: dict[str, str] | None = None  # the target's rounding, if that is the failure
    errors: ErrorMap | None = None  # from the enlarged case that was diagnosed, not the shrunk one
    gradient: str = ""  # the parameter whose gradient is wrong, if the forward's outputs are right

    def __post_init__(self) -> None:
        for name in ("code", "summary", "evidence", "site", "mistake"):  # they quote the target
            structs.force_setattr(self, name, printable(getattr(self, name)))
        if self.relative_error is None and self.check == "budget":
            structs.force_setattr(self, "relative_error", relative_error_of_v1(self.evidence))
        if self.error_ratio is None and self.check == "budget":
            structs.force_setattr(self, "error_ratio", error_ratio_of_v1(self.evidence))
        if not self.code:
            named = f"{self.check}:{self.site}" if self.site and self.check in _NAMED_BY_SITE else self.check
            structs.force_setattr(self, "code", mistake_code_of_v1(self.mistake) if self.mistake else named)

    @property
    def mistake_code(self) -> str:
        """Empty where no simple mistake explains the output."""
        return self.code if self.mistake else ""

    def with_evidence_of(self, other: "Failure") -> "Failure":
        """This diagnosis, with what was measured in `other`."""
        ratio, relative = other.error_ratio, other.relative_error
        return structs.replace(self, evidence=other.evidence, error_ratio=ratio, relative_error=relative)


class Source(Struct, frozen=True):
    """A real checkpoint, for a case whose weights are not generated."""

    checkpoint: str
    layer: int


class Finding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One bug: its smallest failing case, and how often a run saw it."""

    id: str
    failure: Failure
    case: Case
    after: tuple[Case, ...] = ()  # the calls that must come first, in the same process
    source: Source | None = None
    needs: tuple[str, ...] = ()  # the conditions under which it fails, in words
    flaky: bool = False
    extent: Extent | None = None  # None: its conditions were not found
    first_seen: int = 0  # how many cases had been judged by then
    occurrences: int = 1
    replay: str = ""  # a shell command
    known: str | None = None  # the reason for which it is accepted


class CaseFile(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """A saved case. It names no code to import, so opening someone else's file runs nothing of theirs."""

    case: Case
    after: tuple[Case, ...] = ()
    source: Source | None = None
    failure: Failure | None = None  # what was seen when it was saved
    needs: tuple[str, ...] = ()
    flaky: bool = False
    extent: Extent | None = None
    note: str = ""

    def as_finding(self, name: str, failure: Failure, needs: tuple[str, ...]) -> Finding:
        """This case as the finding `name`, with the `failure` that it shows now and its conditions."""
        case, after, source = self.case, self.after, self.source
        extent = (
            self.extent
            if needs == self.needs and self.failure and failure.code == self.failure.code
            else None
        )
        return Finding(
            id=name,
            failure=failure,
            case=case,
            after=after,
            source=source,
            needs=needs,
            flaky=self.flaky,
            extent=extent,
        )


CASE_FORMAT = "moehunt-case"


def save_finding(finding: Finding, path: Path, note: str = "") -> None:
    content = CaseFile(
        case=finding.case,
        after=finding.after,
        source=finding.source,
        failure=structs.replace(finding.failure, errors=None),
        needs=finding.needs,
        flaky=finding.flaky,
        extent=finding.extent,
        note=note,
    )
    store(path, CASE_FORMAT, content)


def checked_case(case: Case) -> Case:
    """Validate a case from a file, including its family and format, which its type leaves as any string."""
    for name in ("family", "format"):
        parse_value(name, getattr(case, name))
    return validate(case)


def load_case(path: Path) -> CaseFile:
    return case_file_of(read_object(path), path)


def case_file_of(content: dict[str, Any], path: Path) -> CaseFile:
    try:
        saved = decode(content, CASE_FORMAT, CaseFile)
        for case in (*saved.after, saved.case):
            if saved.source:  # a real checkpoint need not meet the constraints on generated cases
                check_sizes(case, drawn_weights=False)
            else:
                validate(case)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from error
    return saved


def case_files(path: Path) -> list[Path]:
    """`path` itself if it is a file; otherwise the case files in that folder, or that run's findings."""
    if not path.exists():
        raise InvalidInput(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    folder = path / "findings" if (path / "run.json").exists() else path
    # macOS leaves a ._NAME beside each file that it copies.
    return sorted(folder.glob("[!.]*.[jJ][sS][oO][nN]"))
