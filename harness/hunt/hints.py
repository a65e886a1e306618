"""The roundings that recent cases showed. Trying them first saves most cases the search for one."""

from collections import Counter, defaultdict

from moehunt.harness.jobs import CheckJob, Verdict
from moehunt.reports.records.contracts import Rounding

_KEPT = 4
_GIVE_UP_AFTER = 6  # searches that identified no rounding, on a format where none ever did


class RoundingHints:
    def __init__(self) -> None:
        self._recent: dict[tuple[object, ...], list[Rounding]] = defaultdict(list)
        self._unidentified: Counter[tuple[object, ...]] = Counter()

    def for_job(self, job: CheckJob) -> tuple[Rounding, ...] | None:
        """The likeliest first. None: do not search, since that has never succeeded for this format."""
        by_format, by_dtype = _keys(job)
        closest = self._recent[by_format]
        if self._unidentified[by_format] >= _GIVE_UP_AFTER and not closest:
            return None
        return *closest, *(each for each in self._recent[by_dtype] if each not in closest)

    def learn(self, job: CheckJob, verdict: Verdict) -> None:
        by_format, by_dtype = _keys(job)
        self._unidentified[by_format] += verdict.rounding_unidentified
        if (hint := verdict.hint) is not None:
            for key in (by_format, by_dtype):
                self._recent[key] = [hint, *(each for each in self._recent[key] if each != hint)][:_KEPT]


def _keys(job: CheckJob) -> tuple[tuple[object, ...], tuple[object, ...]]:
    by_dtype = job.function_index, job.case.dtype
    return (*by_dtype, job.case.format, job.case.input_quant), by_dtype
