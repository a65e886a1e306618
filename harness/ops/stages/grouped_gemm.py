"""The grouped GEMM as an op."""

from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from moehunt.cases.spec import DType
from moehunt.cases.tensors import stages
from moehunt.cases.tensors.problem import TORCH_DTYPES, dtype_of
from moehunt.harness.judge.elementwise import index_ranges
from moehunt.harness.judge.op import DROPPED
from moehunt.harness.ops.stages.budgeted import BudgetedOp
from moehunt.harness.ops.stages.rounding import StageSearch
from moehunt.harness.targets.target import Arguments
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FLOATS
from moehunt.reference.ops.grouped_gemm import GroupedGemm
from moehunt.reference.ops.rounding import Steps
from moehunt.reports.records.findings import Failure

_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_PER_EXPERT = {"weights": ("w", "w_scale", "w_zp", "bias"), "scales": ("w_scale",), "bias": ("bias",)}
_NEAREST_EXPERTS = 8  # of the others, whose weights a wrong row is tried with
_FEWEST_COLUMNS = 4  # another expert's weights would fit fewer by chance
_LARGEST_SEARCHED = 2**18  # weights of one expert; each rounding profile decodes them again
_K_TILES = (16, 32, 64, 128, 256)
# FP8 products under one scale. Hopper's noise on so many hides a factor of 1.005, and on 7,168 one of 1.03.
_LONGEST_QUIET_RUN = 128


class GroupedGemmOp(BudgetedOp):
    """The output has `out_dtype`, or else the dtype of x, or bf16 if x has 8 bits."""

    name, per_call = "grouped_gemm", ("x", "x_scale", "group_sizes")
    defaults: ClassVar = {each.name: None for each in fields(GroupedGemm) if each.default is None}
    options: ClassVar = {"w1_bias": "bias", "input_quant": "x_scale", "zero_points": "w_zp"}
    draw, draw_weights = staticmethod(stages.grouped_gemm), staticmethod(stages.grouped_gemm_weights)

    @cached_property
    def gemm(self) -> GroupedGemm:
        return GroupedGemm(**self.arguments)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.gemm.x), self.gemm.w.shape[1]

    @property
    def dtype(self) -> DType:
        return dtype_of(self.gemm.x) if self.gemm.x.element_size() > 1 else self.out_dtype

    @property
    def out_dtype(self) -> DType:
        return _NAMES.get(self.gemm.out_dtype or self.gemm.x.dtype, "bf16")

    def of_rows(self, rows: Tensor) -> Self:
        return self.changed(**vars(self.gemm.of_rows(rows)))

    def emulate(self, steps: Steps) -> Tensor:
        return self.gemm.result(steps)

    def budget(self) -> Estimate:
        dtypes = FLOATS[self.dtype], FLOATS[self.out_dtype]
        return self.gemm.budget(*dtypes, tensor_cores=self.device != "cpu")

    def noise(self) -> Estimate | None:
        if self.device == "cpu" or (self.gemm.fp8_run or 0) <= _LONGEST_QUIET_RUN:
            return None
        return self.gemm.noise(FLOATS[self.dtype], FLOATS[self.out_dtype])

    def search(self, got: Tensor, rows: Tensor) -> StageSearch | None:
        columns = self.gemm.x.shape[1]
        search = super().search(got, rows) if columns * self.shape[1] <= _LARGEST_SEARCHED else None
        return search and replace(search, columns=columns)

    def places(self, wrong: Tensor) -> list[str]:
        groups = self.gemm.experts_of_rows[wrong].bincount(minlength=len(self.gemm.w)) > 0
        return [index_ranges("group", groups)]

    def edits(self) -> Iterator[tuple[str, str, str, Arguments]]:
        gemm = self.gemm
        x, w, k = gemm.x, gemm.w, gemm.x.shape[1]
        if gemm.w_scale is not None:
            yield "ignored:w_scale", "w_scale is ignored", DROPPED, {"w_scale": torch.ones_like(gemm.w_scale)}
        for name in ("x_scale", "w_scale"):
            if (scales := self.arguments[name]) is not None and scales.shape[-1] > 1:
                first = scales[..., :1].expand_as(scales)
                yield (
                    f"first_group:{name}",
                    f"the first group's {name} serves all of K",
                    "scale",
                    {name: first},
                )
                transposed = scales.flatten(-2).unflatten(-1, scales.shape[:-3:-1]).mT
                yield f"column_major:{name}", f"{name} is read column by column", "layout", {name: transposed}
        if gemm.weight_bits == 4:
            yield "nibbles_swapped", "the high nibble is read first", "layout", {"w": w // 16 + w % 16 * 16}
        elif w.shape[1] > 1 and k > 1:
            transposed = w.flatten(1).unflatten(1, w.shape[:0:-1]).mT
            yield "transposed:w", "w is read as [E, K, N]", "layout", {"w": transposed}
        if gemm.bias is not None:
            yield "repeated:bias", "bias is added twice", "option applied twice", {"bias": 2 * gemm.bias}
        for end in dict.fromkeys(k - k % tile for tile in _K_TILES if k % tile and k > tile):
            cut = x.float().index_fill(1, torch.arange(end, k, device=x.device), 0).to(x.dtype)
            yield "lost:k_tail", "the last, partial tile of K is left out", "shape edge", {"x": cut}

    def diagnosis(self, failure: Failure, got: Tensor, wrong: Tensor) -> Failure | None:
        """Whether the first wrong row is right with another expert's tensors."""
        if failure.check == "finite" or got.shape[1] < _FEWEST_COLUMNS:
            return None
        row = wrong.nonzero()[0]
        group, alone = int(self.gemm.experts_of_rows[row]), self.of_rows(row)
        others = sorted(set(range(len(self.gemm.w))) - {group}, key=lambda each: each and abs(each - group))
        for what, names in _PER_EXPERT.items():
            given = [name for name in names if self.arguments[name] is not None]
            for other in others[:_NEAREST_EXPERTS] if given else ():
                theirs = {name: self.arguments[name][other].expand_as(self.arguments[name]) for name in given}
                errors = alone.changed(**theirs).measured(got[row])[0]
                if errors.worst_ratio <= 1 and errors.regular.all():
                    summary = f"a group uses the {what} of another expert"
                    evidence = f"row {int(row)}, of group {group}, used the {what} of expert {other}"
                    return self.named(failure, f"other_expert:{what}", summary, "routing", evidence)
        return None
