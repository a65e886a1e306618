"""The first launch: top-k, the first half of the sort, and on the side the quantization of the input."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from moehunt.cases.spec import Routing
from moehunt.kernels.hopper import await_inputs
from moehunt.kernels.launch import kernel
from moehunt.kernels.quantize.e4m3 import Job, quantize_block
from moehunt.kernels.routing.metadata import Plan, write_entries
from moehunt.kernels.routing.sort import empty_counts, place
from moehunt.kernels.routing.top_k import choose
from moehunt.kernels.tiles import Tiling, cdiv, power_of_two

_WARP, _WARPS = 32, 4
MOST_CHOICES_TO_COUNT = 16  # with more, a few tokens are too large a chunk for the sort
_NO_JOB = {"columns": 0, "span": 0, "x_stride": 0, "ALIGN": 0, "GROUPS": 0, "WIDTH": 0}


class _Planned(NamedTuple):
    experts: tl.tensor
    weights: tl.tensor
    places: tl.tensor
    order: tl.tensor
    table: tl.tensor
    counts: tl.tensor


@kernel
def _route(
    logits: tl.tensor,
    biases: tl.tensor | None,
    expert_scale: tl.tensor | None,
    plan: _Planned,
    tokens: int,
    experts: int,
    logits_stride: int,
    lanes: int,
    top_k: int,
    groups: int,
    group_size: int,
    kept_groups: int,
    renormalize: int,
    min_sum: float,
    jitter: float,
    scale: float,
    SCORE: tl.constexpr,
    GROUP_SCORE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    TOKENS: tl.constexpr,
    MEMBERS: tl.constexpr,
    CHOICES: tl.constexpr,
    # for `quantize_block`
    x: tl.tensor | None,
    codes: tl.tensor | None,
    scales: tl.tensor | None,
    columns: int,
    span: int,
    x_stride: int,
    ALIGN: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Each program routes TOKENS tokens and counts their experts. Any further programs quantize x."""
    program, routers = tl.program_id(0), (tokens + TOKENS - 1) // TOKENS
    member, choice = tl.arange(0, MEMBERS)[None, None, :], tl.arange(0, CHOICES)[None, None, :]
    expert = tl.arange(0, BLOCK_GROUPS)[None, :, None] * group_size + member
    token = program * TOKENS + tl.arange(0, TOKENS)[:, None, None]
    real, live = (member < group_size) & (expert < experts), token < tokens
    await_inputs()
    if program < routers:
        z = tl.load(logits + token.to(tl.int64) * logits_stride + expert, mask=live & real, other=0.0)
        bias = None if biases is None else tl.load(biases + expert + token * 0, mask=real, other=0.0)
        ids, weights, chosen = choose(
            z.to(tl.float32),
            bias,
            expert,
            real,
            top_k,
            groups,
            kept_groups,
            renormalize,
            min_sum,
            jitter,
            SCORE,
            GROUP_SCORE,
            CHOICES,
        )
        slot, used = token * top_k + choice, live & (choice < top_k)
        if expert_scale is not None:
            weights *= tl.load(expert_scale + ids, mask=used, other=1.0)
        tl.store(plan.experts + slot, ids, mask=used)
        tl.store(plan.weights + slot, weights * scale, mask=used)
        if tokens == 1:  # its experts differ, so each slot is a tile and there is nothing to sort
            tl.store(plan.places + slot, slot, mask=used)
            tl.store(plan.order + slot, slot, mask=used)
            write_entries(plan.table, slot, ids, slot, 1, used)
            tl.store(plan.table + tl.arange(0, 2), top_k)
        else:
            count = tl.sum((live & chosen).to(tl.int32), 0, keep_dims=True)
            tl.store(plan.counts + program.to(tl.int64) * lanes + expert, count, mask=real)
    elif x is not None:
        quantize_block(
            x, codes, scales, program - routers, tokens, columns, span, x_stride, ALIGN, GROUPS, WIDTH
        )


def route(
    logits: Tensor,
    routing: Routing,
    bias: Tensor | None,
    expert_scale: Tensor | None,
    tiling: Tiling,
    *,
    job: Job | None = None,
    then_sort: bool = True,
) -> Plan:
    """The plan for all experts. Without `then_sort`, only its experts and weights are filled in."""
    (tokens, experts), device = logits.shape, logits.device
    grouped = (routing.groups or 1) > 1
    group_size = experts // (routing.groups or 1) if grouped else _WARP
    block_groups, members = power_of_two(cdiv(experts, group_size)), power_of_two(group_size)
    together = tiling.router(tokens, routing.top_k, block_groups * members)
    plan = Plan.empty(tokens, routing.top_k, experts, tiling.heights, device)
    counts = empty_counts(cdiv(tokens, together), experts, device)
    blocks, job_sizes = (0, _NO_JOB) if job is None else job.blocks(tiling, _WARPS)
    _route[(len(counts) + blocks,)](
        logits,
        bias,
        expert_scale,
        _Planned(plan.experts, plan.weights, plan.places, plan.order, plan.table, counts),
        tokens=tokens,
        experts=experts,
        logits_stride=logits.stride(0),
        lanes=counts.shape[1],
        top_k=routing.top_k,
        groups=routing.groups or 1,
        group_size=group_size,
        kept_groups=routing.kept_groups or 1,
        renormalize=int(routing.renormalize),
        min_sum=float(routing.min_sum),
        jitter=float(routing.jitter),
        scale=float(routing.scale),
        SCORE=routing.score,
        GROUP_SCORE=routing.group_score if grouped else None,
        BLOCK_GROUPS=block_groups,
        TOKENS=together,
        MEMBERS=members,
        CHOICES=power_of_two(routing.top_k, least=_WARP),
        x=job and job.x,
        codes=job and job.codes,
        scales=job and job.scales,
        **job_sizes,
        num_warps=_WARPS,
        **tiling.card.chained,
    )
    if then_sort and tokens > 1:
        place(plan, counts, experts, together * routing.top_k, tiling)
    return plan
