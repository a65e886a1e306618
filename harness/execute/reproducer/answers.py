"""What the judge would accept for a problem, as plain tensors that a script can hold."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moehunt.cases.tensors.problem import TORCH_DTYPES, Problem
from moehunt.harness.judge.compare import accepted_conventions, compare, input_quants
from moehunt.harness.judge.fingerprint import OUTPUT, RoundingSearch
from moehunt.harness.judge.policy import policy_violation
from moehunt.harness.judge.raised import Refused
from moehunt.reference.arithmetic.emulation import NUMBER_FORMATS, Emulation
from moehunt.reference.decode import Decoder
from moehunt.reference.expectation import Expectation
from moehunt.reference.layer import USUAL
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.render.text import contract_text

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


def noise(problem: Problem, outputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Of the tokens that count in the judge's statistics: with one routing, a signal, and no twin."""
    comparison = compare(problem, outputs)
    regular, identities = comparison.tokens.regular.nonzero()[:, 0], comparison.tokens.identity
    tokens = regular.new_tensor(sorted({float(identities[each]): int(each) for each in regular}.values()))
    expected = Expectation(problem, comparison.conventions).output.moved(lambda each: each[tokens])
    return {
        "tokens": tokens,
        "values": expected.value,
        "deviation": expected.variance.sqrt(),
        "bound": expected.bound,
    }


def emulations(
    problem: Problem, outputs: Sequence[Tensor], faulty: Rounding | None, pinned: Rounding | None
) -> dict[str, Any]:
    """The bits under the rounding that was found, and under the pinned one or the allowed one."""
    comparison = compare(problem, outputs)
    reader = RoundingSearch(problem, outputs[0], comparison, Decoder(problem.hidden_states.device))
    if not reader.is_readable or (faulty is None and pinned is None):
        raise Refused("there is no rounding to compare: name the contract with --contract")
    faulty = reader.pruned(reader.read([pinned or {}])) if faulty is None else faulty
    innocent = {step: how for step, how in faulty.items() if policy_violation(step, how, problem) is None}
    tokens, number = comparison.tokens.regular.nonzero()[:, 0], NUMBER_FORMATS[problem.out_dtype]
    table: dict[str, Any] = {"tokens": tokens, "pinned": pinned is not None}
    for name, rounding in (("faulty", faulty), ("sound", innocent if pinned is None else pinned)):
        inner = {step: how for step, how in rounding.items() if step != OUTPUT}
        value = Emulation(problem, inner, comparison.conventions).run(comparison.ids)[tokens]
        bits = number.truncated(value) if OUTPUT in rounding else number.nearest(value)
        table |= {f"{name}_steps": contract_text(rounding), name: bits.to(TORCH_DTYPES[problem.out_dtype])}
    return table


def _rows(problem: Problem) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    spec, count, device = problem.layer.spec, len(problem.hidden_states), problem.hidden_states.device
    widest = max(spec.routing.top_k * max(spec.hidden, spec.intermediate), spec.shared_intermediate)
    coupled = "fp8_tensor" in input_quants(problem)  # one scale for all tokens
    step, decoder = max(1, count if coupled else _CHUNK_ELEMENTS // widest), Decoder(device)
    for conventions in accepted_conventions(problem, USUAL):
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
