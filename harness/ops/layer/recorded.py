"""Checking the reference itself against outputs that a model's own library recorded."""

from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file

from moehunt.cases.errors import InvalidInput
from moehunt.cases.tensors.problem import Problem
from moehunt.cases.tensors.stored_layer import StoredLayer
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reference.layer import USUAL, WEIGHTS_ONLY
from moehunt.reports.records.findings import Failure

# Relative to the largest value. Libraries route in fp32 even in a float64 run, which leaves about 1e-7.
TOLERANCE = 1e-6
_RECORDS = {"output": WEIGHTS_ONLY, "output_act_quant": USUAL}


def against_record(layer: StoredLayer, file: Path) -> Iterator[tuple[str, Failure | None]]:
    """A line about each recorded output, with a failure where the reference is off."""
    try:
        tensors = load_file(file)
    except (OSError, SafetensorError) as error:
        raise InvalidInput(f"cannot read {file}: {error}") from error
    for name in ("input", "output"):
        if name not in tensors:
            raise InvalidInput(f"{file} has no tensor called {name}")
    x = tensors["input"]
    if x.ndim < 2 or x.shape[-1] != layer.spec.hidden or not x.numel():
        raise InvalidInput(f"{file}: input has shape {list(x.shape)}, not [tokens, {layer.spec.hidden}]")
    problem = Problem(layer=layer, hidden_states=x.flatten(0, -2), out_dtype="fp32")
    for name in (name for name in _RECORDS if name in tensors):
        if tensors[name].shape != x.shape:
            raise InvalidInput(f"{file}: {name} has shape {list(tensors[name].shape)}, not {list(x.shape)}")
        recorded = tensors[name].double().flatten(0, -2)
        gap = (Emulation(problem, conventions=_RECORDS[name]).run() - recorded).abs().max()
        relative = float(gap / recorded.abs().max()) if gap else 0.0
        line = f"the reference is within {relative:.1e} of the recorded {name}, relative to its largest value"
        summary = f"the reference and the recorded {name} differ"
        failure = Failure(
            check="recorded",
            kind="wrong record",
            summary=summary,
            evidence=f"by {relative:.1e}; at most {TOLERANCE:g} is allowed",
        )
        yield line, None if relative <= TOLERANCE else failure
