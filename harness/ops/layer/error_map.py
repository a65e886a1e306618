"""A small picture of where a wrong output is wrong."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moehunt.cases.tensors.problem import Problem
from moehunt.harness.ops.layer.compare import LayerComparison, shares_a_scale
from moehunt.reference.decode import Decoder
from moehunt.reference.expectation import Expectation
from moehunt.reports.records.findings import ERROR_LEVELS, ErrorMap

_MOST_ROWS, _MOST_COLUMNS = 32, 64


def error_map(
    comparison: LayerComparison, problem: Problem, outputs: Sequence[Tensor], decoder: Decoder
) -> ErrorMap:
    """A row is the worst token of its band of tokens, and a cell the worst element of its columns."""
    judged = comparison.rows.error_ratio
    bands = torch.arange(len(judged), device=judged.device).tensor_split(min(len(judged), _MOST_ROWS))
    shown = torch.stack([band[judged[band].argmax()] for band in bands])
    # A scale that all tokens share needs them all. Otherwise the reference runs on those shown alone.
    coupled = shares_a_scale(problem)
    tokens, rows = (slice(None), shown) if coupled else (shown, slice(None))
    expected = Expectation(
        problem.of_tokens(tokens), comparison.conventions, decoder, comparison.ids[tokens]
    ).output
    got = torch.stack([output.to(judged.device)[shown].double() for output in outputs]).sum(0)
    ratios = ((got - expected.value[rows]).abs() / expected.allowed[rows]).nan_to_num(0)
    ratios = ratios.minimum(judged[shown, None])  # what the judge excused is not drawn as wrong
    levels = torch.bucketize(ratios, ratios.new_tensor(ERROR_LEVELS))
    levels[~got.isfinite() & ~comparison.rows.finite[shown, None]] = len(ERROR_LEVELS) + 1
    columns = levels.tensor_split(min(got.shape[1], _MOST_COLUMNS), dim=1)
    cells = torch.stack([band.amax(1) for band in columns], dim=1)
    return ErrorMap(len(judged), got.shape[1], tuple("".join(map(str, row)) for row in cells.tolist()))
