"""A script's checks beyond the output's values. Like `runtime`, they are copied into it."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moehunt.harness.execute.reproducer.runtime import Arguments, Defect, Rank, call, summed
from moehunt.harness.judge.fingerprint import FITS
from moehunt.harness.judge.poison import LARGE, NAN, Guarded, poisoned_allocations, same_bits
from moehunt.harness.judge.policy import CLEAR_GAP, CLEAR_RATIO
from moehunt.reference.arithmetic.estimate import SIGMAS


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


def check_noise(
    outputs: Sequence[Tensor], tokens: Tensor, values: Tensor, deviation: Tensor, bound: Tensor
) -> None:
    """A token's errors may all be correlated, so each token counts as one draw."""
    got, slack = summed(outputs, tokens)
    unit = torch.where(deviation > 0, 1 / deviation, 0)
    error, bound, count = (got - values) * unit, (bound + slack) * unit, len(tokens)
    rms, tail = (error.abs() - bound).clamp(min=0).square().mean().sqrt(), SIGMAS**2 / 2 / count
    rms_limit = (1 + 2 * tail**0.5 + 2 * tail) ** 0.5
    drift = (error * values.sign()).mean(1)
    drift_limit = bound.mean() + SIGMAS * max(float(drift.std()), values.shape[1] ** -0.5) / count**0.5
    print(f"in deviations, the error's RMS is {rms:.3g}; right is at most {rms_limit:.3g}")
    print(f"its mean, away from zero, is {drift.mean():.3g}; right is 0 +- {drift_limit:.3g}")
    if rms > rms_limit or drift.mean().abs() > drift_limit:
        raise Defect("no element is far off, but together they are further than roundings explain")


def check_rounding(
    output: Tensor,
    tokens: Tensor,
    faulty_steps: str,
    faulty: Tensor,
    sound_steps: str,
    sound: Tensor,
    pinned: bool,
) -> None:
    """With `pinned`, the sound steps are the only right ones."""
    got = output.cpu()[tokens]
    shares = [1 - int((got != each).sum()) / max(1, int(got.count_nonzero())) for each in (faulty, sound)]
    print(f"{shares[0]:.1%} of the outputs have the bits that come from rounding {faulty_steps}")
    print(f"{shares[1]:.1%} have those from rounding {sound_steps}")
    clearly = 1 - shares[1] >= CLEAR_RATIO * (1 - shares[0]) + CLEAR_GAP
    if (shares[0] >= FITS and clearly) or (pinned and shares[1] < FITS):
        raise Defect(
            "it does not round as the second list says" if pinned else "it rounds as the first list says"
        )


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
