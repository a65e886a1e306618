"""Quantized checkpoint formats: one row each, with the settings that the format can hold."""

from dataclasses import dataclass
from typing import Any

from moehunt.cases.scheme import BLOCK_FP8, Granularity, InputQuant, Scheme, Storage

UNQUANTIZED = "unquantized"
FORMAT_OPTIONS = ("weight_bits", "weight_scales", "input_quant", "zero_points", "act_order", "scale_dtype")


@dataclass(frozen=True)
class Format:
    """A checkpoint format. Each tuple lists the values that a `Case` field may have, the simplest first."""

    tool: str | None  # config.json's `quant_method`: a key of `moehunt.cases.formats.tools.TOOLS`
    storage: Storage
    weight_bits: tuple[int | None, ...]
    weight_scales: tuple[Granularity | None, ...]
    input_quant: tuple[InputQuant | None, ...] = (None,)
    zero_points: tuple[bool, ...] = (False,)
    act_order: tuple[bool, ...] = (False,)
    scale_dtype: tuple[str | None, ...] = (None,)  # None: what the tool writes
    group_size: int | None = None  # where the format fixes it
    multiple: int = 1  # every width is a multiple of this, so that packed words are full
    shared: Scheme | None = None  # of the shared expert, where it is not that of the routed ones
    loader_opt_in: bool = False  # a loader gets it only if its `supports` lists it


_EITHER = (False, True)
_CT = "compressed-tensors"
_WIDE_SCALES = (None, "fp32")
_FP8_INPUTS: tuple[InputQuant, ...] = ("fp8_static", "fp8_tensor", "fp8_token", "fp8_group")
_INTEGER_INPUTS: tuple[InputQuant | None, ...] = (None, "int8_token", "int8_static", *_FP8_INPUTS)

FORMATS: dict[str, Format] = {
    UNQUANTIZED: Format(None, "dense", (None,), (None,)),
    "fp8": Format(
        _CT,
        "fp8",
        (8,),
        ("tensor", "channel", "block"),
        (None, *_FP8_INPUTS),
        scale_dtype=_WIDE_SCALES,
    ),
    "fp8_deepseek": Format("fp8", "fp8", (8,), ("block",), ("fp8_group",), scale_dtype=(None, "e8m0")),
    "fp8_modelopt": Format("modelopt", "fp8", (8,), ("tensor",), ("fp8_static",)),
    "int": Format(
        _CT,
        "int",
        (8, 4),
        ("tensor", "channel", "group"),
        _INTEGER_INPUTS,
        _EITHER,
        scale_dtype=_WIDE_SCALES,
    ),
    "packed_int": Format(
        _CT,
        "packed_int",
        (4, 8),
        ("channel", "group"),
        _INTEGER_INPUTS,
        _EITHER,
        _EITHER,
        _WIDE_SCALES,
        multiple=8,
    ),
    "gptq": Format("gptq", "gptq", (4, 8), ("channel", "group"), (None,), _EITHER, _EITHER, multiple=8),
    "gptq_v2": Format("gptq", "gptq_v2", (4, 8), ("channel", "group"), (None,), _EITHER, _EITHER, multiple=8),
    "awq": Format("awq", "awq", (4,), ("channel", "group"), zero_points=(True,), multiple=8),
    "mxfp8": Format(_CT, "mxfp8", (8,), ("group",), (None, "mxfp8"), group_size=32, multiple=32),
    "mxfp4": Format(_CT, "mxfp4", (4,), ("group",), (None, "mxfp8", "mxfp4"), group_size=32, multiple=32),
    "mxfp4_gpt_oss": Format("mxfp4", "mxfp4", (4,), ("group",), (None, "mxfp8"), group_size=32, multiple=32),
    "mxfp4_deepseek": Format("fp8", "mxfp4", (4,), ("group",), ("fp8_group",), group_size=32, multiple=32),
    "nvfp4": Format(_CT, "nvfp4", (4,), ("group",), (None, "nvfp4"), group_size=16, multiple=16),
    "nvfp4_modelopt": Format(
        "modelopt", "nvfp4_modelopt", (4,), ("group",), (None, "nvfp4"), group_size=16, multiple=16
    ),
    "w4afp8": Format(
        "w4afp8",
        "signed_int4",
        (4,),
        ("group",),
        ("fp8_static",),
        group_size=128,
        multiple=128,
        shared=BLOCK_FP8,
        loader_opt_in=True,
    ),
}


def case_fields(scheme: Scheme, tool: str | None = None) -> dict[str, Any]:
    """The `Case` fields that give `scheme`. Of the formats with its storage, one of `tool` is preferred."""
    if scheme.storage == "dense":
        return {}
    names = [name for name, row in FORMATS.items() if row.storage == scheme.storage]
    tools = (
        name
        for name in names
        if FORMATS[name].tool == tool and scheme.granularity in FORMATS[name].weight_scales
    )
    oblong = scheme.granularity == "block" and scheme.group_rows != scheme.group_columns
    return {
        "format": next(tools, names[0]),
        "weight_bits": scheme.bits,
        "weight_scales": scheme.granularity,
        "group_size": scheme.group_columns if scheme.granularity in ("group", "block") else None,
        "block_rows": scheme.group_rows if oblong else None,
        "zero_points": not scheme.symmetric,
        "input_quant": scheme.inputs,
        "scale_fmt": "ue8m0" if scheme.ue8m0 else None,
    }
