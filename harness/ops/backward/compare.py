"""Gradients against their budgets, one piece at a time."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from msgspec import structs
from torch import Tensor

from moehunt.harness.judge.elementwise import element_failure, index_ranges, measure
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.backward.arithmetic import Piece
from moehunt.reports.records.findings import BACKWARD_STAGE, Failure

_BY_EXPERT = ("w1", "w2", "w1_bias", "w2_bias", "w", "bias")
_BY_TOKEN = ("hidden_states", "router_logits", "topk_weights", "expert_outputs")


@dataclass
class GradientErrors:
    """How one gradient compares. An element that may overflow is left out."""

    name: str
    wrong_rows: Tensor  # along the first axis
    error_ratio: float = 0.0  # error over budget, of the worst element
    at: list[int] = field(default_factory=list)  # that element, and its value, the right one and its budget
    values: tuple[float, float, float] = (0.0, 0.0, 0.0)
    wrong_only_at_zeros: bool = True
    # Sums over the elements: of the budget squared, the right value squared, and that value times the result.
    allowed_square: float = 0.0
    square: float = 0.0
    overlap: float = 0.0

    @property
    def conclusive(self) -> bool:
        """A gradient of zeros would have failed."""
        return self.allowed_square < self.square

    def add(self, piece: Piece, gradient: Tensor) -> None:
        value, allowed = piece.estimate.value, piece.estimate.allowed
        index = tuple(each.to(gradient.device) if isinstance(each, Tensor) else each for each in piece.at)
        got, judged = gradient[index].to(value), allowed.isfinite() & value.isfinite()
        error = (got - value).abs()
        ratios = torch.where((error == 0) | ~judged, 0, error / allowed).nan_to_num(math.inf, math.inf)
        sums = (
            (each * other).where(judged, 0).sum()
            for each, other in ((allowed,) * 2, (value,) * 2, (value, got))
        )
        worst, allowed_square, square, overlap = torch.stack([ratios.max(), *sums]).tolist()
        self.allowed_square += allowed_square
        self.square += square
        self.overlap += overlap
        if worst > 1:
            wrong = ratios > 1
            self.wrong_rows[index[0]] |= wrong.reshape(len(wrong), -1).any(1).to(gradient.device)
            self.wrong_only_at_zeros &= not value[wrong].any()
        if worst > max(self.error_ratio, 1):
            at = tuple(int(each) for each in torch.unravel_index(ratios.argmax(), ratios.shape))
            axes = [torch.arange(size, device=gradient.device) for size in gradient.shape]
            axes[: len(index)] = [axis[part] for axis, part in zip(axes, index, strict=False)]
            self.at = [int(axis[place]) for axis, place in zip(axes, at, strict=True)]
            self.values = float(got[at]), float(value[at]), float(allowed[at])
        self.error_ratio = max(self.error_ratio, worst)

    def failure(self, others: Iterable[str]) -> Failure:
        """`others` has the names of the other wrong gradients."""
        got, value, allowed = torch.tensor(self.values, dtype=torch.float64).view(3, 1, 1)
        rows, _ = measure(Estimate.exactly(value).add_error(bound=allowed), got)
        noun = "expert" if self.name in _BY_EXPERT else "token" if self.name in _BY_TOKEN else "row"
        places = [index_ranges(noun, self.wrong_rows), *(f"the gradient of {each}" for each in others)]
        subject, element = f"the gradient of {self.name}", f"{self.name}.grad{self.at}"
        failure = element_failure(rows, subject, element, "wrong: " + "; ".join(places))
        return structs.replace(failure, stage=BACKWARD_STAGE, gradient=self.name)


def measured(pieces: Iterable[Piece], gradients: Mapping[str, Tensor]) -> dict[str, GradientErrors]:
    """For each of the `gradients`, by parameter name. Other parameters' pieces are skipped."""
    errors = {
        name: GradientErrors(name, each.new_zeros(len(each), dtype=torch.bool))
        for name, each in gradients.items()
    }
    for piece in pieces:
        if piece.name in errors and piece.estimate.value.numel():
            errors[piece.name].add(piece, gradients[piece.name])
    return errors
