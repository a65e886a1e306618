"""The layer as an op."""

import dataclasses
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from msgspec.structs import replace
from torch import Tensor

from moehunt.cases.captured.file import TENSORS
from moehunt.cases.captured.problem import problem_of
from moehunt.cases.captured.reading import dump_of
from moehunt.cases.case import Case
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.errors import InvalidInput
from moehunt.cases.tensors.generate import generate
from moehunt.cases.tensors.problem import TORCH_DTYPES, Problem
from moehunt.harness.jobs import RoundingQuery
from moehunt.harness.judge.op import AcceptedRows, Mistake, Op, RoundingReport, reseeded
from moehunt.harness.judge.outputs import Outputs, OutputSpec, same_bits
from moehunt.harness.ops.layer import across_ranks, deviations, script_tables
from moehunt.harness.ops.layer.arguments import PER_TOKEN, call_arguments, layer_arguments
from moehunt.harness.ops.layer.compare import LayerComparison, LayerOracle, shares_a_scale
from moehunt.harness.ops.layer.error_map import error_map
from moehunt.harness.ops.layer.mistakes import layer_mistakes
from moehunt.harness.ops.layer.rounding_policy import judge_rounding, narrow_cast, policy_violation, stage_of
from moehunt.harness.ops.layer.rounding_search import RoundingSearch, shows_rounding
from moehunt.harness.ops.router import imprecise_scores
from moehunt.harness.targets.signature import CONVENTIONS
from moehunt.harness.targets.target import Arguments, Checkpoint
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reference.decode import Decoder
from moehunt.reference.layer import USUAL, Conventions
from moehunt.reports.records.contracts import Rounding
from moehunt.reports.records.findings import Failure


