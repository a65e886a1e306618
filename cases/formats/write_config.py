"""The `quantization_config` that each tool writes."""

import re
from collections.abc import Callable
from typing import Any

from moehunt.cases.case import Case
from moehunt.cases.formats.read_config import CT_INPUTS, CT_STORAGE
from moehunt.cases.formats.table import FORMATS, Tool

Settings = dict[str, Any]


def quantization_config(case: Case, unquantized: list[str]) -> Settings:
    tool = FORMATS[case.format].tool
    return {"quant_method": tool} | _SETTINGS[tool](case, unquantized)


def _gptq(case: Case, unquantized: list[str]) -> Settings:
    return {
        "bits": case.weight_bits,
        "group_size": case.group_size or -1,
        "sym": not case.zero_points,
        "desc_act": case.act_order,
        "checkpoint_format": case.format,
        "dynamic": {f"-:{re.escape(name)}$": {} for name in unquantized},
    }


def _awq(case: Case, unquantized: list[str]) -> Settings:
    return {
        "bits": 4,
        "group_size": case.group_size or -1,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": unquantized,
    }


def _fp8(case: Case, unquantized: list[str]) -> Settings:
    return {
        "activation_scheme": "dynamic",
        "weight_block_size": case.block_shape or [case.group_size] * 2,
        "scale_fmt": "ue8m0" if case.scale_dtype == "e8m0" else "float",
        "modules_to_not_convert": unquantized,
    }


def _modelopt(case: Case, unquantized: list[str]) -> Settings:
    if case.weight_bits == 8:
        return {"quant_algo": "FP8", "ignore": unquantized}
    return {
        "quant_algo": "NVFP4" if case.input_quant else "W4A16_NVFP4",
        "group_size": 16,
        "ignore": unquantized,
    }


def _compressed_tensors(case: Case, unquantized: list[str]) -> Settings:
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
    inputs: Settings | None = None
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


_SETTINGS: dict[Tool, Callable[[Case, list[str]], Settings]] = {
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda case, unquantized: {"modules_to_not_convert": unquantized},
}
