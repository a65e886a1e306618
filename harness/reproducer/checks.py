"""A script's checks beyond the output's values. Like `runtime`, they are copied into it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moehunt.harness.judge.poison import LARGE, NAN, Guarded, poisoned_allocations, same_bits
from moehunt.harness.reproducer.runtime import Arguments, Defect, Rank, call


def check_inputs(after: Arguments, before: Arguments) -> None:
    for name, old in before.items():
        if isinstance(old, Tensor) and not same_bits(new := after[name], old):
            at = tuple((new.double() != old.double()).nonzero()[:1].flatten().tolist())
            raise Defect(
                f"the call changed {name}: at {list(at)} it is {new[at].tolist()}, and was {old[at].tolist()}"
            )


def check_same_bits(calls: Sequence[Sequence[Tensor]]) -> None:
    for number, outputs in enumerate(calls):
        for first, other in zip(calls[0], outputs, strict=True):
            if not same_bits(first, other):
                at = tuple(((first != other) | (first.signbit() != other.signbit())).nonzero()[0].tolist())
                raise Defect(
                    f"output{list(at)} is {first[at].item()}, and in call {number + 1} {other[at].item()}"
                )
    print(f"{len(calls)} calls gave the same bits")


def poisoned_calls(ranks: Sequence[Rank], arguments: Arguments) -> Iterator[list[Tensor]]:
    """Two calls. Uninitialized memory, and the bytes around each tensor, hold NaN and then large numbers."""
    for byte in (NAN, LARGE):
        print(f"with every byte that it has no business reading set to {byte:#x}:")
        inputs = {
            name: Guarded(value, byte, value.stride(0) - value.shape[1] if not value.is_contiguous() else 0)
            for name, value in arguments.items()
            if isinstance(value, Tensor)
        }
        placed = {name: each.tensor.copy_(arguments[name]) for name, each in inputs.items()}
        if torch.cuda.is_initialized():  # compiled code gets the allocator's free blocks
            torch.cuda.empty_cache()
            blocks = [
                torch.full((size,), byte, dtype=torch.uint8, device="cuda") for size in [2**20] * 8 + [2**26]
            ]
            del blocks
        with poisoned_allocations(byte) as allocated:
            outputs = call(ranks, arguments | placed)
        for name, each in [*inputs.items(), *(("a tensor that it allocated", each) for each in allocated)]:
            if not each.intact:
                raise Defect(
                    f"it wrote outside {name}, which is {each.tensor.dtype} {list(each.tensor.shape)}"
                )
        yield outputs
