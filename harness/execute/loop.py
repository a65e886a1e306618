"""The worker's side: import the target, then judge one case after another."""

import ctypes
import faulthandler
import gc
import importlib
import os
import platform
import resource
import signal
import sys
import traceback
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import NoReturn

import torch

from moehunt.cases.errors import InvalidInput
from moehunt.cases.shapes import peak_bytes
from moehunt.harness.execute import revision as importing
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.jobs import (
    LIBRARIES,
    InternalError,
    Preloaded,
    Revision,
    StageChanged,
    TargetInfo,
    TimeJob,
    WorkerExiting,
    WorkerSetup,
    device_of,
    missing_gpu,
)
from moehunt.harness.targets.registry import Package
from moehunt.harness.targets.resolve import import_target
from moehunt.harness.targets.target import make_target
from moehunt.kernels import interpreter

_LARGEST_IDLE_CACHE = 2**30  # bytes of GPU memory that a worker keeps between cases
_LARGEST_FOR_ONE_THREAD = 2**28  # bytes; on small tensors, threads only wait for each other
_MOST_NEW_PAGES = 2**13  # 32 MiB, after which a worker gives back what it has freed


@dataclass(frozen=True)
class Prepared:
    """What the fork server found out for all of its workers."""

    gpus: int
    flaw: str  # why no Triton kernel can be judged here
    variables: dict[str, str]  # what the libraries put into os.environ as they loaded


def preload(kind: str, before: dict[str, str]) -> Prepared:
    """What every worker shares, done before the fork. It starts no thread and no CUDA context."""
    torch.set_num_threads(1)
    gpus, flaw = torch.cuda.device_count(), ""
    if (kind == "cpu" or not gpus) and find_spec("triton"):  # a target's own environment may do without
        try:
            interpreter.enable()
        except interpreter.InterpreterUnsound as error:
            flaw = str(error)
    gc.freeze()  # or each worker's first collection copies every page
    return Prepared(gpus, flaw, dict(os.environ.items() - before.items()))


def serve_and_exit(connection: Connection, prepared: Prepared) -> NoReturn:
    try:
        setup, target, origin = connection.recv()
        os.chdir(setup.cwd)
        inherited = os.environ.get("PYTHONPATH")  # the server has one only if libraries may come from there
        os.environ.clear()
        os.environ.update(setup.variables | prepared.variables)
        if inherited:
            os.environ["PYTHONPATH"] = inherited
        else:
            sys.path[:0] = map(str, setup.python_path)
        importlib.invalidate_caches()
        if origin and (module := importing.preloaded(origin)):
            connection.send(Preloaded(module))
        else:
            _serve(connection, target, origin, prepared, setup)
    except (EOFError, ConnectionError):  # the hunt is over
        os._exit(0)
    except (InvalidInput, InternalError) as error:
        connection.send(error)
    except BaseException as error:  # noqa: BLE001 (reported to the hunt, which stops)
        fault = InternalError(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
        fault.add_note(traceback.format_exc())
        connection.send(fault)
    os._exit(0)


def _serve(
    connection: Connection, target: str, origin: Revision | None, prepared: Prepared, setup: WorkerSetup
) -> None:
    device, threads = device_of(setup.index, setup.device, prepared.gpus), setup.threads
    if device != "cpu" and (missing := missing_gpu(device, prepared.gpus, torch.__version__)):
        raise missing
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    if ":" in device:
        torch.cuda.set_device(device)
    if origin:
        importing.redirect(origin)
    entries = []
    for function in import_target(target):
        try:
            entries.append(make_target(function, gpu=device != "cpu"))
        except InvalidInput as error:
            raise InvalidInput(f"target {target}: {error}") from error
    if origin:
        importing.check(origin, in_use=origin.caller is None)
    names = [entry.signature.name for entry in entries]  # a contract knows a function by its name
    interfaces = tuple(
        replace(entry.signature, name=f"{name} {names[:at].count(name) + 1}" if name in names[:at] else name)
        for at, (entry, name) in enumerate(zip(entries, names, strict=True))
    )
    _refuse_unsound_kernels(prepared)
    environment = environment_of(device) | (
        {"gpus": str(prepared.gpus)} if ":" in device and device != setup.device else {}
    )
    connection.send(
        TargetInfo(interfaces, device, environment, memory_of(device), _has_kernels("InterpretedFunction"))
    )

    def announce(stage: str | None) -> None:
        connection.send(StageChanged(stage))

    trials, laps, trimmed_at = CaseRunner(entries, device, announce), None, 0
    while True:
        job = connection.recv()
        torch.set_num_threads(threads if peak_bytes(job.case) > _LARGEST_FOR_ONE_THREAD else 1)
        if not isinstance(job, TimeJob):
            verdict = trials.run(job)
        elif laps is None:
            from moehunt.harness.execute.timing import Laps  # a hunt's workers do without it

            laps = Laps(target, device, announce)
            verdict = laps.run(job.config)
        elif (verdict := laps.run(job.config)).outcome == "passed":
            connection.send(verdict)  # tidying between samples would let the device cool down
            continue
        if device != "cpu" and not tidy_device():
            connection.send(WorkerExiting(verdict))
            return
        if origin:
            importing.check(origin, in_use=verdict.is_judged)
        _refuse_unsound_kernels(prepared)
        pages = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        if not isinstance(job, TimeJob) and pages - trimmed_at > _MOST_NEW_PAGES:
            _give_memory_back()
            trimmed_at = pages
        connection.send(verdict)


def _refuse_unsound_kernels(prepared: Prepared) -> None:
    """A target without Triton kernels can still be judged. One may define its first at any call."""
    if prepared.flaw and _has_kernels("InterpretedFunction", "JITFunction"):
        raise InvalidInput(
            f"refusing to judge: {prepared.flaw}; use a GPU, or give the target's environment triton==3.6.0"
        )


def _give_memory_back() -> None:
    """glibc keeps the pages of freed tensors, so a worker would stay as large as its largest case."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def tidy_device() -> bool:
    """False after an illegal access, which breaks every later call of the process."""
    try:
        torch.cuda.synchronize()
        torch.zeros(1, device="cuda").item()
        if torch.cuda.memory_reserved() > _LARGEST_IDLE_CACHE:
            gc.collect()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def environment_of(device: str) -> dict[str, str]:
    environment = {"moehunt": metadata.version("moehunt"), "python": platform.python_version()}
    environment |= {name: _version(name) for name in LIBRARIES if name in sys.modules}
    environment |= {"platform": platform.platform(), "device": device}
    if device != "cpu":
        environment |= {
            "gpu": torch.cuda.get_device_name(),
            "cuda": str(torch.version.cuda or torch.version.hip),
        }
        major, minor = torch.cuda.get_device_capability()
        environment["architecture"] = f"{'gfx' if torch.version.hip else 'sm_'}{major}{minor}"
    return environment


def _version(module: str) -> str:
    """The module's own word first: it has a build's suffix, and holds for a checkout."""
    return str(getattr(sys.modules[module], "__version__", None) or Package(module, module).version())


def memory_of(device: str) -> int:
    if device == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(torch.cuda.get_device_properties().total_memory)


def _has_kernels(*kinds: str) -> bool:
    """Triton's own were made before the fork and frozen, so the collector lists only the target's."""
    return any(type(each).__name__ in kinds for each in gc.get_objects())
