"""The parameters that a target declares: its own, and for a builder those of the layer that it returns."""

import inspect
from collections.abc import Callable
from functools import partial
from inspect import Parameter
from typing import Any

from moehunt.cases.errors import InvalidInput
from moehunt.cases.ops import OPS

# What a function's layer is taken to name until one has been built.
_PER_CALL = (
    "hidden_states",
    "router_logits",
    "top_k",
    "topk_weights",
    "topk_ids",
    "routing_function",
    "out_dtype",
)


def unwrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, partial) else function


def is_class(function: Callable[..., Any]) -> bool:
    return inspect.isclass(unwrapped(function))


def declared_by(function: Callable[..., Any]) -> list[Parameter]:
    """Those of a function, of a class's constructor, or of a module's `forward`, but for `*` and `**`."""
    try:
        signature = inspect.signature(
            function if is_class(function) else getattr(function, "forward", function)
        )
    except (TypeError, ValueError) as error:
        raise InvalidInput("it has no readable signature; wrap it in a plain function") from error
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    return [each for each in signature.parameters.values() if each.kind not in variadic]


def is_builder(function: Callable[..., Any]) -> bool:
    """It is a class or names the weights, and gets neither the hidden states nor a checkpoint."""
    names = {each.name for each in declared_by(function)}
    has_weights = {"w1", "w2"} <= names or _builds_a_gemm(names)
    return (is_class(function) or has_weights) and names.isdisjoint(["hidden_states", "checkpoint"])


def _builds_a_gemm(names: set[str]) -> bool:
    """It names `w`, and nothing else that any op requires."""
    return names & {name for spec in OPS.values() for name in spec.required} == {"w"}


def declared_by_layer(builder: Callable[..., Any], layer: Callable[..., Any] | None) -> list[Parameter]:
    """Those of what `builder` returns. `layer` is one that it has built; a class needs none."""
    if layer is not None:
        return declared_by(layer)
    if not is_class(builder):
        own = {each.name for each in declared_by(builder)}
        scales = ["x_scale"] if "w_scale" in own and "weight_bits" not in own else []
        names = ["x", "group_sizes", "out_dtype", *scales] if _builds_a_gemm(own) else _PER_CALL
        return [Parameter(name, Parameter.KEYWORD_ONLY) for name in names]
    kind = unwrapped(builder)
    if "__call__" not in dir(kind):
        raise InvalidInput(f"a {kind.__name__} cannot be called; give it a __call__, or make it an nn.Module")
    return declared_by(getattr(kind, "forward" if hasattr(kind, "forward") else "__call__"))[
        1:
    ]  # the first is `self`
