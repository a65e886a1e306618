"""Generates a case's router and experts, in their stored form."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.checkpoints.model_config import GENERATED_VOCABULARY, family_spec
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.formats.tools import TOOLS
from moehunt.cases.formats.writers.draw import Draw
from moehunt.cases.formats.writers.weights import WRITERS
from moehunt.cases.scheme import DENSE, Scheme
from moehunt.cases.spec import is_gated
from moehunt.cases.tensors.problem import TORCH_DTYPES, LazyExperts
from moehunt.cases.tensors.rng import HashRng
from moehunt.cases.tensors.stored_layer import Mlp, Projection, StoredLayer

# The mean and the standard deviation of each kind of selection bias.
_SELECTION_BIAS = {"small": (0.0, 0.125), "negative": (-2.0, 0.125), "large": (8.0, 2.0**-5)}
# Factors on each projection, by `weight_values`. Drawn scales are within 4x of each other, so a factor
# of 16 between gate and up leaves their scales at least 4x apart in every expert.
_GAINS = {
    "small": {"up": 2.0**-5, "down": 2.0**-4},
    "larger_gate": {"gate": 2.0, "up": 2.0**-3},
    "larger_up": {"gate": 2.0**-2, "up": 4.0},
}
_STATIC_AMAX = {"fitted": 8.0, "tight": 0.5}  # the input magnitude that a static scale is made for
_LARGEST_CODE = {"fp8_static": 512, "int8_static": 128, "nvfp4": 2048}  # to the nearest power of two


@dataclass(frozen=True)
class Stack:
    """One projection of several experts."""

    name: str
    rows: int
    columns: int
    scheme: Scheme
    parts: dict[str, Tensor]

    def __getitem__(self, index: int) -> Projection:
        parts = {name: stack[index] for name, stack in self.parts.items()}
        return Projection(f"{self.name}[{index}]", self.rows, self.columns, self.scheme, parts)


def generate_layer(case: Case, rng: HashRng) -> StoredLayer:
    """The weights of `case`, from `rng` and on its device."""
    spec = family_spec(case, {})
    family = FAMILIES[case.family].tensors if case.family else {}
    dtype = TORCH_DTYPES[case.dtype]
    routed = _mlp_stacks(
        case, rng / "experts", case.experts, case.intermediate, spec.expert_width, shared=False
    )
    unquantized_up = case.experts // 2 if case.left_unquantized == "one_up" else None

    def expert(index: int) -> Mlp:
        up = routed["up"][index]
        if index == unquantized_up:
            up = _stack(
                case, rng / "odd", "up", DENSE, 1, case.intermediate, spec.expert_width, case.w1_bias
            )[0]
        return Mlp(routed["gate"][index] if "gate" in routed else None, up, routed["down"][index])

    def vector(name: str, size: int, mean: float, deviation: float, present: bool) -> Tensor | None:
        return ((rng / name).normal(size) * deviation + mean).to(dtype) if present else None

    def latent(name: str, rows: int, columns: int) -> Projection | None:
        return _stack(case, rng, name, DENSE, 1, rows, columns, False)[0] if case.latent else None

    shared = selection_bias = None
    if spec.shared_intermediate:
        stacks = _mlp_stacks(case, rng / "shared", 1, spec.shared_intermediate, case.hidden, shared=True)
        shared = Mlp(stacks["gate"][0] if "gate" in stacks else None, stacks["up"][0], stacks["down"][0])
    if case.e_score_correction_bias:
        mean, deviation = _SELECTION_BIAS[case.e_score_correction_bias]
        selection_bias = (rng / "selection_bias").normal(spec.router_width) * deviation + mean
    return StoredLayer(
        spec=spec,
        dtype=case.dtype,
        experts=LazyExperts(case.experts, expert),
        router=_router(case, spec.router_width, rng / "router").to(dtype) if family else None,
        router_bias=vector("router_bias", case.experts, 0, 1, "router_bias" in family),
        router_input_scale=vector(
            "router_scale", case.hidden, 0, 1 / _gain(case.hidden), "router_input_scale" in family
        ),
        selection_bias=selection_bias,
        expert_scale=vector("expert_scale", case.experts, 1, 0.25, "expert_scale" in family),
        shared=shared,
        shared_gate=vector("shared_gate", case.hidden, 0, _gain(case.hidden), case.shared_gate),
        latent_in=latent("latent_in", spec.expert_width, case.hidden),
        latent_out=latent("latent_out", case.hidden, spec.expert_width),
        token_table=_token_table(case, rng / "token_table") if case.hash_routing else None,
    )


def _token_table(case: Case, rng: HashRng) -> Tensor:
    return rng.permutations(GENERATED_VOCABULARY, case.experts)[:, : case.top_k].contiguous()


def _gain(columns: int) -> float:
    """Near 1 / sqrt(columns), and a power of two, so that shrinking keeps every mantissa."""
    return 2.0 ** -(columns.bit_length() // 2)


def _router(case: Case, experts: int, rng: HashRng) -> Tensor:
    weight = rng.normal(experts, case.hidden) * (
        _gain(case.hidden) * (32 if case.logit_values == "huge" else 2)
    )
    return weight[torch.arange(experts) // 2] if case.logit_values == "tied" else weight


def _mlp_stacks(
    case: Case, rng: HashRng, count: int, inner: int, outer: int, *, shared: bool
) -> dict[str, Stack]:
    def stack(role: str, rows: int, columns: int, biased: bool) -> Stack:
        place = "shared" if shared else "down" if role == "down" else "gate_up"
        plain = case.left_unquantized == place or (shared and case.family is None)
        scheme = DENSE if plain else case.shared_scheme if shared else case.scheme
        return _stack(case, rng, role, scheme, count, rows, columns, biased and not shared)

    stacks = {
        "up": stack("up", inner, outer, case.w1_bias),
        "down": stack("down", outer, inner, case.w2_bias),
    }
    if not is_gated(case.activation):
        return stacks
    gate, up = stack("gate", inner, outer, case.w1_bias), stacks["up"]
    # The tensors that gate and up have in common, as they do in real checkpoints.
    tied = {"input_scale", "input_global_scale"}
    if case.weight_values in ("normal", "small"):
        tied |= {"weight_global_scale", "weight_scale_2"}
    if case.joint_order:
        tied |= {"g_idx", "weight_g_idx"}
    if case.family is None and case.weight_scales == "tensor":  # a joined w1 has one scale
        tied.add("weight_scale")
    gate.parts.update({name: up.parts[name] for name in tied & up.parts.keys()})
    return {"gate": gate, **stacks}


def _stack(
    case: Case, rng: HashRng, role: str, scheme: Scheme, count: int, rows: int, columns: int, biased: bool
) -> Stack:
    rng /= role
    dtype = TORCH_DTYPES[case.dtype]
    gain = _gain(columns) * _GAINS.get(case.weight_values, {}).get(role, 1)

    def write(rng: HashRng, count: int) -> dict[str, Tensor]:
        draw = Draw(
            rng,
            scheme,
            count,
            rows,
            columns,
            gain,
            case.weight_values,
            dtype,
            _scale_dtype(case),
            case.act_order,
        )
        return WRITERS[scheme.storage](draw)

    parts = rng.in_chunks(count, rows * columns, write)
    if biased:
        parts["bias"] = ((rng / "bias").normal(count, rows) * 0.5).to(dtype)
    if scheme.inputs in _LARGEST_CODE:
        parts |= _static_input_scales(case, rng / "input_scale", scheme, count)
    return Stack(rng.name, rows, columns, scheme, parts)


def _scale_dtype(case: Case) -> torch.dtype:
    if case.scale_dtype:
        return torch.float8_e8m0fnu if case.scale_dtype == "e8m0" else torch.float32
    if case.family is None:  # a plain function's scales: fp32 for W8A8, else as the activations
        return torch.float32 if case.input_quant else TORCH_DTYPES[case.dtype]
    tool = FORMATS[case.format].tool
    return (TOOLS[tool].scale_dtype if tool else None) or TORCH_DTYPES[case.dtype]


def _static_input_scales(case: Case, rng: HashRng, scheme: Scheme, count: int) -> dict[str, Tensor]:
    mantissas = (rng.uniform(count if case.family else 1, 1) + 1).expand(count, 1)
    if case.static_scales == "one":
        mantissas, size = torch.ones_like(mantissas), 1.0
    else:
        size = _STATIC_AMAX[case.static_scales] / _LARGEST_CODE[str(scheme.inputs)]
    if scheme.storage == "nvfp4":
        return {"input_global_scale": mantissas / size}
    return {
        "input_scale": (mantissas * size).to(
            torch.float32 if scheme.inputs == "nvfp4" else _scale_dtype(case)
        )
    }
