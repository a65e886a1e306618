"""Permutation: a copy of its token's row for each slot, sorted by expert.

Scripts embed this file, so it imports only torch.
"""

import torch
from torch import Tensor


def permuted(hidden_states: Tensor, topk_ids: Tensor, num_experts: int) -> dict[str, Tensor]:
    """One of the right results: it is stable, an empty slot has row -1, and the rows left over are 0."""
    ids = topk_ids.flatten().long()
    order = ids.where(ids >= 0, num_experts).argsort(stable=True)
    rows = hidden_states[order // topk_ids.shape[1]].where((ids[order] >= 0)[:, None], 0)
    return {
        "permuted": rows.double(),
        "row_of_slot": order.argsort().where(ids >= 0, -1).view(topk_ids.shape),
        "group_sizes": ids[ids >= 0].bincount(minlength=num_experts),
    }


def rows_in_order(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Sorts each group's rows by slot, and clears the rows after the last group."""
    rows, places, sizes = outputs["permuted"], outputs["row_of_slot"].flatten().long(), outputs["group_sizes"]
    used = int(sizes.sum())
    slots = ((places >= 0) & (places < used)).nonzero()[:, 0]
    if (sizes < 0).any() or not len(slots) == len(places[slots].unique()) == used:
        return outputs
    slots = slots[torch.bucketize(places[slots], sizes.cumsum(0), right=True).argsort(stable=True)]
    ordered = torch.full_like(places, -1).index_copy(0, slots, torch.arange(used, device=slots.device))
    return outputs | {
        "permuted": torch.cat([rows[places[slots]], torch.zeros_like(rows[used:])]),
        "row_of_slot": ordered.view(outputs["row_of_slot"].shape),
    }


def permutation_error(
    outputs: dict[str, Tensor], hidden_states: Tensor, topk_ids: Tensor, num_experts: int
) -> tuple[str, str] | None:
    """What is wrong with `outputs`, in general and in this instance. None if they are valid.

    The row of an empty slot may be any number that is in no group.
    """
    ids, places = topk_ids.flatten().long(), outputs["row_of_slot"].flatten().long()
    sizes, right = outputs["group_sizes"], ids[ids >= 0].bincount(minlength=num_experts)

    def first(mask: Tensor) -> int:
        return int(mask.nonzero()[0])

    def slot(index: int) -> str:
        return f"slot {index} (token {index // topk_ids.shape[1]}, expert {ids[index]})"

    if (wrong := sizes != right).any():
        expert = first(wrong)
        return "a group has the wrong size", f"group {expert} has {sizes[expert]} rows, not {right[expert]}"
    groups = torch.bucketize(places, right.cumsum(0), right=True)
    groups = groups.where((places >= 0) & (groups < num_experts), -1)
    if (wrong := groups != ids).any():
        index = first(wrong)
        where = f"in group {groups[index]}" if groups[index] >= 0 else "in no group"
        return "a slot's row is not in its expert's group", f"the row of {slot(index)} is {where}"
    slots = (ids >= 0).nonzero()[:, 0]
    if (wrong := places[slots].bincount() > 1).any():
        one, other = slots[places[slots] == first(wrong)][:2].tolist()
        return "two slots have the same row", f"{slot(one)} and {slot(other)} both have row {first(wrong)}"
    got, expected = outputs["permuted"][places[slots]], hidden_states[slots // topk_ids.shape[1]]
    differs = (got != expected) & ~(got.isnan() & expected.isnan())
    if (wrong := differs.any(1)).any():
        row = first(wrong)
        at, source = (row, first(differs[row])), (hidden_states == got[row]).all(1)
        found = f"has {got[at]:.6g} in column {at[1]}, not {expected[at]:.6g}"
        found = f"holds token {first(source)}" if source.any() else found
        counted = f"{int(wrong.sum())} of {len(wrong)} rows are wrong"
        return (
            "a slot's row is not a copy of its token",
            f"the row of {slot(int(slots[row]))} {found}; {counted}",
        )
    return None
