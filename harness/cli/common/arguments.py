"""The arguments that several commands take."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from moehunt.cases.errors import InvalidInput
from moehunt.cases.models import find
from moehunt.harness.config.options import BACKWARD

_TARGET = "One that `moehunt targets` lists, or your own: file.py:name or package.module:name."
MODEL = "a name such as kimi-k2, a config.json, or a folder or a hub id that has one."
Target = Annotated[str, Argument(help=_TARGET)]
TargetOption = Annotated[str, Option(help=_TARGET)]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N; auto takes every GPU, if there is one.")]
Workers = Annotated[
    int | None, Option(min=1, max=256, help="Worker processes. [default: one per core, at most 16 per GPU]")
]
Python = Annotated[Path | None, Option(help="Run the target in this environment: its folder or interpreter.")]
Ray = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run one worker per GPU of a Ray cluster: HOST:PORT or auto.")
]
Shard = Annotated[str | None, Option(metavar="I/N", help="Run part I of N of this seed's work, as in 1/4.")]
Timeout = Annotated[str | None, Option(help="A longer call counts as a hang. [default: 30s; 3m on a GPU]")]
Out = Annotated[Path | None, Option(help="The run's folder. [default: a new one under .moehunt/runs]")]
Only = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Only such cases, as in dtype=bf16,fp16.")
]
Backward = Annotated[bool, Option("--backward", help="Run the backward pass too, and judge the gradients.")]
Contract = Annotated[Path | None, Option(help="The pinned contract. [default: the target's .contract.json]")]
Known = Annotated[Path | None, Option(help="The known findings. [default: the target's .known.json]")]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="The same seed draws the same cases.")]
Examples = Annotated[int | None, Option(min=1, help="Stop after judging this many cases.")]
Time = Annotated[str | None, Option(help="Stop after this long, as in 90s or 5m. [default: a minute]")]
Cases = Annotated[list[Path] | None, Option(help="Saved cases of your own, to run first.")]
Large = Annotated[bool, Option("--large", help="Instead, a few cases past 2^31 elements.")]
Model = Annotated[str | None, Option(help=f"Instead, only this model's layer: {MODEL}")]
ModelTp = Annotated[int, Option(min=1, max=64, help="With --model: judge one of so many ranks' share.")]
ModelEp = Annotated[int, Option(min=1, max=64, help="With --model: the expert-parallel size.")]
Shapes = Annotated[
    list[str] | None,
    Option(
        help="mixtral, qwen3-30b, qwen3-235b, deepseek-v3, gpt-oss, gpt-oss-20b, llama4 or "
        "llama4-maverick, each also with -tpN; EXPERTSxTOP_KxHIDDENxINTERMEDIATE; or a config.json. "
        "[default: qwen3-30b,mixtral-tp2,deepseek-v3-tp8]"
    ),
]
Tp = Annotated[int, Option(min=1, help="The tensor-parallel size. One rank is timed.")]
Formats = Annotated[
    list[str] | None,
    Option(
        help="bf16, fp16, fp8-block, fp8-channel, int4, int4-fp16, int4-zp, int4-act-order, gptq, awq "
        "or mxfp4. [default: bf16]"
    ),
]
Tokens = Annotated[list[str] | None, Option(help="Token counts. [default: 1,16,128,1024,8192]")]


def listed(given: Sequence[str] | None) -> list[str]:
    """The values of an option that may be repeated, and may have commas between its values."""
    return [value.strip() for each in given or () for value in each.split(",")]


def narrowing(only: Sequence[str] | None, backward: bool) -> list[str]:
    """The KEY=VALUE filters of --only and --backward together."""
    return [*(only or ()), *([BACKWARD] if backward else ())]


def chosen_model(model: str | None, tp: int, ep: int, *, large: bool) -> find.Model | None:
    if model is None and (tp > 1 or ep > 1):
        raise InvalidInput("--tp and --ep need --model; without it, use --only tp_size=N or ep_size=N")
    if model is not None and large:
        raise InvalidInput("--model and --large exclude each other")
    return None if model is None else find.find_model(model).on_ranks(tp, ep)


class BareBench(TyperCommand):
    """Lets --bench stand without a value, which Typer cannot express."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        following = [*args[1:], "--"]
        filled = [
            "--bench=" if word == "--bench" and after.startswith("-") else word
            for word, after in zip(args, following, strict=False)
        ]
        return super().parse_args(ctx, filled)
