"""The router as an op: from logits to each token's experts and their weights, in any order."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, product
from typing import Any, Self

import torch
from msgspec import structs
from torch import Tensor

from moehunt.cases.case import Case
from moehunt.cases.fields import FIELDS, NEEDS_PROOF, PASSED, active_options
from moehunt.cases.search.constraints import validate
from moehunt.cases.spec import DType, Routing
from moehunt.cases.tensors.generate import generate
from moehunt.cases.tensors.problem import TORCH_DTYPES, dtype_of
from moehunt.harness.judge.elementwise import element_failure, index_ranges, measure
from moehunt.harness.judge.op import DROPPED, AcceptedRows, Comparison, Mistake, Op, reseeded
from moehunt.harness.judge.outputs import Outputs, OutputSpec
from moehunt.harness.targets.target import Arguments
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FLOATS, FP32, FUNCTION_ERROR
from moehunt.reference.stages import routing
from moehunt.reference.stages.routing_budget import RouterBudget
from moehunt.reference.stages.routing_ties import Ties
from moehunt.reports.records.findings import Failure

# Roundings allowed to weights that are compared only to name a mistake. No verdict depends on it.
_DIAGNOSIS_ROUNDINGS = 16
_NEAR_ZERO = 2**-10  # likewise: a weight that underflows still tells mistakes apart if it must be below this
_NARROW: tuple[DType, ...] = ("bf16", "fp16")

# Formulas that go through a number near 1, and so leave a function's relative error as an absolute one.
_CANCELLING = {
    "sigmoid": ("sigmoid_by_tanh", "(tanh(x / 2) + 1) / 2", FUNCTION_ERROR / 2),
    "sqrtsoftplus": ("softplus_by_log", "log(1 + exp(x))", FUNCTION_ERROR),
}


@dataclass(frozen=True)
class Router:
    """What a router computes from. `chosen` holds ids and unscaled weights that replace the right ones."""

    logits: Tensor
    spec: Routing
    bias: Tensor | None
    precision: DType  # at which scores and weights may be held
    chosen: tuple[Tensor, Tensor] | None = None
    score_error: float = 0.0


def sorted_by_expert(outputs: Outputs) -> Outputs:
    """A token's experts may come in any order."""
    ids, order = outputs["topk_ids"].sort(dim=1, stable=True)
    return outputs | {"topk_weights": outputs["topk_weights"].gather(1, order), "topk_ids": ids}


