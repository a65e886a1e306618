"""An operator's first use takes Triton's path and later ones a shortcut. The two must agree."""

import operator

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

DTYPES = [tl.int1, tl.int8, tl.uint8, tl.int32, tl.uint32, tl.int64, tl.bfloat16, tl.float16, tl.float32]
NAMES = ["add", "sub", "mul", "truediv", "floordiv", "mod", "and_", "or_", "xor", "lshift", "rshift"]


@triton.jit
def kernel(body: tl.constexpr, pointer):
    body(pointer)


def outcome(operation, x, y):
    try:
        result = operation(x, y)
    except Exception as error:  # noqa: BLE001 - a rejection must be repeated too, whatever its type
        return repr(error)
    data = result.handle.data
    return (
        str(result.type),
        str(result.handle.dtype),
        data.dtype,
        data.shape,
        np.ascontiguousarray(data).tobytes(),
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", [*NAMES, "lt", "le", "gt", "ge", "eq", "ne"])
def test_a_shortcut_gives_what_triton_gives(name):
    pairs = []

    def compare(pointer):
        # These shapes and constants appear in no other test, so each first use is Triton's.
        values = (tl.arange(0, 4) * 67 - 130).reshape(1, 1, 1, 4)
        rows = [(values * 1.01).to(dtype) if dtype.is_floating() else values.to(dtype) for dtype in DTYPES]
        rows.append(pointer + values)
        columns = [(tl.arange(0, 2) * 8 - 3).reshape(2, 1).to(dtype) for dtype in DTYPES]
        scalars = [tl.full((), 3, dtype) for dtype in (tl.int32, tl.int64, tl.float32)]
        for x in rows:
            for y in [*columns, *scalars, 5, -63, 2**31 + 5, 71.71]:
                for operands in ((x, y), (y, x)):
                    pairs.append([outcome(getattr(operator, name), *operands) for _ in range(2)])

    kernel[(1,)](compare, torch.zeros(1))
    assert any(isinstance(first, tuple) for first, _ in pairs)
    assert [pair for pair in pairs if pair[0] != pair[1]] == []