class LayerOp(Op):
    """Router, experts and combine. With several ranks, the sum of their outputs is judged.

    Args:
        case: The sizes and options.
        problem: The weights and inputs.
        checkpoint: Where a loader finds these weights. Without it they are written to a temporary folder.
        keep_reference: Keep the float64 expectation however large it is, to judge many outputs.
        declared: The conventions that the target may follow.
    """

    def __init__(
        self,
        case: Case,
        problem: Problem,
        checkpoint: Checkpoint | None = None,
        *,
        keep_reference: bool = False,
        conventions: Conventions = USUAL,
        decoder: Decoder | None = None,
        declared: Collection[str] = (),
    ) -> None:
        super().__init__(case, problem.target_device)
        self.problem, self._checkpoint = problem, checkpoint
        self._oracle = LayerOracle(problem, conventions, decoder, keep=keep_reference)
        self._conventions, self._declared = conventions, declared
        self._previous: Problem | None = None
        self._latest: tuple[list[Tensor], LayerComparison] | None = None
        self._latest_oracle = self._oracle

    @classmethod
    def generate(cls, case: Case, device: str) -> Self:
        return cls(case, generate(case, device))

    @classmethod
    def of(cls, **arguments: Any) -> Self:
        if "routing_function" in arguments:
            raise InvalidInput("pass what routing_function returns, as topk_weights and topk_ids")
        tensors = {name: each for name, each in arguments.items() if isinstance(each, Tensor)}
        for name in (name for name in arguments if (name in tensors) != (name in TENSORS)):
            raise InvalidInput(f"{name} must {'not ' * (name in tensors)}be a tensor or an array")
        options = {name: each for name, each in arguments.items() if name not in tensors}
        dump = dump_of(tensors, options, str(tensors["hidden_states"].device))
        return cls(dump.case, problem_of(dump.case, dump.tensors, dump.device))

    def allowing(self, conventions: Collection[str]) -> Op:
        return (
            LayerOp(self.case, self.problem, self._checkpoint, declared=conventions) if conventions else self
        )

    @cached_property
    def _declared_oracles(self) -> list[tuple[str, LayerOracle]]:
        changed = deviations.following(self.case, self.problem, self._declared)
        return [(name, LayerOracle(problem, self._conventions)) for name, problem in changed]

    def _oracle_of(self, outputs: Sequence[Outputs]) -> LayerOracle:
        """The one under whose conventions the outputs were judged."""
        self.compare(outputs)
        return self._latest_oracle

    def next_call(self, *, new_weights: bool = False) -> Op:
        case = reseeded(self.case, -1)
        if new_weights:
            layer = generate(case.replace(weights_seed=None), self.device).layer
            return LayerOp(self.case, dataclasses.replace(self.problem, layer=layer), declared=self._declared)
        following = self._with_inputs_of(case)
        following._previous = self.problem
        return following

    def repeated(self, calls: int) -> Op | None:
        if self.case.rank_tokens or shares_a_scale(self.problem) or not shows_rounding(self.problem):
            return None
        return self._with_inputs_of(self.case.replace(tokens=self.case.tokens * calls))

    def _with_inputs_of(self, case: Case) -> "LayerOp":
        drawn = generate(case, self.device, layer=self.problem.layer)
        problem = dataclasses.replace(drawn, expert_map=self.problem.expert_map)
        return LayerOp(case, problem, self._checkpoint, decoder=self._oracle.decoder, declared=self._declared)

    def call_arguments(self) -> Arguments:
        return call_arguments(self.case, self.problem)

    def fixed_arguments(self, names: Collection[str]) -> Arguments:
        return layer_arguments(self.case, self.problem, names)

    def checkpoint(self) -> AbstractContextManager[Checkpoint]:
        return nullcontext(self._checkpoint) if self._checkpoint else self._written()

    @contextmanager
    def _written(self) -> Iterator[Checkpoint]:
        with tempfile.TemporaryDirectory(prefix="moehunt-") as scratch:
            write_checkpoint(self.case, self.problem.layer, Path(scratch))
            yield Checkpoint(Path(scratch), LAYER, temporary=True)

    def output_specs(self) -> dict[str, OutputSpec]:
        shape, dtype = list(self.problem.hidden_states.shape), TORCH_DTYPES[self.problem.out_dtype]
        return {"output": OutputSpec(shape, (dtype,), torch.device(self.device).type)}

    def reference(self) -> Outputs:
        return {"output": Emulation(self.problem).run()}

    def compare(self, outputs: Sequence[Outputs]) -> LayerComparison:
        """The latest outputs must not be changed in place, since their comparison is kept."""
        tensors = _tensors(outputs)
        latest = self._latest
        if latest is None or len(latest[0]) != len(tensors) or not all(map(same_bits, latest[0], tensors)):
            latest = self._latest = tensors, self._located(self._best_fit(tensors))
        return latest[1]

    def _located(self, comparison: LayerComparison) -> LayerComparison:
        if not (self.case.rank_tokens and comparison.failure):
            return comparison
        failure = across_ranks.on_ranks(comparison.failure, self.case, comparison.rows.error_ratio > 1)
        return dataclasses.replace(comparison, failure=failure)

    def _best_fit(self, tensors: Sequence[Tensor]) -> LayerComparison:
        best, self._latest_oracle = self._oracle.compare(tensors), self._oracle
        for name, oracle in self._declared_oracles if best.failure else ():
            other = oracle.compare(tensors)
            if not other.failure or other.error_ratio < best.error_ratio:
                best, self._latest_oracle = other, oracle
            if not other.failure:
                cost = deviations.cost(self.problem, oracle.problem, other.ids)
                return dataclasses.replace(other, convention=name, convention_cost=cost)
        return best

    def mistakes(self, ignoring: Collection[str] | None = None) -> Iterator[Mistake]:
        def variant(problem: Problem, conventions: Conventions) -> Op:
            return LayerOp(
                self.case,
                problem,
                conventions=conventions,
                decoder=self._oracle.decoder,
                declared=self._declared,
            )

        if self._previous is not None and ignoring is None:
            given = [name for name in PER_TOKEN if getattr(self.problem, name) is not None]
            routing = [name for name in given if name != "hidden_states"]
            for names in dict.fromkeys(map(tuple, [*([name] for name in given), routing or given, given])):
                stale = dataclasses.replace(
                    self.problem, **{name: getattr(self._previous, name) for name in names}
                )
                yield Mistake.reusing(names, variant(stale, USUAL))
        yield from layer_mistakes(self.case, self.problem, variant, ignoring)
        undeclared = CONVENTIONS.keys() - self._declared if ignoring is None else ()
        for name, changed in deviations.following(self.case, self.problem, undeclared):
            summary = ", and ".join(CONVENTIONS[each] for each in name.split("+"))
            yield Mistake(f"convention:{name}", summary, "convention", "quantizing", variant(changed, USUAL))
        if ignoring is None and self.problem.topk_ids is None:
            yield from imprecise_scores(
                self.problem.layer.spec.routing,
                self.problem.layer.selection_bias,
                lambda error: variant(self.problem, Conventions(score_error=error)),
            )

    def explain(self, failure: Failure, outputs: Sequence[Outputs]) -> Failure:
        """Names a cast to a narrower format than the layer's, and maps where the output is wrong."""
        comparison, tensors, oracle = self.compare(outputs), _tensors(outputs), self._oracle_of(outputs)
        problem, decoder = oracle.problem, oracle.decoder
        suspects = comparison.rows.regular & (
            (comparison.rows.error_ratio > 1) | (comparison.error_ratio <= 1)
        )
        if self.case.rank_tokens and not failure.mistake and failure.check != "finite":
            failure = across_ranks.diagnosed(failure, self, problem, comparison.ids, tensors[0])
        if not failure.mistake and failure.check != "finite" and len(tensors) == 1 and suspects.any():
            search = RoundingSearch(problem, tensors[0], comparison, decoder, suspects)
            if cast := narrow_cast(search):
                step, how = cast
                summary, code = f"{step} is held in {how}", f"cast:{step}:{how.partition(' ')[0]}"
                failure = replace(failure, code=code, kind="cast", stage=stage_of(step), summary=summary)
        if comparison.error_ratio > 1:
            failure = replace(failure, errors=error_map(comparison, problem, tensors, decoder))
        return failure

    def read_rounding(self, outputs: Sequence[Outputs], query: RoundingQuery) -> RoundingReport | None:
        if len(outputs) > 1:  # the ranks' own roundings are not emulated
            return None
        oracle = self._oracle_of(outputs)
        search = RoundingSearch(oracle.problem, outputs[0]["output"], self.compare(outputs), oracle.decoder)
        violation = partial(policy_violation, problem=self.problem)
        return judge_rounding(search, query, violation) if search.is_readable else None

    def accepted_rows(self) -> AcceptedRows:
        return script_tables.accepted_rows(self._oracle, *(each for _, each in self._declared_oracles))

    def statistical_check(
        self, failure: Failure, outputs: Sequence[Outputs], pinned: Rounding | None
    ) -> tuple[str, dict[str, Any]]:
        if failure.check in ("rms", "mean"):
            return "check_noise", script_tables.noise_table(self._oracle_of(outputs), _tensors(outputs))
        return "check_rounding", script_tables.rounding_table(
            self._oracle_of(outputs), _tensors(outputs), failure.rounds, pinned
        )


def _tensors(outputs: Sequence[Outputs]) -> list[Tensor]:
    return [rank["output"] for rank in outputs]
