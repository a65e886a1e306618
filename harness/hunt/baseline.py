"""The files that a user commits beside a target: its pinned contract and its known findings."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from moehunt.cases.errors import InvalidInput
from moehunt.harness.config.table import Settings, find_settings, read_settings
from moehunt.harness.jobs import TargetInfo
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.targets.signature import Signature
from moehunt.reports.records.contracts import PinnedContract, PinnedFunction, PinnedPath, load_contract
from moehunt.reports.records.findings import Failure
from moehunt.reports.records.known import KnownFinding, load_known

# By file name. Each lies in its adapter's folder.
SHIPPED = {path.name: path for path in (Path(__file__).parents[1] / "adapters").glob("*/*.json")}


def own_file(target: str, kind: str, settings: Settings | None = None) -> Path:
    """Beside the target's file. For a module or an adapter: beside the settings, or in the current folder."""
    place, attribute = split_name(target)
    if place.endswith(".py"):
        return Path(place).with_name(f"{Path(place).stem}.{attribute}.{kind}.json")
    beside = (settings or find_settings(Path.cwd())).file or Path()
    return beside.parent / f"{target.replace(':', '.')}.{kind}.json"


def _find(target: str, kind: str, settings: Settings) -> Path | None:
    own = own_file(target, kind, settings)
    return own if own.exists() else SHIPPED.get(f"{target}.{kind}.json")


def filed_findings(target: str, named: Path | None, settings: Settings) -> tuple[KnownFinding, ...]:
    file = named or _find(target, "known", settings)
    return load_known(file) if file else ()


def _known(target: str, named: Path | None, settings: Settings) -> tuple[KnownFinding, ...]:
    """A file that is named is the only one. Otherwise the settings add to the target's own."""
    if named and not named.is_file():
        raise InvalidInput(f"there is no file of known findings {named}; `moehunt accept` writes one")
    if named and named.suffix == ".toml":
        return read_settings(named).known_findings(target)
    listed = () if named else settings.known_findings(target)
    return tuple({each.id: each for each in (*filed_findings(target, named, settings), *listed)}.values())


@dataclass(frozen=True)
class Baseline:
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
    ) -> "Baseline":
        settings = settings or find_settings(Path.cwd())
        if contract and not contract.is_file():
            raise InvalidInput(f"there is no contract {contract}; `moehunt fingerprint --pin` writes one")
        contract = contract or _find(target, "contract", settings)
        return cls(load_contract(contract) if contract else None, _known(target, known, settings))

    @classmethod
    def for_pinning(cls, target: str, known: Path | None) -> "Baseline":
        return cls(known=_known(target, known, find_settings(Path.cwd())), any_rounding=True)

    def pinned(self, description: TargetInfo, entry: int) -> PinnedFunction | None:
        """A target's only function may be renamed; one of several is known by its name."""
        functions = self.contract.functions if self.contract else {}
        if len(functions) == len(description.signatures) == 1:
            return next(iter(functions.values()))
        return functions.get(description.signatures[entry].name)

    def paths(self, description: TargetInfo, entry: int) -> dict[str, PinnedPath]:
        function = self.pinned(description, entry)
        return function.paths.get(description.architecture, {}) if function else {}

    def accepted(self, description: TargetInfo, entry: int) -> frozenset[tuple[str, str]] | None:
        """Every rounding that was pinned, on any path and any card."""
        if self.any_rounding:
            return None
        function = self.pinned(description, entry)
        paths = [path for each in function.paths.values() for path in each.values()] if function else []
        return frozenset(each for path in paths for each in (path.rounds or {}).items())

    def losses(self, description: TargetInfo) -> Iterator[tuple[Failure, PinnedPath]]:
        """The pinned functions and parameters that the target no longer has."""
        present: dict[int, Signature] = {
            id(self.pinned(description, entry)): each for entry, each in enumerate(description.signatures)
        }
        for name, function in self.contract.functions.items() if self.contract else ():
            sample = next((path for paths in function.paths.values() for path in paths.values()), None)
            if sample is None:
                continue
            if interface := present.get(id(function)):
                for parameter in (each for each in function.parameters if each not in interface.parameters):
                    summary = f"{parameter} is gone from the signature of {name}"
                    yield _lost("dropped option", summary, parameter), sample
            elif description.architecture in function.paths:
                yield _lost("missing symbol", f"the target no longer has its function {name}", name), sample


def _lost(kind: str, summary: str, name: str) -> Failure:
    return Failure(
        check="contract",
        kind=kind,
        summary=summary,
        evidence="the pinned contract has it",
        site=f"lost {name}",
    )


def refusal_of_pinned_path(reason: str) -> Failure:
    summary = f"a pinned path is now refused: {reason}"
    return Failure(check="contract", kind="wrongly refused input", summary=summary, site="refused")
