"""A whole comparison: start both targets, hunt the pair, and time it."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from math import inf
from pathlib import Path
from time import monotonic

from moehunt.cases.benchmarks import BenchConfig
from moehunt.cases.errors import InvalidInput
from moehunt.cases.models.find import Model
from moehunt.cases.ops import OPS
from moehunt.cases.search.production import is_affordable
from moehunt.harness.bisect.speed import default_configs
from moehunt.harness.compare.engine import ComparingEngine
from moehunt.harness.compare.narrowing import dropped_cases
from moehunt.harness.compare.pairs import PairedPool, refusal
from moehunt.harness.compare.sides import Side, named_side, revision_sides
from moehunt.harness.compare.timing import NotTimed, time_change
from moehunt.harness.config.options import RunOptions, parse_only
from moehunt.harness.hunt import session
from moehunt.harness.hunt.baseline import Baseline
from moehunt.harness.hunt.engine import Events, Limits
from moehunt.harness.hunt.tasks import Task, supporting_functions
from moehunt.harness.jobs import Refusal
from moehunt.harness.provenance import machine, provenance
from moehunt.harness.targets.signature import CONVENTIONS, Signature
from moehunt.harness.workers.pool import Pool
from moehunt.reports.folder import claim_folder, write_unfinished
from moehunt.reports.records.comparison import Comparison, TimeChange
from moehunt.reports.records.findings import CaseFile

_BENCH_SHARE = 0.5  # of --time


@dataclass(frozen=True, kw_only=True)
class CompareOptions(RunOptions):
    """The flags of `moehunt compare`. `target` is NEW, and either `old` or `against` is set."""

    old: str | None = None
    against: str | None = None
    setup: str | None = None
    old_python: Path | None = None
    bitwise: bool = False
    bench: Sequence[BenchConfig | None] = ()  # None stands for the default configs
    limits: Limits = session.DEFAULT_LIMITS
    seed: int = 0
    cases: dict[Path, CaseFile] = field(default_factory=dict)
    large: bool = False
    model: Model | None = None

    @property
    def command(self) -> list[str]:
        """The words that compare the same two targets again, with the flags that a verdict depends on."""
        sides = [self.old, self.target] if self.old else [self.target, f"--against={self.against}"]
        named = {"--setup": self.setup, "--old-python": self.old_python}
        flags = [str(word) for flag, value in named.items() if value for word in (flag, value)]
        only = [word for each in self.only for word in ("--only", each)]
        return [
            "moehunt",
            "compare",
            *sides,
            *flags,
            *["--bitwise"] * self.bitwise,
            *only,
            *self.replay_options,
        ]


@dataclass(frozen=True)
class Session:
    options: CompareOptions
    engine: ComparingEngine
    old: Side
    new: Side
    pools: ExitStack  # the hunt's
    deadline: float  # of the whole comparison

    def events(self) -> Events:
        """The hunt of the pair, and then its timing."""
        yield from self._hunt()
        if self.options.bench:
            self.pools.close()  # a call that the time limit cut off would disturb the timing
            self._bench()
            yield from self.engine.events()

    def _hunt(self) -> Events:
        options, engine, started = self.options, self.engine, monotonic()
        limits = options.limits
        if limits.seconds and options.bench and not limits.quick:
            limits = replace(limits, seconds=limits.seconds * (1 - _BENCH_SHARE))
        yield from engine.execute(self._dropped(), replace(limits, examples=None))
        if limits.seconds:
            limits = replace(limits, seconds=max(limits.seconds - (monotonic() - started), 1e-3))
        if options.model:
            if options.cases:
                engine.note(f"{len(options.cases)} of --cases not run: --model runs only the model's layer")
            yield from session.hunt_model(engine, limits, options.seed, options.only, options.model)
        else:
            taken = {path: each for path, each in options.cases.items() if not self._is_dropped(each)}
            yield from session.hunt(engine, limits, options.seed, options.only, taken, options.large)

    def _is_dropped(self, saved: CaseFile) -> bool:
        pair = self.engine.pair
        is_old = not saved.source and supporting_functions(pair.old_spaces, saved.case)
        return bool(is_old) and not supporting_functions(pair.spaces, saved.case)

    def _dropped(self) -> Iterator[Task]:
        """Cases that NEW no longer declares. One that is too slow to try on OLD is a finding as it is."""
        engine, options = self.engine, self.options
        only = parse_only(options.only, [*engine.pair.old_spaces, *engine.spaces])
        yield from (
            Task(0, each.case, counted=False) for each in options.cases.values() if self._is_dropped(each)
        )
        for task in dropped_cases(engine.pair, only, options.seed):
            if is_affordable(task.case, session.device_of(engine)):
                yield task
            else:
                reason = engine.pair.why_dropped(task.function_index, task.case)
                engine.add_broken_contract(refusal(reason), task.case)
                engine.tally(engine.case_name(task.case), "newly_refused", reason)

    def _bench(self) -> None:
        """In workers of their own, one for each target and both on the first GPU."""
        engine, options = self.engine, self.options
        ops = {each.op for each in engine.pair.old_spaces} & {each.op for each in engine.pair.spaces}
        defaults, times = default_configs(ops, on_gpu=engine.pool.on_gpu), engine.comparison.times
        configs = list(
            dict.fromkeys(each for named in options.bench for each in ([named] if named else defaults))
        )
        times += [TimeChange(config=str(each.name), reason="the run ended first") for each in configs]
        with ExitStack() as stack:
            pools: list[Pool] = []
            for at, config in enumerate(configs):
                try:
                    for side in (self.old, self.new)[len(pools) :]:
                        pools.append(stack.enter_context(self._timer(side)))
                    share = (self.deadline - monotonic()) / (len(configs) - at)
                    times[at] = time_change(pools[0], pools[1], config, monotonic() + share)
                except TimeoutError:
                    times[at].reason = "the time ran out; raise --time"
                    stack.close()  # its call is still running
                    pools.clear()
                except NotTimed as error:
                    times[at].reason = self.old.without_scratch(str(error))
                    if error.is_regression:
                        answer = error.answer
                        failure = (
                            refusal(answer.reason, was_run=True) if isinstance(answer, Refusal) else answer
                        )
                        engine.add_timing_failure(failure, config)

    def _timer(self, side: Side) -> Pool:
        left = self.deadline - monotonic()
        try:
            if left > 0:
                return side.start(Pool, self.options, 1, None if left == inf else left)
        except InvalidInput:
            if monotonic() < self.deadline:
                raise
        raise TimeoutError


@contextmanager
def open_comparison(options: CompareOptions) -> Iterator[Session]:
    """Starts workers for both targets, and stops them on exit. A build with --setup is not on the clock."""
    baseline = Baseline.of(options.target, options.contract, options.known)
    with ExitStack() as stack:
        old_python = options.old_python or options.python
        if options.against is None:
            old = named_side("OLD", str(options.old), old_python)
            new = named_side("NEW", options.target, options.python)
            notes = ["OLD and NEW are the same target"] * (old.title == new.title)
        else:
            folder = tempfile.TemporaryDirectory(prefix="moehunt-compare-", ignore_cleanup_errors=True)
            scratch = Path(stack.enter_context(folder)).resolve()
            old, new, notes = revision_sides(options, old_python, options.against, options.setup, scratch)
        run, limits, started = options.new_run("compare", options.seed), options.limits, monotonic()
        run.comparison = Comparison(old=old.title, new=new.title, bitwise=options.bitwise)
        run.environment, run.notes = provenance(options.target, on_gpu=False), notes
        out = stack.enter_context(claim_folder(run, options.out))
        pools, within = stack.enter_context(ExitStack()), limits.seconds_to_start
        pair = pools.enter_context(new.start(PairedPool, options, options.workers, within))
        within = within and max(within - (monotonic() - started), 1e-3)
        # It ends first, which frees the threads of NEW's pool that wait for it.
        old_pool = pools.enter_context(old.start(Pool, options, pair.size, within))
        pair.pair_with(old_pool, old, bitwise=options.bitwise)
        _check_ops(pair)
        run.environment, run.seconds = run.environment | machine(on_gpu=pair.on_gpu), monotonic() - started
        engine = ComparingEngine(pair, run, out, baseline, options.command)
        engine.on_save = partial(write_unfinished, run, out)
        session.note_unchecked_code(engine)
        ours, theirs = pair.info.environment, old_pool.info.environment
        for name in sorted(name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]):
            engine.note(f"OLD's {name} is {theirs[name]}, and NEW's {ours[name]}")
        for note in _weakened_checks(pair):
            engine.note(note)
        write_unfinished(run, out)  # now with the device
        seconds = inf if limits.quick or limits.seconds is None else limits.seconds
        yield Session(options, engine, old, new, pools, started + seconds)


def _weakened_checks(pair: PairedPool) -> Iterator[str]:
    """What NEW's `supports` newly excuses. Its callers may count on what OLD's promised."""
    for new in pair.info.signatures:
        olds = [each for each in pair.old.info.signatures if each.op == new.op]
        olds = [each for each in olds if each.name == new.name] or olds
        gained = _excuses(new).items() - {item for each in olds for item in _excuses(each).items()}
        for name, meaning in sorted(gained) if olds else ():
            yield f"NEW's {new.name} declares {name}, and OLD does not: {meaning}"


def _excuses(signature: Signature) -> dict[str, str]:
    switches = {
        "atomics": (signature.atomics, "its bits may vary, and its rounding is not checked"),
        "inplace": (signature.overwrites, f"it may overwrite {signature.overwrites}"),
        "zero_masked_loads": (signature.zero_masked_loads, "it may use the masked lanes of a load"),
    }
    conventions = {name: f"it passes if {CONVENTIONS[name]}" for name in signature.conventions}
    return {name: meaning for name, (is_set, meaning) in switches.items() if is_set} | conventions


def _check_ops(pair: PairedPool) -> None:
    old, new = ({space.op for space in spaces} for spaces in (pair.old_spaces, pair.spaces))
    if old.isdisjoint(new):
        before, now = (", ".join(op for op in OPS if op in each) for each in (old, new))
        raise InvalidInput(f"OLD's op is {before}, and NEW's is {now}: no case fits both")
