"""What the default one-minute hunt skips on the interpreter, so that it still judges 150 cases."""

from collections.abc import Iterable, Iterator

from moehunt.cases.search.production import estimated_seconds
from moehunt.harness.hunt.tasks import Task

NOTE = "on the interpreter, the default minute samples pinned paths and skips slow cases; --time does not"
_MOST_PROBES = 40
_MOST_RANKS, _MOST_WEIGHTS, _MOST_SLOTS, _MOST_EXPERTS = 3, 2**17, 256, 64
_MOST_SECONDS, _CLAIM_COST = 0.6, 3  # a claim takes several more calls
_SLOW_CLAIMS = ("compile", "bounded_compiles")


def sampled(probes: Iterable[Task], seed: int) -> list[Task]:
    """At most `_MOST_PROBES` of the `probes`, evenly spaced from an offset that follows `seed`."""
    listed = list(probes)
    stride = max(1, -(-len(listed) // _MOST_PROBES))
    return listed[seed % stride :: stride]


def without_slow(tasks: Iterable[Task]) -> Iterator[Task]:
    """Skips slow `tasks`. After a long run of them it lets one through: a target may take no others."""
    skipped = 0
    for task in tasks:
        case = task.case
        slow = (
            case.tp_size * case.ep_size > _MOST_RANKS
            or case.experts * case.hidden * case.intermediate > _MOST_WEIGHTS
            or case.tokens * case.top_k > _MOST_SLOTS
            or case.experts > _MOST_EXPERTS
            or case.claim in _SLOW_CLAIMS
            or estimated_seconds(case, "interpreter") * (_CLAIM_COST if case.claim else 1) > _MOST_SECONDS
        )
        skipped = skipped + 1 if slow and skipped < _MOST_PROBES else 0
        if not skipped:
            yield task
