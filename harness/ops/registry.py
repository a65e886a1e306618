"""The class of each op in `moehunt.cases.ops.OPS`."""

from moehunt.cases.case import Case
from moehunt.harness.judge.op import Op
from moehunt.harness.ops.layer.op import LayerOp
from moehunt.harness.ops.router import RouterOp

OP_CLASSES: dict[str, type[Op]] = {"layer": LayerOp, "router": RouterOp}


def generate_op(case: Case, device: str) -> Op:
    """The case's op, with its generated inputs, for a target on `device`."""
    return OP_CLASSES[case.op].generate(case, device)
