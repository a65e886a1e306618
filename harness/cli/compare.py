"""`moehunt compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from moehunt.cases.benchmarks import parse_cell
from moehunt.cases.errors import InvalidInput
from moehunt.cases.files import write_atomically
from moehunt.harness.cli.common import arguments as args
from moehunt.harness.cli.common.running import exit_code, finishing, show, with_progress
from moehunt.harness.compare.session import CompareOptions, open_comparison
from moehunt.harness.config.options import choose_seed, parse_duration, parse_shard
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.hunt.session import hunt_limits
from moehunt.reports.records.findings import case_files, load_case
from moehunt.reports.render.markdown import pull_request_markdown

app = Typer(add_completion=False, rich_markup_mode=None)


def compare(options: CompareOptions) -> int:
    """Run a comparison in the terminal, and return the exit code."""
    with open_comparison(options) as session:
        engine = session.engine
        with finishing(engine):
            show(with_progress(session.events(), options.limits))
        write_atomically(file := engine.folder / "compare.md", pull_request_markdown(engine.run))
        print(f"for a pull request: {file}", flush=True)
    return exit_code(engine.run)


def _sides(targets: list[str], against: str | None) -> tuple[str | None, str]:
    """OLD, unless it is a revision, and NEW."""
    if against is None and len(targets) == 2:
        return targets[0], targets[1]
    if against is None:
        raise InvalidInput("name two targets, OLD and NEW, or one target and a git revision with --against")
    if len(targets) > 1:
        raise InvalidInput("--against takes one target, and compares it with itself at that revision")
    if not against.strip():
        raise InvalidInput("--against is empty; name a git revision, such as HEAD or origin/main")
    return None, targets[0] if targets else "triton"


@app.command("compare", cls=args.BareBench)
def command(
    targets: Annotated[
        list[str] | None,
        Argument(help="OLD and NEW; or one target, with --against. [default: triton]"),
    ] = None,
    *,
    against: Annotated[
        str | None,
        Option(metavar="REV", help="OLD is the target at this git revision, and NEW as it is now."),
    ] = None,
    setup: Annotated[
        str | None, Option(metavar="CMD", help="A shell command that builds a revision.")
    ] = None,
    bitwise: Annotated[bool, Option("--bitwise", help="Any other bit is a finding too.")] = False,
    bench: Annotated[
        list[str] | None, Option(metavar="[CONFIG]", help="Also time both, as on qwen3-30b:bf16:16:even.")
    ] = None,
    examples: args.Examples = None,
    time: args.Time = None,
    seed: args.Seed = None,
    workers: args.Workers = None,
    device: args.Device = "auto",
    only: args.Only = None,
    backward: args.Backward = False,
    cases: args.Cases = None,
    large: args.Large = False,
    model: args.Model = None,
    tp: args.ModelTp = 1,
    ep: args.ModelEp = 1,
    contract: args.Contract = None,
    known: args.Known = None,
    timeout: args.Timeout = None,
    python: args.Python = None,
    old_python: Annotated[Path | None, Option(help="OLD's environment. [default: that of --python]")] = None,
    shard: args.Shard = None,
    out: args.Out = None,
) -> int:
    """Run the same cases through an old and a new target, and say what changed.

    Exit 1: NEW has a finding or a refusal that OLD lacks, or nothing could be compared.
    """
    old, new = _sides(targets or [], against)
    if setup and against is None:
        raise InvalidInput("--setup builds the revision of --against; without one, build both targets first")
    layer, part = args.chosen_model(model, tp, ep, large=large), parse_shard(shard)
    options = CompareOptions(
        target=new, old=old, against=against, setup=setup, bitwise=bitwise,
        bench=[parse_cell(each) if each else None for each in bench or ()],
        limits=hunt_limits(Limits(examples, parse_duration("--time", time)), part, large=large),
        seed=choose_seed(seed, part), shard=part, only=args.narrowing(only, backward),
        cases={file: load_case(file) for path in cases or () for file in case_files(path)},
        large=large, model=layer, workers=workers or (layer.workers if layer else 2 if large else None),
        device=device, timeout=parse_duration("--timeout", timeout), python=python, old_python=old_python,
        contract=contract, known=known, out=out,
    )  # fmt: skip
    return compare(options)
