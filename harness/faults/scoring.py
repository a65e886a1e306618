"""Hunting for each planted fault, and for comparison running a conventional `allclose` test on it."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from moehunt.cases.case import Case
from moehunt.harness.faults.planting import COPY, Fault, plant
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.events import FailureSeen, FindingFound, TaskFinished
from moehunt.harness.hunt.schedule.shards import shard_of, sharded
from moehunt.harness.hunt.session import explore, large_tasks
from moehunt.harness.jobs import AllcloseJob, InternalError
from moehunt.harness.workers.pool import Pool
from moehunt.reports.records.findings import Finding
from moehunt.reports.records.run import FaultResult, Run

# The conventional test: a fixed grid of round sizes, `randn` in bf16, and vLLM's tolerance.
_ATOL = 2e-2
_BASE = Case(tokens=1, experts=8, top_k=2, hidden=128, intermediate=128, dtype="bf16", logits_dtype="bf16")
_GROUPED = {"scoring_func": "sigmoid", "renormalize": True, "num_expert_group": 4, "topk_group": 2}
_LOADED = {"family": "qwen3_moe", "routing": "given", "logits_dtype": "fp32", "group_size": 128}
_LAYERS = (
    _BASE,
    _BASE.replace(**_GROUPED, e_score_correction_bias="small"),
    _BASE.replace(format="fp8", weight_bits=8, weight_scales="channel", input_quant="fp8_token"),
    _BASE.replace(
        **_LOADED, format="fp8_deepseek", weight_bits=8, weight_scales="block", input_quant="fp8_group"
    ),
    _BASE.replace(**_LOADED, format="gptq", weight_bits=4, weight_scales="group"),
)
_GRID = [layer.replace(tokens=tokens) for layer in _LAYERS for tokens in (1, 32)]


def score_faults(
    pool: Pool, run: Run, faults: Mapping[str, Fault], examples: int, seed: int, *, shrink: bool = True
) -> Iterator[FaultResult]:
    """Hunt for each of `faults` in up to `examples` cases drawn with `seed`, and add its result to `run`.

    `pool` must have the unpatched built-in kernels loaded. Without `shrink`, the first failing case is the
    finding, unless the fault's diagnosis is to be checked.
    """
    names = list(faults)
    plantable = [name for name in names if pool.on_gpu or not faults[name].needs]
    if run.shard:  # every shard gets some that it can plant
        others = sharded(run.shard, (name for name in names if name not in plantable))
        names = [*shard_of(run.shard, plantable, "faults to plant"), *others]
    if _grid_fails(pool):
        raise InternalError("the kernels fail the allclose grid with no fault planted")
    for name in names:
        result = FaultResult(name=name, bug=faults[name].bug, expected_kind=faults[name].kind)
        if name in plantable:
            _hunt_for(faults[name], result, pool, Limits(examples), seed, shrink or bool(faults[name].kind))
        run.faults.append(result)
        yield result


def _hunt_for(fault: Fault, result: FaultResult, pool: Pool, limits: Limits, seed: int, shrink: bool) -> None:
    """Fill in `result` from an ordinary hunt up to its first finding, with no saved case and no contract."""
    with tempfile.TemporaryDirectory(prefix="moehunt-fault-") as scratch:
        pool.switch_to(plant(fault, Path(scratch)))
        # The conventional test asks for no gradients and has one process, so it cannot see those faults.
        result.planted = True
        result.caught_by_allclose = None if fault.is_in_torch or fault.ranks else _grid_fails(pool)
        run = Run(command="hunt", target=pool.target, started=datetime.now(UTC))
        engine = Engine(pool, run, Path(scratch), Baseline())
        if fault.needs == "large":
            events = engine.execute(large_tasks(engine, engine.spaces[:1], seed), limits)
        else:
            spaces = [each if each.op == (fault.op or "layer") else None for each in engine.spaces]
            if fault.ranks:
                spaces[:-1] = [None] * (len(spaces) - 1)
            if fault.backward:
                spaces = [each and each.narrowed({"backward": (True,)}) for each in spaces]
            events = explore(engine, spaces, limits, seed)
        is_caught = False
        with closing(events):
            for event in events:
                is_caught |= isinstance(event, FailureSeen)
                result.cases += isinstance(event, TaskFinished) and not is_caught  # rounding probes count too
                if isinstance(event, FindingFound):
                    found = event.finding
                elif isinstance(event, FailureSeen) and not shrink:
                    found = Finding(id="", failure=event.failure, case=event.case)
                else:
                    continue
                # Its traceback names the copy, which is about to go.
                evidence = found.failure.evidence.replace(f"{scratch}/{COPY}", "kernels")
                result.finding = replace(found, replay="", failure=replace(found.failure, evidence=evidence))
                break
        pool.wait_until_idle()


def _grid_fails(pool: Pool) -> bool:
    """The built-in target's function 0 takes tensors, and its function 1 loads a checkpoint."""
    futures = [pool.submit(AllcloseJob(case, int(case.family is not None), _ATOL)) for case in _GRID]
    return any([future.result().answer is not True for future in futures])  # noqa: C419 (wait for all)
