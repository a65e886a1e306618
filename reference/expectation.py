"""What a correct kernel may return for a problem."""

from functools import cached_property

import torch
from torch import Tensor

from moehunt.cases.tensors.problem import Problem, dtype_of
from moehunt.reference.arithmetic.budget import Budget
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.arithmetic.floats import FLOATS
from moehunt.reference.decode import Decoder
from moehunt.reference.layer import USUAL, Conventions, forward, router_logits, table_ids
from moehunt.reference.stages.permute import is_local
from moehunt.reference.stages.routing_budget import RouterBudget, scaled
from moehunt.reference.stages.routing_ties import Ties


class Expectation:
    """The layer's exact output with its error budget, under the routing `ids`: by default the exact one.

    Scores and routing weights may be held at the precision of the routing's input, then at the layer's.
    """

    def __init__(
        self,
        problem: Problem,
        conventions: Conventions = USUAL,
        decoder: Decoder | None = None,
        ids: Tensor | None = None,
    ) -> None:
        self.problem = problem
        self.budget = Budget(problem, conventions, decoder)
        given = (problem.topk_weights, problem.router_logits, problem.hidden_states)
        self.precision = FLOATS[dtype_of(next(each for each in given if each is not None))]
        self.router: RouterBudget | None = None
        if problem.topk_ids is None:
            logits, layer = router_logits(problem, self.budget), problem.layer
            self.router = RouterBudget(
                logits, layer.spec.routing, layer.selection_bias, self.precision, conventions.score_error
            )
            ids = table_ids(problem) if ids is None else ids
            self.ids: Tensor = self.router.ids() if ids is None else ids
        else:
            self.ids = problem.topk_ids.long() if ids is None else ids

    @cached_property
    def output(self) -> Estimate:
        output = forward(self.problem, self.ids, self.weights(), self.budget)
        if self.router is None:
            return output
        # It adds 0, or NaN where the logits may overflow.
        return output.add_error(bound=self.router.logits.allowed.amax(1, keepdim=True) * 0)

    @cached_property
    def ties(self) -> Ties | None:
        if self.router is None or self.problem.input_ids is not None:
            return None
        return Ties(self.router, self.ids)

    def rerouted(self, tokens: Tensor, ids: Tensor) -> "Expectation":
        """Of these tokens, repeats allowed, each under a routing of its own."""
        return Expectation(self.problem.of_tokens(tokens), self.budget.conventions, self.budget.decode, ids)

    def weights(self) -> Estimate:
        """With the scaling factor; 0 in empty and non-local slots."""
        problem, spec = self.problem, self.problem.layer.spec.routing
        if self.router is None:
            assert problem.topk_weights is not None
            weights = Estimate.exactly(problem.topk_weights)
        else:
            weights = self.router.weights(self.ids)
            if problem.layer.expert_scale is not None:
                factors = Estimate.exactly(problem.layer.expert_scale.to(weights.value)[self.ids])
                weights = (weights * factors).rounded(self.precision, True)
        weights = scaled(weights, spec.scale, self.budget.dtype, self.precision)
        local = is_local(self.ids, problem.expert_map)
        # An unused slot's weight may still count in a per-tensor scale of the weighted input.
        unused = weights.max_magnitude.nan_to_num(0) * spec.weight_on_input
        value = torch.where(local, weights.value, 0)
        return Estimate(value, torch.zeros_like(value), torch.where(local, weights.bound, unused))
