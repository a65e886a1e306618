"""Custom ops, so that `torch.compile` keeps the layer as one node of its graph."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moehunt.cases.errors import InvalidInput
from moehunt.kernels.plans import cache


def register(name: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Define `torch.ops.moehunt.<name>`, which changes none of its inputs.

    `torch.library.custom_op` would import the whole compiler at the first eager call, which takes seconds.
    """
    qualified = f"moehunt::{name}"
    torch.library.define(qualified, torch.library.infer_schema(real, mutates_args=()))
    torch.library.impl(qualified, "default", real)
    torch.library.register_fake(qualified, fake)


def register_planned(name: str, real: Callable[..., Tensor], fake: Callable[..., Tensor]) -> None:
    """`register`, for an op whose launches follow from its arguments, and so can be replayed.

    With a `group_name` they also depend on the other ranks.
    """
    names = list(inspect.signature(real).parameters)
    group_at = names.index("group_name") if "group_name" in names else len(names)

    @wraps(real)
    def planned(*arguments: object) -> Tensor:
        if any(arguments[group_at : group_at + 1]):
            return real(*arguments)
        return cache.run(name, arguments, partial(real, *arguments))

    register(name, planned, fake)


def replaying(name: str, arguments: object, through_ops: Callable[[], Tensor]) -> Tensor:
    """`through_ops()`, or its plan, which also saves the checks and the dispatcher. See `cache.run`.

    Whatever traces, transforms or profiles ops still gets them.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return through_ops()
    return cache.run(name, arguments, through_ops)


def register_composite(name: str, function: Callable[..., Tensor]) -> None:
    """Define an op that is made of differentiable ops.

    Dynamo, which could not trace its Python, sees one node. The compiler's later stages see the ops inside.
    """
    qualified = f"moehunt::{name}"
    torch.library.define(qualified, torch.library.infer_schema(function, mutates_args=()))
    torch.library.impl(qualified, "CompositeImplicitAutograd", function)


def call(op: Any, *arguments: object, differentiable: bool = False) -> Tensor:
    """Run an op, under `no_grad` unless it has a backward. A wrongly typed argument raises InvalidInput."""
    try:
        with torch.set_grad_enabled(differentiable):
            out: Tensor = op(*arguments)
    except RuntimeError as error:
        message = str(error).partition("\n")[0]
        if "Expected a value of type" not in message:
            raise
        raise InvalidInput(message) from error
    return out
