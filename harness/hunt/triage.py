"""From failing cases to findings: confirm, shrink, explain, and merge what is one bug."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec
from msgspec.structs import replace as changed

from moehunt.cases.case import Case
from moehunt.cases.dimensions import flatten
from moehunt.cases.space import Space
from moehunt.harness.hunt.attempts import VALUES, Attempt, Prober, symptom_of
from moehunt.harness.hunt.identity import Shape, kind_from_needs
from moehunt.harness.hunt.needs import Need, find_needs
from moehunt.harness.hunt.shrink import Shrinker
from moehunt.harness.protocol import STATISTICAL_CHECKS, Request
from moehunt.harness.workers.pool import Pool, Result
from moehunt.reports.findings import Failure, Finding
from moehunt.reports.known import KnownFinding
from moehunt.reports.run import Counts

FLAKY_TRIES = 5
_LISTED_PATHS = 4


class Triage:
    """`publish` gets each new finding and whether it can be replayed, and gives it back as it is to be kept."""

    def __init__(
        self, pool: Pool, spaces: Sequence[Space], counts: Counts, publish: Callable[[Finding, bool], Finding]
    ) -> None:
        self.findings: dict[str, Finding] = {}
        self._pool, self._spaces, self._counts, self._publish = pool, spaces, counts, publish
        self.wanted = spaces  # what --only leaves of them
        self._shapes: list[Shape] = []

    def add(self, result: Result, known: KnownFinding | None = None) -> Case | None:
        """If an earlier finding explains the failure: the case without that bug, where another may hide."""
        failure, case = result.verdict.failure, result.request.case
        assert failure is not None
        if known is None and (
            shape := next((each for each in self._shapes if each.explains(failure, case)), None)
        ):
            self._seen_again(shape.finding)
            return None if result.request.source else self._cured(result.request, shape.needs)
        after = () if known is None or not known.after else tuple(map(_bare, result.earlier))
        self._investigate(
            Attempt(_for_failure(result.request, failure), after), failure, result.earlier, known
        )
        return None

    def add_broken_contract(self, failure: Failure, case: Case, path: str | None = None) -> None:
        """The probe is the case, so there is nothing to shrink. What it needs is the list of paths."""
        name = self._record(
            Shape("", failure, case),
            Finding(id="", failure=failure, case=case, needs=tuple(filter(None, [path]))),
        )
        finding = self.findings[name]
        if (
            path
            and finding.failure.check == "contract"
            and path not in finding.needs
            and len(finding.needs) < _LISTED_PATHS
        ):
            self.findings[name] = changed(finding, needs=(*finding.needs, path))

    def keep(self, finding: Finding, *, replayable: bool = True) -> None:
        """A finding that needs no investigation."""
        self.findings[finding.id] = self._publish(finding, replayable)

    def _investigate(
        self, attempt: Attempt, failure: Failure, earlier: list[Request], known: KnownFinding | None
    ) -> None:
        stateful = any(shape.stateful for shape in self._shapes)
        prober = Prober(
            self._pool,
            self._spaces if known else self.wanted,
            self._counts,
            symptom_of(failure),
            fresh=stateful,
        )
        shrinker, flaky = Shrinker(prober, attempt), False
        needs: list[Need] = []
        try:
            # A hang is too dear to repeat more often than shrinking does.
            if not (failure.check == "hang" or attempt.after or prober.alone(attempt)):
                if shape := next(
                    (each for each in self._shapes if each.stateful and each.symptom == prober.symptom), None
                ):
                    self._seen_again(shape.finding)
                    return
                with_history = replace(attempt, after=tuple(map(_bare, earlier)))
                flaky = any(prober.alone(attempt) for _ in range(FLAKY_TRIES)) or not (
                    earlier and prober.alone(with_history)
                )
                attempt = shrinker.best = attempt if flaky else with_history
            if not (flaky or known or attempt.request.source):
                shrinker.run()
            if failure.check != "hang" and not flaky:
                confirmed = prober.alone(shrinker.best)
                if confirmed is None:  # it was shrunk with the help of chance, or of earlier calls
                    shrinker.best, confirmed = attempt, prober.alone(attempt)
                failure, flaky = confirmed or failure, confirmed is None
            roomy = shrinker.best
            if not (flaky or attempt.after or attempt.request.source):
                needs, roomy = find_needs(
                    prober, shrinker.best, sizes_matter=failure.check not in STATISTICAL_CHECKS
                )
            if prober.symptom == VALUES and not flaky:
                failure = self._explained(prober, shrinker.best, roomy) or failure
        except KeyboardInterrupt:
            self._conclude(shrinker.best, failure, needs, flaky, known)
            raise
        self._conclude(
            shrinker.best, changed(failure, kind=kind_from_needs(failure, needs)), needs, flaky, known
        )

    def _explained(self, prober: Prober, smallest: Attempt, roomy: Attempt) -> Failure | None:
        """On a few numbers several mistakes give the same output, so the larger case decides."""
        (wide,) = prober.verdicts([roomy.with_case(roomy.case, explain=True)])
        if wide.failure is None:
            return None
        mistake = wide.failure.mistake
        (narrow,) = prober.verdicts(
            [smallest.with_case(smallest.case, explain=bool(mistake), suspect=mistake)]
        )
        if narrow.failure is None or wide.failure.check != narrow.failure.check:
            return narrow.failure
        evidence = narrow.failure.evidence if narrow.failure.mistake == mistake else wide.failure.evidence
        return changed(wide.failure, evidence=evidence)

    def _conclude(
        self, attempt: Attempt, failure: Failure, needs: list[Need], flaky: bool, known: KnownFinding | None
    ) -> None:
        finding = Finding(
            id=known.id if known else "",
            failure=changed(failure, kind="stale state") if attempt.after else failure,
            case=attempt.case,
            after=tuple(each.case for each in attempt.after),
            source=attempt.request.source,
            needs=tuple(map(str, needs)),
            flaky=flaky,
            known=known.reason if known else None,
        )
        self._record(Shape("", failure, attempt.case, needs, stateful=bool(attempt.after)), finding)

    def _record(self, shape: Shape, finding: Finding) -> str:
        twin = next((each for each in self._shapes if each.is_same_bug(shape)), None)
        if twin is not None and finding.known is None:
            name = twin.finding
            self._seen_again(name)
        else:
            name = finding.id or self._new_id(finding)
            self.keep(changed(finding, id=name, first_seen=self._counts.judged))
        self._shapes.append(replace(shape, finding=name))
        return name

    def _seen_again(self, name: str) -> None:
        self.findings[name] = changed(self.findings[name], occurrences=self.findings[name].occurrences + 1)

    def _new_id(self, finding: Finding) -> str:
        """The same for the same shrunk failure, from run to run."""
        digest = hashlib.sha256(
            msgspec.json.encode([symptom_of(finding.failure), finding.case.replace(seed=0)])
        ).hexdigest()
        return next(
            name for length in range(4, len(digest)) if (name := f"F-{digest[:length]}") not in self.findings
        )

    def _cured(self, request: Request, needs: Sequence[Need]) -> Case | None:
        usable = [need for need in needs if need.is_option or need.is_edge] or list(needs)
        if not usable:
            return None
        need = usable[request.case.seed % len(usable)]
        value = max(need.passing) if need.is_edge else need.passing[0]
        return self.wanted[request.entry].settle(flatten(request.case) | {need.name: value}, [need.name])


def _bare(request: Request) -> Request:
    return Request(request.case, request.entry, request.source)


def _for_failure(request: Request, failure: Failure) -> Request:
    """Rounding is read again only where it is the failure."""
    if failure.rounds is None or request.rounding is None:
        return _bare(request)
    return replace(_bare(request), rounding=replace(request.rounding, hints=(failure.rounds,), pinned=None))
