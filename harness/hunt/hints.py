"""What a run has learnt of a target's rounding, so that the next case rarely needs a search."""

from collections import Counter, defaultdict

from moehunt.harness.jobs import CheckJob, Verdict
from moehunt.reports.records.contracts import Rounding

_KEPT = 4
_GIVE_UP_AFTER = 6  # searches in a row that read nothing, on one format


class Hints:
    def __init__(self) -> None:
        self._recent: dict[tuple[object, ...], list[Rounding]] = defaultdict(list)
        self._unread: Counter[tuple[object, ...]] = Counter()

    def for_request(self, job: CheckJob) -> tuple[Rounding, ...] | None:
        """None: this format has never been readable, so searching again would only cost time."""
        narrow, wide = _keys(job)
        if self._unread[narrow] >= _GIVE_UP_AFTER and not self._recent[narrow]:
            return None
        return (
            *self._recent[narrow],
            *(each for each in self._recent[wide] if each not in self._recent[narrow]),
        )

    def learn(self, job: CheckJob, verdict: Verdict) -> None:
        keys = _keys(job)
        self._unread[keys[0]] += verdict.unread
        for key in keys if verdict.hint is not None else ():
            others = [each for each in self._recent[key] if each != verdict.hint]
            self._recent[key] = [verdict.hint or {}, *others][:_KEPT]


def _keys(job: CheckJob) -> tuple[tuple[object, ...], tuple[object, ...]]:
    case = job.case
    return (job.function_index, case.dtype, case.format, case.input_quant), (job.function_index, case.dtype)
