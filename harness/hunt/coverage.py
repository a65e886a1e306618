"""Counting verdicts into a run's record: by outcome, by code path and by option."""

import re
from collections.abc import Sequence

from moehunt.cases.case import DEFAULTS, Case
from moehunt.cases.fields import NEEDS_PROOF, flatten
from moehunt.cases.ops import OPS
from moehunt.cases.search.space import Space
from moehunt.harness.jobs import Verdict
from moehunt.reports.records.run import OptionResult, PathResult, Run

_MAX_REASONS = 200
_ONE_GROUP = ("num_expert_group", 1)  # it is drawn, but a correct kernel may ignore it


class Coverage:
    """Fills in the totals of `run`, and which of the option values in `spaces` its cases have covered."""

    def __init__(self, run: Run, spaces: Sequence[Space]) -> None:
        self._run = run
        self._paths: dict[tuple[object, ...], PathResult] = {}
        self._options = {
            (name, value): OptionResult(option=name, value=str(value))
            for name in dict.fromkeys(name for space in spaces for name in space.options)
            for space in spaces
            for value in space.options.get(name, ())
            if (name == OPS[space.op].dtype or value != DEFAULTS.get(name))
            and (name, value) != _ONE_GROUP
            and space.reaches(name, value)
        }
        run.options = list(self._options.values())

    def unproven(self, case: Case) -> frozenset[str]:
        """The case's options that no case has yet shown to have an effect."""
        results = (self._options.get(each) for each in flatten(case).items())
        return frozenset(
            each.option for each in results if each and not each.covered and each.option in NEEDS_PROOF
        )

    def add(self, case: Case, verdict: Verdict) -> None:
        counts, path = self._run.counts, self._path(case)
        if verdict.outcome == "inconclusive":
            counts.inconclusive += 1
            return
        if verdict.outcome == "refused":
            counts.refused += 1
            path.refused += 1
            self._count_refusal(verdict.refusal)
            return
        failed = verdict.outcome == "failed"
        for each in (counts, path):
            each.judged += 1
            each.failed += failed
        counts.tokens += case.tokens
        counts.excused_overflow += verdict.excused_overflow
        counts.excused_ties += verdict.excused_ties
        if not failed:
            path.max_error_ratio = max(path.max_error_ratio, verdict.error_ratio)
            passed = path.judged - path.failed
            path.mean_error_ratio += (verdict.error_ratio - path.mean_error_ratio) / passed
        for name, value in flatten(case).items():
            if result := self._options.get((name, value)):
                result.judged += 1
                exercised = not failed and ((case.tokens > 0 and not case.damage) or name == "damage")
                result.covered |= name in verdict.proven_options if name in NEEDS_PROOF else exercised

    def _count_refusal(self, reason: str) -> None:
        """Reasons that differ only in their numbers are counted together."""
        refusals = self._run.refusals
        alike = re.sub(r"\d+", "N", reason)
        key = next((each for each in refusals if re.sub(r"\d+", "N", each) == alike), reason)
        key = key if key in refusals or len(refusals) < _MAX_REASONS else "other reasons"
        refusals[key] = refusals.get(key, 0) + 1

    def _path(self, case: Case) -> PathResult:
        key = (case.format, case.input_quant, case.dtype, case.output_dtype)
        if key not in self._paths:
            self._paths[key] = PathResult(format=key[0], input_quant=key[1], dtype=key[2], out_dtype=key[3])
            self._run.paths.append(self._paths[key])
        return self._paths[key]
