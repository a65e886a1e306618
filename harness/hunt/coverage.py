"""Counting verdicts into a run's record: by outcome, by code path, by option and by function."""

import re
from collections.abc import Iterator, Sequence
from operator import itemgetter

from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.fields import NEEDS_PROOF, Values, flatten
from moehunt.cases.ops import OPS
from moehunt.cases.search.space import Space
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.jobs import TargetInfo, Verdict
from moehunt.reports.records.run import (
    NOT_RUN,
    BackendResult,
    ConventionResult,
    FunctionResult,
    OptionResult,
    PathResult,
    Run,
)

_MAX_REASONS = 200
_TENSOR_FIELDS = ("e_score_correction_bias", "w1_bias", "w2_bias", "shared_gate")
_ONE_GROUP = ("num_expert_group", 1)  # it is drawn, but a correct kernel may ignore it


class Coverage:
    """Fills in the totals of `run`, and which of the option values in `spaces` its cases have covered.

    `searched` is what --only leaves of each of `spaces`.
    """

    def __init__(self, run: Run, spaces: Sequence[Space] = (), searched: Sequence[Space | None] = ()) -> None:
        self._run = run
        self._paths: dict[tuple[object, ...], PathResult] = {}
        self._backends: dict[tuple[object, ...], BackendResult] = {}
        values = _reachable(spaces)
        wanted = _reachable(list(filter(None, searched))) if run.only else values
        varied = {name for name, value in values + wanted if value != DEFAULTS.get(name)}
        varied |= {OPS[space.op].dtype for space in spaces}
        self._options = {
            (name, value): OptionResult(
                option=name, value=str(value), failed=0, excluded=(name, value) not in wanted
            )
            for name, value in values + wanted
            if name in varied
        }
        self._unset_knobs = {
            name: None for name, _ in self._options if name not in DEFAULTS
        }  # cases omit them
        run.options = list(self._options.values())
        run.counts.passed_with_tokens = run.counts.passed_with_tokens or 0

    def unproven(self, case: Case) -> frozenset[str]:
        """The case's options that no case has yet shown to have an effect."""
        results = (self._options.get(each) for each in flatten(case).items() if _needs_proof(*each))
        return frozenset(each.option for each in results if each and not each.covered)

    def add(self, case: Case, verdict: Verdict) -> None:
        counts, path = self._run.counts, self._path(case)
        self._add_to_backend(case, verdict)
        if verdict.outcome == "inconclusive":
            counts.inconclusive += 1
            return
        if verdict.outcome == "refused":
            counts.refused += 1
            path.refused += 1
            _count_reason(self._run.refusals, verdict.refusal)
            return
        failed = verdict.outcome == "failed"
        for each in (counts, path):
            each.judged += 1
            each.failed += failed
        compared = not failed and _has_output(case)
        counts.passed_with_tokens = (counts.passed_with_tokens or 0) + compared
        counts.tokens += case.tokens
        counts.excused_overflow += verdict.excused_overflow
        counts.excused_ties += verdict.excused_ties
        if not failed and verdict.convention:
            self._add_to_convention(verdict.convention, verdict.convention_cost)
        if not failed:
            path.max_error_ratio = max(path.max_error_ratio, verdict.error_ratio)
            passed = path.judged - path.failed
            path.mean_error_ratio += (verdict.error_ratio - path.mean_error_ratio) / passed
        for name, value in (self._unset_knobs | flatten(case)).items():
            if result := self._options.get((name, value)):
                result.judged += 1
                result.failed = (result.failed or 0) + failed
                exercised = compared or (not failed and name == "damage")
                result.covered |= name in verdict.proven_options if _needs_proof(name, value) else exercised

    def _add_to_convention(self, name: str, cost: float) -> None:
        result = next((each for each in self._run.conventions if each.name == name), None)
        if result is None:
            self._run.conventions.append(result := ConventionResult(name=name))
        result.cases += 1
        result.mean_cost += (cost - result.mean_cost) / result.cases
        result.max_cost = max(result.max_cost, cost)

    def _add_to_backend(self, case: Case, verdict: Verdict) -> None:
        """A case without an output to compare vouches for no backend."""
        backend = verdict.backend or str(case.knobs.get("backend", ""))  # a crash has only its case
        shows_nothing = verdict.outcome == "passed" and not _has_output(case)
        if not backend or shows_nothing or verdict.outcome == "inconclusive":
            return
        key = case.format, case.input_quant, backend
        if key not in self._backends:
            self._backends[key] = BackendResult(format=key[0], input_quant=key[1], backend=backend)
            self._run.backends.append(self._backends[key])
        result, not_run = self._backends[key], verdict.refusal.startswith(NOT_RUN)
        result.passed += verdict.outcome == "passed"
        result.failed += verdict.outcome == "failed"
        result.not_run += not_run
        result.refused += verdict.outcome == "refused" and not not_run
        if verdict.outcome == "refused":
            _count_reason(result.reasons, verdict.refusal)
        elif verdict.backend_used:
            result.used[verdict.backend_used] = result.used.get(verdict.backend_used, 0) + 1

    def _path(self, case: Case) -> PathResult:
        key = (case.format, case.input_quant, case.dtype, case.output_dtype)
        if key not in self._paths:
            self._paths[key] = PathResult(format=key[0], input_quant=key[1], dtype=key[2], out_dtype=key[3])
            self._run.paths.append(self._paths[key])
        return self._paths[key]


