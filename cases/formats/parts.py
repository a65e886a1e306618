"""The tensors that hold a projection in each storage format: names, dtypes and shapes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moehunt.cases.errors import InvalidCheckpoint
from moehunt.cases.formats.read_config import Module, Settings, check_runtime_steps, declared_scheme
from moehunt.cases.scheme import DENSE, Scheme, Storage
from moehunt.cases.tensors.stored_layer import Projection

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
E4M3 = (torch.float8_e4m3fn,)
E8M0 = (torch.uint8, torch.float8_e8m0fnu)
INT32 = (torch.int32,)


class Part(NamedTuple):
    """What one tensor of a projection must look like."""

    dtypes: tuple[torch.dtype, ...]
    shape: tuple[int, ...]  # all shapes with one element count as equal
    required: bool = True


SCALAR = Part(FLOATS, ())
# Tools also save these where the config makes no use of them: for symmetric weights, or dynamic inputs.
_LEFTOVERS = {"weight_shape", "weight_zero_point", "input_scale", "input_global_scale", "input_zero_point"}


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _dense(scheme: Scheme, n: int, k: int) -> dict[str, Part]:
    return {"weight": Part(FLOATS, (n, k))}


def _gptq(scheme: Scheme, n: int, k: int) -> dict[str, Part]:
    groups = scheme.scale_grid(n, k)[1]
    return {
        "qweight": Part(INT32, (_words(k, scheme.bits), n)),
        "qzeros": Part(INT32, (groups, _words(n, scheme.bits))),
        "scales": Part(FLOATS, (groups, n)),
        "g_idx": Part(INT32, (k,), required=False),
    }


def _awq(scheme: Scheme, n: int, k: int) -> dict[str, Part]:
    groups = scheme.scale_grid(n, k)[1]
    return {
        "qweight": Part(INT32, (k, _words(n, 4))),
        "qzeros": Part(INT32, (groups, _words(n, 4))),
        "scales": Part(FLOATS, (groups, n)),
    }


def _packed_int(scheme: Scheme, n: int, k: int) -> dict[str, Part]:
    grid = scheme.scale_grid(n, k)
    zero_point = Part(INT32, (_words(grid[0], scheme.bits), grid[1]))
    return {
        "weight_packed": Part(INT32, (n, _words(k, scheme.bits))),
        "weight_scale": Part(FLOATS, grid),
        "weight_shape": Part((torch.int64, torch.int32), (2,), required=False),
        "weight_g_idx": Part(INT32, (k,), required=False),
    } | ({} if scheme.symmetric else {"weight_zero_point": zero_point})


def _int(scheme: Scheme, n: int, k: int) -> dict[str, Part]:
    grid = scheme.scale_grid(n, k)
    return {
        "weight": Part((torch.int8,), (n, k)),
        "weight_scale": Part(FLOATS, grid),
        "weight_g_idx": Part(INT32, (k,), required=False),
    } | ({} if scheme.symmetric else {"weight_zero_point": Part((torch.int8,), grid)})


def _signed_int4(scheme: Scheme, n: int, k: int) -> dict[str, Part]:
    return {
        "weight": Part((torch.int8,), (n, -(-k // 2))),
        "weight_scale": Part(FLOATS, scheme.scale_grid(n, k)),
    }


def _fp8(scheme: Scheme, n: int, k: int) -> dict[str, Part]:
    scale = Part((*FLOATS, torch.float8_e8m0fnu), scheme.scale_grid(n, k))
    return {"weight": Part(E4M3, (n, k)), "weight_scale": scale}


def _mxfp8(scheme: Scheme, n: int, k: int) -> dict[str, Part]:
    return {"weight": Part(E4M3, (n, k)), "weight_scale": Part(E8M0, scheme.scale_grid(n, k))}


def _e2m1_pairs(n: int, k: int) -> Part:
    return Part((torch.uint8,), (n, -(-k // 2)))


def _mxfp4(scheme: Scheme, n: int, k: int) -> dict[str, Part]:
    return {"weight_packed": _e2m1_pairs(n, k), "weight_scale": Part(E8M0, scheme.scale_grid(n, k))}


def _nvfp4(scheme: Scheme, n: int, k: int) -> dict[str, Part]:
    return {
        "weight_packed": _e2m1_pairs(n, k),
        "weight_scale": Part(E4M3, scheme.scale_grid(n, k)),
        "weight_global_scale": SCALAR,
    } | ({"input_global_scale": SCALAR} if scheme.inputs == "nvfp4" else {})


def _nvfp4_modelopt(scheme: Scheme, n: int, k: int) -> dict[str, Part]:
    return {
        "weight": _e2m1_pairs(n, k),
        "weight_scale": Part(E4M3, scheme.scale_grid(n, k)),
        "weight_scale_2": SCALAR,
    } | ({"input_scale": SCALAR} if scheme.inputs == "nvfp4" else {})


_WEIGHT_PARTS: dict[Storage, Callable[[Scheme, int, int], dict[str, Part]]] = {
    "dense": _dense,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq": _awq,
    "packed_int": _packed_int,
    "int": _int,
    "fp8": _fp8,
    "mxfp8": _mxfp8,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    "nvfp4_modelopt": _nvfp4_modelopt,
    "signed_int4": _signed_int4,
}


def expected_parts(scheme: Scheme, rows: int, columns: int) -> dict[str, Part]:
    """Every tensor that a projection [rows, columns] has or may have. The weight's codes come first."""
    parts = _WEIGHT_PARTS[scheme.storage](scheme, rows, columns)
    if scheme.inputs in ("fp8_static", "int8_static"):
        parts["input_scale"] = SCALAR
    return parts | {"bias": Part(FLOATS, (rows,), required=False)}