class RouterOp(Op):
    """Any choice of experts passes that is the top k for some scores within their error bounds."""

    def __init__(self, case: Case, device: str, router: Router, previous: Router | None = None) -> None:
        super().__init__(case, device)
        self._router, self._previous = router, previous

    @property
    def canonical(self) -> Callable[[Outputs], Outputs]:
        return sorted_by_expert

    @classmethod
    def generate(cls, case: Case, device: str) -> Self:
        problem = generate(case, device)
        assert problem.router_logits is not None
        router = Router(
            problem.router_logits, case.spec.routing, problem.layer.selection_bias, case.logits_dtype
        )
        return cls(case, device, router)

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        logits, bias = arguments.pop("router_logits"), arguments.pop("e_score_correction_bias", None)
        fields: dict[str, Any] = {
            "tokens": len(logits),
            "experts": logits.shape[1],
            "hidden": 1,
            "intermediate": 1,
        }
        fields |= {
            "logits_dtype": dtype_of(logits),
            "e_score_correction_bias": None if bias is None else "small",
        }
        case = validate(Case(**fields, **arguments).replace(op="router"))
        return cls(case, str(logits.device), Router(logits, case.spec.routing, bias, case.logits_dtype))

    def next_call(self, *, new_weights: bool = False) -> Op:
        router, drawn = self._router, self.generate(reseeded(self.case, -1), self.device)._router
        if new_weights:
            return self._with(replace(router, bias=drawn.bias))
        return RouterOp(self.case, self.device, replace(router, logits=drawn.logits), router)

    def call_arguments(self) -> Arguments:
        return {"router_logits": self._router.logits.to(self.device)}

    def fixed_arguments(self, names: Collection[str]) -> Arguments:
        bias = self._router.bias
        arguments = {name: getattr(self.case, name) for name in PASSED}
        arguments["e_score_correction_bias"] = None if bias is None else bias.to(self.device, torch.float32)
        return {name: value for name, value in arguments.items() if name in names}

    def output_specs(self) -> dict[str, OutputSpec]:
        shape, device = [self.case.tokens, self.case.top_k], torch.device(self.device).type
        floats = tuple(dict.fromkeys([torch.float32, TORCH_DTYPES[self.case.logits_dtype]]))
        return {
            "topk_weights": OutputSpec(shape, floats, device),
            "topk_ids": OutputSpec(shape, (torch.int32, torch.int64), device),
        }

    @property
    def logits(self) -> Tensor:
        return self._router.logits

    @cached_property
    def budget(self) -> RouterBudget:
        router = self._router
        logits, precision = Estimate.exactly(router.logits), FLOATS[router.precision]
        return RouterBudget(logits, router.spec, router.bias, precision, router.score_error)

    @cached_property
    def ties(self) -> Ties:
        return Ties(self.budget, self.budget.ids())

    def reference(self) -> Outputs:
        ids = self.budget.ids()
        return {"topk_weights": self.budget.output(ids).value, "topk_ids": ids}

    def compare(self, outputs: Sequence[Outputs]) -> Comparison:
        if not self.case.tokens:
            return Comparison(failure=None, error_ratio=0.0, conclusive=True, all_conclusive=True)
        got = self.canonical({name: each.to(self._router.logits.device) for name, each in outputs[0].items()})
        ids, weights = got["topk_ids"].long(), got["topk_weights"].double()
        if failure := self._wrong_experts(ids):
            return Comparison(failure=failure, error_ratio=torch.inf, conclusive=True, all_conclusive=True)
        rows, *others = (measure(expected, weights)[0] for expected in self._expected_weights(ids))
        for other in others:
            better = other.error_ratio < rows.error_ratio
            rows[better] = other[better]
        if rows.worst_ratio > 1:
            token = int(rows.error_ratio.argmax())
            element = f"token {token}'s weight for expert {ids[token, rows.column[token]]}"
            location = f"the experts are right; wrong weights: {index_ranges('token', rows.error_ratio > 1)}"
            failure = element_failure(rows, "topk_weights", element, location)
        return Comparison(
            failure=failure,
            error_ratio=rows.worst_ratio,
            conclusive=bool(rows.conclusive.any()),
            all_conclusive=bool(
                (rows.conclusive | (rows.allowed < _NEAR_ZERO * self._router.spec.scale)).all()
            ),
        )

    def _wrong_experts(self, ids: Tensor) -> Failure | None:
        """`ids` is sorted within each token."""
        right, experts = self.budget.ids(), self.case.experts
        if (wrong := ((ids < 0) | (ids >= experts)).any(1)).any():
            summary = "an expert id is out of range"
        elif self._router.chosen is not None:
            wrong, summary = (ids != self._router.chosen[0].sort(1).values).any(1), "other experts are chosen"
        elif (wrong := (ids.diff(dim=1) == 0).any(1)).any():
            summary = "a token takes the same expert twice"
        else:
            wrong, summary = ~self.ties.admits(ids), "the chosen experts are not the top k"
        if not wrong.any():
            return None
        token = int(wrong.nonzero()[0])
        taken, best = ids[token].tolist(), sorted(right[token].tolist())
        lines = [f"token {token} takes experts {taken} of {experts}, not {best}"]
        extra = [each for each in taken if each not in best and 0 <= each < experts]
        if extra and (missed := [each for each in best if each not in taken]):
            logits = self._router.logits[token].tolist()
            lines.append(
                ", ".join(f"expert {each} has the logit {logits[each]:.6g}" for each in (missed[0], extra[0]))
            )
        lines.append(f"wrong experts: {index_ranges('token', wrong)}")
        return Failure(
            check="budget", kind="wrong result", stage="routing", summary=summary, evidence="\n".join(lines)
        )

    def _expected_weights(self, ids: Tensor) -> Iterator[Estimate]:
        """For these experts, in their order. Sparsemixer's weights depend on the order of its picks."""
        router = self._router
        if router.chosen is not None:
            value = router.chosen[1].gather(1, router.chosen[0].argsort(1)) * router.spec.scale
            size = value.abs() + value.abs().amax(1, keepdim=True)
            error = _DIAGNOSIS_ROUNDINGS * FLOATS[router.precision].unit * size
            yield Estimate.between(value - error, value, value + error)
            return
        for order in self.ties.pick_orders(ids):
            weights = self.budget.output(ids.gather(1, order))
            yield weights.moved(partial(torch.gather, dim=1, index=order.argsort(1)))

    def mistakes(self, ignoring: Collection[str] | None = None) -> Iterator[Mistake]:
        router = self._router
        if self._previous is not None and ignoring is None:
            yield Mistake.reusing(["router_logits"], self._with(self._previous))
        for name in active_options(self.case):
            if name in NEEDS_PROOF and (ignoring is None or name in ignoring):
                spec = self.case.replace(**{name: FIELDS[name].default}).spec.routing
                without = replace(router, spec=spec) if name in PASSED else replace(router, bias=None)
                yield Mistake.ignoring(name, "routing", self._with(without))
        if ignoring is not None or not self.case.tokens:
            return
        if router.spec.scale != 1:
            twice = replace(router, spec=structs.replace(router.spec, scale=router.spec.scale**2))
            yield Mistake(*SCALED_TWICE, "routing", self._with(twice))
        exact = self.reference()
        for code, summary, kind, changed in chain(routing_mistakes(router), _stage_mistakes(router)):
            # `chosen` weights are compared loosely: if they change nothing, they fit any small error.
            if changed.chosen is None or self._with(changed).compare([exact]).failure:
                yield Mistake(code, summary, kind, "routing", self._with(changed))
        if router.bias is not None and (dtype := router.precision) != "fp32":
            narrow = self._with(replace(router, bias=router.bias.to(TORCH_DTYPES[dtype])))
            summary = "the selection bias is added in the logits' dtype"
            yield Mistake("selection_cast:ranks", summary, "cast", "routing", narrow)
        yield from imprecise_scores(
            router.spec, router.bias, lambda error: self._with(replace(router, score_error=error))
        )

    def explain(self, failure: Failure, outputs: Sequence[Outputs]) -> Failure:
        """Names weights that have only the bits of a narrower dtype, and would be right in that dtype."""
        router, weights = self._router, outputs[0]["topk_weights"]
        for dtype in _NARROW if not failure.mistake and router.precision == "fp32" else ():
            if torch.equal(weights, weights.to(TORCH_DTYPES[dtype]).to(weights.dtype)):
                for logits in (router.logits, router.logits.to(TORCH_DTYPES[dtype])):
                    if (
                        not self._with(replace(router, logits=logits, precision=dtype))
                        .compare(outputs)
                        .failure
                    ):
                        summary = f"the routing weights are held in {dtype}, though the logits came in fp32"
                        code = f"cast:routing_weights:{dtype}"
                        return structs.replace(
                            failure, code=code, kind="cast", stage="routing", summary=summary
                        )
        return failure

    def _with(self, router: Router) -> "RouterOp":
        return RouterOp(self.case, self.device, router)

    def accepted_rows(self) -> AcceptedRows:
        """An entry for each valid choice of experts. A token with too many must only be finite."""
        exact, contested = self.budget.ids(), self.ties.contested.nonzero()[:, 0].tolist()
        tied = {token: self.ties.of(token) for token in contested}
        others = [(token, ids) for token, routings in tied.items() for ids in routings.ids]
        rows = exact.new_tensor([*range(len(exact)), *(token for token, _ in others)])
        ids = torch.cat([exact, exact.new_tensor([each for _, each in others]).view(-1, exact.shape[1])])
        weights = self._with(replace(self._router, logits=self._router.logits[rows])).budget.output(ids)
        slack = torch.zeros_like(weights.value)
        slack[[token for token, routings in tied.items() if not routings.complete]] = torch.inf
        allowed = self.canonical({"topk_weights": weights.allowed + slack, "topk_ids": ids})
        values = self.canonical({"topk_weights": weights.value, "topk_ids": ids})
        return AcceptedRows(rows, values, allowed | {"topk_ids": slack})


