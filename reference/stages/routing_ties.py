"""Every routing that is valid within the ranks' intervals: ties and near-ties have more than one."""

import math
from collections.abc import Iterator
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moehunt.reference.stages import routing
from moehunt.reference.stages.routing_budget import Interval, RouterBudget

MOST_ROUTINGS = 72  # for one token. A limit on the judge's time, which admits any 4 of 8.
Ranks = NDArray[np.float64]


class Routings(NamedTuple):
    ids: list[tuple[int, ...]]
    complete: bool  # if not, `ids` only sees to it that each expert in question occurs


class Ties:
    """The valid routings of a batch whose exact routing is `ids`. `contested` marks tokens with several."""

    def __init__(self, router: RouterBudget, ids: Tensor) -> None:
        self.routing = spec = router.routing
        self._ranks = ranks = router.ranks()
        self._groups = None
        self.contested = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
        if spec.groups is not None and spec.kept_groups is not None:
            self._groups = router.group_ranks(ranks)
            kept = routing.mask_of(routing.top_k(self._groups.low, spec.kept_groups), spec.groups)
            self.contested |= _overtaken(self._groups, kept)
            dropped = ~kept.repeat_interleave(ranks.low.shape[1] // spec.groups, 1)
            ranks = Interval(*(each.masked_fill(dropped, -torch.inf) for each in ranks))
        # Sparsemixer's weights depend on the order of its picks.
        for count in range(1, spec.top_k + 1) if spec.score == "sparsemixer" else [spec.top_k]:
            self.contested |= _overtaken(ranks, routing.mask_of(ids[:, :count], ranks.low.shape[1]))

    def admits(self, ids: Tensor) -> Tensor:
        """[T]: whether each token's distinct experts are the top k for some ranks within the intervals."""
        spec, (low, high) = self.routing, self._ranks
        chosen = routing.mask_of(ids, low.shape[1])
        outranks = ~chosen & (low > high.gather(1, ids).amin(1, keepdim=True))
        if self._groups is None or spec.kept_groups is None:
            return ~outranks.any(1)
        # Some threshold must divide the kept groups from the others. Each group's upper bound is tried.
        used, harmful = (each.unflatten(1, (spec.groups, -1)).any(2)[:, None] for each in (chosen, outranks))
        threshold = self._groups.high[:, :, None]
        must_keep = used | (self._groups.low[:, None] > threshold)
        may_keep = ~harmful & (self._groups.high[:, None] >= threshold)
        fits = (must_keep.sum(2) <= spec.kept_groups) & (may_keep.sum(2) >= spec.kept_groups)
        return torch.any(fits & ~(must_keep & ~may_keep).any(2), dim=1)

    def pick_orders(self, ids: Tensor) -> list[Tensor]:
        """[T, k] each: the orders in which these experts may have been picked, if that matters."""
        low, high = self._ranks.of(ids)
        best_first = low.argsort(dim=1, descending=True, stable=True)
        if self.routing.score != "sparsemixer":
            return [best_first]
        tied = high.amin(1, keepdim=True) >= low.amax(1, keepdim=True)
        return [best_first, torch.where(tied, best_first.flip(1), best_first)]

    def of(self, token: int) -> Routings:
        spec = self.routing
        low, high = (each[token].cpu().numpy() for each in self._ranks)
        pools, complete = [np.arange(len(low))], True
        if self._groups is not None and spec.kept_groups is not None:
            group_low, group_high = (each[token].cpu().numpy() for each in self._groups)
            kept, complete = _top_sets(group_low, group_high, spec.kept_groups)
            members = pools[0].reshape(spec.groups or 1, -1)
            pools = [members[list(groups)].flatten() for groups in kept]
        found: dict[tuple[int, ...], None] = {}
        for pool in pools:
            sets, whole = _top_sets(low[pool], high[pool], spec.top_k)
            complete &= whole
            found |= {tuple(sorted(pool[list(chosen)].tolist())): None for chosen in sets}
        ids = list(found)
        if spec.score == "sparsemixer":
            ids = [order for chosen in ids for order in _orders(chosen, low, high)]
        if complete and len(ids) <= MOST_ROUTINGS:
            return Routings(ids, True)
        first_with = {expert: each for each in reversed(ids) for expert in each}
        return Routings(list(dict.fromkeys(first_with.values())), False)


def _overtaken(ranks: Interval, chosen: Tensor) -> Tensor:
    """Whether something not chosen may rank as high as something chosen."""
    return ranks.high.masked_fill(chosen, -torch.inf).amax(1) >= ranks.low.masked_fill(
        ~chosen, torch.inf
    ).amin(1)


def _top_sets(low: Ranks, high: Ranks, k: int) -> tuple[list[tuple[int, ...]], bool]:
    """The sets of k that are the top k for some ranks within the intervals, and whether those are all."""
    if k == len(low):
        return [tuple(range(k))], True
    sure = low > np.sort(high)[-k - 1]
    open_ = np.flatnonzero(~(high < np.sort(low)[-k]) & ~sure).tolist()
    certain, places = np.flatnonzero(sure).tolist(), k - int(sure.sum())
    if math.comb(len(open_), places) > MOST_ROUTINGS:
        return [(*certain, *(open_ * 2)[at : at + places]) for at in range(0, len(open_), places)], False

    def valid(chosen: tuple[int, ...]) -> bool:
        left_out = [low[each] for each in open_ if each not in chosen]
        return not (chosen and left_out and min(high[each] for each in chosen) < max(left_out))

    return [(*certain, *chosen) for chosen in combinations(open_, places) if valid(chosen)], True


def _orders(chosen: tuple[int, ...], low: Ranks, high: Ranks) -> Iterator[tuple[int, ...]]:
    for order in permutations(chosen):
        if not any(high[first] < low[second] for first, second in combinations(order, 2)):
            yield order
