"""How a case's tokens and routing fall on the ranks of a process group. No torch.

Saved cases are replayed through this, so its results must never change.
"""

from itertools import accumulate, pairwise

from moehunt.cases.case import Case

RANK_COUNTS = (2, 3, 4, 5, 6, 7, 8)
# Each count keeps its own processes alive, so the others are drawn only where they are asked for.
USUAL_RANK_COUNTS = (2, 3, 4, 8)
REPLICATED = ("shared_w1", "shared_w2", "shared_gate")  # the trained weights that every rank has whole


def tokens_by_rank(case: Case) -> tuple[int, ...]:
    """How many tokens each rank has. Rank 0 has the first ones."""
    size = case.ep_size
    if case.rank_tokens == "uneven":  # one each, and the rest by 1 : 2 : 3 ..., from a rank that varies
        counts = [1 + each for each in _divided(case.tokens - size, list(range(1, size + 1)))]
        return tuple(counts[(rank + case.tokens) % size] for rank in range(size))
    empty = {"first_empty": [0], "last_empty": [size - 1], "last_only": list(range(size - 1))}
    shares = [int(rank not in empty.get(str(case.rank_tokens), ())) for rank in range(size)]
    return tuple(_divided(case.tokens, shares))


def _divided(total: int, shares: list[int]) -> list[int]:
    ends = [total * each // sum(shares) for each in accumulate(shares, initial=0)]
    return [end - start for start, end in pairwise(ends)]


def chosen_experts(rank_load: str | None, experts: int, ranks: int) -> range:
    """The experts among which tokens choose."""
    local = experts // ranks
    return {
        "first_idle": range(local, experts),
        "last_idle": range(experts - local),
        "first_only": range(local),
        "last_only": range(experts - local, experts),
    }.get(str(rank_load), range(experts))