SCALED_TWICE = (
    "repeated:routed_scaling_factor",
    "routed_scaling_factor is applied twice",
    "option applied twice",
)


def _rounding(step: str, dtype: DType) -> routing.Stored:
    return lambda name, values: FLOATS[dtype].nearest(values) if name == step else values


def _stage_mistakes(router: Router) -> Iterator[tuple[str, str, str, Router]]:
    """As `routing_mistakes`, those that only a router by itself can show."""
    if router.bias is not None and router.spec.groups in (None, 1):
        logits = router.logits.double()
        best, ids = routing.ranks(logits, router.spec, router.bias.to(logits)).topk(router.spec.top_k)
        ids = ids.where(best > -1, 0)
        changed = replace(router, chosen=(ids, routing.weigh(logits, ids, router.spec)))
        summary = "expert 0 stands in for each expert whose biased score is below -1"
        yield "search_from_minus_one", summary, "routing", changed
    for step, dtype in product(("logits", "scores"), _NARROW):
        stored = _rounding(step, dtype)
        logits = stored("logits", router.logits.double())
        ids = routing.choose(logits, router.spec, router.bias, stored)
        changed = replace(router, chosen=(ids, routing.weigh(logits, ids, router.spec, stored)))
        yield f"cast:{step}:{dtype}", f"the {step} are cast to {dtype}", "cast", changed