def _count_reason(counts: dict[str, int], reason: str) -> None:
    """Reasons that differ only in their numbers are counted together."""
    alike = re.sub(r"\d+", "N", reason)
    key = next((each for each in counts if re.sub(r"\d+", "N", each) == alike), reason)
    key = key if key in counts or len(counts) < _MAX_REASONS else "other reasons"
    counts[key] = counts.get(key, 0) + 1


def _reachable(spaces: Sequence[Space]) -> list[tuple[str, object]]:
    """Each (option, value) that some valid case has, option by option."""
    return [
        (name, value)
        for name in dict.fromkeys(name for space in spaces for name in space.options)
        for space in spaces
        for value in space.options.get(name, ())
        if (name, value) != _ONE_GROUP and space.reaches(name, value)
    ]


def _needs_proof(name: str, value: object) -> bool:
    """A default cannot be ignored: it is what ignoring an option gives."""
    return name in NEEDS_PROOF and value != DEFAULTS.get(name)


def _has_output(case: Case) -> bool:
    return case.tokens > 0 and not case.damage


class DecodeCoverage:
    """A run counts decode cases only as probes, so those without a verdict get a note."""

    def __init__(self) -> None:
        self._cases = 0
        self._reasons: dict[str, int] = {}

    def add(self, verdict: Verdict) -> None:
        self._cases += 1
        if not verdict.is_judged:
            reason = f"refused: {verdict.refusal}" if verdict.outcome == "refused" else verdict.outcome
            _count_reason(self._reasons, reason)

    def notes(self) -> Iterator[str]:
        if self._reasons:
            reason, count = max(self._reasons.items(), key=itemgetter(1))
            yield (
                f"{sum(self._reasons.values())} of {self._cases} decode cases (one option at one token) "
                f"not judged; {count} {reason}"
            )


class FunctionCoverage:
    """Fills in `run.functions`. A pin counts as unchecked until a probe has been compared with it."""

    def __init__(self, run: Run, info: TargetInfo, baseline: Baseline) -> None:
        run.functions = []
        self._signatures, self._results = info.signatures, run.functions
        self._defaults: list[Values] = []  # for the knobs that a saved case lacks
        for index, signature in enumerate(info.signatures):
            space, paths = signature.space(), baseline.paths(info, index)
            result = FunctionResult(
                name=signature.name,
                ignored=signature.ignored,
                untested_claims=signature.untested_claims,
                arrays=signature.arrays,
                # A path that is no longer supported becomes a finding.
                unchecked_pins={
                    name: "not_reached"
                    for name, path in paths.items()
                    if not space.why_unsupported(path.case)
                },
            )
            if baseline.contract and not paths:
                pinned = baseline.pinned(info, index)
                result.pinned_elsewhere = tuple(filter(pinned.paths.get, pinned.paths)) if pinned else ()
            self._results.append(result)
            self._defaults.append({name: space.simplest(name) for name in space.options})

    def add(self, task: Task, verdict: Verdict) -> None:
        index, case = task.function_index, task.case
        result, signature = self._results[index], self._signatures[index]
        result.tried += _has_output(case)
        result.passed += _has_output(case) and verdict.outcome == "passed"
        result.not_run += _has_output(case) and verdict.refusal.startswith(NOT_RUN)
        if verdict.is_judged and _has_output(case):
            values = _arguments(self._defaults[index] | flatten(case), case)
            same = {name: str(values[name]) for name in signature.parameters if name in values}
            before = result.constant if result.largest else same
            result.constant = {name: value for name, value in before.items() if same.get(name) == value}
            for name in OPS[case.op].sizes:
                result.largest[name] = max(result.largest.get(name, 0), getattr(case, name))
        if task.path and task.pinned:
            result.unchecked_pins.pop(task.path, None)
            if verdict.failure and verdict.failure.check != "contract" and verdict.rounding is None:
                result.unchecked_pins[task.path] = "failed"
            elif verdict.outcome in ("passed", "inconclusive") and verdict.rounding is None:
                if signature.atomics:
                    result.unchecked_pins[task.path] = "atomics"
                elif task.pinned.rounds is not None or verdict.rounding_unidentified:
                    result.unchecked_pins[task.path] = "unreadable"


def _arguments(fields: Values, case: Case) -> Values:
    """What each parameter gets for `case`. A tensor differs from case to case, so it is only here as None."""
    values = fields | {
        "block_shape": case.block_shape,
        "per_act_token": str(case.input_quant).endswith("_token"),
        "group_size": case.group_size if case.weight_scales == "group" else None,
    }
    tensors, op = {name: bool(fields[name]) for name in _TENSOR_FIELDS}, OPS[case.op]
    for names, is_given in (
        (["router_logits"], case.routing != "given"),
        (["topk_weights", "topk_ids"], case.routing == "given" or not op.is_layer),
        (["routing_function"], case.routing == "custom"),
        (["expert_map"], bool(case.expert_map or case.rank_tokens)),
        (["shared_w1", "shared_w2"], case.shared_experts > 0),
        (["w1_scale", "w2_scale"], case.weight_scales is not None),
        (["a1_scale", "a2_scale"], str(case.input_quant).endswith("_static")),
        (["w1_zp", "w2_zp"], case.zero_points),
    ):
        tensors |= dict.fromkeys(names, is_given)
    tensors |= {name: tensors[layers] for name, layers in op.as_layer.items()}
    if "x_scale" in op.optional:
        tensors["x_scale"] = case.input_quant is not None
    return {name: value for name, value in (values | dict.fromkeys(tensors)).items() if not tensors.get(name)}
