"""Generates a case's tensors. Saved cases are replayed through this, so its values must never change."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.ranks import chosen_experts
from moehunt.cases.tensors.problem import TORCH_DTYPES, Problem
from moehunt.cases.tensors.rng import HashRng
from moehunt.cases.tensors.stored_layer import StoredLayer
from moehunt.cases.tensors.weights import generate_layer

# A smaller case stays on the CPU: there its many small steps do not wait for other workers' turns on the GPU.
_CPU_WEIGHTS, _CPU_PRODUCTS, _CPU_ACTIVATIONS = 2**23, 2**27, 2**21

Distribution = Callable[[Tensor, HashRng], Tensor]  # from standard normal [rows, columns]

HIDDEN_DISTRIBUTIONS: dict[str, Distribution] = {
    "normal": lambda x, rng: x,
    "large": lambda x, rng: x * 8,
    "outliers": lambda x, rng: x * (1 + 31 * HashRng(rng.name, rng.device).one_in(12, x.shape[1])),
    "uneven_rows": lambda x, rng: x * rng.powers_of_two(-8, 4, len(x), 1),
    "zero_rows": lambda x, rng: x * ~rng.one_in(3, len(x), 1),
    "tiny_rows": lambda x, rng: torch.where(rng.one_in(2, len(x), 1), x * 2.0**-16, x),
    "positive": lambda x, rng: x.abs(),
}
LOGIT_DISTRIBUTIONS: dict[str, Distribution] = {
    "normal": lambda z, rng: z * 2,
    # The same few experts win every token, so some get all the rows and some get none.
    "skewed": lambda z, rng: z + HashRng(rng.name, rng.device).normal(z.shape[1]) * 4,
    "huge": lambda z, rng: z * 64,
    "last_win": lambda z, rng: z + 4.0 * (torch.arange(z.shape[1], device=z.device) >= z.shape[1] - 2),
    # Sigmoids from 1e-4 to 1e-21, across every epsilon that is added to their sum.
    "negative": lambda z, rng: z * 2 - 8 * (1 + rng.integers(6, len(z), 1)),
    "very_negative": lambda z, rng: z * 2 - 128,
    "tied": lambda z, rng: (z * 2).round(),
    "near_tied": lambda z, rng: z * 2.0**-9 + 1,  # apart in fp32, together in bf16
}


def _near_underflow(dtype: torch.dtype) -> dict[str, Distribution]:
    """The distributions of hidden states that depend on the smallest values of `dtype`."""
    info = torch.finfo(dtype)
    normal, smallest = int(math.log2(info.smallest_normal)), int(math.log2(info.smallest_normal * info.eps))
    # Exponents of rows. From normal / 2 down, gate * up is subnormal: that is 1e-19 in bf16 and fp32.
    exponents = [normal // 2, 0, normal - 2, normal // 4, normal // 2 - 3, smallest]
    exponents += [normal // 2 + 3, normal * 3 // 4, normal + 3, normal * 3 // 8, smallest // 2]

    def scaled(x: Tensor, factor: Tensor | float) -> Tensor:
        return x.double() * factor  # exact, so the only rounding is the cast to `dtype`

    def by_row(x: Tensor, rng: HashRng) -> Tensor:
        factors = torch.tensor([2.0**each for each in exponents], dtype=torch.float64, device=x.device)
        rows = torch.arange(rng.first, rng.first + len(x), device=x.device)
        return scaled(x, factors[rows % len(factors), None])

    return {
        "underflowing": lambda x, rng: scaled(x, 2.0 ** (normal // 2)),
        "underflowing_rows": by_row,
        "subnormal": lambda x, rng: scaled(x, 2.0 ** (normal - 2)),
    }


def reference_device(case: Case, device: str) -> str:
    """The device for the tensors and the reference of `case`, when the target runs on `device`."""
    weights_size = 3 * case.experts * case.hidden * case.intermediate
    work = case.tokens * case.top_k * case.hidden * case.intermediate
    activations = case.tokens * (case.experts + case.top_k * (case.hidden + case.intermediate))
    is_small = weights_size <= _CPU_WEIGHTS and work <= _CPU_PRODUCTS and activations <= _CPU_ACTIVATIONS
    return "cpu" if is_small else device


def shared_layer(case: Case, device: str) -> StoredLayer:
    """The weights of a case with a `weights_seed`. They do not depend on its inputs."""
    case = case.without_inputs
    return generate_layer(case, HashRng(str(case.weights_seed), reference_device(case, device)))


def generate(case: Case, device: str = "cpu", *, layer: StoredLayer | None = None) -> Problem:
    """The tensors of `case`, for a target on `device`. Given a `layer`, only the inputs are generated."""
    rng = HashRng(str(case.seed), reference_device(case, device))
    if layer is None:
        layer = generate_layer(case, rng) if case.weights_seed is None else shared_layer(case, device)
    logits = weights = ids = None
    if case.routing != "router":
        experts = case.experts + layer.spec.zero_experts
        logits = _rows(
            rng / "logits", case.tokens, experts, LOGIT_DISTRIBUTIONS[case.logit_values], torch.float32
        )
        if case.rank_load:
            logits = _favoring(logits, chosen_experts(case.rank_load, case.experts, case.ep_size))
        if case.routing != "logits":
            weights, ids = _given_routing(case, rng / "given", logits)
    distribution = (HIDDEN_DISTRIBUTIONS | _near_underflow(TORCH_DTYPES[case.dtype]))[case.hidden_values]
    return Problem(
        layer=layer,
        hidden_states=_rows(rng / "hidden", case.tokens, case.hidden, distribution, TORCH_DTYPES[case.dtype]),
        out_dtype=case.output_dtype,
        router_logits=None
        if logits is None or case.routing == "given"
        else logits.to(TORCH_DTYPES[case.logits_dtype]),
        topk_weights=weights,
        topk_ids=ids,
        input_ids=_input_ids(case, rng / "input_ids", layer.token_table),
        expert_map=_expert_map(case, rng / "expert_map"),
        tp_size=case.tp_size,
        target_device=device,
    )


def _rows(rng: HashRng, rows: int, columns: int, distribution: Distribution, dtype: torch.dtype) -> Tensor:
    def make(rng: HashRng, rows: int) -> dict[str, Tensor]:
        return {"rows": distribution(rng.normal(rows, columns), rng / "regime").to(dtype)}

    return rng.in_chunks(rows, columns, make)["rows"]


def _favoring(logits: Tensor, experts: range) -> Tensor:
    """With every other expert's logit well below the least of its row."""
    lowered = logits - (logits.amax(1, keepdim=True) - logits.amin(1, keepdim=True) + 8)
    lowered[:, experts.start : experts.stop] = logits[:, experts.start : experts.stop]
    return lowered


