"""The files that a user commits beside a target: its pinned contract and its known findings."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, Self

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.harness.config.table import Settings, find_settings, read_settings
from moehunt.harness.jobs import TargetInfo
from moehunt.harness.targets.resolve import split_name
from moehunt.reports.records.contracts import PinnedContract, PinnedFunction, PinnedPath, load_contract
from moehunt.reports.records.findings import Failure
from moehunt.reports.records.known import KnownFinding, Versions, load_known

# The adapters' own contracts and known findings, by file name.
SHIPPED = {path.name: path for path in (Path(__file__).parents[1] / "adapters").glob("*/*.json")}
MISSING_SITE = "lost "  # starts the stored `site` of a pinned function or parameter that is gone
FileKind = Literal["contract", "known"]


def own_file(target: str, kind: FileKind, settings: Settings | None = None) -> Path:
    """The user's file: beside the target's source, or for a module or an adapter beside the settings."""
    place, attribute = split_name(target)
    if place.endswith(".py"):
        return Path(place).with_name(f"{Path(place).stem}.{attribute}.{kind}.json")
    beside = (settings or find_settings(Path.cwd())).file or Path()
    return beside.parent / f"{target.replace(':', '.')}.{kind}.json"


def _find(target: str, kind: FileKind, settings: Settings) -> Path | None:
    own = own_file(target, kind, settings)
    return own if own.exists() else SHIPPED.get(f"{target}.{kind}.json")


def is_shipped(known: KnownFinding) -> bool:
    """Whether it is one of the adapters' own, even if it is in the user's copy of their file."""
    return any((each.id, each.case) == (known.id, known.case) for each in _shipped_known())


@cache
def _shipped_known() -> list[KnownFinding]:
    return [
        each for name, path in SHIPPED.items() if name.endswith(".known.json") for each in load_known(path)
    ]


def known_in_json(target: str, named: Path | None, settings: Settings) -> tuple[KnownFinding, ...]:
    """The known findings in the file `named`, or else in the user's or the shipped file for `target`."""
    file = named or _find(target, "known", settings)
    return load_known(file) if file else ()


def _known(target: str, named: Path | None, settings: Settings) -> tuple[KnownFinding, ...]:
    """Those of the file `named` alone, or else those of the target's file and of the settings."""
    if named and not named.is_file():
        raise InvalidInput(f"there is no file of known findings {named}; `moehunt accept` writes one")
    if named and named.suffix == ".toml":
        return read_settings(named).known_findings(target)
    listed = () if named else settings.known_findings(target)
    return tuple({each.id: each for each in (*known_in_json(target, named, settings), *listed)}.values())


