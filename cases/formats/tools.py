"""What each quantization tool writes for a case: its `quantization_config`, and the dtype of its scales."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from moehunt.cases.case import Case
from moehunt.cases.formats.read_config import CT_INPUTS, CT_STORAGE
from moehunt.cases.formats.table import FORMATS


def quantization_config(case: Case, unquantized: list[str]) -> dict[str, Any]:
    """The `quantization_config` of a quantized `case`, which excludes the modules named in `unquantized`."""
    tool = FORMATS[case.format].tool
    assert tool is not None
    return {"quant_method": tool} | TOOLS[tool].write(case, unquantized)


def _write_gptq(case: Case, unquantized: list[str]) -> dict[str, Any]:
    return {
        "bits": case.weight_bits,
        "group_size": case.group_size or -1,
        "sym": not case.zero_points,
        "desc_act": case.act_order,
        "checkpoint_format": case.format,
        "dynamic": {f"-:{re.escape(name)}$": {} for name in unquantized},
    }


def _write_awq(case: Case, unquantized: list[str]) -> dict[str, Any]:
    return {
        "bits": 4,
        "group_size": case.group_size or -1,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": unquantized,
    }


def _write_fp8(case: Case, unquantized: list[str]) -> dict[str, Any]:
    return {
        "activation_scheme": "dynamic",
        "weight_block_size": case.block_shape or [case.group_size] * 2,
        "scale_fmt": "ue8m0" if case.scheme.ue8m0 else "float",
        "modules_to_not_convert": unquantized,
    }


def _write_modelopt(case: Case, unquantized: list[str]) -> dict[str, Any]:
    if case.weight_bits == 8:
        return {"quant_algo": "FP8", "ignore": unquantized}
    return {
        "quant_algo": "NVFP4" if case.input_quant else "W4A16_NVFP4",
        "group_size": 16,
        "ignore": unquantized,
    }


def _write_compressed_tensors(case: Case, unquantized: list[str]) -> dict[str, Any]:
    storage = FORMATS[case.format].storage
    layout = next(name for name, each in CT_STORAGE.items() if each == storage)
    weights = {
        "num_bits": case.weight_bits,
        "type": "int" if "int" in storage else "float",
        "symmetric": not case.zero_points,
        "strategy": "tensor_group" if storage == "nvfp4" else case.weight_scales,
        "group_size": case.group_size if case.weight_scales == "group" else None,
        "block_structure": case.block_shape,
        "dynamic": False,
        "actorder": "group" if case.act_order else None,
    }
    inputs: dict[str, Any] | None = None
    if case.input_quant:
        kind = "fp8_group" if case.input_quant == "mxfp8" else case.input_quant
        values = next(key for key, each in CT_INPUTS.items() if each == kind)
        inputs = dict(zip(("type", "num_bits", "strategy", "dynamic"), values, strict=True))
        inputs |= {"symmetric": True, "group_size": case.group_size if "group" in values[2] else None}
        if case.input_quant in ("mxfp8", "mxfp4"):
            inputs["scale_dtype"] = "torch.uint8"
    group = {"format": layout, "targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": unquantized,
    }


class Tool(NamedTuple):
    """How one quantization tool describes its checkpoints."""

    write: Callable[[Case, list[str]], dict[str, Any]]
    scale_dtype: torch.dtype | None = None  # of the scales that it saves; None: the model's dtype


# By config.json's `quant_method`.
TOOLS: dict[str, Tool] = {
    "gptq": Tool(_write_gptq, torch.float16),
    "awq": Tool(_write_awq, torch.float16),
    "compressed-tensors": Tool(_write_compressed_tensors),
    "fp8": Tool(_write_fp8, torch.float32),
    "mxfp4": Tool(lambda case, unquantized: {"modules_to_not_convert": unquantized}),
    "modelopt": Tool(_write_modelopt, torch.float32),
    # SGLang casts both kinds of scale to bf16.
    "w4afp8": Tool(lambda case, unquantized: {"ignored_layers": unquantized}, torch.bfloat16),
}
