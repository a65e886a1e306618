"""The combine as an op: the weighted sum of each token's expert outputs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from moehunt.cases.spec import DType
from moehunt.cases.tensors import stages
from moehunt.cases.tensors.problem import dtype_of
from moehunt.harness.judge.op import DROPPED
from moehunt.harness.ops.router import SCALED_TWICE
from moehunt.harness.ops.stages.budgeted import BudgetedOp
from moehunt.harness.ops.stages.rounding import StageSearch
from moehunt.harness.targets.target import Arguments
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.ops.combine import combine_budget, combine_noise, combined
from moehunt.reference.ops.rounding import Steps
from moehunt.reference.stages.permute import is_local
from moehunt.reports.records.findings import Failure

_SCALE = "routed_scaling_factor"


class CombineOp(BudgetedOp):
    """A slot that is empty, or whose expert is not local, adds 0 whatever it holds."""

    name, per_call, noun = "combine", ("expert_outputs", "topk_weights", "topk_ids"), "token"
    defaults: ClassVar = {"topk_ids": None, "expert_map": None, _SCALE: 1.0}
    options: ClassVar = {"expert_map": "expert_map", _SCALE: _SCALE}
    draw = staticmethod(stages.combine)

    @property
    def shape(self) -> tuple[int, int]:
        tokens, _, hidden = self.arguments["expert_outputs"].shape
        return tokens, hidden

    @property
    def dtype(self) -> DType:
        return dtype_of(self.arguments["expert_outputs"])

    @property
    def given(self) -> tuple[Tensor, Tensor, Tensor | None, float]:
        rows, weights, ids = (self.arguments[name] for name in self.per_call)
        live = None if ids is None else is_local(ids.long(), self.arguments["expert_map"])
        return rows, weights, live, self.arguments[_SCALE]

    def emulate(self, steps: Steps) -> Tensor:
        return combined(*self.given, steps)

    def budget(self) -> Estimate:
        return combine_budget(*self.given)

    def noise(self) -> Estimate | None:
        return None if self.dtype == "fp32" else combine_noise(*self.given)

    def search(self, got: Tensor, rows: Tensor) -> StageSearch | None:
        search = super().search(got, rows)
        return search and replace(search, routing_dtype=dtype_of(self.arguments["topk_weights"]))

    def edits(self) -> Iterator[tuple[str, str, str, Arguments]]:
        _, weights, _, scale = self.given
        if scale != 1:
            yield *SCALED_TWICE, {_SCALE: scale**2}
        last_left_out = torch.nn.functional.pad(weights[:, :-1], (0, 1))
        for code, summary, kind, changed in (
            ("ignored:topk_weights", "topk_weights is ignored", DROPPED, torch.ones_like(weights)),
            ("repeated:topk_weights", "topk_weights is applied twice", SCALED_TWICE[2], weights.float() ** 2),
            (
                "unasked:renormalize",
                "weights are renormalized without being asked",
                "routing",
                weights.float() / weights.float().sum(1, keepdim=True),
            ),
            ("lost:last_slot", "each token's last slot is left out", "routing", last_left_out),
            (
                "weights:column_major",
                "topk_weights is read as [k, T]",
                "layout",
                weights.flatten().view(weights.shape[::-1]).T,
            ),
        ):
            yield code, summary, kind, {"topk_weights": changed}

    def diagnosis(self, failure: Failure, got: Tensor, wrong: Tensor) -> Failure | None:
        """Whether the wrong tokens would be right if their empty or non-local slots were live."""
        rows, _, live, _ = self.given
        if live is None or live[wrong].all(1).any():
            return None
        if (got[wrong].isnan().any(1) & rows[wrong].isnan().flatten(1).any(1)).all():
            summary = "NaN in a slot that is empty or not local reaches the sum"
            return self.named(failure, "summed:nan", summary, "routing", "a weight of 0 does not remove it")
        ids, tokens = self.arguments["topk_ids"], wrong.nonzero()[:, 0]
        for name, what, added in (
            ("empty", "whose id is -1", ids < 0),
            ("non_local", "whose expert is not local", ~live & (ids >= 0)),
            ("skipped", "that is empty or not local", ~live),
        ):
            mistaken = self.changed(topk_ids=(live | added).int() - 1, expert_map=None).of_rows(tokens)
            has_nan = (rows.isnan().any(2) & added).any(1)[tokens]
            errors = mistaken.measured(got[tokens])[0]
            if ((errors.error_ratio <= 1) & (got[tokens].isnan().any(1) == has_nan)).all():
                slot = f"choice {int(added[tokens[0]].nonzero()[0])} of token {int(tokens[0])}"
                summary = f"a slot {what} reaches the sum"
                return self.named(failure, f"summed:{name}", summary, "routing", f"{slot} must add exactly 0")
        return None