@dataclass(frozen=True)
class Baseline:
    """What a run compares a target with. In the methods, `index` picks one of the functions in `info`."""

    contract: PinnedContract | None = None
    known: tuple[KnownFinding, ...] = ()
    any_rounding: bool = False  # while a contract is being pinned

    @classmethod
    def of(
        cls,
        target: str,
        contract: Path | None = None,
        known: Path | None = None,
        settings: Settings | None = None,
    ) -> Self:
        """Load `target`'s baseline. The files `contract` and `known` replace its default ones."""
        settings = settings or find_settings(Path.cwd())
        if contract and not contract.is_file():
            raise InvalidInput(f"there is no contract {contract}; `moehunt fingerprint --pin` writes one")
        contract = contract or _find(target, "contract", settings)
        return cls(load_contract(contract) if contract else None, _known(target, known, settings))

    @classmethod
    def for_pinning(cls, target: str, known: Path | None) -> Self:
        return cls(known=_known(target, known, find_settings(Path.cwd())), any_rounding=True)

    @property
    def _functions(self) -> dict[str, PinnedFunction]:
        return self.contract.functions if self.contract else {}

    def pinned(self, info: TargetInfo, index: int) -> PinnedFunction | None:
        """Functions are matched by name, but a target's only function may be renamed."""
        if len(self._functions) == len(info.signatures) == 1:
            return next(iter(self._functions.values()))
        return self._functions.get(info.signatures[index].name)

    def paths(self, info: TargetInfo, index: int) -> dict[str, PinnedPath]:
        """The code paths that are pinned for this device's architecture, by name."""
        function = self.pinned(info, index)
        return function.paths.get(info.architecture, {}) if function else {}

    def path_of(self, info: TargetInfo, index: int, case: Case) -> str | None:
        """The name of the pinned path whose probe is `case`."""
        return next((name for name, path in self.paths(info, index).items() if path.case == case), None)

    def accepted(self, info: TargetInfo, index: int) -> frozenset[tuple[str, str]] | None:
        """Each (step, rounding) that is pinned on any path and any GPU. None accepts all."""
        if self.any_rounding:
            return None
        function = self.pinned(info, index)
        paths = [path for each in function.paths.values() for path in each.values()] if function else []
        return frozenset(each for path in paths for each in (path.rounds or {}).items())

    def losses(self, info: TargetInfo) -> Iterator[tuple[Failure, PinnedPath]]:
        """A failure for each pinned function or parameter that is gone, with one of the function's paths."""
        present = {id(self.pinned(info, index)): each for index, each in enumerate(info.signatures)}
        for name, function in self._functions.items():
            sample = next((path for paths in function.paths.values() for path in paths.values()), None)
            if sample is None:
                continue
            if signature := present.get(id(function)):
                for parameter in (each for each in function.parameters if each not in signature.parameters):
                    summary = f"{parameter} is gone from the signature of {name}"
                    yield _missing("dropped option", summary, parameter), sample
            elif info.architecture in function.paths:
                summary = f"the target no longer has its function {name}"
                yield _missing("missing symbol", summary, name), sample

    def notes_on_known(self, info: TargetInfo) -> Iterator[str]:
        """Names the known findings that are for other versions of a package than the one that runs."""
        ids: dict[str, list[str]] = {}
        for known in self.known:
            for mismatch in _mismatches(known.versions, info):
                ids.setdefault(mismatch, []).append(known.id)
        for mismatch, some in ids.items():
            subject = f"finding {some[0]} is" if len(some) == 1 else f"findings {', '.join(some)} are"
            yield f"known {subject} for {mismatch}: such a bug may be fixed here, or show as a new finding"

    def notes_on_pins(self, info: TargetInfo) -> Iterator[str]:
        """Says so if the pins are for another version of a package than the one that runs."""
        versions = self.contract.versions.get(info.architecture, {}) if self.contract else {}
        for mismatch in _mismatches(versions, info):
            yield (
                f"the pinned rounding is for {mismatch}: a changed rounding may be a change between "
                "these versions, and no bug; `moehunt fingerprint --pin` pins this one"
            )

    def repinned(
        self,
        info: TargetInfo,
        paths: Mapping[int, dict[str, PinnedPath]],
        packages: Collection[str] | None = None,
    ) -> PinnedContract:
        """The contract with `paths`, by function index, for this architecture. Other architectures' stay.

        It records the running versions of `packages`, and of those that it named before. With None, as when
        only some paths are pinned anew, its versions stay.
        """
        here = info.architecture
        functions = {
            name: PinnedFunction(function.parameters, elsewhere)
            for name, function in self._functions.items()
            if len(self._functions) > 1
            and (elsewhere := {gpu: each for gpu, each in function.paths.items() if gpu != here})
        }
        for index, signature in enumerate(info.signatures):
            before = pinned.paths if (pinned := self.pinned(info, index)) else {}
            functions[signature.name] = PinnedFunction(signature.parameters, before | {here: paths[index]})
        versions = dict(self.contract.versions) if self.contract else {}
        if packages is not None:
            names = sorted({*packages, *versions.pop(here, ())})
            if running := {name: release for name in names if (release := _release(name, info))}:
                versions[here] = {name: (release,) for name, release in running.items()}
        return PinnedContract(functions, versions)


def _release(package: str, info: TargetInfo) -> str:
    """Empty if the target has not imported `package`."""
    return info.environment.get(package, "").partition("+")[0]


def _mismatches(versions: Versions, info: TargetInfo) -> Iterator[str]:
    for package, releases in versions.items():
        if (running := _release(package, info)) and running not in releases:
            yield f"{package} {' and '.join(releases)}, and this is {running}"


def _missing(kind: str, summary: str, name: str) -> Failure:
    evidence = "the pinned contract has it"
    return Failure(check="contract", kind=kind, summary=summary, evidence=evidence, site=MISSING_SITE + name)


def refusal_of_pinned_path(reason: str) -> Failure:
    summary = f"a pinned path is now refused: {reason}"
    return Failure(check="contract", kind="wrongly refused input", summary=summary, site="refused")
