"""What the stages have in common. Each is a function of its arguments, wherever those come from."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from msgspec import structs
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.harness.jobs import RoundingQuery
from moehunt.harness.judge.op import DROPPED, AcceptedRows, Comparison, Mistake, Op, RoundingReport, reseeded
from moehunt.harness.judge.outputs import Outputs, OutputSpec
from moehunt.harness.judge.raised import Refused
from moehunt.harness.ops.layer.rounding_policy import judge_rounding
from moehunt.harness.ops.stages.rounding import StageSearch
from moehunt.harness.targets.target import Arguments
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.records.findings import WRONG_RESULT, Failure

INTEGERS = (torch.int32, torch.int64)


class StageOp(Op):
    """One stage on these `arguments`, by parameter name. Only drawing new ones reads the case.

    Attributes:
        name: The op's, which is also the stage of its failures.
        per_call: The parameters that change from call to call.
        defaults: Of the optional parameters.
        options: For each case field that a kernel could ignore, the parameter that carries it.
    """

    name: ClassVar[str]
    per_call: ClassVar[tuple[str, ...]]
    defaults: ClassVar[Mapping[str, Any]] = {}
    options: ClassVar[Mapping[str, str]] = {}

    def __init__(self, case: Case, device: str, arguments: Arguments) -> None:
        super().__init__(case, device)
        self.arguments = {**self.defaults, **arguments}
        self._previous: Arguments | None = None
        self.is_mistake = False  # its failures are thrown away, so they need no diagnosis

    @staticmethod
    @abstractmethod
    def draw(case: Case, device: str) -> Arguments:
        """The case's arguments, but for the weights."""

    @staticmethod
    def draw_weights(case: Case, device: str) -> Arguments:
        return {}

    @classmethod
    def build(cls, case: Case, device: str, arguments: Arguments) -> Self:
        return cls(case, device, arguments)

    @classmethod
    def generate(cls, case: Case, device: str) -> Self:
        return cls.build(case, device, cls.draw(case, device) | cls.draw_weights(case, device))

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        case = Case(tokens=0, experts=1, top_k=1, hidden=1, intermediate=1).replace(op=cls.name)
        return cls.build(case, str(arguments[cls.per_call[0]].device), arguments)

    def changed(self, **changes: Any) -> Self:
        return self.build(self.case, self.device, self.arguments | changes)

    def next_call(self, *, new_weights: bool = False) -> Op:
        case = reseeded(self.case, -1)
        if new_weights:
            return self.changed(**self.draw_weights(case, self.device))
        drawn = self.draw(case, self.device)
        following = self.changed(**{name: drawn.get(name) for name in self.per_call})
        following._previous = self.arguments
        return following

    def call_arguments(self) -> Arguments:
        return self._placed(self.per_call)

    def fixed_arguments(self, names: Collection[str]) -> Arguments:
        return self._placed([name for name in self.arguments if name in names and name not in self.per_call])

    def _placed(self, names: Sequence[str]) -> Arguments:
        values = {name: self.arguments[name] for name in names}
        return {
            name: each.to(self.device) if isinstance(each, Tensor) else each for name, each in values.items()
        }

    def spec(self, shape: Sequence[int | None], *dtypes: torch.dtype) -> OutputSpec:
        return OutputSpec(list(shape), dtypes, torch.device(self.device).type)

    def received(self, outputs: Sequence[Outputs]) -> Outputs:
        """The only rank's outputs, beside the arguments."""
        device = self.arguments[self.per_call[0]].device
        return {name: each.to(device) for name, each in outputs[0].items()}

    def mistakes(self, ignoring: Collection[str] | None = None) -> Iterator[Mistake]:
        if self._previous is not None and ignoring is None:
            given = tuple(name for name in self.per_call if self.arguments[name] is not None)
            for names in dict.fromkeys([*((name,) for name in given), given]):
                yield Mistake.reusing(names, self._mistaken({name: self._previous[name] for name in names}))
        for option, name in self.options.items():
            value, default = self.arguments[name], self.defaults[name]
            is_set = isinstance(value, Tensor) or value != default
            if is_set and (ignoring is None or option in ignoring) and self.can_ignore(name):
                without = self._mistaken({name: default})
                yield Mistake(f"ignored:{option}", f"{name} is ignored", DROPPED, self.name, without, option)
        if ignoring is None and len(self.arguments[self.per_call[0]]):
            for code, summary, kind, changes in self.edits():
                yield Mistake(code, summary, kind, self.name, self._mistaken(changes))

    def _mistaken(self, changes: Arguments) -> Op:
        op = self.changed(**changes)
        op.is_mistake = True
        return op

    def can_ignore(self, name: str) -> bool:
        """False if the other arguments make no sense without this one."""
        return True

    def edits(self) -> Iterator[tuple[str, str, str, Arguments]]:
        """The stage's own mistakes: the code, summary and kind of each, and the arguments it amounts to."""
        yield from ()

    def named(self, failure: Failure, code: str, summary: str, kind: str, evidence: str = "") -> Failure:
        """`failure`, diagnosed from the outputs. It sets no `mistake`: a smaller case may not show it."""
        lines = "\n".join(filter(None, (failure.evidence, evidence)))
        return structs.replace(
            failure, code=code, kind=kind, stage=self.name, summary=summary, evidence=lines
        )

    def rounding_search(self, outputs: Outputs) -> StageSearch | None:
        """None for a stage that has no step at which to round."""
        return None

    def read_rounding(self, outputs: Sequence[Outputs], query: RoundingQuery) -> RoundingReport | None:
        search = self.rounding_search(self.received(outputs))
        return judge_rounding(search, query, search.violation) if search and search.is_readable else None

    def statistical_check(
        self, failure: Failure, outputs: Sequence[Outputs], pinned: Rounding | None
    ) -> tuple[str, dict[str, Any]]:
        search = self.rounding_search(self.received(outputs))
        if not search or not search.is_readable or (failure.rounds is None and pinned is None):
            raise Refused("there is no rounding to compare: name the contract with --contract")
        return "check_rounding", search.script_table(failure.rounds, pinned)


