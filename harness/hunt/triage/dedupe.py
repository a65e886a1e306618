"""Telling bugs apart: two bugs give two findings, and one bug gives one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from moehunt.cases.case import DEFAULTS, SIZES, Case
from moehunt.cases.fields import active_options
from moehunt.harness.hunt.triage.attempts import VALUES, Attempt, Prober, Symptom, symptom_of
from moehunt.harness.hunt.triage.conditions import SOFT, Need, can_be_varied, find_needs
from moehunt.reports.records.findings import Failure

TOLD_BY_SITE = ("exception", "contract", "damage", "claim", "inputs")
_SOFT_KINDS = {"hidden_values": "magnitude", "weight_values": "magnitude", "static_scales": "magnitude"}
_STAGES = {
    "routing": "scoring_func renormalize num_expert_group topk_group group_score e_score_correction_bias "
    "routed_scaling_factor router_jitter_noise expert_map empty_slots repeated_ids logit_values",
    "activation": "activation swiglu_limit swiglu_alpha swiglu_beta",
    "quantization": "format weight_bits weight_scales group_size block_rows zero_points act_order "
    "joint_order scale_dtype input_quant left_unquantized",
    "sharding": "tp_size ep_size",
    "layout": "row_padding fused_layout files other_layers",
    "cast": "topk_weights_dtype topk_ids_dtype out_dtype",
}


@dataclass(frozen=True)
class Shape:
    """One way in which a finding shows."""

    finding: str
    failure: Failure
    case: Case
    entries: frozenset[int] = frozenset()  # the target's functions in which its needs hold
    needs: Sequence[Need] = ()
    stateful: bool = False
    known: bool = False

    @property
    def symptom(self) -> Symptom:
        return symptom_of(self.failure)

    def explains(self, failure: Failure, case: Case, *entries: int) -> bool:
        """Whether this bug alone would make the case fail like that."""
        if self.stateful or symptom_of(failure) != self.symptom:
            return False
        if failure.check == "hang" and not self.known:  # telling hangs apart would take minutes
            return True
        if failure.check in TOLD_BY_SITE:
            return True
        if can_be_varied(case) and not can_be_varied(self.case):  # all that is known of it is its size
            return False
        return not self.entries.isdisjoint(entries) and all(need.is_met_by(case) for need in self.needs)

    def may_also_lie_in(self, entry: int, failure: Failure, case: Case) -> bool:
        """Whether it would explain the failure, if another of the target's functions had this bug too."""
        is_new_there = bool(self.entries) and entry not in self.entries
        return is_new_there and bool(self._options()) and self.explains(failure, case, *self.entries)

    def is_same_bug(self, other: "Shape") -> bool:
        mine, theirs = self.failure, other.failure
        if self.stateful or other.stateful:
            return self.stateful == other.stateful and self.symptom == other.symptom
        if mine.kind == theirs.kind == "cast" and mine.stage == theirs.stage != "":
            return True
        apart = bool(self.entries and other.entries) and self.entries.isdisjoint(other.entries)
        if (mine.mistake_code and theirs.mistake_code) or (
            apart and (mine.mistake_code or theirs.mistake_code)
        ):
            return mine.mistake_code == theirs.mistake_code
        if self.known and self.symptom != other.symptom:  # accepting a wrong value does not accept a crash
            return False
        if self.known and not can_be_varied(self.case):  # it must not excuse a bug that shows when small
            return self.explains(theirs, other.case, *other.entries)
        options, their_options = self._options(), other._options()
        if options and options.keys() == their_options.keys():
            alike = all(options[name] & their_options[name] for name in options)
            return alike and (self.symptom == other.symptom or "contract" not in (mine.check, theirs.check))
        if self.explains(theirs, other.case, *other.entries) or other.explains(
            mine, self.case, *self.entries
        ):
            return True
        if options or their_options or not (self.entries & other.entries or self._others()):
            return False
        return self._others() == other._others() and (
            (mine.check, mine.site) == (theirs.check, theirs.site)
            or self.symptom == other.symptom
            or bool(self._edges())
        )

    def _options(self) -> dict[str, set[object]]:
        return {need.name: {need.value, *need.failing} for need in self.needs if need.is_option}

    def _edges(self) -> set[str]:
        return {need.name for need in self.needs if need.is_edge}

    def _others(self) -> set[str]:
        soft = (
            need for need in self.needs if need.name not in SIZES and need.value != DEFAULTS.get(need.name)
        )
        return self._edges() | {_SOFT_KINDS.get(need.name, need.name) for need in soft}


