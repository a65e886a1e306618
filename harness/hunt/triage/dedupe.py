"""Deduplication: two bugs give two findings, and one bug gives one, however many cases it fails."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from moehunt.cases.case import DEFAULTS, SIZES, Case
from moehunt.cases.fields import INCIDENTAL, MAGNITUDES, active_options, failure_kind
from moehunt.harness.hunt.triage.attempts import VALUES, Attempt, AttemptRunner, Symptom, symptom_of
from moehunt.harness.hunt.triage.conditions import Condition, can_be_varied, find_conditions
from moehunt.reports.records.findings import CAST, WRONG_RESULT, Failure

IDENTIFIED_BY_SYMPTOM = ("exception", "contract", "damage", "claim", "inputs")  # their `site` names the bug


@dataclass(frozen=True)
class FailureSignature:
    """A symptom and the conditions that trigger it. A finding has one for each way in which it was seen."""

    finding_id: str
    failure: Failure
    case: Case
    functions: frozenset[int] = frozenset()  # the target's functions for which the conditions hold
    conditions: Sequence[Condition] = ()
    stateful: bool = False  # it fails only after earlier calls
    known: bool = False

    @property
    def symptom(self) -> Symptom:
        return symptom_of(self.failure)

    def explains(self, failure: Failure, case: Case, functions: Collection[int]) -> bool:
        """Whether this bug alone would make `case` fail with `failure` in one of `functions`."""
        if self.stateful or symptom_of(failure) != self.symptom:
            return False
        # Telling hangs apart would take minutes, so a new hang stands for all. An accepted one does not.
        if failure.check in IDENTIFIED_BY_SYMPTOM or (failure.check == "hang" and not self.known):
            return True
        # A case too large to vary has no conditions, and must not match every small case for that.
        if can_be_varied(case) and not can_be_varied(self.case):
            return False
        is_met = all(each.is_met_by(case) for each in self.conditions)
        return is_met and not self.functions.isdisjoint(functions)

    def would_explain(self, failure: Failure, case: Case, function: int) -> bool:
        """Whether it would explain the failure if `function`, where it was not seen yet, had this bug too."""
        is_elsewhere = bool(self.functions) and function not in self.functions
        return is_elsewhere and bool(self._options()) and self.explains(failure, case, self.functions)

    def is_same_bug(self, new: "FailureSignature") -> bool:
        """Whether `new`, just shrunk, belongs to this earlier finding. The strongest evidence decides."""
        if self.stateful or new.stateful:  # these have no conditions to compare
            return self.stateful == new.stateful and self.symptom == new.symptom
        if (same := self._same_diagnosis(new)) is not None:
            return same
        if self.known and self.symptom != new.symptom:  # accepting a wrong value does not accept a crash
            return False
        if self.known and not can_be_varied(self.case):  # it must not excuse a bug that small cases show
            return self._covers(new)
        if (same := self._same_options(new)) is not None:
            return same
        return self._covers(new) or new._covers(self) or self._same_triggers(new)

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
        return same_site or self.symptom == other.symptom or any(each.is_edge for each in self.conditions)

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


def kind_from_conditions(failure: Failure, conditions: Sequence[Condition]) -> str:
    """The failure's kind. For a wrong result that matches no mistake, the conditions are the best clue."""
    if symptom_of(failure) != VALUES or failure.kind != WRONG_RESULT:
        return failure.kind
    if any(each.is_edge and each.name != "top_k" for each in conditions):
        return "shape edge"
    needed = {each.name for each in conditions if each.value != DEFAULTS.get(each.name)}
    return failure_kind(needed) or failure.kind


class Deduplicator:
    """Attributes failures to earlier findings. `runner_for` gives a runner that --only does not restrict."""

    def __init__(self, runner_for: Callable[[Failure], AttemptRunner]) -> None:
        self.signatures: list[FailureSignature] = []
        # Known findings. Their conditions are not stored, and are found only when a failure calls for it.
        self.pending: list[tuple[FailureSignature, Attempt]] = []
        self._runner_for = runner_for

    def match(self, failure: Failure, attempt: Attempt) -> FailureSignature | Attempt | None:
        """The signature that explains the failure, or None. The steps with the fewest attempts come first.

        An `Attempt` is the case without the options of another function's bug, if it still fails.
        """
        case, index = attempt.case, attempt.job.function_index
        options = {*active_options(case), *INCIDENTAL}
        likely = [each for each in self.pending if options.issuperset(active_options(each[0].case))]
        elsewhere = []
        for signature in chain(list(self.signatures), self._resolved(failure, likely)):
            if signature.explains(failure, case, [index]):
                return signature
            if signature.would_explain(failure, case, index):
                elsewhere.append(signature)
        for signature in elsewhere:
            if found := self._if_shared(signature, failure, attempt):
                return found
        self.resolve_pending(failure, index)
        return next((each for each in self.signatures if each.explains(failure, case, [index])), None)

    def functions_with_other_bugs(self, failure: Failure, attempt: Attempt) -> set[int]:
        """The other functions in which an earlier finding would make this case fail too."""
        case, index = attempt.case, attempt.job.function_index
        others = (each.functions for each in self.signatures if each.would_explain(failure, case, index))
        return set(chain.from_iterable(others))

    def resolve_pending(self, failure: Failure, index: int) -> None:
        """Find the conditions of the known findings in function `index` that have `failure`'s symptom."""
        list(self._resolved(failure, [each for each in self.pending if index in each[0].functions]))

    def _resolved(
        self, failure: Failure, pending: Sequence[tuple[FailureSignature, Attempt]]
    ) -> Iterator[FailureSignature]:
        for signature, attempt in pending:
            if signature.symptom == symptom_of(failure):
                self.pending.remove((signature, attempt))
                conditions, _ = find_conditions(self._runner_for(failure), attempt, signature.failure.check)
                self.signatures.append(replace(signature, conditions=conditions))
                yield self.signatures[-1]

    def _if_shared(
        self, signature: FailureSignature, failure: Failure, attempt: Attempt
    ) -> FailureSignature | Attempt | None:
        """This function has the bug too if the case needs each of its options, and makes the same mistake."""
        runner, mistake = self._runner_for(failure), signature.failure.mistake_code
        options = (each for each in signature.conditions if each.is_option)
        varied = [runner.varied(attempt, {each.name: each.passing[0]}, [each.name]) for each in options]
        without_option = [each for each in varied if each and each.case != attempt.case]
        verdicts = runner.verdicts(without_option)
        for each, verdict in zip(without_option, verdicts, strict=True):
            if runner.fails(verdict):
                return each if len(active_options(each.case)) < len(active_options(attempt.case)) else None
        if not any(map(runner.passes, verdicts)):
            return None
        if mistake:
            diagnosed = runner.verdicts([attempt.with_case(attempt.case, explain=True, suspect=mistake)])[0]
            if diagnosed.failure is None or diagnosed.failure.mistake_code != mistake:
                return None
        self.signatures.append(replace(signature, functions=frozenset([attempt.job.function_index])))
        return self.signatures[-1]
