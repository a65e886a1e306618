"""One reader for each storage format. Each cuts a window out of a projection and keeps it packed."""

from collections.abc import Callable

from moehunt.cases.scheme import Storage
from moehunt.cases.tensors.stored_layer import Projection
from moehunt.kernels.formats import awq, dense, fp4, fp8, gptq, integers
from moehunt.kernels.formats.window import Window
from moehunt.kernels.weights.stack import Stack

READERS: dict[Storage, Callable[[Projection, Window], Stack]] = {
    "dense": dense.read,
    "gptq": gptq.read_v1,
    "gptq_v2": gptq.read_v2,
    "awq": awq.read,
    "packed_int": integers.read_packed,
    "int": integers.read_unpacked,
    "fp8": fp8.read,
    "mxfp8": fp8.read_mx,
    "mxfp4": fp4.read_mx,
    "nvfp4": fp4.read_nv,
    "nvfp4_modelopt": fp4.read_nv_modelopt,
}
