"""One reader per storage format. Each takes a rank's window of a projection, and keeps it packed."""

from collections.abc import Callable

from moehunt.cases.scheme import Storage
from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.weights.formats import awq, dense, fp4, fp8, gptq, integers
from moehunt.kernels.weights.formats.window import Window
from moehunt.kernels.weights.stack import WeightStack

READERS: dict[Storage, Callable[[Projection, Window], WeightStack]] = {
    "dense": dense.read,
    "gptq": gptq.read_v1,
    "gptq_v2": gptq.read_v2,
    "awq": awq.read,
    "packed_int": integers.read_packed,
    "int": integers.read_unpacked,
    "signed_int4": integers.read_signed_pairs,
    "fp8": fp8.read,
    "mxfp8": fp8.read_mx,
    "mxfp4": fp4.read_mx,
    "nvfp4": fp4.read_nv,
    "nvfp4_modelopt": fp4.read_nv_modelopt,
}