class ValidityOp(StageOp):
    """A stage with many right results, which its `validity` tells from the wrong ones."""

    def compare(self, outputs: Sequence[Outputs]) -> Comparison:
        assert self.validity is not None
        if error := self.validity(self.received(outputs)):
            summary, evidence = error
            failure = Failure(
                check="budget", kind=WRONG_RESULT, stage=self.name, summary=summary, evidence=evidence
            )
            return Comparison(failure=failure, error_ratio=torch.inf, conclusive=True, all_conclusive=True)
        return Comparison(failure=None, error_ratio=0.0, conclusive=True, all_conclusive=True)

    def accepted_rows(self) -> AcceptedRows:
        return AcceptedRows(torch.zeros(0, dtype=torch.int64), {}, {})


def lost_slots(topk_ids: Tensor, num_experts: int) -> Iterator[tuple[str, str, str, Arguments]]:
    """The ways in which a sort by expert loses slots or misplaces the empty ones, as `StageOp.edits`."""
    ordered, order = topk_ids.sort(dim=1, stable=True)
    again = torch.zeros_like(order, dtype=torch.bool).scatter(1, order[:, 1:], ordered.diff(dim=1) == 0)
    last, empty = num_experts - 1, topk_ids < 0
    for code, summary, changed, to in (
        ("lost:last_expert", "the slots of the last expert are lost", topk_ids == last, -1),
        ("lost:first_expert", "the slots of expert 0 are lost", topk_ids == 0, -1),
        ("lost:repeated_ids", "a token that names an expert twice is listed once", again, -1),
        ("empty_slots:first_expert", "an id of -1 is taken for expert 0", empty, 0),
        ("empty_slots:last_expert", "an id of -1 is taken for the last expert", empty, last),
    ):
        if changed.any():
            yield code, summary, "routing", {"topk_ids": topk_ids.masked_fill(changed, to)}
