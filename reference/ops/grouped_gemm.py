"""The grouped GEMM: `group_sizes[e]` consecutive rows of x [M, K] go through w[e], which is [N, K]."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, product

import torch
from torch import Tensor

from moehunt.reference.arithmetic import gemm_budget
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FP32, Float
from moehunt.reference.ops.rounding import Steps, stored_in, within


def _expanded(grid: Tensor, span: tuple[int, int], shape: torch.Size) -> Tensor:
    """A value for each element of a matrix, from one for each `span` of its rows and columns."""
    rows, columns = (torch.arange(size, device=grid.device) for size in shape)
    return grid.double()[(rows // span[0]).clamp(max=len(grid) - 1)][:, columns // span[1]]


@dataclass(frozen=True)
class GroupedGemm:
    """The arguments, in the layouts of docs/targets.md. `group_sizes` adds up to M."""

    x: Tensor
    w: Tensor
    group_sizes: Tensor
    bias: Tensor | None = None
    x_scale: Tensor | None = None
    w_scale: Tensor | None = None
    block_shape: list[int] | None = None
    weight_bits: int | None = None
    group_size: int | None = None
    w_zp: Tensor | None = None
    out_dtype: torch.dtype | None = None

    @property
    def experts_of_rows(self) -> Tensor:
        return torch.repeat_interleave(self.group_sizes.long())

    def of_rows(self, rows: Tensor) -> "GroupedGemm":
        """With only these rows, which are in order."""
        scale = self.x_scale if self.x_scale is None or len(self.x_scale) == 1 else self.x_scale[rows]
        sizes = self.experts_of_rows[rows].bincount(minlength=len(self.w))
        return replace(self, x=self.x[rows], x_scale=scale, group_sizes=sizes)

    def result(self, steps: Steps | None = None) -> Tensor:
        """[M, N] in float64."""
        steps, x = steps or Steps(), self.inputs()
        x = x if self.x_scale is None else steps("dequantized_inputs", x)
        result = x.new_zeros(len(x), self.w.shape[1])
        for expert, rows in self.groups():
            weight, zeros, scales = self._parts(expert)
            if scales is not None:
                scales = steps("gemm_scales", scales) if self.x_scale is not None else scales
                weight = steps("dequantized_weights", (weight - zeros) * scales)
            result[rows] = _accumulated(x[rows], weight, steps)
        if self.bias is None:
            return result
        return steps("gemm_before_bias", result) + self.bias.double()[self.experts_of_rows]

    def budget(self, dtype: Float, out_dtype: Float, *, tensor_cores: bool) -> Estimate:
        """Allows for an fp32 accumulator, and for dequantizing, and storing the product, in `dtype`."""
        return self._estimate(dtype, out_dtype, tensor_cores, stored_in)

    def noise(self, dtype: Float, out_dtype: Float) -> Estimate:
        """The budget on tensor cores with its roundings as noise, for statistics and not for one element."""
        return self._estimate(dtype, out_dtype, True, Estimate.rounded)

    @property
    def fp8_run(self) -> int | None:
        """How many FP8 products share a scale, and so a tensor core's accumulator."""
        return min(self.x.shape[1], self._span[1]) if self.x.dtype == torch.float8_e4m3fn else None

    def _estimate(
        self, dtype: Float, out_dtype: Float, tensor_cores: bool, store: Callable[[Estimate, Float], Estimate]
    ) -> Estimate:
        x, k = self.inputs(), self.x.shape[1]
        value, terms, dequantizing = (x.new_zeros(len(x), self.w.shape[1]) for _ in range(3))
        fp8_run = self.fp8_run if tensor_cores else None
        net_signs = torch.zeros_like(value) if fp8_run else value[:0]
        for expert, rows in self.groups():
            codes, zeros, scales = self._parts(expert)
            weight = codes if scales is None else (codes - zeros) * scales
            value[rows], terms[rows] = x[rows] @ weight.T, x[rows].square() @ weight.square().T
            if fp8_run:
                net_signs[rows] = x[rows].sign() @ weight.sign().T
            if scales is not None:
                inputs = [x[rows]] if self.x_scale is None else [x[rows], *_rounded(x[rows], dtype)]
                ways = product(inputs, [weight, *_dequantized(codes, zeros, scales, dtype)])
                dequantizing[rows] = torch.stack([a @ b.T - value[rows] for a, b in ways]).abs().amax(0)
            if dtype.may_flush:  # a subnormal input may be read as 0
                dequantizing[rows] += dtype.floor * weight.abs().sum(1) * x[rows].any(1, keepdim=True)
        relative = 0.0
        if tensor_cores and (dtype is not FP32 or self.x_scale is not None):
            relative = gemm_budget.tensor_core_error(k, fp8_run)
        bias = None if self.bias is None else Estimate.exactly(self.bias[self.experts_of_rows])
        if bias is not None:  # the accumulator may start from it
            terms += bias.value.square()
        result = gemm_budget.accumulated(within(value, dequantizing), terms, k, relative)
        if fp8_run:
            result = gemm_budget.with_fp8_truncation(result, terms, net_signs, k, fp8_run)
        result = store(result, dtype)
        result = result if bias is None else store(result + bias, dtype)
        return result if out_dtype is dtype else store(result, out_dtype)

    def weight(self, expert: int, dtype: Float) -> Estimate:
        """[N, K], with the error of dequantizing it to `dtype`."""
        codes, zeros, scales = self._parts(expert)
        if scales is None:
            return Estimate.exactly(codes)
        exact = (codes - zeros) * scales
        return within(exact, (torch.stack(_dequantized(codes, zeros, scales, dtype)) - exact).abs().amax(0))

    def inputs(self) -> Tensor:
        """x, dequantized."""
        if self.x_scale is None:
            return self.x.double()
        return self.x.double() * _expanded(self.x_scale, (1, self._span[1]), self.x.shape)

    @property
    def _span(self) -> tuple[int, int]:
        """The rows and columns of a weight that share a scale. A single row of scales serves all rows."""
        rows, columns = self.block_shape or (1, self.group_size or self.x.shape[1])
        return rows, columns

    def groups(self) -> Iterator[tuple[int, slice]]:
        sizes = self.group_sizes.tolist()
        for expert, (size, end) in enumerate(zip(sizes, accumulate(sizes), strict=True)):
            if size:
                yield expert, slice(end - size, end)

    def _parts(self, expert: int) -> tuple[Tensor, Tensor | float, Tensor | None]:
        """The codes, the zero point and the scale of each of an expert's weights."""
        codes, zeros = self.w[expert], 0.0
        if codes.dtype == torch.uint8:
            zeros = 2.0 ** ((self.weight_bits or 8) - 1)
            if self.weight_bits == 4:
                codes = torch.stack([codes % 16, codes // 16], 2).flatten(1)[:, : self.x.shape[1]]
        if self.w_scale is None:
            return codes.double(), zeros, None
        scales = _expanded(self.w_scale[expert], self._span, codes.shape)
        if self.w_zp is None:
            return codes.double(), zeros, scales
        return codes.double(), _expanded(self.w_zp[expert], self._span, codes.shape), scales


def _dequantized(codes: Tensor, zeros: Tensor | float, scales: Tensor, dtype: Float) -> list[Tensor]:
    """The weights in `dtype`, by each usual order of rounding. Equal codes have equal errors."""
    narrow, centred = dtype.nearest(scales), codes - zeros
    narrowed = [] if torch.equal(narrow, scales) else [centred * narrow]  # the fingerprint finds that cast
    ways = [centred * scales, *narrowed]
    if (
        isinstance(zeros, Tensor) or zeros
    ):  # code * scale - zero * scale, with or without a fused multiply-add
        offsets = dtype.nearest(zeros * narrow)
        ways += [codes * narrow - offsets, dtype.nearest(codes * narrow) - offsets]
    return [*narrowed, *(each for way in ways for each in _rounded(way, dtype))]


def _rounded(exact: Tensor, dtype: Float) -> list[Tensor]:
    """A product in `dtype`: rounded once, or first in fp32, where it can land on a tie."""
    once, twice = dtype.nearest(exact), dtype.nearest(FP32.nearest(exact))
    return [once] if torch.equal(once, twice) else [once, twice]


def _accumulated(x: Tensor, weight: Tensor, steps: Steps) -> Tensor:
    step = "gemm_accumulator"
    if not (how := steps.how(step)):
        return x @ weight.T
    block, total = int(how.rpartition(" ")[2]), x.new_zeros(len(x), len(weight))
    for rows, columns in zip(x.split(block, 1), weight.split(block, 1), strict=True):
        term = rows @ columns.T
        total = steps(step, total + (steps(step, term) if "terms" in how else term))
    return total
