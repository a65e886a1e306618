"""Deduplication: two bugs give two findings, and one bug gives one, however many cases it fails."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain

from moehunt.cases.case import DEFAULTS, SIZES, Case
from moehunt.cases.fields import DISTRIBUTIONS, MAGNITUDES, failure_kind
from moehunt.harness.hunt.triage.attempts import (
    VALUES,
    Attempt,
    AttemptRunner,
    OutOfTime,
    Symptom,
    can_cause,
    is_alike,
    symptom_of,
)
from moehunt.reports.records.extent import Condition, Extent, FailureRate
from moehunt.reports.records.findings import CAST, DIFFERENCES, WRONG_RESULT, Failure

# Their `site` names the bug. Telling hangs apart would take minutes, so a new one stands for all.
_IDENTIFIED_BY_SYMPTOM = ("exception", "contract", "damage", "claim", "inputs", "hang", *DIFFERENCES)
_ACROSS_OPS = ("exception", "contract", "hang")  # any other failure of another stage is another bug


@dataclass(frozen=True)
class FailureSignature:
    """A symptom and the conditions that trigger it. A new finding has one for each way it was seen."""

    finding_id: str
    failure: Failure
    case: Case
    functions: frozenset[int] = frozenset()  # the target's functions for which the conditions hold
    conditions: Sequence[Condition] = ()
    stateful: bool = False  # it fails only after earlier calls
    rate: FailureRate | None = None  # set if it is flaky

    @property
    def symptom(self) -> Symptom:
        return symptom_of(self.failure)

    def explains(self, failure: Failure, case: Case, functions: Collection[int]) -> bool:
        """Whether this bug alone would make `case` fail with `failure` in one of `functions`."""
        if self.stateful or symptom_of(failure) != self.symptom or self._is_of_another_op(case):
            return False
        if failure.check in _IDENTIFIED_BY_SYMPTOM:
            return True
        is_met = all(each.is_met_by(case) for each in self.conditions)
        is_possible = self.rate is not None or can_cause(self.failure, failure, case)
        return is_met and is_possible and not self.functions.isdisjoint(functions)

    def would_explain(self, failure: Failure, case: Case, function: int) -> bool:
        """Whether it would explain the failure if `function`, where it was not seen yet, had this bug too."""
        is_elsewhere = bool(self.functions) and function not in self.functions
        return is_elsewhere and bool(self._options()) and self.explains(failure, case, self.functions)

    def is_same_bug(self, new: "FailureSignature") -> bool:
        """Whether `new`, just shrunk, belongs to this earlier finding. The strongest evidence decides."""
        if self._is_of_another_op(new.case):
            return False
        if self.stateful or new.stateful:  # these have no conditions to compare
            return self.stateful == new.stateful and self.symptom == new.symptom
        if (self.rate is None) != (new.rate is None):
            return False
        if (same := self._same_diagnosis(new)) is not None:
            return same
        if (same := self._same_options(new)) is not None:
            return same
        return self._covers(new) or new._covers(self) or self._same_triggers(new)

    def _is_of_another_op(self, case: Case) -> bool:
        return case.op != self.case.op and self.failure.check not in _ACROSS_OPS

    def _covers(self, other: "FailureSignature") -> bool:
        return self.explains(other.failure, other.case, other.functions)

    def _same_diagnosis(self, other: "FailureSignature") -> bool | None:
        """Whether both are a cast in one stage, or one mistake. None if the diagnoses do not settle it."""
        mine, theirs = self.failure, other.failure
        if mine.kind == theirs.kind == CAST and mine.stage == theirs.stage != "":
            return True
        # Within one function, a failure with no diagnosis may still come from the diagnosed bug.
        apart = bool(self.functions and other.functions) and self.functions.isdisjoint(other.functions)
        codes = mine.mistake_code, theirs.mistake_code
        return codes[0] == codes[1] if all(codes) or (apart and any(codes)) else None

    def _same_options(self, other: "FailureSignature") -> bool | None:
        """If both need the same options: whether they share a failing value of each. Otherwise None."""
        mine, theirs = self._options(), other._options()
        if not mine or mine.keys() != theirs.keys():
            return None
        checks = self.failure.check, other.failure.check
        comparable = self.symptom == other.symptom or "contract" not in checks
        return comparable and all(mine[name] & theirs[name] for name in mine)

    def _same_triggers(self, other: "FailureSignature") -> bool:
        """For failures that need no option: whether the same sizes, dtypes or distributions trigger them."""
        if self._options() or other._options() or self._triggers() != other._triggers():
            return False
        if not self._triggers() and self.functions.isdisjoint(other.functions):
            return False
        # At a tile's edge, one bug may give a wrong value, an out-of-bounds access or a crash.
        same_site = (self.failure.check, self.failure.site) == (other.failure.check, other.failure.site)
        return (
            same_site
            or is_alike(self.failure, other.failure)
            or any(each.is_edge for each in self.conditions)
        )

    def _options(self) -> dict[str, set[object]]:
        return {each.name: {each.value, *each.failing} for each in self.conditions if each.is_option}

    def _triggers(self) -> set[str]:
        """The sizes with an edge, and the other fields off their default. All magnitudes count as one."""
        return {
            "magnitude" if each.name in MAGNITUDES else each.name
            for each in self.conditions
            if each.is_edge or (each.name not in SIZES and each.value != DEFAULTS.get(each.name))
        }


def is_as_recorded(recorded: Failure, failure: Failure) -> bool:
    """Whether a saved case still fails for the same reason. Its job must name the mistake as `suspect`."""
    alike = recorded.check == failure.check and symptom_of(recorded) == symptom_of(failure)
    return alike and recorded.mistake_code in ("", failure.mistake_code)


def kind_from_conditions(failure: Failure, extent: Extent) -> str:
    """The failure's kind. For a wrong result that matches no mistake, the conditions are the best clue."""
    if symptom_of(failure) != VALUES or failure.kind != WRONG_RESULT:
        return failure.kind
    needed = {
        each.name for each in extent.conditions if each.confirmed and each.value != DEFAULTS.get(each.name)
    }
    if kind := failure_kind(needed.intersection(DISTRIBUTIONS)):  # the values decide, whatever the sizes
        return kind
    if any(each.is_edge and each.name != "top_k" for each in extent.conditions):
        return "shape edge"
    return failure_kind(needed) or failure.kind


