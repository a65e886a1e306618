"""Random weights in the bytes of each storage format."""

from collections.abc import Callable

from torch import Tensor

from moehunt.cases.formats.writers import floats, integers
from moehunt.cases.formats.writers.draw import Draw
from moehunt.cases.scheme import Storage

# Each gives the parts that `moehunt.cases.formats.parts` lists, stacked along a new first axis.
WRITERS: dict[Storage, Callable[[Draw], dict[str, Tensor]]] = {
    "dense": floats.dense,
    "gptq": integers.gptq,
    "gptq_v2": integers.gptq,
    "awq": integers.awq,
    "packed_int": integers.packed_int,
    "int": integers.unpacked_int,
    "fp8": floats.fp8,
    "mxfp8": floats.mxfp8,
    "mxfp4": floats.mxfp4,
    "nvfp4": floats.nvfp4,
    "nvfp4_modelopt": floats.nvfp4,
}
