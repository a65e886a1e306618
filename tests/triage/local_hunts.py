"""Layers with planted faults, and hunts that run them in this process."""

import random
from concurrent.futures import Future
from datetime import UTC, datetime
from itertools import count
from threading import Lock

import torch
from msgspec.structs import replace
from support import SMALL

from moehunt.harness.config.table import known_from
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Engine, Limits
from moehunt.harness.hunt.tasks import Task
from moehunt.harness.jobs import TargetInfo
from moehunt.harness.targets.target import make_target
from moehunt.harness.workers.pool import Result
from moehunt.reports.folder import finding_path
from moehunt.reports.records.findings import load_case
from moehunt.reports.records.run import Run

PLAIN = SMALL.replace(tokens=5, hidden=8, intermediate=8, routing="given")
ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda gate: torch.nn.functional.gelu(gate, approximate="tanh"),
}
# Each is a test of the call's facts, and changes to a case that make it true.
TRIGGERS = {
    "always": (lambda call: True, {}),
    "gelu": (lambda call: call["activation"] == "gelu", {"activation": "gelu"}),
    "tanh": (lambda call: call["activation"] == "gelu_tanh", {"activation": "gelu_tanh"}),
    "fp32": (lambda call: call["dtype"] == torch.float32, {}),
    "fp16": (lambda call: call["dtype"] == torch.float16, {"dtype": "fp16"}),
    "long": (lambda call: call["tokens"] > 32, {"tokens": 50}),
    "experts": (lambda call: call["experts"] >= 16, {"experts": 20}),
    "top-3": (lambda call: call["top_k"] >= 3, {"top_k": 3}),
    "ragged": (lambda call: call["hidden"] % 8 != 0, {"hidden": 13}),
}
MORE_TRIGGERS = {
    "empty": lambda call: call["tokens"] == 0,
    "longer": lambda call: call["tokens"] > 31,
    "slots": lambda call: call["tokens"] * call["top_k"] > 64,
    "past 32,768": lambda call: call["tokens"] > 32768,
}
DICE = random.Random()


def raises(out):
    raise RuntimeError("invalid configuration argument")


EFFECTS = {
    "5%": lambda out: out * 1.05,
    "30%": lambda out: out * 1.3,
    "zeros": lambda out: out * 0,
    "NaN": lambda out: out * torch.nan,
    "raises": raises,
    "race": lambda out: out * (DICE.random() > 0.3),
}


def layer_with(*faults):
    """A layer in which each (trigger, effect) of `faults` is planted."""
    triggers = {name: test for name, (test, _) in TRIGGERS.items()} | MORE_TRIGGERS

    def layer(hidden_states, w1, w2, topk_weights, topk_ids, activation):
        gate, up = torch.einsum("th,tkih->tki", hidden_states.double(), w1.double()[topk_ids]).chunk(2, 2)
        inner = ACTIVATIONS[activation](gate) * up * topk_weights[:, :, None]
        out = torch.einsum("tki,tkhi->th", inner, w2.double()[topk_ids])
        call = {"activation": activation, "dtype": hidden_states.dtype, "experts": len(w1)}
        call |= {"tokens": len(out), "hidden": out.shape[1], "top_k": topk_ids.shape[1]}
        for trigger, effect in faults:
            out = EFFECTS[effect](out) if triggers[trigger](call) else out
        return out.to(hidden_states.dtype)

    layer.supports = {"activation": list(ACTIVATIONS), "dtype": ["fp32", "fp16"], "contiguous": True}
    return layer


class LocalPool:
    """A pool of one worker, which is this process."""

    target, size, on_gpu, notes = "kernel.py:layer", 1, False, ()

    def __init__(self, *functions):
        targets = [make_target(each, gpu=False) for each in functions]
        self.info = TargetInfo(tuple(each.signature for each in targets), "cpu", {}, 2**34, False)
        self._runner, self._lock = CaseRunner(targets, "cpu"), Lock()

    def submit(self, job, **_):
        future = Future()
        with self._lock:
            future.set_result(Result(job, self._runner.run(job), []))
        return future


class Hunts:
    def __init__(self, folder):
        self._folders, self.known = (folder / str(number) for number in count()), ()

    def run(self, target, *cases):
        """Rechecks the known findings, then runs `cases` on each of the target's functions."""
        functions = target if isinstance(target, tuple) else (target,)
        run, self.folder = Run(command="hunt", target="layer", started=datetime.now(UTC)), next(self._folders)
        engine = Engine(LocalPool(*functions), run, self.folder, Baseline(known=self.known))
        tasks = [Task(index, case) for case in cases for index in range(len(functions))]
        engine.work([*engine.known_tasks(), *tasks], Limits())
        list(engine.finish())
        return run

    def accept(self, target, *cases, first_release=False):
        (finding,) = self.run(target, *cases).new_findings
        file = finding_path(self.folder, finding.id)
        known = known_from(load_case(file), file, "later", "layer")
        if first_release:
            failure = replace(known.failure, error_ratio=None, relative_error=None)
            known = replace(known, failure=failure, flaky=False, extent=None)
        self.known += (known,)
        return finding


def showing(*triggers, seed=0):
    """Cases that set off all the `triggers`."""
    changes = {name: value for trigger in triggers for name, value in TRIGGERS[trigger][1].items()}
    return [PLAIN.replace(**changes, seed=seed + step) for step in range(8)]


def engine_for(hunts, *functions):
    run = Run(command="hunt", target="layer", started=datetime.now(UTC))
    return Engine(LocalPool(*functions), run, hunts.folder / "next", Baseline(known=hunts.known))
