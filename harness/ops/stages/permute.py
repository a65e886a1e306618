"""Permutation as an op: the tokens' rows, sorted by expert."""

from collections.abc import Callable, Iterator
from functools import partial

from moehunt.cases.tensors import stages
from moehunt.harness.judge.outputs import Outputs, OutputSpec
from moehunt.harness.ops.stages.stage import INTEGERS, ValidityOp, lost_slots
from moehunt.harness.targets.target import Arguments
from moehunt.reference.ops.permute import permutation_error, permuted, rows_in_order


class PermuteOp(ValidityOp):
    """Any order of the rows within an expert passes."""

    name, per_call = "permute", ("hidden_states", "topk_ids")
    draw = staticmethod(stages.permute)

    @property
    def canonical(self) -> Callable[[Outputs], Outputs]:
        return rows_in_order

    @property
    def validity(self) -> "partial[tuple[str, str] | None]":
        return partial(permutation_error, **self.arguments)

    def output_specs(self) -> dict[str, OutputSpec]:
        rows, ids = self.arguments["hidden_states"], self.arguments["topk_ids"]
        return {
            "permuted": self.spec([ids.numel(), rows.shape[1]], rows.dtype),
            "row_of_slot": self.spec(ids.shape, *INTEGERS),
            "group_sizes": self.spec([self.arguments["num_experts"]], *INTEGERS),
        }

    def reference(self) -> Outputs:
        return permuted(**self.arguments)

    def edits(self) -> Iterator[tuple[str, str, str, Arguments]]:
        return lost_slots(self.arguments["topk_ids"], self.arguments["num_experts"])
