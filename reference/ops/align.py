"""Alignment: the slots t * k + j, sorted by expert and padded to whole blocks.

Scripts embed this file, so it imports only torch.
"""

import torch
from torch import Tensor


def local_experts(topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """The local expert of each slot, or -1 where the slot is empty or its expert is on another rank."""
    ids = topk_ids.flatten().long()
    return ids if expert_map is None else expert_map.long()[ids].where(ids >= 0, -1)


def aligned(topk_ids: Tensor, block_size: int, expert_map: Tensor | None = None) -> dict[str, Tensor]:
    """One of the right results: it is stable, and lists only the slots that have a local expert."""
    experts, slots = local_experts(topk_ids, expert_map).sort(stable=True)
    experts, slots = experts[experts >= 0], slots[experts >= 0]
    counts = experts.bincount()
    blocks = -(-counts // block_size)
    padding = blocks * block_size - counts
    places = torch.arange(len(slots), device=slots.device) + (padding.cumsum(0) - padding)[experts]
    listed = slots.new_full((int(blocks.sum()) * block_size,), topk_ids.numel()).index_copy(0, places, slots)
    return {
        "sorted_token_ids": listed.int(),
        "expert_ids": torch.repeat_interleave(blocks).int(),
        "num_tokens_post_padded": listed.new_tensor([len(listed)]).int(),
    }


def blocks_in_order(outputs: dict[str, Tensor], block_size: int) -> dict[str, Tensor]:
    """Cuts off what lies past the count, and sorts the blocks by expert and each expert's slots by number."""
    listed, experts = outputs["sorted_token_ids"], outputs["expert_ids"]
    count = int(outputs["num_tokens_post_padded"])
    if count % block_size or not 0 <= count <= min(len(listed), len(experts) * block_size):
        return outputs | {"sorted_token_ids": listed.clamp(0, 0), "expert_ids": experts.clamp(0, 0)}
    listed, experts = listed[:count], experts[: count // block_size]
    listed, order = listed.sort(stable=True)
    listed = listed[experts[order // block_size].argsort(stable=True)]
    return outputs | {"sorted_token_ids": listed, "expert_ids": experts.sort().values}


def alignment_error(
    outputs: dict[str, Tensor], topk_ids: Tensor, block_size: int, expert_map: Tensor | None = None
) -> tuple[str, str] | None:
    """What is wrong with `outputs`, in general and in this instance. None if they are valid.

    Slots without a local expert may be left out, or be in blocks whose expert is -1.
    """
    listed, experts = outputs["sorted_token_ids"].long(), outputs["expert_ids"].long()
    count, padding = int(outputs["num_tokens_post_padded"]), topk_ids.numel()
    counted = f"num_tokens_post_padded is {count}"
    if count < 0 or count % block_size:
        return "the count is not a whole number of blocks", f"{counted}, and a block has {block_size} slots"
    if count > min(len(listed), len(experts) * block_size):
        held = f"sorted_token_ids has {len(listed)} entries and expert_ids {len(experts)}"
        return "the count is larger than the outputs", f"{counted}, but {held}"
    listed, experts = listed[:count], experts[: count // block_size]
    owners, right = experts.repeat_interleave(block_size), local_experts(topk_ids, expert_map)

    def first(mask: Tensor) -> int:
        return int(mask.nonzero()[0])

    def slot(index: int) -> str:
        token, choice = divmod(index, topk_ids.shape[1])
        local = "" if expert_map is None else f", local {right[index]}"
        return f"slot {index} (token {token}, expert {topk_ids[token, choice]}{local})"

    if (wrong := (listed < 0) | (listed > padding)).any():
        entry = f"a block of expert {owners[first(wrong)]} holds {listed[first(wrong)]}"
        return (
            "an entry is neither a slot nor the padding",
            f"{entry}; there are {padding} slots, so that pads",
        )
    slots, owners = listed[listed < padding], owners[listed < padding]
    times = slots.bincount(minlength=padding)
    if (wrong := times > 1).any():
        return (
            "a slot is listed more than once",
            f"{slot(first(wrong))} is listed {times[first(wrong)]} times",
        )
    if (wrong := (times == 0) & (right >= 0)).any():
        lost = f"{slot(first(wrong))} is in no block; {int(wrong.sum())} of {padding} slots are missing"
        return "a slot is in no block", lost
    if (wrong := owners != right[slots]).any():
        placed = f"{slot(int(slots[first(wrong)]))} is in a block of expert {owners[first(wrong)]}"
        return "a slot is in a block of another expert", placed
    elsewhere = (right < 0) & (topk_ids.flatten() >= 0)
    if (wrong := elsewhere & (times == 0)).any() and times[elsewhere].any():
        return "only some of the non-local slots are listed", f"{slot(first(wrong))} is in no block"
    experts, blocks = experts.unique(return_counts=True)
    ids, sizes = topk_ids.flatten()[slots].unique(return_counts=True)  # several of them may have become -1
    places = torch.searchsorted(experts, local_experts(ids, expert_map))
    needed = torch.zeros_like(blocks).index_add(0, places, -(-sizes // block_size))
    if (wrong := blocks > needed).any():
        at = first(wrong)
        excess = f"expert {experts[at]} has {blocks[at]} blocks, and needs {needed[at]}"
        return "an expert has more blocks than its slots need", excess
    return None
