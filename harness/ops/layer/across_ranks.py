"""The usual mistakes between the ranks of a process group, and on which ranks an output is wrong."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from msgspec import structs
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.ranks import tokens_by_rank
from moehunt.cases.tensors.problem import Problem
from moehunt.harness.judge.elementwise import index_ranges, times
from moehunt.harness.judge.op import Op
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reports.records.findings import Failure

COMMUNICATION = "communication"  # the kind of every diagnosis here
_MOST_PAIRS = 2**22  # of rows, among which to look for those that changed places


class _Mistake(NamedTuple):
    code: str  # stored in users' files, so it never changes
    summary: str
    wrong: Tensor  # what it makes of the output, in float64
    magnification: float = 1  # of the rounding errors


def on_rank(problem: Problem, rank: int, size: int) -> Problem:
    """With only this rank's routed experts."""
    experts = problem.layer.spec.router_width
    holder = torch.arange(experts, device=problem.hidden_states.device) // (
        problem.layer.spec.experts // size
    )
    return replace(problem, expert_map=torch.where(holder == rank, 0, -1).int())


def on_ranks(failure: Failure, case: Case, wrong_rows: Tensor, *, by_token: bool = True) -> Failure:
    """With the ranks that have one of the `wrong_rows`: a mask of tokens, or of an equal run for each."""
    if not wrong_rows.any():
        return failure
    counts = tokens_by_rank(case)
    runs = wrong_rows.split(counts) if by_token else wrong_rows.chunk(case.ep_size)
    wrong = torch.stack([each.any() for each in runs])
    where = f"on {index_ranges('rank', wrong)}; the ranks have {', '.join(map(str, counts))} tokens"
    return structs.replace(failure, evidence=f"{failure.evidence}\n{where}")


def diagnosed(failure: Failure, op: Op, problem: Problem, ids: Tensor, output: Tensor) -> Failure:
    """The failure, named after the first mistake that leaves only rounding errors in the ranks' `output`.

    What is left is put on top of the exact result under the routing `ids`, for `op` to judge.
    """
    exact = Emulation(problem).run(ids)
    got = output.to(exact)
    for mistake in _mistakes(op.case, problem, ids, got, exact):
        match = op.compare([{"output": exact + (got - mistake.wrong) / mistake.magnification}])
        if match.failure is None and match.conclusive and match.all_conclusive:
            fit = f"{times(match.error_ratio)} the budget against a reference in which {mistake.summary}"
            return structs.replace(
                failure,
                code=f"ranks:{mistake.code}",
                kind=COMMUNICATION,
                stage="combine",
                summary=mistake.summary,
                mistake=mistake.summary,
                evidence=f"{failure.evidence}\n{fit}",
            )
    return failure


def _mistakes(case: Case, problem: Problem, ids: Tensor, got: Tensor, exact: Tensor) -> Iterator[_Mistake]:
    size, counts = case.ep_size, tokens_by_rank(case)
    owner = torch.repeat_interleave(torch.tensor(counts, device=exact.device))

    def from_experts_of(rank: int) -> Tensor:
        """Each token's terms from this rank's experts, and from the shared expert."""
        return Emulation(on_rank(problem, rank, size)).run(ids)

    summary = "the output is scaled by the number of ranks, as a sum that is reduced twice is"
    yield _Mistake("scaled", summary, exact * size, size)
    yield _Mistake("averaged", "the output is divided by the number of ranks", exact / size)
    if len(set(counts)) == 1:
        summary = "the output is reduced twice: each rank has the sum of all ranks' finished rows"
        yield _Mistake("reduced_twice", summary, exact.unflatten(0, (size, -1)).sum(0).repeat(size, 1), size)
    if problem.layer.spec.zero_experts:  # they are on no rank
        return
    shared = from_experts_of(size)  # no rank has that number
    if problem.layer.shared is not None:
        summary = "the routed experts' sum is reduced twice, which scales it by the number of ranks"
        yield _Mistake("routed_scaled", summary, (exact - shared) * size + shared, size)
        summary = "the shared expert is added once for each rank"
        yield _Mistake("shared_scaled", summary, exact + (size - 1) * shared, size)
    parts = torch.stack([from_experts_of(rank) for rank in range(size)])
    summary = "the output is not reduced: each rank has only its own experts' terms"
    yield _Mistake("not_reduced", summary, parts[owner, torch.arange(len(owner), device=owner.device)])
    if len(exact) ** 2 <= _MOST_PAIRS:
        source = torch.cdist(got, exact, compute_mode="donot_use_mm_for_euclid_dist").argmin(1)
        if (owner[source] != owner).any():
            yield _Mistake("other_rows", "a rank returns another rank's rows", exact[source])
    for rank, which in ((0, "first"), (size - 1, "last")):
        summary = f"the terms of the {which} rank's experts are missing"
        yield _Mistake(f"{which}_missing", summary, exact - parts[rank] + shared)
