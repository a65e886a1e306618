"""The table of supported dtypes, formats and devices. Importing this module does not import Triton."""

from itertools import product
from typing import NamedTuple, get_args

import torch

from moehunt.cases.scheme import InputQuant, Storage
from moehunt.cases.spec import DType
from moehunt.kernels.tiles import DeviceKind

DTYPE_NAMES: dict[torch.dtype, DType] = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}

_FP8: tuple[InputQuant, ...] = ("fp8_static", "fp8_tensor", "fp8_token", "fp8_group")
_INT8: tuple[InputQuant, ...] = ("int8_static", "int8_token")

# The input quantizations supported with each weight storage. None keeps the input in the layer's dtype.
INPUTS: dict[Storage, tuple[InputQuant | None, ...]] = {
    "dense": (None,),
    "gptq": (None,),
    "gptq_v2": (None,),
    "awq": (None,),
    "packed_int": (None, *_INT8, *_FP8),
    "int": (None, *_INT8, *_FP8),
    "fp8": (None, *_FP8),
    "mxfp8": (None, "mxfp8"),
    "mxfp4": (None, "mxfp8", "mxfp4", "fp8_group"),
    "nvfp4": (None, "nvfp4"),
    "nvfp4_modelopt": (None, "nvfp4"),
    "signed_int4": ("fp8_static",),
}


class Entry(NamedTuple):
    dtype: DType
    storage: Storage
    inputs: InputQuant | None
    out_dtype: DType
    device: DeviceKind


SUPPORTED: tuple[Entry, ...] = tuple(
    Entry(dtype, storage, inputs, out_dtype, device)
    for storage, allowed in INPUTS.items()
    for inputs in allowed
    for dtype, out_dtype, device in product(get_args(DType), get_args(DType), get_args(DeviceKind))
)
_LOOKUP = frozenset(SUPPORTED)


def device_kind(device: torch.device) -> DeviceKind:
    if device.type == "cpu":
        return "cpu"
    if device.type == "cuda":
        return "rocm" if torch.version.hip else "cuda"
    raise NotImplementedError(f"there are no kernels for {device.type} devices")


def dtype_name(dtype: torch.dtype) -> DType:
    if dtype not in DTYPE_NAMES:
        raise NotImplementedError(f"there are no kernels for {dtype}: use float32, float16 or bfloat16")
    return DTYPE_NAMES[dtype]


def require(entry: Entry) -> None:
    if entry not in _LOOKUP:
        raise NotImplementedError(
            f"{entry.storage} weights with {entry.inputs or 'unquantized'} inputs are not supported "
            f"from {entry.dtype} to {entry.out_dtype} on {entry.device}"
        )
