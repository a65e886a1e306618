"""The judge, for many outputs of one problem."""

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.tensors.problem import Problem
from moehunt.harness.jobs import INCONCLUSIVE_REASON
from moehunt.harness.judge.guards import outputs_of
from moehunt.harness.judge.raised import Failed
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.reports.records.findings import Failure

_NO_SIGNAL = Failure(
    check="budget", kind="no signal", summary=f"{INCONCLUSIVE_REASON}, so nothing can be checked"
)


class Referee:
    """Judges every row. The float64 expectation is computed for the first output, and then kept."""

    def __init__(self, problem: Problem) -> None:
        spec = problem.layer.spec
        sizes = {"experts": spec.experts, "hidden": spec.hidden, "intermediate": spec.intermediate}
        case = Case(tokens=len(problem.hidden_states), top_k=spec.routing.top_k, **sizes)  # type: ignore[arg-type]
        self._op = LayerOp(case, problem, keep_reference=True)

    @torch.no_grad()
    def judge(self, output: Tensor) -> tuple[Failure | None, float]:
        """What is wrong with it, if anything, and the share of the budget that its worst element uses."""
        try:
            comparison = self._op.compare([outputs_of(self._op, output)])
        except Failed as failed:
            return failed.failure, 0.0
        return comparison.failure or (None if comparison.conclusive else _NO_SIGNAL), comparison.error_ratio
