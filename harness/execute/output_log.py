"""What a comparison needs of a job's outputs, which stay in the worker."""

import hashlib
from collections.abc import Sequence
from math import inf

import torch

from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import Outputs


class OutputLog:
    """The calls of one job, each with its op and one `Outputs` for each rank."""

    def __init__(self) -> None:
        self.calls: list[tuple[Op, Sequence[Outputs]]] = []

    def digest(self) -> str:
        """Of every bit. Empty if no call gave an output."""
        digest = hashlib.sha256()
        for tensor in (each for _, ranks in self.calls for rank in ranks for each in rank.values()):
            if tensor.numel():
                digest.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest() if self.calls else ""

    def distance(self) -> float:
        """The last call's Euclidean distance from the exact result. Infinite if it is not finite."""
        if not self.calls:
            return inf
        op, ranks = self.calls[-1]
        reference, total = op.canonical(op.reference()), 0.0
        for name, output in summed(ranks).items():
            exact = reference[name].cpu().double()
            total += float((output - exact).square().sum()) if output.shape == exact.shape else inf
        return total**0.5 if total < inf else inf


def summed(ranks: Sequence[Outputs]) -> Outputs:
    """Exact copies on the CPU. The ranks' outputs are partial sums."""
    return {name: torch.stack([each[name].cpu().double() for each in ranks]).sum(0) for name in ranks[0]}
