"""What a script runs. It is copied into the script, so it is written for the library's maintainer."""

import faulthandler
import sys
import tempfile
import traceback
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from io import BytesIO
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

Arguments = dict[str, Any]
Rank = Callable[[Arguments], Any]  # the layer's output is the sum over its ranks; most layers have one


class Defect(Exception):
    pass


@contextmanager
def under_test() -> Iterator[None]:
    """An exception in here is the library's."""
    try:
        yield
        if torch.cuda.is_initialized():
            torch.zeros(1, device="cuda").item()  # a kernel's error is reported by the next one
    except NotImplementedError:
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        raise Defect(f"it raised {type(error).__name__}") from error


def call(ranks: Sequence[Rank], arguments: Arguments) -> list[Tensor]:
    with under_test():
        outputs = [rank(arguments) for rank in ranks]
    if not all(isinstance(each, Tensor) for each in outputs):
        raise Defect(f"it returned {type(outputs[0]).__name__}, not a tensor")
    return [each.clone() for each in outputs]


def summed(outputs: Sequence[Tensor], tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Also what several ranks may add to the error, as each has rounded its own part."""
    parts, number = torch.stack(list(outputs)).cpu().double()[:, tokens], torch.finfo(outputs[0].dtype)
    return parts.sum(0), (parts.abs() + number.tiny).nan_to_num(0, 0).sum(0) * number.eps * (len(parts) > 1)


def check_values(
    outputs: Sequence[Tensor], kind: list[Any], tokens: Tensor, values: Tensor, allowed: Tensor
) -> None:
    """Token `tokens[i]` may be within `allowed[i]` of `values[i]`. Tied routings give it several rows."""
    for each in outputs:
        if (actual := [list(each.shape), each.dtype, each.device.type]) != kind:
            raise Defect(f"the output is {actual}, not {kind}")
    got, slack = summed(outputs, tokens)
    allowed = allowed + slack
    excess = torch.where(got == values, 0, (got - values).abs() / allowed).nan_to_num(torch.inf, torch.inf)
    worst, columns = excess.max(1)
    nearest = {int(tokens[row]): row for row in worst.argsort(descending=True).tolist()}
    rows = sorted(nearest.values(), key=lambda row: -float(worst[row]))
    wrong = [row for row in rows if worst[row] > 1]
    for row in wrong[:4] or rows[:1]:
        at = row, int(columns[row])
        print(
            f"output[{tokens[row]}, {at[1]}] is {got[at]:.7g}; right is {values[at]:.7g} +- {allowed[at]:.2g}"
        )
    if wrong:
        raise Defect(f"{len(wrong)} of {len(rows)} tokens are wrong")


def version(library: str) -> str:
    with suppress(metadata.PackageNotFoundError):
        return getattr(sys.modules[library], "__version__", None) or metadata.version(library)
    return "(no version)"


def run(main: Callable[[], None], *libraries: str) -> NoReturn:
    print(*(f"{name} {version(name)}" for name in libraries if name in sys.modules), sep=", ")
    try:
        with torch.no_grad():
            main()
    except Defect as defect:
        print(f"DEFECT: {defect}")
        sys.exit(1)
    print("OK: the defect does not show")
    sys.exit(0)


@contextmanager
def within(seconds: float) -> Iterator[None]:
    print(f"if it hangs, its stack is shown after {seconds:g} s and the exit code is 1", flush=True)
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def call_earlier(load: Callable[[], Sequence[Rank]], arguments: Arguments) -> None:
    """Only what it leaves behind matters."""
    with suppress(Exception):
        for rank in 2 * list(load()):
            rank(arguments)


def check_refusal(load: Callable[[], object]) -> None:
    try:
        load()
    except Exception as error:  # noqa: BLE001 (any refusal will do)
        print(f"it raised {error!r}")
    else:
        raise Defect("it loads the damaged checkpoint")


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
    return torch.nn.functional.pad(rows, (0, padding), value=torch.nan)[:, :-padding]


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
    folder = Path(tempfile.mkdtemp(dir=scratch().name))
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder
