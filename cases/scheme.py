"""How one projection is quantized, in terms that the writers, the reference and the kernels share."""

from typing import Literal

from msgspec import Struct

# Which tensors hold a weight [N, K]; `moehunt.cases.formats.parts` has their names, dtypes and shapes.
Storage = Literal[
    "dense",
    "gptq",
    "gptq_v2",
    "awq",
    "packed_int",
    "int",
    "fp8",
    "mxfp8",
    "mxfp4",
    "nvfp4",
    "nvfp4_modelopt",
    "signed_int4",
]
Granularity = Literal["tensor", "channel", "group", "block"]

# What is done to a projection's input, always with round-to-nearest-even and saturation:
#   fp8_static   e4m3 with the projection's stored `input_scale`
#   fp8_tensor   e4m3, scale = amax / 448 over all tokens and slots
#   fp8_token    e4m3, scale = amax / 448 of each row
#   fp8_group    e4m3, scale = amax / 448 of each `input_group` columns of a row; the last may be partial
#   int8_static  -128..127 with the projection's stored `input_scale`
#   int8_token   -128..127, scale = amax / 127.5 of each row
#   mxfp8, mxfp4 e4m3 or e2m1 with a power-of-two scale per 32 columns
#   nvfp4        e2m1 with an e4m3 scale per 16 columns under the stored global input scale
InputQuant = Literal[
    "fp8_static",
    "fp8_tensor",
    "fp8_token",
    "fp8_group",
    "int8_static",
    "int8_token",
    "mxfp8",
    "mxfp4",
    "nvfp4",
]


class Scheme(Struct, frozen=True, kw_only=True):
    """The storage format of one projection's weight, and the quantization of its input."""

    storage: Storage = "dense"
    bits: int = 16
    granularity: Granularity = "tensor"
    group_rows: int = 1  # output channels under one scale, for "block"
    group_columns: int = 1  # inputs under one scale, for "group" and "block"; the last may be partial
    symmetric: bool = True
    inputs: InputQuant | None = None
    input_group: int = 1  # for "fp8_group"
    ue8m0: bool = False  # for "fp8_group": each input scale is rounded up to a power of two

    def scale_grid(self, rows: int, columns: int) -> tuple[int, int]:
        """How many scales a weight [rows, columns] has along each axis."""
        down, across = self.scale_span(rows, columns)
        return -(-rows // down), -(-columns // across)

    def scale_span(self, rows: int, columns: int) -> tuple[int, int]:
        """How many rows and columns of a weight [rows, columns] share one scale."""
        return {
            "tensor": (rows, columns),
            "channel": (1, columns),
            "group": (1, self.group_columns),
            "block": (self.group_rows, self.group_columns),
        }[self.granularity]


DENSE = Scheme()
# SGLang's `w4afp8` method: its routed experts, and its other projections.
W4AFP8 = Scheme(storage="signed_int4", bits=4, granularity="group", group_columns=128, inputs="fp8_static")
BLOCK_FP8 = Scheme(
    storage="fp8",
    bits=8,
    granularity="block",
    group_rows=128,
    group_columns=128,
    inputs="fp8_group",
    input_group=128,
)
