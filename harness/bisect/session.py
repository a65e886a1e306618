"""A whole bisection: checks the options, chooses what to follow, searches, and prints the log."""

import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from moehunt.cases.benchmarks import parse_cell
from moehunt.cases.errors import InvalidInput
from moehunt.cases.files import write_atomically
from moehunt.harness.bisect.commits import Commits, repository
from moehunt.harness.bisect.finding import FindingPredicate
from moehunt.harness.bisect.history import Checkouts, History, Mark
from moehunt.harness.bisect.regressions import RegressionHunt
from moehunt.harness.bisect.releases import Releases
from moehunt.harness.bisect.rounding import RoundingPredicate
from moehunt.harness.bisect.search import Inconclusive, Predicate, RevisionResult, Search
from moehunt.harness.bisect.speed import SpeedPredicate, Timers
from moehunt.harness.config.options import RunOptions, choose_seed
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Events, Limits
from moehunt.harness.targets.resolve import split_name
from moehunt.harness.workers.environment import find_environment
from moehunt.harness.workers.pool import Pool
from moehunt.reports.folder import finding_path
from moehunt.reports.records.findings import Source, load_case, save_finding
from moehunt.reports.render.text import counted

_EXIT_INCONCLUSIVE = 3
_LOG_FILE = "bisect.txt"
_TITLE_COLUMNS, _MAX_LISTED = 48, 12
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # as in a commit's subject


@dataclass(frozen=True, kw_only=True)
class BisectOptions(RunOptions):
    """The flags of `moehunt bisect`. Without `case`, `rounding` and `bench`, it hunts for a difference."""

    good: str = ""  # only `case` can do without
    bad: str | None = None
    repo: Path | None = None
    package: str | None = None
    setup: str | None = None
    case: Path | None = None
    rounding: bool = False
    bench: str | None = None  # "" is the device's default benchmark config
    only: Sequence[str] = ()
    examples: int | None = None
    seconds: float | None = None
    seed: int | None = None
    progress: Callable[[Events, Limits], Events] = lambda events, limits: events  # draws the hunt's progress


def bisect(options: BisectOptions, pools: Sequence[Pool] = ()) -> int:
    """Run a bisection and return its exit code. `pools` may give running ones, the second for --good."""
    _validate(options)
    target, good, bad = options.target, options.good, options.bad
    environment = find_environment(options.python) if options.python else None
    with ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix="moehunt-bisect-", ignore_cleanup_errors=True)
        scratch = Path(stack.enter_context(folder)).resolve()
        if options.package is None:
            repo = repository(target, options.repo, environment)
            history: History = Commits(target, repo, good, bad or "HEAD", scratch)
        else:
            history = Releases(target, options.package, good, bad, scratch, environment)
        sizes = [1 if options.case or options.bench is not None else options.workers]
        if not (options.case or options.rounding):
            sizes.append(1)  # --good stays loaded
        pools = pools or [
            stack.enter_context(
                Pool(
                    None, device=options.device, workers=size, timeout=options.timeout, python=options.python
                )
            )
            for size in sizes
        ]
        log = _Log(history)
        try:
            return _search(options, Checkouts(history, scratch, options.setup, environment), pools, log)
        finally:
            if options.out and log.lines:
                write_atomically(options.out / _LOG_FILE, "\n".join(log.lines) + "\n")


def _validate(options: BisectOptions) -> None:
    split_name(options.target, must_exist=False)
    modes = {"--case": options.case, "--rounding": options.rounding, "--bench": options.bench is not None}
    if len(chosen := [flag for flag, is_given in modes.items() if is_given]) > 1:
        raise InvalidInput(f"a bisection follows one thing: choose among {' and '.join(chosen)}")
    if not (options.good or options.case):
        raise InvalidInput("name a revision from before the change with --good, or a finding with --case")
    if options.only and (options.case or options.bench is not None):
        raise InvalidInput(f"--only has nothing to narrow with {chosen[0]}")
    if options.repo and options.package is not None:
        raise InvalidInput("--repo searches commits and --package releases: choose one")
    if options.case and not options.case.is_file():
        raise InvalidInput(f"--case {options.case}: no such file; name one of a run's findings/*.json")
    if (out := options.out) and (out.is_file() or (out / _LOG_FILE).exists()):
        raise InvalidInput(f"{out} is a file or already holds a bisection; name another folder with --out")


