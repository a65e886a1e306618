"""Known findings: bugs that the user accepted, with a reason. They are shown, and do not fail a run."""

from math import isclose
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.versioned import load, store
from moehunt.reports.records.extent import Extent
from moehunt.reports.records.findings import CaseFile, Failure, checked_case

KNOWN_FORMAT = "moehunt-known"
# From a package's name in `Run.environment` to its releases, each without a build suffix such as +cu130.
Versions = dict[str, tuple[str, ...]]


class Defect(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """What docs/defects.md says of a finding that ships with an adapter. The texts are Markdown."""

    # A published model, uncommon settings, no model that we know; or it is no fault of the package.
    reach: Literal["published", "uncommon", "none", "no_defect"]
    who: Annotated[str, Meta(min_length=1)]  # the models or settings, or what keeps every model from it
    seen_on: str  # the device: "H200", "CPU", "interpreter"
    example: str = ""  # empty: the finding's own case
    wrong: str
    right: str


class KnownFinding(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    id: str
    reason: Annotated[str, Meta(min_length=1)]
    case: Case
    after: tuple[Case, ...] = ()
    failure: Failure
    flaky: bool = False
    extent: Extent | None = None
    versions: Versions = field(default_factory=dict)  # in which it was seen
    defect: Defect | None = None

    def as_case_file(self) -> CaseFile:
        return CaseFile(
            case=self.case,
            after=self.after,
            failure=self.failure,
            flaky=self.flaky,
            extent=self.extent,
            note=self.reason,
        )

    def is_same_finding(self, other: "KnownFinding") -> bool:
        """Whether they differ at most in their id, their reason, and what only one of them has measured."""
        mine, theirs = self.failure, other.failure
        ratios = mine.error_ratio, theirs.error_ratio
        return (
            (self.case, self.after) == (other.case, other.after)
            and (mine.check, mine.site, mine.mistake_code) == (theirs.check, theirs.site, theirs.mistake_code)
            and (not (ratios[0] and ratios[1]) or isclose(ratios[0], ratios[1], rel_tol=0.1))
            and (not (self.extent and other.extent) or self.extent.conditions == other.extent.conditions)
        )


class KnownFindings(Struct, frozen=True, forbid_unknown_fields=True):
    findings: tuple[KnownFinding, ...]


def save_known(findings: tuple[KnownFinding, ...], path: Path) -> None:
    store(path, KNOWN_FORMAT, KnownFindings(findings))


def load_known(path: Path) -> tuple[KnownFinding, ...]:
    findings = load(path, KNOWN_FORMAT, KnownFindings).findings
    for finding in findings:
        try:
            if "/" in finding.id or not finding.id.isprintable():
                raise InvalidInput("an id is used as a file name, so it takes no slash or control character")
            for case in (*finding.after, finding.case):
                checked_case(case)
        except InvalidInput as error:
            raise InvalidInput(f"{path}: {finding.id}: {error}") from error
    return findings
