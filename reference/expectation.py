"""What a correct kernel may return for a problem."""

from functools import cached_property

from torch import Tensor

from moehunt.cases.tensors.problem import Problem
from moehunt.reference.arithmetic.budget import Budget
from moehunt.reference.arithmetic.estimate import Estimate
from moehunt.reference.decode import Decoder
from moehunt.reference.layer import USUAL, Conventions, forward
from moehunt.reference.stages.routing_budget import RouterBudget
from moehunt.reference.stages.routing_ties import Ties


class Expectation:
    """Under the routing `ids`, by default the exact one."""

    def __init__(
        self,
        problem: Problem,
        conventions: Conventions = USUAL,
        decoder: Decoder | None = None,
        ids: Tensor | None = None,
    ) -> None:
        self.problem = problem
        self._budget = Budget(problem, conventions, decoder)
        self._router = RouterBudget(problem, self._budget)
        self.ids = self._router.ids() if ids is None else ids

    @cached_property
    def output(self) -> Estimate:
        output = forward(self.problem, self.ids, self._router.weights(self.ids), self._budget)
        if self.problem.topk_ids is not None:
            return output
        # It adds 0, or NaN where the logits may overflow.
        return output.widened(bound=self._router.logits.allowed.amax(1, keepdim=True) * 0)

    @cached_property
    def ties(self) -> Ties | None:
        return None if self.problem.topk_ids is not None else Ties(self._router, self.ids)

    def rerouted(self, tokens: Tensor, ids: Tensor) -> "Expectation":
        """Of these tokens, repeats allowed, each under a routing of its own."""
        return Expectation(self.problem.of_tokens(tokens), self._budget.conventions, self._budget.decode, ids)
