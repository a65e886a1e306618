"""A worker's life: import the target, then hand one job after another to its handler."""

import faulthandler
import gc
import importlib
import os
import pkgutil
import platform
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from moehunt.cases.errors import InvalidInput
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.execute import cuda_queries, heap, revision, triton_usage
from moehunt.harness.execute.builders import target_of
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.execute.ranks.group import Groups
from moehunt.harness.jobs import (
    LIBRARIES,
    CaseJob,
    Done,
    InternalError,
    Job,
    Preloaded,
    Refusal,
    Revision,
    StageChanged,
    TargetInfo,
    Verdict,
    WorkerSetup,
    check_device_name,
    check_gpu_exists,
    device_of,
)
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.targets.registry import Package
from moehunt.harness.targets.resolve import import_target
from moehunt.harness.targets.target import Target
from moehunt.kernels import interpreter
from moehunt.reports.records.findings import Failure

DEFAULT_THREADS = torch.get_num_threads()  # torch's own choice, before `preload` lowers it
_MAX_IDLE_CACHE = 2**30  # bytes of GPU memory that a worker keeps between cases
_MAX_FOR_ONE_THREAD = 2**28  # bytes; on small tensors, threads only wait for each other
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class Runtime:
    """What is found out once for all workers of a fork server."""

    gpus: int
    interpreter_flaw: str  # why no Triton kernel can be judged here, if so


def _set_up_triton(*, on_cpu: bool) -> Runtime:
    gpus, flaw = torch.cuda.device_count(), ""
    if (on_cpu or not gpus) and find_spec("triton"):  # a target's own environment may lack it
        try:
            interpreter.enable()
        except interpreter.InterpreterUnsound as error:
            flaw = str(error)
        triton_usage.track()
    elif triton_usage.is_interpreting() and find_spec("triton"):  # on a GPU, by the user's choice
        importlib.import_module("triton")
        triton_usage.track()
    return Runtime(gpus, flaw)


def preload(*, on_cpu: bool) -> Runtime:
    """What the fork server does for all workers. It starts no thread and no CUDA context."""
    torch.set_num_threads(1)
    heap.reuse_freed_memory()
    runtime = _set_up_triton(on_cpu=on_cpu)
    gc.freeze()  # or each worker's first collection copies every page
    return runtime


def preload_adapter(module: str, *, on_gpu: bool) -> bool:
    """Imports it in the fork server. False if that fails, or if forked workers then cannot use the GPU."""
    try:
        with cuda_queries.answered_by_child() if on_gpu else nullcontext():
            importlib.import_module(module)
    except (Exception, SystemExit):  # noqa: BLE001 (a worker meets it again, and reports it)
        return False
    gc.freeze()
    return not on_gpu or works_after_fork(lambda: torch.zeros(1, device="cuda").item())


def works_after_fork(probe: Callable[[], object]) -> bool:
    """CUDA does not, once anything in this process has initialized the driver."""
    if (pid := os.fork()) == 0:
        try:
            signal.alarm(_PROBE_SECONDS)
            probe()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


def use_device(asked: str, index: int = 0, runtime: Runtime | None = None) -> str:
    """Makes the device of worker `index` current, and returns its name. Outside a worker, omit `runtime`."""
    check_device_name(asked)
    gpus = (runtime or _set_up_triton(on_cpu=asked == "cpu")).gpus
    device = device_of(index, asked, gpus)
    check_gpu_exists(device, gpus, torch.__version__)
    if ":" in device:
        torch.cuda.set_device(device)
    return device


def load_functions(target: str, device: str, groups: Groups | None = None) -> list[Target]:
    """Imports the target called `target`, and reads each of its functions' signatures for `device`."""
    functions = import_target(target)
    try:
        return [target_of(each, device, groups, index) for index, each in enumerate(functions)]
    except InvalidInput as error:
        raise InvalidInput(f"target {target}: {error}") from error


@dataclass
class Context:
    """What a handler knows of its worker."""

    setup: WorkerSetup
    runtime: Runtime
    device: str
    on_stage: Callable[[str | None], None]  # call it as the target's code starts, and with None as it ends
    origin: Revision | None
    target: str  # empty in a worker that was started without one
    functions: list[Target] = field(default_factory=list)
    groups: Groups | None = None  # for functions that name `process_group`

    def describe(self) -> TargetInfo:
        names, signatures = [each.signature.name for each in self.functions], []
        for at, name in enumerate(names):  # a contract knows a function by its name, so repeats are numbered
            unique = f"{name} {names[:at].count(name) + 1}" if name in names[:at] else name
            signatures.append(replace(self.functions[at].signature, name=unique))
        facts = {"moehunt": self.setup.version, "python": platform.python_version()}
        for name in filter(sys.modules.__contains__, LIBRARIES):
            # `__version__` comes first: it has the build's suffix, and is right for a checkout.
            facts[name] = str(getattr(sys.modules[name], "__version__", "") or Package(name, name).version())
        facts |= {"platform": platform.platform(), "device": self.device}
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if self.device != "cpu":
            major, minor = torch.cuda.get_device_capability()
            facts["gpu"] = torch.cuda.get_device_name()
            facts["cuda"] = str(torch.version.cuda or torch.version.hip)
            facts["architecture"] = f"{'gfx' if torch.version.hip else 'sm_'}{major}{minor}"
            memory = int(torch.cuda.get_device_properties().total_memory)
        if self.target and ":" in self.device and self.device != self.setup.device:
            facts["gpus"] = str(self.runtime.gpus)  # over which the pool's workers are spread
        if self.groups:
            facts["ranks"] = self.groups.describe()
        return TargetInfo(tuple(signatures), self.device, facts, memory, triton_usage.kernels_defined > 0)

    def check_imports(self, *, target_ran: bool) -> None:
        """A target may import a module or define its first Triton kernel at any call."""
        if self.origin:
            revision.check(self.origin, in_use=target_ran)
        if self.target and self.runtime.interpreter_flaw and triton_usage.kernels_defined:
            raise InvalidInput(
                f"refusing to judge: {self.runtime.interpreter_flaw}; "
                "use a GPU, or give the target's environment triton==3.6.0"
            )


