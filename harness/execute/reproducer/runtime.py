"""What every script runs. Scripts embed this file, so it is written for the maintainer who gets one."""

import faulthandler
import re
import signal
import subprocess
import sys
import tempfile
import traceback
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from io import BytesIO
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from moehunt.harness.judge.claims import ClaimTest, broken_claim
from moehunt.harness.judge.outputs import (
    Outputs,
    OutputSpec,
    WrongOutput,
    by_name,
    checked_outputs,
    first_difference,
    same_bits,
)
from moehunt.harness.judge.poison import LARGE, NAN, Guarded, poisoned_allocations

Arguments = dict[str, Any]
Rank = Callable[[Arguments], Any]  # the result is the sum over the ranks; most targets have one


class Defect(Exception):
    pass


@contextmanager
def under_test(stage: str = "") -> Iterator[None]:
    """An exception in here is the library's."""
    try:
        yield
        if torch.cuda.is_initialized():
            torch.zeros(1, device="cuda").item()  # a kernel's error is reported by the next one
    except (NotImplementedError, Defect):  # the second is from an inner block
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        raise Defect(f"it raised {type(error).__name__}") from error


@dataclass
class Test:
    """Row `rows[i]` of each output may be within `allowed[i]` of `values[i]`. Ties repeat a row."""

    load: Callable[[], Sequence[Rank]]
    inputs: Callable[[], Arguments]
    canonical: Callable[[Outputs], Outputs]
    specs: dict[str, OutputSpec]
    rows: Tensor
    values: Outputs
    allowed: Outputs
    validity: Callable[[Outputs], tuple[str, str] | None] | None = None  # says what is wrong, and where
    gradients: Outputs | None = None  # each right gradient, stacked on what is allowed

    @cached_property
    def ranks(self) -> Sequence[Rank]:
        with under_test():
            return self.load()

    def call(self, arguments: Arguments) -> list[Outputs]:
        with under_test():
            results = [rank(arguments) for rank in self.ranks]
        return [self.canonical(checked_outputs(each, self.specs)) for each in results]

    def errors(self, outputs: Sequence[Outputs]) -> list[tuple[float, str]]:
        """For each row, the worst first: its error over what is allowed, and its worst element in words."""
        worst = [(0.0, "")] * len(self.rows)
        for name, values in self.values.items():
            got, slack = summed([self.canonical(each)[name] for each in outputs], self.rows)
            allowed = self.allowed[name] + slack
            excess = torch.where(got == values, 0, (got - values).abs() / allowed).nan_to_num(
                torch.inf, torch.inf
            )
            for i, column in enumerate(excess.argmax(1).tolist()):
                at = i, column
                right = f"{values[at]:.7g} +- {allowed[at]:.2g}"
                text = f"{name}[{self.rows[i]}, {column}] is {got[at]:.7g}; right is {right}"
                worst[i] = max(worst[i], (float(excess[at]), text))
        nearest = {
            row: error for error, row in sorted(zip(worst, self.rows.tolist(), strict=True), reverse=True)
        }
        return sorted(nearest.values(), reverse=True)

    def gradient_errors(self, outputs: Sequence[Outputs]) -> dict[str, tuple[float, str]]:
        """As `errors`, for each gradient. Where no finite error is allowed, a correct kernel may overflow."""
        worst = {}
        for name, (values, allowed) in (self.gradients or {}).items():
            got = outputs[0][name].cpu().double()
            excess = torch.where((got == values) | ~allowed.isfinite(), 0, (got - values).abs() / allowed)
            if (excess := excess.nan_to_num(torch.inf, torch.inf)).numel():
                at = tuple(int(each) for each in torch.unravel_index(excess.argmax(), excess.shape))
                text = f"{name}{list(at)} is {got[at]:.7g}; right is {values[at]:.7g} +- {allowed[at]:.2g}"
                worst[name] = float(excess[at]), text
        return worst

    def why_invalid(self, outputs: Sequence[Outputs]) -> tuple[str, str] | None:
        return (
            self.validity({name: each.cpu() for name, each in outputs[0].items()}) if self.validity else None
        )

    def is_right(self, outputs: Sequence[Outputs]) -> bool:
        errors = (*self.errors(outputs), *self.gradient_errors(outputs).values())
        return not self.why_invalid(outputs) and all(excess <= 1 for excess, _ in errors)

    def checked(self, outputs: list[Outputs]) -> list[Outputs]:
        if invalid := self.why_invalid(outputs):
            print(invalid[1])
            raise Defect(invalid[0])
        errors = self.errors(outputs)
        wrong = [each for each in errors if each[0] > 1]
        for _, text in wrong[:4] or errors[:1]:
            print(text)
        if wrong:
            raise Defect(f"{len(wrong)} of {len(errors)} rows are wrong")
        gradients = self.gradient_errors(outputs)
        for _, text in gradients.values():
            print(text)
        if names := [name for name, (excess, _) in gradients.items() if excess > 1]:
            raise Defect(f"wrong: {', '.join(names)}")
        return outputs

    def check_values(self) -> None:
        for _ in range(2):  # the second call may meet what the first one kept
            self.checked(self.call(self.inputs()))

    def check_after_update(self, arguments: Arguments, silently: bool) -> None:
        """A call, then one on the same tensors with new values. `silently`: as `param.data.copy_` does."""
        self.call(arguments)
        for name, value in self.inputs().items():
            if isinstance(value, Tensor):
                (arguments[name].data if silently else arguments[name]).copy_(value)
        self.checked(self.call(arguments))

    def check_inputs_unchanged(self) -> None:
        outputs = self.call(after := self.inputs())
        for name, old in self.inputs().items():
            if isinstance(old, Tensor) and not same_bits(new := after[name], old):
                at = tuple((new.double() != old.double()).nonzero()[:1].flatten().tolist())
                raise Defect(
                    f"the call changed {name}: at {list(at)} it is {new[at].tolist()}, not {old[at].tolist()}"
                )
        self.checked(outputs)

    def check_repeats(self, calls: int) -> None:
        first = self.call(self.inputs())
        for _ in range(calls - 1):
            if difference := first_difference(first, self.call(self.inputs())):
                raise Defect(difference)
        print(f"{calls} calls gave the same bits")
        self.checked(first)

    def check_memory(self, atomics: bool) -> None:
        """Uninitialized memory, and the bytes around each tensor, hold NaN and then large numbers."""
        first, second = (self.checked(self.poisoned_call(byte)) for byte in (NAN, LARGE))
        if not atomics and (difference := first_difference(first, second)):
            raise Defect(difference)

    def poisoned_call(self, byte: int) -> list[Outputs]:
        print(f"with every byte that it must not read set to {byte:#x}:")
        arguments, _ = self.inputs(), self.ranks
        guarded = {
            name: Guarded(value, byte, 0 if value.is_contiguous() else value.stride(0) - value.shape[1])
            for name, value in arguments.items()
            if isinstance(value, Tensor)
        }
        placed = {name: each.tensor.copy_(arguments[name]) for name, each in guarded.items()}
        if torch.cuda.is_initialized():  # compiled code gets the allocator's free blocks
            torch.cuda.empty_cache()
            blocks = [
                torch.full((size,), byte, dtype=torch.uint8, device="cuda") for size in [2**20] * 8 + [2**26]
            ]
            del blocks
        with poisoned_allocations(byte) as allocated:
            outputs = self.call(arguments | placed)
        for name, each in [*guarded.items(), *(("a tensor that it allocated", each) for each in allocated)]:
            if not each.intact:
                raise Defect(
                    f"it wrote outside {name}, which is {each.tensor.dtype} {list(each.tensor.shape)}"
                )
        return outputs

    def check_noise(
        self, rows: Tensor, values: Tensor, deviation: Tensor, bound: Tensor, sigmas: int
    ) -> None:
        """Correct roundings add noise of this `deviation`, and at most `bound` that is not noise."""
        got, slack = summed([each["output"] for each in self.checked(self.call(self.inputs()))], rows)
        unit = torch.where(deviation > 0, 1 / deviation, 0)
        error, bound, count = (got - values) * unit, (bound + slack) * unit, len(rows)
        # A row's errors may all be correlated, so each row counts as one sample.
        rms, tail = (error.abs() - bound).clamp(min=0).square().mean().sqrt(), sigmas**2 / 2 / count
        rms_limit = (1 + 2 * tail**0.5 + 2 * tail) ** 0.5
        drift = (error * values.sign()).mean(1)
        drift_limit = bound.mean() + sigmas * max(float(drift.std()), values.shape[1] ** -0.5) / count**0.5
        print(f"in standard deviations, the RMS error is {rms:.3g}; right is at most {rms_limit:.3g}")
        print(f"the mean error, away from zero, is {drift.mean():.3g}; right is 0 +- {drift_limit:.3g}")
        if rms > rms_limit or drift.mean().abs() > drift_limit:
            raise Defect("no element is far off, but together they are further than roundings explain")

    def check_rounding(
        self,
        rows: Tensor,
        steps: dict[str, str],
        bits: Outputs,
        pinned: bool,
        limits: dict[str, float],
        output: str = "output",
    ) -> None:
        """`bits` is the float64 result, rounded only at the `steps`. The target's own steps give its bits."""
        got, match = self.checked(self.call(self.inputs()))[0][output].cpu()[rows], {}
        for name in ("faulty", "right"):
            same = torch.isclose(got, bits[name], rtol=limits.get("tolerance", 0), atol=0)
            match[name] = 1 - int((~same).sum()) / max(1, int(got.count_nonzero()))
            print(f"{match[name]:.1%} of the outputs have the bits that come from rounding {steps[name]}")
        clearly = 1 - match["right"] >= limits["clear_ratio"] * (1 - match["faulty"]) + limits["clear_gap"]
        if (match["faulty"] >= limits["fits"] and clearly) or (pinned and match["right"] < limits["fits"]):
            raise Defect(
                "it does not round as the second list says" if pinned else "it rounds as the first list says"
            )

    def check_claim(self, claim: str, per_token: list[str], experts: int, atomics: bool) -> None:
        self.checked(self.call(self.inputs()))
        test = ClaimTest(
            ranks=self.ranks,
            arguments=self.inputs(),
            per_token=per_token,
            experts=experts,
            atomics=atomics,
            watch=under_test,
            read=lambda result: self.canonical(by_name(result, list(self.specs))),
            is_right=self.is_right,
        )
        if broken := broken_claim(claim, test):
            raise Defect(broken)


