"""From a case to its tensors. A saved case replays through this, so a regime's values never change."""

from collections.abc import Callable

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.tensors.problem import TORCH_DTYPES, Problem
from moehunt.cases.tensors.rng import Noise
from moehunt.cases.tensors.stored_layer import StoredLayer
from moehunt.cases.tensors.weights import generate_layer

# A smaller case stays on the CPU: there its many small steps do not wait for other workers' turns on the GPU.
_CPU_WEIGHTS, _CPU_PRODUCTS = 2**23, 2**27

Regime = Callable[[Tensor, Noise], Tensor]  # from standard normal [rows, columns]

HIDDEN_REGIMES: dict[str, Regime] = {
    "normal": lambda x, noise: x,
    "large": lambda x, noise: x * 8,
    "outliers": lambda x, noise: x * (1 + 31 * Noise(noise.name, noise.device).one_in(12, x.shape[1])),
    "uneven_rows": lambda x, noise: x * noise.powers_of_two(-8, 4, len(x), 1),
    "zero_rows": lambda x, noise: x * ~noise.one_in(3, len(x), 1),
    "tiny_rows": lambda x, noise: torch.where(noise.one_in(2, len(x), 1), x * 2.0**-16, x),
    "positive": lambda x, noise: x.abs(),
}
LOGIT_REGIMES: dict[str, Regime] = {
    "normal": lambda z, noise: z * 2,
    # The same few experts win every token, so some get all the rows and some get none.
    "skewed": lambda z, noise: z + Noise(noise.name, noise.device).normal(z.shape[1]) * 4,
    "huge": lambda z, noise: z * 64,
    "last_win": lambda z, noise: z + 4.0 * (torch.arange(z.shape[1], device=z.device) >= z.shape[1] - 2),
    # Sigmoids from 1e-4 to 1e-21, across every epsilon that is added to their sum.
    "negative": lambda z, noise: z * 2 - 8 * (1 + noise.integers(6, len(z), 1)),
    "very_negative": lambda z, noise: z * 2 - 128,
    "tied": lambda z, noise: (z * 2).round(),
    "near_tied": lambda z, noise: z * 2.0**-9 + 1,  # apart in fp32, together in bf16
}


def reference_device(case: Case, device: str) -> str:
    """Where the case's tensors lie, for a target on `device`."""
    weights_size = 3 * case.experts * case.hidden * case.intermediate
    work = case.tokens * case.top_k * case.hidden * case.intermediate
    return "cpu" if weights_size <= _CPU_WEIGHTS and work <= _CPU_PRODUCTS else device


def generate(case: Case, device: str = "cpu", *, layer: StoredLayer | None = None) -> Problem:
    """The case's tensors, for a target on `device`. With `layer`, only the inputs are drawn."""
    noise = Noise(str(case.seed), reference_device(case, device))
    logits = weights = ids = None
    if case.routing != "router":
        logits = _rows(
            noise / "logits", case.tokens, case.experts, LOGIT_REGIMES[case.logit_values], torch.float32
        )
        if case.routing != "logits":
            weights, ids = _given_routing(case, noise / "given", logits)
    regime = HIDDEN_REGIMES[case.hidden_values]
    return Problem(
        layer=layer or generate_layer(case, noise),
        hidden_states=_rows(noise / "hidden", case.tokens, case.hidden, regime, TORCH_DTYPES[case.dtype]),
        out_dtype=case.output_dtype,
        router_logits=None
        if logits is None or case.routing == "given"
        else logits.to(TORCH_DTYPES[case.logits_dtype]),
        topk_weights=weights,
        topk_ids=ids,
        expert_map=_expert_map(case, noise / "expert_map"),
        tp_size=case.tp_size,
        target_device=device,
    )


def _rows(noise: Noise, rows: int, columns: int, regime: Regime, dtype: torch.dtype) -> Tensor:
    def make(noise: Noise, rows: int) -> dict[str, Tensor]:
        return {"rows": regime(noise.normal(rows, columns), noise / "regime").to(dtype)}

    return noise.in_chunks(rows, columns, make)["rows"]


def _given_routing(case: Case, noise: Noise, logits: Tensor) -> tuple[Tensor, Tensor]:
    shape = case.tokens, case.top_k
    ids = logits.argsort(dim=1, descending=True, stable=True)[:, : case.top_k]
    if case.repeated_ids:
        ids = torch.where((noise / "repeated").one_in(2, *shape), ids[:, :1], ids)
    if case.empty_slots:
        ids = torch.where((noise / "empty").one_in(3, *shape), -1, ids)
    weights = (noise / "weights").uniform(*shape) + 2.0**-4  # in no order, and with no fixed sum
    return weights.to(TORCH_DTYPES[case.topk_weights_dtype]), ids.to(
        getattr(torch, case.topk_ids_dtype)
    ).contiguous()


def _expert_map(case: Case, noise: Noise) -> Tensor | None:
    if case.expert_map is None:
        return None
    local = -(-case.experts // 2)
    index = torch.arange(case.experts, device=noise.device)
    places = {
        "first": index,
        "last": index - (case.experts - local),
        "scattered": noise.permutations(case.experts),
    }
    place = places[case.expert_map]
    return torch.where((place >= 0) & (place < local), place, -1).int()