def case_runner(context: Context) -> CaseRunner:
    return CaseRunner(context.functions, context.device, context.on_stage)


def serve_and_exit(connection: Connection, runtime: Runtime, library_variables: dict[str, str]) -> NoReturn:
    """The body of a forked worker. `library_variables` is what the preloaded libraries put in os.environ."""
    try:
        setup, target, origin = connection.recv()
        _enter_environment(setup, library_variables)
        if origin and (module := revision.preloaded(origin)):
            connection.send(Done(Preloaded(module)))
        else:
            groups = _groups(setup, runtime, target, origin) if target else None
            device = use_device(setup.device, setup.index, runtime)
            context = Context(
                setup, runtime, device, lambda stage: connection.send(StageChanged(stage)), origin, target
            )
            connection.send(Done(_start(context, groups)))
            _serve(connection, context)
    except (EOFError, ConnectionError):  # the parent has finished
        pass
    except (InvalidInput, InternalError) as error:
        connection.send(error)
    except BaseException as error:  # noqa: BLE001 (raised in the parent)
        fault = InternalError(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
        fault.add_note(traceback.format_exc())
        connection.send(fault)
    finally:
        os._exit(0)


def _enter_environment(setup: WorkerSetup, library_variables: dict[str, str]) -> None:
    os.chdir(setup.cwd)
    if "PYTHONPATH" in os.environ:  # the fork server has one only if its libraries may come from there
        library_variables = library_variables | {"PYTHONPATH": os.environ["PYTHONPATH"]}
    else:
        sys.path[:0] = map(str, setup.python_path)
    os.environ.clear()
    os.environ.update(setup.variables | library_variables)
    importlib.invalidate_caches()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)


def _groups(setup: WorkerSetup, runtime: Runtime, target: str, origin: Revision | None) -> Groups:
    """Ranks on a GPU are forked from a copy of the worker as it is now, before it has a CUDA context."""
    device = device_of(setup.index, setup.device, runtime.gpus)

    def functions() -> list[Callable[..., Any]]:
        if origin and device != "cpu":
            revision.redirect(origin)
        return import_target(target)

    groups = Groups(functions, device, 1 if ":" in setup.device else runtime.gpus)
    if device != "cpu":
        groups.start_server()
    return groups


def _start(context: Context, groups: Groups | None) -> TargetInfo | None:
    if not groups:
        return None
    if context.origin:
        revision.redirect(context.origin)
    context.functions = load_functions(context.target, context.device, groups)
    if context.device != "cpu":
        triton_usage.share_compiling()
    if any(each.signature.has_group for each in context.functions):
        context.groups = groups
    else:
        groups.close()
    context.check_imports(target_ran=context.origin is not None and context.origin.caller is None)
    return context.describe()


def _serve(connection: Connection, context: Context) -> None:
    handlers: dict[str, object] = {}  # the object that each factory made, by the factory's name
    trimmer = heap.Trimmer()
    while True:
        job: Job[Any]
        job, timeout = connection.recv()
        if context.groups:
            context.groups.timeout = timeout
        if isinstance(job, CaseJob):
            torch.set_num_threads(context.setup.threads if peak_bytes(job.case) > _MAX_FOR_ONE_THREAD else 1)
        factory, _, method = job.handler.rpartition(".")
        if factory not in handlers:
            handlers[factory] = pkgutil.resolve_name(factory)(context)
        try:
            answer = getattr(handlers[factory], method)(job)
        except Refused as refusal:
            answer = Refusal(str(refusal))
        except Failed as failed:
            answer = failed.failure
        if job.cleans_up or isinstance(answer, Refusal | Failure):
            if context.device != "cpu" and not tidy_device():
                connection.send(Done(answer, exiting=True))
                return
            judged = answer.is_judged if isinstance(answer, Verdict) else not isinstance(answer, Refusal)
            context.check_imports(target_ran=judged)
            trimmer.trim_if_grown()
        connection.send(Done(answer))


def tidy_device() -> bool:
    """Frees cached GPU memory. False after an illegal access, which breaks all later CUDA calls."""
    try:
        torch.cuda.synchronize()
        torch.zeros(1, device="cuda").item()
        if torch.cuda.memory_reserved() > _MAX_IDLE_CACHE:
            gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True
