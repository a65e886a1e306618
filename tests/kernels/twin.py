"""The layer in a few lines of float64 PyTorch, for the kernels to be compared with."""

import torch
from torch.nn import functional

from moehunt.cases.spec import Activation

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SILU = Activation()
# A few roundings of the dtype, as a share of the largest output. The hunt's judge is far tighter.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_close(actual, expected, tolerance=None):
    assert actual.shape == expected.shape
    error = (actual.double().cpu() - expected.cpu()).abs().max() / expected.abs().max().cpu()
    assert error <= (tolerance or TOLERANCE[actual.dtype])


def route(logits, routing, bias=None):
    z = logits.double()
    scores = {"sigmoid": z.sigmoid(), "sqrtsoftplus": torch.logaddexp(z, 0 * z).sqrt()}.get(
        routing.score, z.softmax(1)
    )
    rank = z if bias is None else scores + bias
    if routing.groups is not None:
        members = (scores if bias is None else rank).view(len(z), routing.groups, -1)
        merit = members.topk(2 if routing.group_score == "top2" else 1).values.sum(2)
        dropped = merit.argsort(dim=1, descending=True, stable=True).argsort(dim=1) >= routing.kept_groups
        rank = rank.masked_fill(dropped.repeat_interleave(members.shape[2], 1), -torch.inf)
    ids = rank.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    weights = z.gather(1, ids).softmax(1) if routing.score == "topk_softmax" else scores.gather(1, ids)
    if routing.score == "sparsemixer":
        for choice in range(routing.top_k):
            pick = z.gather(1, ids[:, choice, None])
            far = (pick - z) / torch.maximum(z.abs(), pick) > 2 * routing.jitter
            near = z.masked_fill(far, -torch.inf).scatter(1, ids[:, :choice], -torch.inf)
            weights[:, choice, None] = near.softmax(1).gather(1, ids[:, choice, None])
    return weights / weights.sum(1, keepdim=True) if routing.renormalize else weights, ids


def activate(gate, up, activation):
    if not activation.gated:
        return up.relu() ** 2
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    curves = {
        "silu": gate * (activation.alpha * gate).sigmoid(),
        "gelu": functional.gelu(gate),
        "gelu_tanh": functional.gelu(gate, approximate="tanh"),
    }
    return curves[activation.kind] * (up + activation.beta)


def mlp(x, w1, w2, activation=SILU, b1=0, b2=0, quantize=lambda rows: rows):
    both = quantize(x.double()) @ w1.double().T + b1
    gate, up = both.chunk(2, 1) if activation.gated else (None, both)
    return quantize(activate(gate, up, activation)) @ w2.double().T + b2


def mix(x, weights, ids, expert, weight_on_input=False):
    """The weighted sum of `expert(index, rows)` over each token's choices."""
    out = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for index in ids[ids >= 0].unique().tolist():
        token, choice = torch.where(ids == index)
        rows, weight = x[token].double(), weights[token, choice, None].double()
        out.index_add_(
            0, token, expert(index, weight * rows) if weight_on_input else weight * expert(index, rows)
        )
    return out


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def _e4m3(values):
    return values.clamp(-448, 448).float().to(torch.float8_e4m3fn).double()


def _e2m1(values):
    even_first = E2M1[[0, 2, 4, 6, 1, 3, 5, 7]].to(values.device)
    return even_first[(values.abs()[..., None] - even_first).abs().argmin(-1)] * values.sign()


def fake_quantize(x, kind, group=None, stored=None):
    """x after quantizing and dequantizing. `stored` is a static scale, or NVFP4's global factor."""
    if kind is None:
        return x
    span = {"mxfp8": 32, "mxfp4": 32, "nvfp4": 16, "fp8_group": group}.get(kind, x.shape[1])
    if span < x.shape[1]:
        return torch.cat([fake_quantize(part, kind, group, stored) for part in x.split(span, 1)], 1)
    peak = x.abs().amax(1, keepdim=True).clamp(min=1e-30)
    if kind.startswith("int8"):
        scale = stored or peak / 127.5
        return (x / scale).round().clamp(-128, 127) * scale
    if kind.startswith("fp8"):
        scale = stored or (peak.max() if kind == "fp8_tensor" else peak) / 448
    elif kind == "nvfp4":
        scale = (_e4m3(peak / 6 * stored) / stored).clamp(min=1e-30)
    else:
        scale = 2 ** ((peak / 0.875).log2().floor() - (8 if kind == "mxfp8" else 2))
    return (_e2m1 if kind.endswith("fp4") else _e4m3)(x / scale) * scale