def summed(parts: Sequence[Tensor], rows: Tensor) -> tuple[Tensor, Tensor | float]:
    """The ranks' sum, and what their own last roundings may add to its error."""
    stacked = torch.stack(list(parts)).cpu().double()[:, rows]
    if len(parts) == 1:
        return stacked[0], 0.0
    number = torch.finfo(parts[0].dtype)
    return stacked.sum(0), (stacked.abs() + number.tiny).nan_to_num(0, 0).sum(0) * number.eps


def check_refusal(load: Callable[[], object]) -> None:
    try:
        load()
    except Exception as error:  # noqa: BLE001 (any refusal will do)
        print(f"it raised {error!r}")
    else:
        raise Defect("it loads the damaged checkpoint")


def call_earlier(load: Callable[[], Sequence[Rank]], arguments: Arguments) -> None:
    """Only the state that it leaves behind matters."""
    with suppress(Exception):
        for rank in 2 * list(load()):
            rank(arguments)


@contextmanager
def within(seconds: float) -> Iterator[None]:
    print(f"if it hangs, its stack is shown after {seconds:g} s and the exit code is 1", flush=True)
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def continue_in_child() -> None:
    """Only the child returns. The parent waits, so that it can report a crash."""
    if sys.argv[1:] == ["--child"]:
        faulthandler.enable()
        return
    with tempfile.TemporaryFile(
        "w+", errors="replace"
    ) as output:  # a pipe would wait for the child's children
        code = subprocess.run([sys.executable, "-u", sys.argv[0], "--child"], stdout=output).returncode
        output.seek(0)
        print(printed := output.read(), end="")
    if code in (0, 1, 2) and re.search("^(OK|DEFECT|UNABLE): ", printed, re.MULTILINE):
        sys.exit(code)
    print(f"DEFECT: the process ended with {signal.Signals(-code).name if code < 0 else f'exit code {code}'}")
    sys.exit(1)


