"""The layer in a few lines of float64 PyTorch, for the kernels to be compared with."""

import torch
from torch.nn import functional

from moehunt.cases.spec import Activation

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
SILU = Activation()
# A few roundings of the dtype, as a fraction of the largest output. The hunt's judge is far tighter.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def assert_close(actual, expected, tolerance=None):
    assert actual.shape == expected.shape
    error = (actual.double().cpu() - expected.cpu()).abs().max() / expected.abs().max().cpu()
    assert error <= (tolerance or TOLERANCE[actual.dtype])


def route(logits, routing, bias=None):
    z = logits.double()
    scores = {
        "softmax": z.softmax(1),
        "sigmoid": z.sigmoid(),
        "sqrtsoftplus": torch.logaddexp(z, 0 * z).sqrt(),
        "topk_softmax": z,  # the softmax comes after the selection
        "sparsemixer": z.softmax(1),
    }[routing.score]
    rank = z if bias is None else scores + bias
    if routing.groups is not None:
        members = (scores if bias is None else rank).view(len(z), routing.groups, -1)
        group_scores = members.topk({"max": 1, "top2": 2}[routing.group_score]).values.sum(2)
        dropped = (
            group_scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1) >= routing.kept_groups
        )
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
        return {"relu2": up.relu() ** 2}[activation.kind]
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    functions = {
        "silu": gate * (activation.alpha * gate).sigmoid(),
        "gelu": functional.gelu(gate),
        "gelu_tanh": functional.gelu(gate, approximate="tanh"),
    }
    return functions[activation.kind] * (up + activation.beta)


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
    amax = x.abs().amax(1, keepdim=True).clamp(min=1e-30)
    if kind in ("int8_static", "int8_token"):
        scale = stored or amax / 127.5
        return (x / scale).round().clamp(-128, 127) * scale
    if kind in ("fp8_static", "fp8_tensor", "fp8_token", "fp8_group"):
        scale = stored or (amax.max() if kind == "fp8_tensor" else amax) / 448
    elif kind == "nvfp4":
        scale = (_e4m3(amax / 6 * stored) / stored).clamp(min=1e-30)
    else:
        scale = 2 ** ((amax / 0.875).log2().floor() - {"mxfp8": 8, "mxfp4": 2}[kind])
    return (_e2m1 if kind.endswith("fp4") else _e4m3)(x / scale) * scale