class Deduplicator:
    """Attributes failures to the run's new findings. `runner_for` gives a runner that ignores --only."""

    def __init__(self, runner_for: Callable[[Failure], AttemptRunner]) -> None:
        self.signatures: list[FailureSignature] = []
        self._runner_for = runner_for

    def match(self, failure: Failure, attempt: Attempt) -> FailureSignature | None:
        """The signature that explains the failure, or None. The steps with the fewest attempts come first."""
        case, index, runner = attempt.case, attempt.job.function_index, self._runner_for(failure)
        alike = [each for each in self.signatures if each.symptom == runner.symptom]
        explaining = [each for each in alike if each.explains(failure, case, [index])]
        if steady := next((each for each in explaining if each.rate is None), None):
            return steady
        unsure = [
            *explaining,
            *(each for each in alike if each.stateful or each.would_explain(failure, case, index)),
        ]
        with suppress(OutOfTime):
            return next((each for each in unsure if self._is_cause(each, attempt, runner)), None)
        return unsure[0]

    def functions_with_other_bugs(self, failure: Failure, attempt: Attempt) -> set[int]:
        """The other functions in which an earlier finding would make this case fail too."""
        case, index = attempt.case, attempt.job.function_index
        others = (each.functions for each in self.signatures if each.would_explain(failure, case, index))
        return set(chain.from_iterable(others))

    def _is_cause(self, signature: FailureSignature, attempt: Attempt, runner: AttemptRunner) -> bool:
        if signature.stateful:
            return not runner.in_fresh_process(attempt)
        if signature.rate:
            return runner.is_flaky_too(attempt, runner.failure, signature.rate)
        # Another function has the bug too if the case needs each of its options, and makes the same mistake.
        options = (each for each in signature.conditions if each.is_option)
        varied = [runner.varied(attempt, {each.name: each.passing[0]}, [each.name]) for each in options]
        verdicts = runner.verdicts([each for each in varied if each and each.case != attempt.case])
        if any(map(runner.fails, verdicts)) or not any(map(runner.passes, verdicts)):
            return False
        mistake = signature.failure.mistake_code
        if mistake and ((found := runner.diagnosis(attempt, mistake)) is None or found.code != mistake):
            return False
        self.signatures.append(replace(signature, functions=frozenset([attempt.job.function_index])))
        return True
