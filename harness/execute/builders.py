"""A target's function as a `Target`. One that builds a layer is called once, to see what that layer takes."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import Any, TypeVar

import torch

from moehunt.cases.errors import InvalidInput
from moehunt.cases.search.space import PLAIN_SIZES
from moehunt.harness.execute.ranks.group import Groups
from moehunt.harness.execute.ranks.rank import layer_declaring, portable_parameters
from moehunt.harness.execute.ranks.target import GroupTarget
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.judge.watch import Watcher
from moehunt.harness.ops.registry import generate_op
from moehunt.harness.targets.target import BuilderTarget, Target, make_target

_WIDTHS = (32, 128, 256)  # a builder that refuses narrow layers takes one of whole tiles

T = TypeVar("T")


def target_of(
    function: Callable[..., Any], device: str, groups: Groups | None = None, index: int = 0
) -> Target:
    """Raises `InvalidInput` with the cause if moehunt cannot tell how to call `function`.

    The ranks of `groups` have it as their function `index`. Without `groups`, it gets its own if need be.
    """
    make = partial(make_target, function, gpu=device != "cpu")
    target, parameters = make(), None

    def on_ranks() -> GroupTarget:
        if groups is None:
            return GroupTarget(target, 0, _own_groups(function, device), parameters)
        groups.start_server()  # now, while the process is as the target's import left it
        return GroupTarget(target, index, groups, parameters)

    if isinstance(builder := target, BuilderTarget) and not builder.knows_its_layer:
        if builder.signature.has_group:
            ranks = on_ranks()
            parameters = _on_plain_layer(builder, device, lambda op, _: ranks.parameters_of_layer(op))
            target = make(layer=layer_declaring(parameters))
        else:
            layer = _on_plain_layer(builder, device, builder.build)
            target, parameters = make(layer=layer), portable_parameters(layer)
    return on_ranks() if target.signature.has_group else target


@lru_cache(maxsize=1)
def _own_groups(function: Callable[..., Any], device: str) -> Groups:
    """Kept, so that a test which judges one case after another does not start its ranks each time."""
    return Groups(lambda: [function], device, 1 if ":" in device else torch.cuda.device_count())


@torch.no_grad()
def _on_plain_layer(builder: BuilderTarget, device: str, build: Callable[[Op, Watcher], T]) -> T:
    space, watch, reasons = builder.signature.space(), Watcher(device), []
    try:
        for width, dtype in product(_WIDTHS, space.options["dtype"]):
            if case := space.nearest_valid(
                PLAIN_SIZES | {"hidden": width, "intermediate": width, "dtype": dtype}
            ):
                try:
                    return build(generate_op(case, device), watch)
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
