"""What the judge needs from an operation. `moehunt.harness.ops` has the implementations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

from torch import Tensor

from moehunt.cases.case import Case
from moehunt.harness.jobs import FEWEST_ROUNDING_TOKENS, SECOND_CALL, RoundingQuery
from moehunt.harness.judge.outputs import Outputs, OutputSpec
from moehunt.harness.targets.autograd import Training
from moehunt.harness.targets.target import Arguments, Checkpoint
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.records.findings import Failure

DROPPED, STALE = "dropped option", "stale state"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One call's outputs against the reference."""

    failure: Failure | None
    error_ratio: float  # error over budget, of the worst element
    conclusive: bool  # some row's budget is smaller than its value, so a wrong result would have failed
    all_conclusive: bool  # that holds for every row, so a match with a mistake is no accident
    excused_overflow: int = 0  # tokens on which a correct kernel may overflow fp16
    excused_ties: int = 0  # tokens with too many valid routings to try
    convention: str = ""  # the declared ones without which the outputs fail, as "one+another"
    convention_cost: float = 0.0  # how far they move the exact output, relative to it


@dataclass(frozen=True)
class Mistake:
    """A simple bug. `op` is what a kernel with this bug computes."""

    code: str  # stored in users' files, so it never changes
    summary: str
    kind: str
    stage: str
    op: "Op"
    ignores: str = ""  # the option that has no effect under it
    widens: bool = False  # its own budget may exceed the output, so an inconclusive match bears it out

    @classmethod
    def ignoring(cls, option: str, stage: str, op: "Op") -> "Mistake":
        return cls(f"ignored:{option}", f"{option} is ignored", DROPPED, stage, op, option)

    @classmethod
    def reusing(cls, names: Sequence[str], op: "Op") -> "Mistake":
        summary = f"it reuses the previous call's {' and '.join(names)}"
        return cls(f"reused:{'+'.join(names)}", summary, STALE, SECOND_CALL, op)


class RoundingReport(NamedTuple):
    rounding: Rounding | None  # None: no rounding profile reproduces the output
    hint: Rounding | None  # what to try first on the next case
    failure: Failure | None


class AcceptedRows(NamedTuple):
    """The right answers as plain tensors: output row `rows[i]` may be within `allowed[i]` of `values[i]`.

    A row that is listed several times, as for tied experts, must fit one of its entries in every output.
    """

    rows: Tensor
    values: Outputs
    allowed: Outputs
    gradients: Outputs | None = None  # each is whole, and stacked on its budget


def reseeded(case: Case, step: int) -> Case:
    """The same case on other values."""
    return case.replace(seed=(case.seed + step * 1_000_003) % 2**63)


def as_returned(outputs: Outputs) -> Outputs:
    return outputs


class Op(ABC):
    """One call of an operation: its inputs, the outputs that it must give, and the check of those outputs.

    An instance depends on its case alone, never on the target. `outputs` always holds one dict for each rank.
    """

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device

    @property
    def canonical(self) -> Callable[[Outputs], Outputs]:
        """Puts outputs in one order where several are valid. A function, or a `partial` with keywords.

        Scripts embed its source, so it uses only torch.
        """
        return as_returned

    @property
    def validity(self) -> "partial[tuple[str, str] | None] | None":
        """For outputs that no table of rows can list: a check that says what is wrong, and where.

        Scripts embed its module, so that imports only torch.
        """
        return None

    @property
    def training(self) -> Training | None:
        """How to run the backward pass, if the op has one."""
        return None

    @classmethod
    @abstractmethod
    def generate(cls, case: Case, device: str) -> Self:
        """With the case's own tensors, for a target on `device`."""

    @classmethod
    @abstractmethod
    def of(cls, **arguments: Any) -> Self:
        """On the caller's own arguments, by parameter name, for a kernel that runs on their device."""

    @abstractmethod
    def next_call(self, *, new_weights: bool = False) -> "Op":
        """The same shapes with new per-token inputs, or else with new weights. Its mistakes include reuse."""

    @abstractmethod
    def call_arguments(self) -> Arguments:
        """The inputs that change from call to call. For a claim, each tensor has a row for each token."""

    @abstractmethod
    def fixed_arguments(self, names: Collection[str]) -> Arguments:
        """The weights and options among these parameter names."""

    @abstractmethod
    def output_specs(self) -> dict[str, OutputSpec]:
        """In the order in which a call returns them."""

    @abstractmethod
    def reference(self) -> Outputs:
        """The exact result. At a tie it is one of the valid ones."""

    @abstractmethod
    def compare(self, outputs: Sequence[Outputs]) -> Comparison: ...

    @abstractmethod
    def mistakes(self, ignoring: Collection[str] | None = None) -> Iterator[Mistake]:
        """Those that the case can show, the likeliest first. With `ignoring`, only ignoring those options."""

    @abstractmethod
    def accepted_rows(self) -> AcceptedRows:
        """For a script, which has no reference of its own."""

    def allowing(self, conventions: Collection[str]) -> "Op":
        """This op for a target that declares these conventions."""
        return self

    def per_token(self) -> list[str]:
        return [name for name, value in self.call_arguments().items() if isinstance(value, Tensor)]

    def checkpoint(self) -> AbstractContextManager[Checkpoint]:
        """The weights as files, for a loader."""
        raise NotImplementedError(f"{self.case.op} has no checkpoint")

    def at_fault(self, failure: Failure) -> "Op":
        """The op whose mistakes can explain the failure, if this one has several parts."""
        return self

    def explain(self, failure: Failure, outputs: Sequence[Outputs]) -> Failure:
        """The failure with whatever else this op can tell of it, after the mistakes have been tried."""
        return failure

    def repeated(self, calls: int) -> "Op | None":
        """So many batches of this size as one, to read a rounding from. None if they would show none."""
        return None

    def read_rounding(self, outputs: Sequence[Outputs], query: RoundingQuery) -> RoundingReport | None:
        """Where the target rounds, from outputs that passed. None if they cannot show it."""
        return None

    def statistical_check(
        self, failure: Failure, outputs: Sequence[Outputs], pinned: Rounding | None
    ) -> tuple[str, dict[str, Any]]:
        """For a failure that no single element shows: a check of the scripts' runtime, and its arguments."""
        raise NotImplementedError(f"{self.case.op} has no {failure.check} check")


def small_batches(op: Op) -> Op | None:
    """For a batch too small to show a rounding, as in decoding: several batches of its size, as one op."""
    return op.repeated(2 * FEWEST_ROUNDING_TOKENS) if 0 < op.case.tokens < FEWEST_ROUNDING_TOKENS else None
