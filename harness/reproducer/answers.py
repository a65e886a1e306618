"""What the judge would accept for a problem, as plain tensors that a script can hold."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moehunt.cases.problem import Problem
from moehunt.harness.judge.compare import _accepted_conventions, input_quants
from moehunt.reference.decode import Decoder
from moehunt.reference.expectation import Expectation
from moehunt.reference.layer import USUAL

_CHUNK_ELEMENTS = 2**21  # of one float64 activation


def right_answers(problem: Problem) -> dict[str, Tensor]:
    """`tokens` [R], and `values` and `allowed` [R, H]: a token is right if it fits any one of its rows.

    Ties give a token several rows. One that may overflow has none, and one with too many must only be finite.
    """
    spec = problem.layer.spec
    none = problem.hidden_states.new_zeros(0, spec.hidden, dtype=torch.float64)
    rows = [(none[:, 0].long(), none, none), *_rows(problem)]
    tokens, values, allowed = (torch.cat(each) for each in zip(*rows, strict=True))
    return {"tokens": tokens, "values": values, "allowed": allowed}


def _rows(problem: Problem) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    spec, count, device = problem.layer.spec, len(problem.hidden_states), problem.hidden_states.device
    widest = max(spec.routing.top_k * max(spec.hidden, spec.intermediate), spec.shared_intermediate)
    coupled = "fp8_tensor" in input_quants(problem)  # one scale for all tokens
    step, decoder = max(1, count if coupled else _CHUNK_ELEMENTS // widest), Decoder(device)
    for conventions in _accepted_conventions(problem, USUAL):
        for start in range(0, count, step):
            expectation = Expectation(problem.of_tokens(slice(start, start + step)), conventions, decoder)
            tokens, values, allowed = _with_ties(expectation, coupled, step)
            overflowing = tokens[allowed.isnan().any(1)]
            kept = ~torch.isin(tokens, overflowing)
            yield start + tokens[kept], values[kept], allowed[kept]


def _with_ties(expectation: Expectation, coupled: bool, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """An allowance is NaN where a correct kernel may overflow."""
    ids, ties = expectation.ids, expectation.ties
    tokens = torch.arange(len(ids), device=ids.device)
    contested = [] if ties is None else tokens[ties.contested].tolist()
    routings = {token: ties.of(token) for token in contested if ties and not coupled}
    others = [
        (token, each)
        for token, found in routings.items()
        for each in found.ids
        if found.complete and list(each) != ids[token].tolist()
    ]
    owners, outputs = [tokens], [expectation.output]
    for at in range(0, len(others), step):
        batch, their_ids = map(ids.new_tensor, zip(*others[at : at + step], strict=True))
        owners.append(batch)
        outputs.append(expectation.rerouted(batch, their_ids).output)
    allowed = torch.cat([each.allowed for each in outputs])
    allowed[~allowed.isfinite().all(1)] = torch.nan
    undecided = (
        tokens.tolist()
        if coupled and contested
        else [t for t, found in routings.items() if not found.complete]
    )
    allowed[undecided] += torch.inf
    return torch.cat(owners), torch.cat([each.value for each in outputs]), allowed