def _given_routing(case: Case, rng: HashRng, logits: Tensor) -> tuple[Tensor, Tensor]:
    shape = case.tokens, case.top_k
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, : case.top_k]
    if case.repeated_ids:
        ids = torch.where((rng / "repeated").one_in(2, *shape), ids[:, :1], ids)
    if case.empty_slots:
        ids = torch.where((rng / "empty").one_in(3, *shape), -1, ids)
    weights = (rng / "weights").uniform(*shape) + 2.0**-4  # in no order, and with no fixed sum
    return weights.to(TORCH_DTYPES[case.topk_weights_dtype]), ids.to(
        getattr(torch, case.topk_ids_dtype)
    ).contiguous()


def _input_ids(case: Case, rng: HashRng, table: Tensor | None) -> Tensor | None:
    """One in eight is the last id, where a real vocabulary is beyond 16 bits."""
    if table is None or not case.hash_routing:
        return None
    last = len(table) - 1
    return torch.where((rng / "last").one_in(8, case.tokens), last, rng.integers(last + 1, case.tokens))


def _expert_map(case: Case, rng: HashRng) -> Tensor | None:
    if case.expert_map is None:
        return None
    local = min(case.local_experts or -(-case.experts // 2), case.experts)
    index = torch.arange(case.experts, device=rng.device)
    places = {
        "first": index,
        "last": index - (case.experts - local),
        "scattered": rng.permutations(case.experts),
    }
    place = places[case.expert_map]
    return torch.where((place >= 0) & (place < local), place, -1).int()
