"""Invented nights, for the tests. Run it to write a year of them at full size: `invented.py FOLDER`."""

import hashlib
import sys
from datetime import UTC, datetime, timedelta
from itertools import product
from pathlib import Path

import numpy as np

from moehunt.cases.benchmarks import CellName
from moehunt.cases.case import Case
from moehunt.reports.records.findings import ErrorMap, Failure, Finding
from moehunt.reports.records.run import Counts, FaultResult, OptionResult, PathResult, Recheck, Run, save_run
from moehunt.reports.records.timings import Timing

CASE = Case(tokens=1, experts=2, top_k=1, hidden=8, intermediate=4, routing="given")
CONFIG = CellName("qwen3-30b", "bf16", 16, "even")
TARGET = "kernel.py:moe"


def commit(night):
    return hashlib.sha1(bytes(night)).hexdigest()


def finding(name="F-1234", mistake="swiglu_limit has no effect", **fields):
    rows = tuple(("1" if row % 5 == 0 else "0") * 48 + "3342" * 4 for row in range(16))
    failure = Failure(
        check="budget", kind="dropped option", summary=mistake, mistake=mistake, errors=ErrorMap(16, 64, rows)
    )
    replay = f"moehunt replay elsewhere/findings/{name}.json --target {TARGET} --device cuda"
    return Finding(**{"id": name, "failure": failure, "case": CASE, "replay": replay} | fields)


def recheck(found, outcome, detail=""):
    return Recheck(finding=found.id, case=found.case, outcome=outcome, detail=detail)


def timing(median, config=CONFIG, target=TARGET, **fields):
    return Timing(target=target, **config._asdict(), case=CASE, median=median, **{"share": 0.2} | fields)


def path(ratio, format="dense", dtype="bf16"):
    return PathResult(
        format=format,
        input_quant=None,
        dtype=dtype,
        out_dtype=dtype,
        judged=40,
        mean_error_ratio=ratio,
        max_error_ratio=min(1, 3 * ratio),
    )


def write(folder, night, command, *, minute=0, environment=(), target=TARGET, **fields):
    """One run of that night. A fact of the environment that is None is left out."""
    facts = {"device": "cuda", "gpu": "NVIDIA H100", "triton": "3.6.0", "commit": commit(night)}
    facts |= {"subject": f"Change {night}", "dirty": "no", "night": str(night)} | dict(environment)
    run = Run(
        command=command,
        target=target,
        started=datetime(2026, 1, 1, 2, tzinfo=UTC) + timedelta(days=night, minutes=minute),
        environment={name: value for name, value in facts.items() if value is not None},
        **{"counts": Counts(judged=100), "seconds": 30.0} | fields,
    )
    place = Path(folder, f"{night:03}", f"{command}-{minute}")
    save_run(run, place)
    return place


def write_nights(folder, nights, *, shapes=4, formats=35, target=TARGET, peers=("vllm", "torch")):
    """25 configs a shape, for the target and its peers. The last night has alerts of every kind."""
    random = np.random.default_rng(0)
    layers = product(
        [f"shape-{each}" for each in range(shapes)], ("bf16", "fp16", "fp8-block", "int4", "mxfp4")
    )
    configs = [CellName(*layer, tokens, "even") for layer in layers for tokens in (1, 16, 128, 1024, 8192)]
    kernels = dict.fromkeys(("route", "sort", "gate_up", "down", "combine"), 12.345678)
    options = [
        OptionResult(option=f"option_{each // 4}", value=str(each), judged=each, covered=each > 2)
        for each in range(4 * formats)
    ]
    faults = [
        FaultResult(name=f"fault-{each}", bug="a bug", planted=True, finding=finding(), cases=9)
        for each in range(60)
    ]
    lags = {target: 1} | dict(zip(peers, (1.3, 2.1, 1.05, 1.6, 4), strict=False))
    for night in range(nights):
        last = night == nights - 1

        def timings(chosen, night=night, last=last):
            for config, (name, lag) in product(chosen, lags.items()):
                floor = 20 + 9 * config.tokens**0.6
                step = (0.9 if night > nights // 2 else 1) * (1.12 if last and config in configs[1:3] else 1)
                time = floor * 1.4 * (step if lag == 1 else lag) * random.lognormal(0, 0.02)
                yield timing(time, config, name, floor=floor, kernels=kernels)

        paths = [
            path(
                random.lognormal(-2.3, 0.1) * (3 if last and each == 1 else 1) / size, f"format-{each}", dtype
            )
            for each in range(formats)
            for size, dtype in enumerate(("bf16", "fp16", "fp32"), 1)
        ]
        rounds = {"gemm1": "bf16"} | ({"product": "bf16"} if night > nights // 3 else {})
        write(
            folder,
            night,
            "hunt",
            target=target,
            paths=paths,
            options=options,
            roundings={f"path {each}": rounds for each in range(6 * formats)},
            refusals={"hidden must be a multiple of 8": 12},
            findings=[finding()]
            if last
            else [finding("F-9999", "gate and up are swapped")]
            if night == nights - 2
            else [],
        )
        for minute, chosen in enumerate(
            [configs, configs[: len(configs) // 2], configs[: len(configs) // 4], configs[:5]], 21
        ):
            write(
                folder,
                night,
                "bench",
                minute=minute,
                target=" ".join(lags),
                timings=list(timings(chosen)),
            )
        fixed = [recheck(finding("F-9999"), "passed")] if last else []
        write(folder, night, "replay", minute=20, target=target, rechecks=fixed)
        write(folder, night, "faults", minute=50, target="triton", faults=faults)


if __name__ == "__main__":
    write_nights(sys.argv[1], 365)
