"""A dump as the judge's problem: the inverse of `ops.layer.arguments`."""

import torch
from torch import Tensor

from moehunt.cases.captured.reading import Tensors
from moehunt.cases.case import Case
from moehunt.cases.scheme import DENSE, Scheme
from moehunt.cases.tensors.generate import reference_device
from moehunt.cases.tensors.problem import TORCH_DTYPES, LazyExperts, Problem
from moehunt.cases.tensors.stored_layer import Mlp, Projection, StoredLayer


def problem_of(case: Case, tensors: Tensors, device: str) -> Problem:
    """Routing that was given gets the case's dtypes, which may be the target's rather than the file's."""
    tensors = {
        name: each.to(reference_device(case, device)) for name, each in tensors.items() if name != "output"
    }
    local_index = tensors["expert_map"].tolist() if "expert_map" in tensors else range(case.experts)

    def expert(index: int) -> Mlp:
        local = max(0, local_index[index])  # another rank's expert is never used, so any may stand for it
        return _mlp(case, case.scheme, *(_parts(case, tensors, which, local) for which in (1, 2)))

    def cast(name: str, dtype: torch.dtype) -> Tensor | None:
        return tensors[name].to(dtype) if name in tensors else None

    shared = None
    if case.shared_experts:
        shared = _mlp(case, DENSE, {"weight": tensors["shared_w1"]}, {"weight": tensors["shared_w2"]})
    layer = StoredLayer(
        spec=case.spec,
        dtype=case.dtype,
        experts=LazyExperts(case.experts, expert),
        selection_bias=cast("e_score_correction_bias", torch.float32),
        shared=shared,
        shared_gate=tensors.get("shared_gate"),
    )
    return Problem(
        layer=layer,
        hidden_states=tensors["hidden_states"],
        out_dtype=case.output_dtype,
        router_logits=tensors.get("router_logits"),
        topk_weights=cast("topk_weights", TORCH_DTYPES[case.topk_weights_dtype]),
        topk_ids=cast("topk_ids", getattr(torch, case.topk_ids_dtype)),
        expert_map=cast("expert_map", torch.int32),
        target_device=device,
    )


def _parts(case: Case, tensors: Tensors, which: int, expert: int) -> Tensors:
    suffixes = {"weight": "", "bias": "_bias", "weight_scale": "_scale", "weight_zero_point": "_zp"}
    parts = {
        part: tensors[name][expert] for part, end in suffixes.items() if (name := f"w{which}{end}") in tensors
    }
    if parts["weight"].dtype == torch.uint8:
        if case.weight_bits == 4:
            parts["weight"] = torch.stack([parts["weight"] & 15, parts["weight"] >> 4], 2).flatten(1)
        for part in parts.keys() & {"weight", "weight_zero_point"}:
            parts[part] = (parts[part].short() - 2 ** (case.scheme.bits - 1)).to(torch.int8)
    return parts | (
        {"input_scale": tensors[name].reshape(1)} if (name := f"a{which}_scale") in tensors else {}
    )


def _mlp(case: Case, scheme: Scheme, first: Tensors, second: Tensors) -> Mlp:
    def projection(name: str, parts: Tensors) -> Projection:
        rows, columns = parts["weight"].shape
        return Projection(name, rows, columns, scheme, parts)

    def half(which: int) -> Tensors:
        """One scale for the whole of w1 serves both halves."""
        return {part: each if len(each) == 1 else each.chunk(2)[which] for part, each in first.items()}

    if not case.spec.activation.gated:
        return Mlp(None, projection("w1", first), projection("w2", second))
    return Mlp(projection("w1 (gate)", half(0)), projection("w1 (up)", half(1)), projection("w2", second))
