"""Alignment as an op, with the outputs of vLLM's `moe_align_block_size`."""

from collections.abc import Callable, Iterator
from functools import partial

from moehunt.cases.tensors import stages
from moehunt.harness.judge.outputs import Outputs, OutputSpec
from moehunt.harness.ops.stages.stage import INTEGERS, ValidityOp, lost_slots
from moehunt.harness.targets.target import Arguments
from moehunt.reference.ops.align import aligned, alignment_error, blocks_in_order


class AlignOp(ValidityOp):
    """Any order of the blocks, and of the slots within an expert, passes."""

    name, per_call = "align", ("topk_ids",)
    defaults, options = {"expert_map": None}, {"expert_map": "expert_map"}
    draw = staticmethod(stages.align)

    @property
    def _given(self) -> Arguments:
        return {name: self.arguments[name] for name in ("topk_ids", "block_size", "expert_map")}

    @property
    def canonical(self) -> Callable[[Outputs], Outputs]:
        return partial(blocks_in_order, block_size=self.arguments["block_size"])

    @property
    def validity(self) -> "partial[tuple[str, str] | None]":
        return partial(alignment_error, **self._given)

    def output_specs(self) -> dict[str, OutputSpec]:
        return {
            "sorted_token_ids": self.spec([None], *INTEGERS),
            "expert_ids": self.spec([None], *INTEGERS),
            "num_tokens_post_padded": self.spec([1], *INTEGERS),
        }

    def reference(self) -> Outputs:
        return aligned(**self._given)

    def edits(self) -> Iterator[tuple[str, str, str, Arguments]]:
        return lost_slots(self.arguments["topk_ids"], self.arguments["num_experts"])
