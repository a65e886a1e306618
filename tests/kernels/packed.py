"""Random layers in every storage format, each projection with its dequantized matrix."""

from typing import NamedTuple

import torch

from moehunt.cases.formats.parts import check_parts
from moehunt.cases.scheme import DENSE, Scheme
from moehunt.cases.spec import LayerSpec, Routing
from moehunt.cases.tensors.stored_layer import Mlp, Projection, StoredLayer

from . import twin


def scheme(storage, bits, granularity="group", size=1, **others):
    rows = size if granularity == "block" else 1
    return Scheme(
        storage=storage, bits=bits, granularity=granularity, group_rows=rows, group_columns=size, **others
    )


def _words(fields, bits):
    """Unsigned fields packed along the last axis, low first, as int64."""
    per_word = 32 // bits
    padded = torch.nn.functional.pad(fields, (0, -fields.shape[-1] % per_word))
    return (padded.reshape(len(fields), -1, per_word) << torch.arange(0, 32, bits)).sum(2)


def _awq_words(fields):
    return _words(fields.reshape(len(fields), -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4).int()


def _integers(form, shape, grid, act_order):
    """(parts, codes, zeros, scales, group of each column or None)"""
    bits, middle = form.bits, 2 ** (form.bits - 1)
    codes = torch.randint(2**bits, shape)
    zeros = torch.full(grid, middle) if form.symmetric else torch.randint(2**bits, grid)
    scales = ((torch.rand(grid) + 0.5) / middle / shape[1] ** 0.5).half()
    index = {
        None: None,
        "shuffled": torch.randperm(shape[1], dtype=torch.int32) // form.scale_span(*shape)[1],
        "uneven": torch.randint(grid[1], shape[1:], dtype=torch.int32),
    }[act_order]
    if form.storage.startswith("gptq"):
        less_one = 0 if form.storage == "gptq_v2" else (2**32 - 1) // (2**bits - 1)
        qzeros = (_words(zeros.T, bits) - less_one).int()
        parts = {"qweight": _words(codes, bits).int().T, "qzeros": qzeros, "scales": scales.T, "g_idx": index}
    elif form.storage == "awq":
        parts = {"qweight": _awq_words(codes.T), "qzeros": _awq_words(zeros.T), "scales": scales.T}
    elif form.storage == "signed_int4":
        low, high = (codes - middle)[:, 0::2], (codes - middle)[:, 1::2]
        parts = {"weight": (high * 16 + low % 16).char(), "weight_scale": scales}
    else:
        if form.storage == "int":
            name, weight, zero_point = "weight", (codes - middle).char(), (zeros - middle).char()
        else:
            name, weight, zero_point = (
                "weight_packed",
                _words(codes, bits).int(),
                _words(zeros.T, bits).int().T,
            )
        parts = {name: weight, "weight_scale": scales, "weight_g_idx": index}
        parts["weight_zero_point"] = None if form.symmetric else zero_point
    return parts, codes, zeros, scales, index


def _floats(form, shape, grid):
    if form.bits == 8:
        weight = (torch.randn(shape) * torch.randint(2, shape).mul(99).add(1) / 100).to(torch.float8_e4m3fn)
        codes, parts = weight.double(), {"weight": weight}
    else:
        nibbles = torch.randint(16, shape)
        codes = twin.E2M1[nibbles % 8] * (1 - nibbles // 8 * 2)
        name = "weight" if form.storage == "nvfp4_modelopt" else "weight_packed"
        parts = {name: (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).byte()}
    if form.storage == "fp8":
        scales = parts["weight_scale"] = (torch.rand(grid) + 0.5) / shape[1] ** 0.5
    elif form.storage.startswith("mx"):
        parts["weight_scale"] = torch.randint(121, 124, grid, dtype=torch.uint8)
        scales = 2.0 ** (parts["weight_scale"].double() - 127)
    else:
        parts["weight_scale"] = (torch.rand(grid) * 400).to(torch.float8_e4m3fn)
        factor = (torch.rand(()) + 1) * 4000
        parts["weight_global_scale"], parts["weight_scale_2"] = factor, 1 / factor
        scales = parts["weight_scale"].double() / factor
    return parts, codes, torch.zeros(grid), scales, None


class Linear(NamedTuple):
    stored: Projection
    matrix: torch.Tensor
    input_scale: float | None

    def __call__(self, x):
        form = self.stored.scheme
        quantized = twin.fake_quantize(x, form.inputs, form.input_group, self.input_scale)
        return quantized @ self.matrix.T + self.stored.parts.get("bias", 0)


def linear(name, form, rows, columns, *, act_order=None, bias=False, input_scale=1 / 32):
    if form.storage == "dense":
        parts = {"weight": (torch.randn(rows, columns) / columns**0.5).bfloat16()}
        matrix = parts["weight"].double()
    else:
        shape, grid = (rows, columns), form.scale_grid(rows, columns)
        is_float = "fp" in form.storage
        made = _floats(form, shape, grid) if is_float else _integers(form, shape, grid, act_order)
        parts, codes, zeros, scales, index = made
        down, across = form.scale_span(rows, columns)
        at = torch.arange(rows)[:, None] // down, torch.arange(columns) // across if index is None else index
        matrix = (codes - zeros[at]).double() * scales[at]
    stored = None
    if form.inputs in ("fp8_static", "int8_static", "nvfp4"):
        parts["input_scale"] = torch.tensor(input_scale)
        parts["input_global_scale"] = 1 / parts["input_scale"]
        stored = float(parts["input_global_scale" if form.inputs == "nvfp4" else "input_scale"])
    parts["bias"] = torch.randn(rows) if bias else None
    parts = {suffix: part.contiguous() for suffix, part in parts.items() if part is not None}
    projection = Projection(name, rows, columns, form, parts)
    check_parts(projection)
    return Linear(projection, matrix, stored)


class RandomLayer:
    """Softmax top-2 over SiLU experts. `schemes` maps the end of a projection's name to its own scheme."""

    def __init__(
        self, form=DENSE, *, experts=3, hidden=96, intermediate=80, shared=False, schemes=None, **options
    ):
        def mlp(name, input_scale):
            def one(part, rows, columns):
                full = f"{name}.{part}"
                own = next((each for end, each in (schemes or {}).items() if full.endswith(end)), form)
                return linear(full, own, rows, columns, input_scale=input_scale, **options)

            return (
                one("gate", intermediate, hidden),
                one("up", intermediate, hidden),
                one("down", hidden, intermediate),
            )

        self.experts = [mlp(f"experts.{e}", (e + 2) / 64) for e in range(experts)]
        self.shared = mlp("shared", 1 / 32) if shared else None
        self.stored = StoredLayer(
            spec=LayerSpec(
                experts=experts, hidden=hidden, intermediate=intermediate, routing=Routing(top_k=2)
            ),
            dtype="bf16",
            experts=[Mlp(*(each.stored for each in expert)) for expert in self.experts],
            router=(torch.randn(experts, hidden) / hidden**0.5).bfloat16(),
            shared=Mlp(*(each.stored for each in self.shared)) if shared else None,
        )

    def expert(self, index, rows):
        gate, up, down = self.shared if index is None else self.experts[index]
        return down(twin.activate(gate(rows), up(rows), twin.SILU))

    def __call__(self, x):
        x = x.double().cpu()
        weights, ids = twin.route(x @ self.stored.router.double().T, self.stored.spec.routing)
        routed = twin.mix(x, weights, ids, self.expert)
        return routed if self.shared is None else routed + self.expert(None, x)