def version(library: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return getattr(sys.modules[library], "__version__", None) or metadata.version(library)
    return "(no version)"


def run(main: Callable[[], None], *libraries: str) -> NoReturn:
    print(*(f"{name} {version(name)}" for name in libraries if name in sys.modules), sep=", ")
    try:
        with torch.no_grad():
            main()
    except (Defect, WrongOutput) as defect:
        print(f"DEFECT: {defect}")
        sys.exit(1)
    print("OK: the defect does not show")
    sys.exit(0)


def with_routing_function(arguments: Arguments) -> Arguments:
    rest = dict(arguments)
    chosen = rest.pop("topk_weights"), rest.pop("topk_ids")
    return rest | {"routing_function": lambda router_logits, top_k: chosen}


def of_layer(layer: Callable[..., Tensor], adapt: Callable[[Arguments], Arguments] = dict) -> Rank:
    def rank(arguments: Arguments) -> Tensor:
        rest = adapt(arguments)
        return layer(rest.pop("hidden_states"), **rest)

    return rank


def padded(rows: Tensor, padding: int) -> Tensor:
    """The same rows, further apart in memory."""
    return Guarded(rows, NAN, padding).tensor.copy_(rows)


def packed_file(archive: Path | BytesIO, name: str) -> bytes:
    return zipfile.ZipFile(archive).read(name)


def unpacked(archive: Path | BytesIO, name: str, dtype: torch.dtype, shape: list[int], device: str) -> Tensor:
    return (
        torch.frombuffer(bytearray(packed_file(archive, name)), dtype=dtype).view(shape).to(device, copy=True)
    )


@cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def written(files: dict[str, bytes]) -> Path:
    """A temporary folder with these files."""
    folder = Path(tempfile.mkdtemp(dir=scratch().name))
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
