"""The class of each op in `moehunt.cases.ops.OPS`."""

from moehunt.cases.case import Case
from moehunt.harness.judge.op import Op
from moehunt.harness.ops.backward.op import BackwardOp
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.ops.router import RouterOp
from moehunt.harness.ops.stages.activation import ActivationOp
from moehunt.harness.ops.stages.align import AlignOp
from moehunt.harness.ops.stages.combine import CombineOp
from moehunt.harness.ops.stages.grouped_gemm import GroupedGemmOp
from moehunt.harness.ops.stages.permute import PermuteOp
from moehunt.harness.ops.stages.quantize import QuantizeOp

OP_CLASSES: dict[str, type[Op]] = {
    "layer": LayerOp,
    "router": RouterOp,
    "align": AlignOp,
    "permute": PermuteOp,
    "grouped_gemm": GroupedGemmOp,
    "activation": ActivationOp,
    "quantize": QuantizeOp,
    "combine": CombineOp,
}


def generate_op(case: Case, device: str) -> Op:
    """The case's op, with its generated inputs, for a target on `device`."""
    return with_backward(OP_CLASSES[case.op].generate(case, device))


def with_backward(forward: Op, *, explicit: bool = False) -> Op:
    """The op with its backward pass, if its case has one. `explicit` is as for `BackwardOp`."""
    return BackwardOp(forward, explicit=explicit) if forward.case.backward else forward