def _search(options: BisectOptions, checkouts: Checkouts, pools: Sequence[Pool], log: "_Log") -> int:
    history, search = checkouts.history, None
    try:
        predicate = _predicate(options, checkouts, pools, log)
        log.row("following", predicate.subject)
        search = Search(checkouts, predicate, log.step)
        log.culprit(*search.run())
    except Inconclusive as reason:
        ends: dict[str, Mark] = {history.good: "good", history.bad: "bad"}
        suspects = search.suspects if search else history.suspects(ends) if history.good else []
        log.unfinished(f"inconclusive: {reason}", suspects)
        return _EXIT_INCONCLUSIVE
    except KeyboardInterrupt:
        if search:
            log.unfinished("interrupted", search.suspects)
        raise
    return 0


def _predicate(options: BisectOptions, checkouts: Checkouts, pools: Sequence[Pool], log: "_Log") -> Predicate:
    if options.bench is not None:
        config = parse_cell(options.bench) if options.bench else None
        return SpeedPredicate(checkouts, Timers(checkouts, pools[0], pools[1], config))
    if options.rounding:
        return RoundingPredicate(checkouts, pools[0], options.only, None)
    if options.case:
        saved = load_case(options.case)
        if saved.source and (folder := Path(saved.source.checkpoint)).exists():  # workers run elsewhere
            saved = replace(saved, source=Source(str(folder.resolve()), saved.source.layer))
        return FindingPredicate(checkouts, saved, _baseline(options, checkouts), pools[0], show=log.step)
    seed = choose_seed(options.seed, None)
    log.row("hunting", f"for a case that passes at --good and fails at --bad, with seed {seed}")
    hunt = RegressionHunt(checkouts, pools[0], pools[1], _baseline(options, checkouts))
    limits = Limits(options.examples, options.seconds or (None if options.examples else 60))
    if found := hunt.run(options.only, limits, seed, options.progress):
        finding, predicate = found
        if options.out:
            save_finding(finding, finding_path(options.out, finding.id))
        return predicate
    log.row("", f"none in {counted(hunt.record.counts.judged, 'case')}; comparing where the ends round")
    return RoundingPredicate(checkouts, pools[0], options.only, pools[1])


def _baseline(options: BisectOptions, checkouts: Checkouts) -> Baseline:
    """The working tree's contract and known findings, or those of --bad if only it has the target."""
    target, (place, _) = options.target, split_name(options.target, must_exist=False)
    if place.endswith(".py") and not Path(place).is_file():
        with checkouts.at_end("bad") as revision:
            target, _origin = checkouts.build(revision)
    return Baseline.of(target, options.contract, options.known)


class _Log:
    """Prints the search and keeps its lines. Scripts read the last line, which is the answer."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._columns = _TITLE_COLUMNS if history.noun == "commit" else len(history.title(history.bad))
        self.lines: list[str] = []

    def _print(self, text: str) -> None:
        self.lines.append(_CONTROL_CHARACTERS.sub("?", text))
        print(self.lines[-1], flush=True)

    def row(self, label: str, text: str) -> None:
        self._print(f"{label:<11}" + text.strip("\n").replace("\n", "\n" + " " * 11))

    def step(self, revision: str, result: RevisionResult) -> None:
        title = self._history.title(revision)[:_TITLE_COLUMNS]
        self.row(result.mark, f"{title:<{self._columns}}  {result.summary}")

    def culprit(self, revision: str, before: RevisionResult, after: RevisionResult) -> None:
        self._print(f"\nfirst bad {self._history.noun}: {self._history.title(revision)}")
        self.row("", self._history.details(revision))
        self.row("before", f"{before.summary}\n{before.evidence}")
        self.row("after", f"{after.summary}\n{after.evidence}")
        self._print(revision)

    def unfinished(self, reason: str, suspects: Sequence[str]) -> None:
        if suspects:
            self._print(
                f"\n{counted(len(suspects), self._history.noun)} in the remaining range, newest first:"
            )
        shown = (
            suspects if len(suspects) <= _MAX_LISTED else [*suspects[: _MAX_LISTED - 1], None, suspects[-1]]
        )
        for revision in shown:
            self.row("", self._history.title(revision) if revision else "...")
        self._print(reason)
