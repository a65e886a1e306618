"""What the judge would accept for a layer, as plain tensors that a script can hold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moehunt.cases.tensors.problem import TORCH_DTYPES
from moehunt.harness.judge.op import AcceptedRows
from moehunt.harness.judge.raised import Refused
from moehunt.harness.ops.layer.compare import LayerOracle, shares_a_scale
from moehunt.harness.ops.layer.rounding_policy import CLEAR_GAP, CLEAR_RATIO, policy_violation
from moehunt.harness.ops.layer.rounding_search import FITS, OUTPUT, RoundingSearch
from moehunt.reference.arithmetic.emulation import Emulation, rounded
from moehunt.reference.arithmetic.estimate import SIGMAS
from moehunt.reference.expectation import Expectation
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.render.text import contract_text


def accepted_rows(*oracles: LayerOracle) -> AcceptedRows:
    """A token that may overflow has no entry, and one with too many ties must only be finite."""
    problem = oracles[0].problem
    empty = problem.hidden_states.new_zeros(0, problem.layer.spec.hidden, dtype=torch.float64)
    parts = [(empty[:, 0].long(), empty, empty)]
    for oracle, conventions in ((each, way) for each in oracles for way in each.accepted_conventions()):
        for chunk, expectation in oracle.chunks(conventions):
            tokens, values, allowed = _with_ties(expectation, shares_a_scale(problem), oracle.chunk_rows)
            kept = ~torch.isin(tokens, tokens[allowed.isnan().any(1)])
            parts.append((chunk.start + tokens[kept], values[kept], allowed[kept]))
    tokens, values, allowed = (torch.cat(each) for each in zip(*parts, strict=True))
    return AcceptedRows(tokens, {"output": values}, {"output": allowed})


def noise_table(oracle: LayerOracle, outputs: Sequence[Tensor]) -> dict[str, Any]:
    """The arguments of the runtime's `check_noise`."""
    comparison = oracle.compare(outputs)
    rows = comparison.rows.independent_rows().sort().values
    expected = Expectation(oracle.problem, comparison.conventions).output.moved(lambda each: each[rows])
    deviation = expected.variance.sqrt()
    return {
        "rows": rows,
        "values": expected.value,
        "deviation": deviation,
        "bound": expected.bound,
        "sigmas": SIGMAS,
    }


def rounding_table(
    oracle: LayerOracle, outputs: Sequence[Tensor], faulty: Rounding | None, pinned: Rounding | None
) -> dict[str, Any]:
    """For the runtime's `check_rounding`: the bits under the faulty profile and under a right one."""
    problem, comparison = oracle.problem, oracle.compare(outputs)
    search = RoundingSearch(problem, outputs[0], comparison, oracle.decoder)
    if not search.is_readable or (faulty is None and pinned is None):
        raise Refused("there is no rounding to compare: name the contract with --contract")
    faulty = search.pruned(search.best([pinned or {}])) if faulty is None else faulty
    allowed = {step: how for step, how in faulty.items() if policy_violation(step, how, problem) is None}
    rows = comparison.rows.regular.nonzero()[:, 0]
    steps, bits = {}, {}
    for name, rounding in (("faulty", faulty), ("right", allowed if pinned is None else pinned)):
        inner = {step: how for step, how in rounding.items() if step != OUTPUT}
        value = Emulation(problem, inner, comparison.conventions).run(comparison.ids)[rows]
        stored = rounded(value, rounding.get(OUTPUT, problem.out_dtype))
        steps[name], bits[name] = contract_text(rounding), stored.to(TORCH_DTYPES[problem.out_dtype])
    limits = {"fits": FITS, "clear_ratio": CLEAR_RATIO, "clear_gap": CLEAR_GAP}
    return {"rows": rows, "steps": steps, "bits": bits, "pinned": pinned is not None, "limits": limits}


def _with_ties(expectation: Expectation, coupled: bool, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """An entry for each valid routing of each token. `allowed` is NaN where a kernel may overflow."""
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
