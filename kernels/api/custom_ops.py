"""Custom ops, so that `torch.compile` keeps the layer as one node of its graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moehunt.cases.errors import InvalidInput


def register(name: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Define `torch.ops.moehunt.<name>`, which changes none of its inputs.

    `torch.library.custom_op` would import the whole compiler at the first eager call, which takes seconds.
    """
    qualified = f"moehunt::{name}"
    torch.library.define(qualified, torch.library.infer_schema(real, mutates_args=()))
    torch.library.impl(qualified, "default", real)
    torch.library.register_fake(qualified, fake)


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
