"""`moehunt bisect`."""

import secrets
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from hypothesis.configuration import set_hypothesis_home_dir
from msgspec.structs import replace
from typer import Option, Typer
from typer.core import TyperCommand

from moehunt.cases.errors import InvalidInput
from moehunt.cases.files import write_atomically
from moehunt.harness.bench.cells import parse_cell
from moehunt.harness.bisect.commits import Commits
from moehunt.harness.bisect.finding import FindingQuestion
from moehunt.harness.bisect.history import History
from moehunt.harness.bisect.layout import repository
from moehunt.harness.bisect.regressions import RegressionHunt
from moehunt.harness.bisect.releases import Releases
from moehunt.harness.bisect.rig import Rig
from moehunt.harness.bisect.rounding import RoundingChange
from moehunt.harness.bisect.search import Inconclusive, Question, Search, at_end
from moehunt.harness.bisect.speed import SpeedQuestion, WorkerClocks
from moehunt.harness.bisect.transcript import Transcript
from moehunt.harness.cli.arguments import Contract, Device, Known, Only, Seed, Target, Timeout, Workers
from moehunt.harness.config.options import RunOptions, parse_duration
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Limits
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.workers.pool import Pool
from moehunt.reports.folder import finding_path
from moehunt.reports.records.findings import CaseFile, Source, load_case, save_finding
from moehunt.reports.render.text import counted

app = Typer(add_completion=False, rich_markup_mode=None)

INCONCLUSIVE = 3
_LOG = "bisect.txt"


@dataclass(frozen=True, kw_only=True)
class Span:
    """Which revisions, and how each is built."""

    good: str
    bad: str | None = None
    repo: Path | None = None
    package: str | None = None
    setup: str | None = None


@dataclass(frozen=True, kw_only=True)
class Trail:
    """What to follow. With none of the first three, whatever differs between the ends."""

    case: Path | None = None
    rounding: bool = False
    bench: str | None = None  # "": the device's default cell
    only: Sequence[str] = ()
    limits: Limits = field(default_factory=lambda: Limits(seconds=60))
    seed: int | None = None

    @property
    def hunts(self) -> bool:
        return self.case is None and self.bench is None and not self.rounding


def bisect(setup: RunOptions, span: Span, trail: Trail, pools: Sequence[Pool] = ()) -> int:
    """`pools`: the candidate's and the baseline's, for a caller that has them running already."""
    _check(setup, span, trail)
    with ExitStack() as stack:
        made = tempfile.TemporaryDirectory(prefix="moehunt-bisect-", ignore_cleanup_errors=True)
        scratch = Path(stack.enter_context(made)).resolve()
        set_hypothesis_home_dir(scratch / "hypothesis")  # it would keep a cache in the user's checkout
        stack.callback(set_hypothesis_home_dir, None)
        history = _history(setup.target, span, scratch)
        pools = pools or [
            stack.enter_context(Pool(None, device=setup.device, workers=size, timeout=setup.timeout))
            for size in _pool_sizes(setup, trail)
        ]
        rig, transcript = Rig(history, scratch, span.setup), Transcript(history)
        try:
            return _search(setup, trail, rig, pools, transcript)
        finally:
            if setup.out and transcript.lines:
                write_atomically(setup.out / _LOG, "\n".join(transcript.lines) + "\n")


def _check(setup: RunOptions, span: Span, trail: Trail) -> None:
    split_name(setup.target, must_exist=False)
    named = {
        "--case": trail.case is not None,
        "--rounding": trail.rounding,
        "--bench": trail.bench is not None,
    }
    if len(chosen := [name for name, is_given in named.items() if is_given]) > 1:
        raise InvalidInput(f"a bisection follows one thing: choose among {' and '.join(chosen)}")
    if trail.only and (trail.case or trail.bench is not None):
        raise InvalidInput(f"--only has nothing to narrow with {chosen[0]}")
    if span.repo and span.package is not None:
        raise InvalidInput("--repo searches commits and --package releases: choose one")
    if trail.case and not trail.case.is_file():
        raise InvalidInput(f"--case {trail.case}: no such file; name one of a run's findings/*.json")
    if setup.out and (setup.out.is_file() or (setup.out / _LOG).exists()):
        raise InvalidInput(
            f"{setup.out} is a file or already holds a bisection; name another folder with --out"
        )


def _history(target: str, span: Span, scratch: Path) -> History:
    if span.package is not None:
        return Releases(target, span.package, span.good, span.bad, scratch)
    return Commits(target, repository(target, span.repo), span.good, span.bad or "HEAD", scratch)


def _pool_sizes(setup: RunOptions, trail: Trail) -> list[int | None]:
    if trail.bench is not None:
        return [1, 1]
    return [1] if trail.case else [setup.workers, 1] if trail.hunts else [setup.workers]


