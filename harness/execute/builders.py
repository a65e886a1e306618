"""A target's function as a `Target`. One that builds a layer is called once, to see what that layer takes."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch

from moehunt.cases.errors import InvalidInput
from moehunt.cases.search.space import PLAIN_SIZES
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.judge.watch import Watcher
from moehunt.harness.ops.registry import generate_op
from moehunt.harness.targets.target import BuilderTarget, Target, make_target

_WIDTHS = (32, 128, 256)  # a builder that refuses narrow layers takes one of whole tiles


def target_of(function: Callable[..., Any], device: str) -> Target:
    """Raises `InvalidInput` with the cause if moehunt cannot tell how to call `function`."""
    target = make_target(function, gpu=device != "cpu")
    if isinstance(target, BuilderTarget) and not target.knows_its_layer:
        return make_target(function, gpu=device != "cpu", layer=_plain_layer(target, device))
    return target


@torch.no_grad()
def _plain_layer(builder: BuilderTarget, device: str) -> Callable[..., Any]:
    space, watch, reasons = builder.signature.space(), Watcher(device), []
    try:
        for width, dtype in product(_WIDTHS, space.options["dtype"]):
            if case := space.nearest_valid(
                PLAIN_SIZES | {"hidden": width, "intermediate": width, "dtype": dtype}
            ):
                try:
                    return builder.build(generate_op(case, device), watch)
                except Refused as refusal:
                    reasons.append(str(refusal))
                except Failed as failed:
                    reasons.append(failed.failure.summary)
    finally:
        watch.defaults.hand_back()
    why = reasons[0] if reasons else "no case fits"
    raise InvalidInput(
        f"it builds no plain layer, so what its layers take is unknown: {why}. Limit the cases with supports"
    )
