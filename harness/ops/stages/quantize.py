"""Group quantization to FP8 as an op."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moehunt.cases.ops import QUANT_GROUP
from moehunt.cases.tensors import stages
from moehunt.harness.judge.op import Comparison
from moehunt.harness.judge.outputs import Outputs, OutputSpec
from moehunt.harness.ops.stages.stage import ValidityOp
from moehunt.reference.arithmetic.floats import BF16, E4M3, FP16, binade
from moehunt.reference.arithmetic.gemm_budget import LARGEST_SCALE_FLOOR, SCALE_ERROR
from moehunt.reference.ops.quantize import codes_as_floats, quantization_error, quantized
from moehunt.reports.records.findings import CAST, Failure

_OTHER_LIMITS = (240, 224, 256, 127)  # e4m3fnuz, as engines use it, a power of two, and int8
_FEWEST_SCALES = 4  # to name a mistake from


class QuantizeOp(ValidityOp):
    """Each scale is within a division's error of amax / 448, and each code is nearest under that scale."""

    name, per_call = "quantize", ("x",)
    draw = staticmethod(stages.quantize)

    @property
    def unquantized(self) -> tuple[Tensor, Tensor | None]:
        """The exact values, and how far a kernel's own may be from them."""
        return self.arguments["x"], None

    @property
    def canonical(self) -> Callable[[Outputs], Outputs]:
        return codes_as_floats

    @property
    def validity(self) -> "partial[tuple[str, str] | None]":
        x, allowed = self.unquantized
        return partial(
            quantization_error, x=x, allowed=allowed, scale_error=SCALE_ERROR, scale_floor=LARGEST_SCALE_FLOOR
        )

    def output_specs(self) -> dict[str, OutputSpec]:
        rows, columns = self.unquantized[0].shape
        return {
            "codes": self.spec([rows, columns], torch.float8_e4m3fn),
            "scales": self.spec([rows, columns // self.arguments[QUANT_GROUP]], torch.float32),
        }

    def reference(self) -> Outputs:
        return quantized(self.unquantized[0], self.arguments[QUANT_GROUP])

    def compare(self, outputs: Sequence[Outputs]) -> Comparison:
        """It is inconclusive if the scales' floor, or an overflow, lets every code be 0."""
        comparison, (x, allowed) = super().compare(outputs), self.unquantized
        overflows = (x if allowed is None else allowed).isfinite().all(1).logical_not()
        shows = (x.abs() > LARGEST_SCALE_FLOOR * E4M3.floor).any(1) | (x == 0).all(1)
        conclusive = comparison.failure is not None or not len(x) or bool((shows & ~overflows).any())
        return replace(comparison, conclusive=conclusive, excused_overflow=int(overflows.sum()))

    def explain(self, failure: Failure, outputs: Sequence[Outputs]) -> Failure:
        if failure.mistake:
            return failure
        (x, allowed), got = self.unquantized, self.received(outputs)
        right, scales, size = self.reference()["scales"], got["scales"].double(), self.arguments[QUANT_GROUP]
        slack = 0 if allowed is None else allowed.unflatten(1, (-1, size)).amax(2) / (E4M3.largest * right)
        shown = right > LARGEST_SCALE_FLOOR

        def fits(expected: Tensor) -> bool:
            return bool(((scales / expected - 1).abs() <= 2 * SCALE_ERROR + slack)[shown].all())

        if shown.sum() >= _FEWEST_SCALES and not fits(right):
            for code, summary, kind, expected in _other_scales(right):
                if fits(expected):
                    return self.named(failure, code, summary, kind)
        elif allowed is None:
            ratios = (x / scales.repeat_interleave(size, 1)).nan_to_num(0)
            ends = (
                E4M3.truncated(ratios * (1 + side * SCALE_ERROR)) == got["codes"].double() for side in (-1, 1)
            )
            if torch.logical_or(*ends).all():
                return self.named(failure, "truncated:codes", "the codes are truncated, not rounded", CAST)
        return failure


def _other_scales(right: Tensor) -> Iterator[tuple[str, str, str, Tensor]]:
    """The scales under each usual mistake, with its code, summary and kind."""
    kind = "quantization"
    for limit in _OTHER_LIMITS:
        yield f"scale:amax/{limit}", f"the scales are amax / {limit}", kind, right * (E4M3.largest / limit)
    yield "scale:inverse", "the scales are inverted", kind, 1 / right
    yield "scale:per_row", "one scale serves a whole row", kind, right.amax(1, keepdim=True)
    yield "scale:per_tensor", "one scale serves all rows", kind, right.amax()
    yield "scale:across_rows", "a group's scale is taken over all rows", kind, right.amax(0, keepdim=True)
    power = binade(right)
    yield (
        "scale:ue8m0",
        "the scales are rounded up to powers of two",
        kind,
        power.where(power == right, 2 * power),
    )
    yield (
        "scale:column_major",
        "the scales are stored column by column",
        "layout",
        right.T.reshape(right.shape),
    )
    for name, number in (("bf16", BF16), ("fp16", FP16)):
        yield f"cast:scales:{name}", f"the scales are held in {name}", CAST, number.nearest(right)