def _search(setup: RunOptions, trail: Trail, rig: Rig, pools: Sequence[Pool], transcript: Transcript) -> int:
    history, search = rig.history, None
    try:
        question = _question(setup, trail, rig, pools, transcript)
        transcript.row("following", question.subject)
        search = Search(rig, question, transcript.step)
        transcript.culprit(*search.run())
    except Inconclusive as why:
        suspects = search.suspects if search else history.suspects({history.good: "good", history.bad: "bad"})
        transcript.unfinished(f"inconclusive: {why}", suspects)
        return INCONCLUSIVE
    except KeyboardInterrupt:
        if search:
            transcript.unfinished("interrupted", search.suspects)
        raise
    return 0


def _question(
    setup: RunOptions, trail: Trail, rig: Rig, pools: Sequence[Pool], transcript: Transcript
) -> Question:
    if trail.bench is not None:
        cell = parse_cell(trail.bench) if trail.bench else None
        return SpeedQuestion(rig, WorkerClocks(rig, pools[0], pools[1], cell))
    if trail.rounding:
        return RoundingChange(rig, pools[0], trail.only)
    if trail.case:
        return FindingQuestion(rig, _saved_case(trail.case), _terms(setup, rig), pools[0])
    seed = secrets.randbelow(2**31) if trail.seed is None else trail.seed
    transcript.row("hunting", f"for a case that passes at --good and fails at --bad, with seed {seed}")
    hunt = RegressionHunt(rig, pools[0], pools[1], _terms(setup, rig))
    if found := hunt.run(trail.only, trail.limits, seed):
        finding, question = found
        if setup.out:
            save_finding(finding, finding_path(setup.out, finding.id))
        return question
    transcript.row(
        "", f"none in {counted(hunt.record.counts.judged, 'case')}; comparing where the ends round"
    )
    return RoundingChange(rig, pools[0], trail.only, pools[1])


def _saved_case(file: Path) -> CaseFile:
    """Its checkpoint is named from here, and a revision runs in a folder of its own."""
    saved = load_case(file)
    if saved.source and (folder := Path(saved.source.checkpoint)).exists():
        return replace(saved, source=Source(str(folder.resolve()), saved.source.layer))
    return saved


def _terms(setup: RunOptions, rig: Rig) -> Baseline:
    """As a hunt finds them here and now; for a file that is only in the history, as the bad end has them."""
    place, _ = split_name(setup.target, must_exist=False)
    if not place.endswith(".py") or Path(place).is_file():
        return Baseline.of(setup.target, setup.contract, setup.known)
    with at_end(rig, rig.history.bad):
        target, _ = rig.build(rig.history.bad)
    return Baseline.of(target, setup.contract, setup.known)


class _BareBench(TyperCommand):
    """Typer has no option whose value may be left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        following = [*args[1:], "--"]
        filled = [
            "--bench=" if word == "--bench" and after.startswith("-") else word
            for word, after in zip(args, following, strict=False)
        ]
        return super().parse_args(ctx, filled)


@app.command("bisect", cls=_BareBench)
def command(
    target: Target = "triton",
    *,
    good: Annotated[str, Option(metavar="REV", help="A commit or a release from before the change.")],
    bad: Annotated[
        str | None, Option(metavar="REV", help="One from after it. [default: HEAD, or the installed release]")
    ] = None,
    case: Annotated[Path | None, Option(help="Follow this saved finding.")] = None,
    rounding: Annotated[bool, Option("--rounding", help="Follow a change of rounding contract.")] = False,
    bench: Annotated[
        str | None, Option(metavar="[CELL]", help="Follow a slowdown, as on qwen3-30b:bf16:16:even.")
    ] = None,
    repo: Annotated[Path | None, Option(help="[default: the repository that holds the target]")] = None,
    package: Annotated[str | None, Option(metavar="NAME", help="Search this package's releases.")] = None,
    setup: Annotated[str | None, Option(metavar="CMD", help="A shell command that builds each one.")] = None,
    only: Only = None,
    examples: Annotated[int | None, Option(min=1, help="Hunt for this many cases at most.")] = None,
    time: Annotated[str | None, Option(help="Hunt for this long at most. [default: a minute]")] = None,
    seed: Seed = None,
    workers: Workers = None,
    device: Device = "auto",
    contract: Contract = None,
    known: Known = None,
    timeout: Timeout = None,
    out: Annotated[Path | None, Option(help="Keep the log and a hunted case in this folder.")] = None,
) -> int:
    """Find the commit or release that brought a finding, a changed rounding or a slowdown.

    With none of --case, --rounding and --bench, it hunts for a case that passes at --good and fails at --bad,
    and then for a changed rounding. Exit 0: the culprit is on the last line. 3: inconclusive.
    """

    limits = Limits(examples, parse_duration("--time", time) or (None if examples else 60))
    return bisect(
        RunOptions(
            target=target,
            device=device,
            workers=workers,
            timeout=parse_duration("--timeout", timeout),
            out=out,
            contract=contract,
            known=known,
        ),
        Span(good=good, bad=bad, repo=repo, package=package, setup=setup),
        Trail(case=case, rounding=rounding, bench=bench, only=only or (), limits=limits, seed=seed),
    )
