"""The activation as an op, alone or fused with the quantization of its result."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, get_args

import torch
from torch import Tensor

from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.ops import ACTIVATION_OPTIONS, QUANT_GROUP
from moehunt.cases.spec import Activation, DType, GatedKind
from moehunt.cases.tensors import stages
from moehunt.cases.tensors.problem import dtype_of
from moehunt.harness.judge.op import DROPPED
from moehunt.harness.judge.outputs import Outputs
from moehunt.harness.ops.stages.budgeted import BudgetedOp
from moehunt.harness.ops.stages.quantize import QuantizeOp
from moehunt.harness.ops.stages.rounding import StageSearch, sampled
from moehunt.harness.ops.stages.stage import StageOp
from moehunt.harness.targets.target import Arguments
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FUNCTION_ERROR
from moehunt.reference.arithmetic.gemm_budget import LARGEST_SCALE_FLOOR
from moehunt.reference.ops.activation import activated, activation_budget
from moehunt.reference.ops.quantize import quantized
from moehunt.reference.ops.rounding import Steps

_OPTIONS = {name: DEFAULTS[name] for name in ACTIVATION_OPTIONS}
# A scale shows a step's rounding above the error of its fp32 arithmetic: 16 times less than fp16's half ulp.
_SCALE_TOLERANCE = 64 * FUNCTION_ERROR


class _Activating(StageOp):
    """The arguments and the mistakes of both forms."""

    name, per_call = "activation", ("gate_up",)
    defaults, options = _OPTIONS | {QUANT_GROUP: None}, {name: name for name in _OPTIONS}
    draw = staticmethod(stages.activation)

    @classmethod
    def build(cls, case: Case, device: str, arguments: Arguments) -> Any:
        return (QuantizedActivationOp if arguments.get(QUANT_GROUP) else ActivationOp)(
            case, device, arguments
        )

    @cached_property
    def activation(self) -> Activation:
        return self.case.replace(**{name: self.arguments[name] for name in _OPTIONS}).spec.activation

    def can_ignore(self, name: str) -> bool:
        return self.activation.gated

    def edits(self) -> Iterator[tuple[str, str, str, Arguments]]:
        gate_up, activation = self.arguments["gate_up"], self.activation
        if not activation.gated:
            return
        if activation.alpha != 1 and activation.beta:
            both = {"swiglu_alpha": None, "swiglu_beta": None}
            yield (
                "ignored:swiglu_alpha+swiglu_beta",
                "swiglu_alpha and swiglu_beta are ignored",
                DROPPED,
                both,
            )
        gate, up = gate_up.chunk(2, dim=1)
        layouts = [
            ("gate_up_swapped", "gate and up are swapped", "layout", (up, gate)),
            (
                "interleaved",
                "gate and up are read interleaved",
                "layout",
                (gate_up[:, ::2], gate_up[:, 1::2]),
            ),
        ]
        if activation.limit is not None:
            clamped = gate.clamp(min=-activation.limit), up
            layouts.append(("gate_clamped_below", "the gate is clamped on both sides", "activation", clamped))
        for code, summary, kind, halves in layouts:
            yield code, summary, kind, {"gate_up": torch.cat(halves, 1)}
        for other in (each for each in get_args(GatedKind) if each != activation.kind):
            changes = {"activation": other, "swiglu_alpha": None}
            yield f"activation:{other}", f"the activation is {other}", "activation", changes


class ActivationOp(_Activating, BudgetedOp):
    """Returns h in the dtype of `gate_up`."""

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.arguments["gate_up"].shape
        return rows, columns // (2 if self.activation.gated else 1)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.arguments["gate_up"])

    def emulate(self, steps: Steps) -> Tensor:
        return activated(self.arguments["gate_up"], self.activation, steps)

    def budget(self) -> Estimate:
        return activation_budget(self.arguments["gate_up"], self.activation)


class QuantizedActivationOp(_Activating, QuantizeOp):
    """Returns the codes and scales of any h that is within the activation's budget."""

    @cached_property
    def _plain(self) -> ActivationOp:
        return ActivationOp(self.case, self.device, self.arguments | {QUANT_GROUP: None})

    @cached_property
    def unquantized(self) -> tuple[Tensor, Tensor | None]:
        pairs = [(each.value, each.allowed) for _, each in self._plain.budgets()]
        values, allowed = (torch.cat(each) for each in zip(*pairs, strict=True))
        return values, allowed

    def rounding_search(self, outputs: Outputs) -> StageSearch | None:
        """The codes have too few bits to show a rounding, but each scale has those of its group's amax."""
        scales, size = outputs["scales"], self.arguments[QUANT_GROUP]
        regular = (scales > 2 * LARGEST_SCALE_FLOOR) & scales.isfinite()
        rows = sampled(regular.all(1), scales.shape[1])
        sample = self._plain.of_rows(rows)
        return StageSearch(
            rows=rows,
            got=scales[rows],
            emulate=lambda steps: quantized(sample.emulate(steps), size)["scales"],
            dtype=sample.dtype,
            out_dtype="fp32",
            output="scales",
            tolerance=_SCALE_TOLERANCE,
        )
