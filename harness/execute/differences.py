"""Whether two targets that both fail a case make the same error. Each has its own worker."""

from collections.abc import Sequence

import torch
from safetensors.torch import load, save
from torch import Tensor

from moehunt.harness.execute.loop import Context, case_runner
from moehunt.harness.execute.output_log import summed
from moehunt.harness.jobs import CheckJob, OutputsJob, SameErrorJob
from moehunt.harness.judge.guards import GuardedCalls
from moehunt.harness.judge.op import Op
from moehunt.harness.judge.outputs import Outputs
from moehunt.harness.targets.target import PADDED_INPUTS

# The budget covers the rounding of the right value, and a wrong one may be far larger. So two wrong rows
# may also differ by this share of the row's largest error: two steps of bf16, or half a step of e4m3.
_ROUNDING_OF_ERROR, _QUANTIZING_OF_ERROR = 2**-6, 2**-4


class DifferenceHandlers:
    def __init__(self, context: Context) -> None:
        self._runner = case_runner(context)

    @torch.no_grad()
    def outputs(self, job: OutputsJob) -> bytes:
        calls = enumerate(self._calls(job))
        return save(
            {f"{at} {name}": each for at, (_, ranks) in calls for name, each in summed(ranks).items()}
        )

    @torch.no_grad()
    def same_error(self, job: SameErrorJob) -> bool:
        theirs = load(job.outputs)
        return all(
            adds_no_error(op, ranks, {name: theirs[f"{at} {name}"] for name in ranks[0]})
            for at, (op, ranks) in enumerate(self._calls(job))
        )

    def _calls(self, job: OutputsJob | SameErrorJob) -> list[tuple[Op, list[Outputs]]]:
        """The judge's two calls with different values, each with its op."""
        runner = self._runner
        op = runner.op_for(CheckJob(job.case, job.function_index))
        with runner.targets[job.function_index].bind(op, runner.watch) as bound:
            calls = GuardedCalls(bound, op, runner.watch, PADDED_INPUTS)
            first, following = calls.repeated(atomics=True)[0], op.next_call()
            return [(op, first), (following, calls.with_values(following.call_arguments()))]


def adds_no_error(op: Op, ranks: Sequence[Outputs], old: Outputs) -> bool:
    """Whether the outputs `ranks` are, within rounding, either right or what `old` has.

    What they add to `old` is put on top of the exact result, and the judge decides if rounding explains it.
    Both have rounded, so it is divided by the square root of two.
    """
    new, reference, moved = summed(ranks), op.canonical(op.reference()), {}
    share = _QUANTIZING_OF_ERROR if op.case.input_quant else _ROUNDING_OF_ERROR
    for name, like in ranks[0].items():
        exact = reference[name].cpu().double()
        if not exact.shape == new[name].shape == old[name].shape:
            return False
        added = _added(new[name], old[name], exact, share if like.is_floating_point() else 0)
        if not like.is_floating_point() and added.any():
            return False
        moved[name] = (exact + added / 2**0.5).to(like.device).to(like.dtype)
    empty = {name: torch.zeros_like(each) for name, each in moved.items()}
    return op.compare([moved, *[empty] * (len(ranks) - 1)]).failure is None


def _added(new: Tensor, old: Tensor, exact: Tensor, share: float) -> Tensor:
    """For each element, its distance from the nearer of `old` and `exact`. NaN for a NaN that is new."""
    if not new.numel():
        return new
    error = (old - exact).nan_to_num(0, 0, 0).abs()
    slack = share * error.amax(-1, keepdim=True)
    from_old, from_exact = new - old, new - exact
    from_old = from_old - from_old.clamp(-slack, slack)
    nearer = torch.where(from_old.abs() < from_exact.abs(), from_old, from_exact)
    return nearer.masked_fill(~new.isfinite() & ~old.isfinite(), 0)