def scheme_of(settings: Settings | None, module: Module, parts: Mapping[str, Tensor]) -> Scheme:
    """The scheme of the projection `module`, which has the tensors `parts`, under the config's `settings`.

    The tensors decide whether it is quantized. The config's ignore lists only repeat that.
    """
    if not settings:
        return DENSE
    check_runtime_steps(settings, module)
    dtype = parts["weight"].dtype if "weight" in parts else None
    if dtype in FLOATS and parts.keys() <= {"weight", "bias"}:
        return DENSE
    if settings.get("quant_method") == "fp8" and dtype in (torch.int8, *E4M3):
        # DeepSeek V4's int8 tensors hold E2M1 pairs, whether or not the config says so.
        packed = dtype == torch.int8
        settings = {
            **settings,
            "expert_dtype": "fp4" if packed else "fp8",
            "store_dtype": None,
            "moe_quant_algo": None,
        }
        module = Module(module.name)
    return declared_scheme(settings, module)


def standard_parts(scheme: Scheme, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of `parts`, under the names and in the shapes of `expected_parts`, whichever tool wrote them."""
    parts = dict(parts)
    if scheme.storage == "mxfp4" and "weight" in parts and parts["weight"].dtype in (torch.int8, torch.uint8):
        parts["weight_packed"] = parts.pop("weight").view(torch.uint8)
    if scheme.storage == "fp8" and (scale := parts.get("weight_scale")) is not None:
        if scheme.granularity == "channel" and scale.ndim == 1:  # ModelOpt and Quark
            parts["weight_scale"] = scale[:, None]
        if scheme.granularity == "block" and scale.shape[1::2] == (1, 1):  # ModelOpt
            parts["weight_scale"] = scale[:, 0, :, 0]
    return parts


def check_part(name: str, tensor: torch.Tensor | None, part: Part) -> None:
    """Raises `InvalidCheckpoint`, with the tensor's `name`, if `tensor` does not match `part`."""
    if tensor is None:
        if part.required:
            raise InvalidCheckpoint(f"tensor {name} is missing")
        return
    if tensor.dtype not in part.dtypes:
        expected = " or ".join(map(str, part.dtypes))
        raise InvalidCheckpoint(f"tensor {name} is {tensor.dtype}, not {expected}")
    if tensor.shape != part.shape and not tensor.numel() == torch.Size(part.shape).numel() == 1:
        raise InvalidCheckpoint(f"tensor {name} has shape {list(tensor.shape)}, not {list(part.shape)}")


def check_parts(projection: Projection) -> None:
    """Refuses a missing tensor, or one of the wrong dtype or shape. Reads no values."""
    expected = expected_parts(projection.scheme, projection.rows, projection.columns)
    for suffix, part in expected.items():
        check_part(f"{projection.name}.{suffix}", projection.parts.get(suffix), part)


def check_all_read(projection: Projection) -> None:
    """Refuses a tensor that the projection's scheme has no use for, such as a scale on its input channels."""
    expected = expected_parts(projection.scheme, projection.rows, projection.columns)
    if unread := projection.parts.keys() - expected.keys() - _LEFTOVERS:
        raise InvalidCheckpoint(
            f"tensor {projection.name}.{min(unread)} is not supported "
            f"with {projection.scheme.storage} weights"
        )
