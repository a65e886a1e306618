"""A forward and a backward pass as one op, whose outputs are the forward's and the gradients."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.errors import InvalidInput
from moehunt.cases.ops import FROZEN, OPS, with_article
from moehunt.cases.ranks import REPLICATED
from moehunt.cases.tensors.gradients import grad_output
from moehunt.cases.tensors.problem import DTYPE_NAMES
from moehunt.harness.judge.op import AcceptedRows, Comparison, Mistake, Op, reseeded
from moehunt.harness.judge.outputs import Outputs, OutputSpec
from moehunt.harness.ops.backward.compare import GradientErrors, measured
from moehunt.harness.ops.backward.derivatives import DERIVATIVES
from moehunt.harness.ops.backward.diagnose import named_mistake
from moehunt.harness.ops.layer.across_ranks import on_ranks
from moehunt.harness.targets.autograd import EARLIER, GRAD, Training
from moehunt.harness.targets.target import Arguments, Checkpoint
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FLOATS, Float
from moehunt.reference.backward.arithmetic import GradientBudget, Piece, zeros
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.records.findings import Failure

_LARGEST_KEPT = 2**21  # elements of all gradients; a diagnosis compares with them many times


class BackwardOp(Op):
    """The forward's outputs are judged first, and then each gradient under the routing that they passed with.

    Args:
        forward: Its case says how the backward pass is run.
        explicit: The target takes `grad_output` and returns only gradients.
        given: A grad_output in place of the case's own.
    """

    def __init__(self, forward: Op, *, explicit: bool = False, given: Tensor | None = None) -> None:
        super().__init__(forward.case, forward.device)
        if forward.case.op not in DERIVATIVES:
            raise InvalidInput(f"{with_article(forward.case.op)} has no gradients")
        self.forward, self._explicit, self._given = forward, explicit, given
        self._derivative = DERIVATIVES[forward.case.op](forward)
        self._drawn_from = forward.case
        self._ids: Tensor | None = None  # the routing of the latest outputs
        self._kept: dict[bytes, list[Piece]] = {}  # the right gradients under one routing

    @classmethod
    def generate(cls, case: Case, device: str) -> Self:
        raise NotImplementedError("`generate_op` builds it around the case's forward op")

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        raise NotImplementedError("build it around the forward op's `of`, with grad_output as `given`")

    @cached_property
    def _leaves(self) -> dict[str, OutputSpec]:
        """What the gradient of each trained parameter must be. A loader's weights are its own."""
        names = [each for each in OPS[self.case.op].gradients if each not in FROZEN[self.case.grad_frozen]]
        names = [each for each in names if not (self.case.weight_bits and each in ("w1", "w2", "w"))]
        names = [each for each in names if not (self.case.routing == "custom" and each == "router_logits")]
        given = self.forward.call_arguments()
        given |= {} if self.case.family else self.forward.fixed_arguments(names)
        wider = [torch.float32] if self._explicit else []
        ranks = dict.fromkeys(REPLICATED, [self.case.ep_size] if self.case.rank_tokens else [])
        return {
            name: OutputSpec(
                [*ranks.get(name, ()), *each.shape],
                tuple(dict.fromkeys([each.dtype, *wider])),
                each.device.type,
            )
            for name in names
            if (each := given.get(name)) is not None
        }

    @property
    def training(self) -> Training:
        outputs, case = tuple(self.forward.output_specs()), self.case
        per_token = tuple(self.forward.per_token())
        return Training(outputs, tuple(self._leaves), per_token, case.grad_layout, case.grad_schedule)

    @cached_property
    def _unreadable(self) -> Tensor | None:
        return self._derivative.unreadable(has_outputs=not self._explicit) if self.case.tokens else None

    @cached_property
    def _grad_output(self) -> Tensor:
        """It is 0 for a token whose routing cannot be read, which then adds nothing under any routing."""
        device = self._derivative.main_input.device
        if self._given is not None:
            return self._given.to(device)
        drawn = grad_output(self._drawn_from, *self._derivative.upstream(), str(device))
        return drawn if self._unreadable is None else drawn.masked_fill(self._unreadable[:, None], 0)

    @property
    def canonical(self) -> Callable[[Outputs], Outputs]:
        return super().canonical if self._explicit else self.forward.canonical

    @property
    def validity(self) -> "partial[tuple[str, str] | None] | None":
        return None if self._explicit else self.forward.validity

    def around(self, forward: Op, given: Tensor | None = None) -> "BackwardOp":
        """With the same parameters trained, and by default the same grad_output, for another forward op."""
        op = BackwardOp(forward, explicit=self._explicit, given=self._grad_output if given is None else given)
        op._leaves = self._leaves
        return op

    def next_call(self, *, new_weights: bool = False) -> Op:
        if new_weights:
            return self.around(self.forward.next_call(new_weights=True))
        following = BackwardOp(self.forward.next_call(), explicit=self._explicit)
        following._leaves, following._drawn_from = self._leaves, reseeded(self.case, -1)
        return following

    def call_arguments(self) -> Arguments:
        return self.forward.call_arguments() | {"grad_output": self._grad_output.to(self.device)}

    def fixed_arguments(self, names: Collection[str]) -> Arguments:
        """A trained parameter is among them even if the target does not name it."""
        return self.forward.fixed_arguments({*names, *self._leaves})

    def checkpoint(self) -> AbstractContextManager[Checkpoint]:
        return self.forward.checkpoint()

    def output_specs(self) -> dict[str, OutputSpec]:
        own = {} if self._explicit else self.forward.output_specs()
        return own | {name + GRAD: spec for name, spec in self._leaves.items()}

    def _pieces(self, ids: Tensor | None, wanted: Collection[str], mistake: str = "") -> Iterator[Piece]:
        gradient, case = self._grad_output, self.case
        if not len(gradient):
            for name in wanted:
                count, *shape = (size or 0 for size in self._leaves[name].shape)
                yield from zeros(name, torch.arange(count, device=gradient.device), shape)
            return
        a = GradientBudget(
            dtype=FLOATS[self._derivative.dtype],
            tensor_cores=self.device != "cpu",
            repeats=bool(((gradient.abs() == gradient.abs().max()) | (gradient == 0)).all()),
            mistake=mistake,
        )
        for piece in self._derivative.pieces(gradient, ids, wanted, a):
            if piece.name in wanted and case.grad_schedule == "accumulation":
                stored = FLOATS[DTYPE_NAMES[self._leaves[piece.name].dtypes[0]]]
                yield piece._replace(estimate=_accumulated(piece.estimate, stored))
            elif piece.name in wanted:
                yield piece

    def errors(
        self, gradients: Mapping[str, Tensor], ids: Tensor | None, mistake: str = ""
    ) -> dict[str, GradientErrors]:
        """Of these `gradients`, by parameter name, against a reference with this `mistake`."""
        size = sum(math.prod(each or 0 for each in spec.shape) for spec in self._leaves.values())
        if mistake or size > _LARGEST_KEPT:
            return measured(self._pieces(ids, gradients, mistake), gradients)
        key = b"" if ids is None else ids.cpu().numpy().tobytes()
        if key not in self._kept:
            self._kept = {key: list(self._pieces(ids, self._leaves))}
        return measured(self._kept[key], gradients)

    def _routing(self, outputs: Sequence[Outputs]) -> Tensor | None:
        return None if self._explicit or not self.case.tokens else self._derivative.routing(outputs)

    def compare(self, outputs: Sequence[Outputs]) -> Comparison:
        result = Comparison(failure=None, error_ratio=0.0, conclusive=True, all_conclusive=True)
        result = result if self._explicit else self.forward.compare(outputs)
        if result.error_ratio > 1:
            return result
        self._ids = self._routing(outputs)
        errors = self.errors({name: outputs[0][name + GRAD] for name in self._leaves}, self._ids).values()
        wrong = [each for each in errors if each.error_ratio > 1]
        failure = wrong[0].failure(each.name for each in wrong[1:]) if wrong else None
        if failure and self.case.rank_tokens:
            failure = on_ranks(
                failure, self.case, wrong[0].wrong_rows, by_token=wrong[0].name in self.training.per_token
            )
        unreadable = self._unreadable
        is_unsure = unreadable is not None and bool(self._grad_output[unreadable].any())
        if failure and (is_unsure or (failure.check == "finite" and result.excused_overflow)):
            return replace(result, conclusive=False, all_conclusive=False)
        # Where every gradient is exactly 0, as for top-1 with renormalized weights, noise is all it shows.
        all_zero = not any(each.square for each in errors) and bool(self._grad_output.any())
        return replace(
            result,
            failure=result.failure or failure,
            error_ratio=max([result.error_ratio, *(each.error_ratio for each in errors)]),
            conclusive=not self.case.tokens or all_zero or any(each.conclusive for each in errors),
            all_conclusive=all(each.conclusive or not each.square for each in errors),
            excused_ties=result.excused_ties if unreadable is None else int(unreadable.sum()),
        )

    def reference(self) -> Outputs:
        own = {} if self._explicit else self.forward.reference()
        return own | {name + GRAD: value for name, (value, _) in self._whole().items()}

    def _whole(self) -> dict[str, Tensor]:
        """Each gradient's exact value and its budget, stacked."""
        whole = {
            name: self._grad_output.new_zeros(2, *(size or 0 for size in spec.shape), dtype=torch.float64)
            for name, spec in self._leaves.items()
        }
        for name, index, each in self._pieces(self._ids, self._leaves):
            whole[name][0][index], whole[name][1][index] = each.value, each.allowed
        return whole

    def accepted_rows(self) -> AcceptedRows:
        """Under the routing of the latest outputs. Without any, a tie leaves the gradients only finite."""
        own = AcceptedRows(torch.zeros(0).long(), {}, {}) if self._explicit else self.forward.accepted_rows()
        gradients = {name + GRAD: each for name, each in self._whole().items()}
        tied = self._derivative.unreadable(has_outputs=False) if self.case.tokens else None
        if self._ids is None and tied is not None and self._grad_output[tied].any():
            for each in gradients.values():
                each[1] += torch.finfo(torch.float32).max
        return own._replace(gradients=gradients)

    def at_fault(self, failure: Failure) -> Op:
        return self if failure.gradient else self.forward

    def mistakes(self, ignoring: Collection[str] | None = None) -> Iterator[Mistake]:
        """Only for proving options. A wrong gradient is diagnosed by itself, in `explain`."""
        for each in self.forward.mistakes(ignoring) if ignoring else ():
            op = self.around(each.op)
            op._leaves = dict(list(self._leaves.items())[:1])  # the weights' may have other shapes
            yield replace(each, op=op) if self._explicit else each

    def explain(self, failure: Failure, outputs: Sequence[Outputs]) -> Failure:
        name, ids = failure.gradient, self._routing(outputs)

        def errors(gradient: Tensor, mistake: str = "", forward: Op | None = None) -> GradientErrors:
            op = self if forward is None else self.around(forward)
            if mistake == "strides":
                op = self.around(self.forward, self._grad_output.mT.reshape(self._grad_output.shape))
            return op.errors({name: gradient}, ids, mistake)[name]

        gradients = {each: outputs[0][each + GRAD] for each in self._leaves}
        return named_mistake(failure, self.forward, gradients, errors)

    def statistical_check(
        self, failure: Failure, outputs: Sequence[Outputs], pinned: Rounding | None
    ) -> tuple[str, dict[str, Any]]:
        return self.forward.statistical_check(failure, outputs, pinned)


def _accumulated(x: Estimate, stored: Float) -> Estimate:
    """Added to an earlier pass's gradient. That one rounds in step with x, but underflows no less."""
    return Estimate(x.value * (1 + EARLIER), x.variance * 4, x.bound * 2).rounded(stored)
