"""The input scales that a checkpoint stores: static ones, and NVFP4's global factor."""

import math
from collections.abc import Sequence

from moehunt.cases.errors import InvalidCheckpoint
from moehunt.cases.tensors.stored_layer import Mlp, Projection


def _stored(projection: Projection) -> tuple[str, float] | None:
    """The name and value of the projection's stored input scale, if it has one."""
    if projection.scheme.inputs not in ("fp8_static", "int8_static", "nvfp4"):
        return None
    part = "input_global_scale" if projection.scheme.storage == "nvfp4" else "input_scale"
    name, value = f"{projection.name}.{part}", float(projection.parts[part])
    if not 0 < value < math.inf:
        raise InvalidCheckpoint(f"tensor {name} is {value}, but a scale must be positive and finite")
    return name, value


def input_scale(projection: Projection) -> float | None:
    """The scale as the quantizer takes it. ModelOpt stores the reciprocal of NVFP4's global factor."""
    stored = _stored(projection)
    if stored is None:
        return None
    return 1 / stored[1] if projection.scheme.storage == "nvfp4_modelopt" else stored[1]


def check_input_scales(experts: Sequence[Mlp], labels: Sequence[str]) -> None:
    """Gate and up read the same quantized input, so each expert's two input scales must be equal."""
    first_scales: list[float | None] = [None] * len(experts)  # None, since 1.0 could be a real scale
    for index, expert in enumerate(experts):
        for projection in (expert.gate, expert.up):
            stored = None if projection is None else _stored(projection)
            if stored is None:
                continue
            (name, scale), first_scale = stored, first_scales[index]
            if first_scale is not None and first_scale != scale:
                raise InvalidCheckpoint(
                    f"tensor {name} is {scale}, but the gate of {labels[index]} has {first_scale}: "
                    "gate and up must have the same input scale"
                )
            first_scales[index] = scale