def has_options_of(small: Case, case: Case) -> bool:
    """Whether the case uses every option that selects code in the small one, with whatever value."""
    return active_options(small).keys() - set(SOFT) <= active_options(case).keys()


def is_as_recorded(recorded: Failure, failure: Failure) -> bool:
    """Whether a saved case still fails for the same reason. It was run with that mistake as suspect."""
    alike = recorded.check == failure.check and symptom_of(recorded) == symptom_of(failure)
    return alike and recorded.mistake_code in ("", failure.mistake_code)


def kind_from_needs(failure: Failure, needs: Sequence[Need]) -> str:
    """For a wrong result that matches no simple mistake, the conditions are the best clue."""
    if symptom_of(failure) != VALUES or failure.kind != "wrong result":
        return failure.kind
    if any(need.is_edge and need.name != "top_k" for need in needs):
        return "shape edge"
    needed = {need.name for need in needs if need.value != DEFAULTS.get(need.name)}
    return next(
        (kind for kind, names in reversed(_STAGES.items()) if needed & set(names.split())), failure.kind
    )


class Recognition:
    """`prober_for` gives a prober over all that the target takes."""

    def __init__(self, prober_for: Callable[[Failure], Prober]) -> None:
        self.shapes: list[Shape] = []
        self.unstudied: list[tuple[Shape, Attempt]] = []  # known findings whose needs nothing has asked for
        self._prober_for = prober_for

    def of(self, failure: Failure, attempt: Attempt) -> Shape | Attempt | None:
        """The finding that explains it, or the attempt without another function's bug, if that fails too.

        On a GPU each probe may compile, so what takes the fewest comes first.
        """
        case, entry = attempt.case, attempt.job.function_index
        likely = [each for each in self.unstudied if has_options_of(each[0].case, case)]
        elsewhere = []
        for shape in chain(list(self.shapes), self._studied(failure, likely)):
            if shape.explains(failure, case, entry):
                return shape
            if shape.may_also_lie_in(entry, failure, case):
                elsewhere.append(shape)
        for shape in elsewhere:
            if found := self._if_shared(shape, failure, attempt):
                return found
        self.study_known(failure, entry)
        return next((shape for shape in self.shapes if shape.explains(failure, case, entry)), None)

    def lookalikes(self, failure: Failure, attempt: Attempt) -> set[int]:
        """The other functions in which a different bug would make this case fail too."""
        case, entry = attempt.case, attempt.job.function_index
        return {
            at for each in self.shapes if each.may_also_lie_in(entry, failure, case) for at in each.entries
        }

    def study_known(self, failure: Failure, entry: int) -> None:
        list(self._studied(failure, [each for each in self.unstudied if entry in each[0].entries]))

    def _studied(self, failure: Failure, unstudied: Sequence[tuple[Shape, Attempt]]) -> Iterator[Shape]:
        for shape, attempt in unstudied:
            if shape.symptom == symptom_of(failure):
                self.unstudied.remove((shape, attempt))
                needs, _ = find_needs(self._prober_for(failure), attempt, shape.failure.check)
                self.shapes.append(replace(shape, needs=needs))
                yield self.shapes[-1]

    def _if_shared(self, shape: Shape, failure: Failure, attempt: Attempt) -> Shape | Attempt | None:
        """This function has the bug too if the case needs each of its options, and makes the same mistake."""
        prober, mistake = self._prober_for(failure), shape.failure.mistake_code
        options = (need for need in shape.needs if need.is_option)
        cures = [prober.varied(attempt, {need.name: need.passing[0]}, [need.name]) for need in options]
        cured = [each for each in cures if each and each.case != attempt.case]
        verdicts = prober.verdicts(cured)
        for each, verdict in zip(cured, verdicts, strict=True):
            if prober.fails(verdict):
                return each if len(active_options(each.case)) < len(active_options(attempt.case)) else None
        if not any(map(prober.passes, verdicts)):
            return None
        if mistake:
            named = prober.verdicts([attempt.with_case(attempt.case, explain=True, suspect=mistake)])[0]
            if named.failure is None or named.failure.mistake_code != mistake:
                return None
        self.shapes.append(replace(shape, entries=frozenset([attempt.job.function_index])))
        return self.shapes[-1]