def imprecise_scores(spec: Routing, bias: Tensor | None, as_op: Callable[[float], Op]) -> Iterator[Mistake]:
    """The mistakes of formulas that cancel. `as_op` makes the op whose scores have this absolute error."""
    formulas = [_CANCELLING[spec.score]] if spec.score in _CANCELLING else []
    if formulas and bias is not None:  # the sum is rounded to fp32, on top of the other formula's error
        error = formulas[0][2] + FP32.unit * float(bias.abs().max())
        formulas.append(("bias_subtracted_again", "(score + bias) - bias", error))
    for code, formula, error in formulas:
        summary = f"small scores lose their precision, as with {formula}"
        yield Mistake(code, summary, "precision", "routing", as_op(error), widens=True)


def routing_mistakes(router: Router) -> Iterator[tuple[str, str, str, Router]]:
    """Mistakes in scoring and selection, each as its code, its summary, its kind and the changed router."""
    spec, logits = router.spec, router.logits.double()
    bias = None if router.bias is None else router.bias.to(logits)
    ids = routing.choose(logits, spec, bias)

    def choosing(chosen: Tensor) -> Router:
        return replace(router, chosen=(chosen, routing.weigh(logits, chosen, spec)))

    if not routing.normalizes(spec) and spec.score != "sparsemixer":
        changed = replace(router, spec=structs.replace(spec, renormalize=True))
        yield "unasked:renormalize", "weights are renormalized without being asked", "routing", changed
    if spec.groups:
        other, by = ("max", "best member") if spec.group_score == "top2" else ("top2", "two best members")
        changed = replace(router, spec=structs.replace(spec, group_score=other))
        yield f"group_score:{other}", f"groups are ranked by their {by}", "routing", changed
    for step in ("logits", "scores") if bias is None else ("logits", "scores", "selection_bias"):
        for dtype in _NARROW:
            stored = _rounding(step, dtype)
            narrow_bias = None if bias is None else stored("selection_bias", bias)
            if not torch.equal(
                chosen := routing.choose(stored("logits", logits), spec, narrow_bias, stored), ids
            ):
                summary = f"experts are chosen with the {step.replace('_', ' ')} cast to {dtype}"
                yield f"selection_cast:{step}:{dtype}", summary, "cast", choosing(chosen)
    if bias is None:
        return
    biased = (routing.scores(logits, spec) + bias).gather(1, ids)
    changed = replace(
        router, chosen=(ids, biased / biased.sum(1, keepdim=True) if spec.renormalize else biased)
    )
    yield "bias_in_weights", "the selection bias is in the weights", "routing", changed
    if spec.score != "softmax":
        changed = replace(router, spec=structs.replace(spec, score="softmax"), bias=None)
        summary = "scoring_func and e_score_correction_bias are ignored"
        yield "ignored:scoring_func+e_score_correction_bias", summary, DROPPED, changed
    if spec.groups:
        zeroed = routing.within_best_groups(routing.ranks(logits, spec, bias), spec).nan_to_num(neginf=0)
        summary = "excluded groups are masked with 0, which beats a negative score"
        yield "groups_masked_with_zero", summary, "routing", choosing(routing.top_k(zeroed, spec.top_k))
