"""Running the plugin's tests. The target is in worker processes, so a crash or a hang fails only a test."""

import os
import site
import sys
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import pytest

from moehunt.cases.errors import InvalidInput
from moehunt.harness.config.options import parse_duration
from moehunt.harness.jobs import InternalError
from moehunt.harness.testing.collecting import Plan, Trial
from moehunt.harness.testing.sitting import Sitting
from moehunt.harness.workers.cores import default_workers
from moehunt.harness.workers.pool import Pool


class Runner:
    """Keeps its workers from test to test. `processes`: how many of pytest's share the machine."""

    def __init__(self, processes: int) -> None:
        self._processes = processes
        self._pool: Pool | None = None
        self._pool_options: dict[str, Any] = {}
        self._sitting: Sitting | None = None
        self._unusable: dict[Plan, str] = {}  # so that a target that does not import is started once

    def run(self, trial: Trial) -> None:
        plan = trial.plan
        problem = self._unusable.get(plan)
        if problem is None:
            try:
                with chdir(plan.cwd):
                    self._sitting_for(plan).run(trial)
            except (InvalidInput, InternalError) as error:
                problem = "\n".join([f"moehunt: {error}", *getattr(error, "__notes__", ())])
                if self._sitting is None:
                    self._unusable[plan] = problem
                if isinstance(error, InternalError):
                    self.close()
        if problem is not None:
            pytest.fail(problem, pytrace=False)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        self._pool = self._sitting = None

    def _sitting_for(self, plan: Plan) -> Sitting:
        if self._sitting is None or self._sitting.plan is not plan:
            self._sitting = None
            pool = self._pool_for(plan.options)
            pool.switch_to(plan.options["target"])
            self._sitting = Sitting(plan, pool)
        return self._sitting

    def _pool_for(self, options: Mapping[str, Any]) -> Pool:
        wanted = {
            "device": options.get("device", "auto"),
            "workers": max(1, options.get("workers", default_workers()) // self._processes),
            "timeout": parse_duration("timeout", options.get("timeout")),
            "python": options.get("python"),
        }
        if self._pool is None or wanted != self._pool_options:
            self.close()
            with nullcontext() if wanted["python"] else _import_path_shared():
                self._pool, self._pool_options = Pool(None, **wanted), wanted
        return self._pool


@contextmanager
def _import_path_shared() -> Iterator[None]:
    """What pytest and conftest.py have put on `sys.path`, the target finds in a worker too."""
    libraries = [str(Path(os.__file__).parent), *site.getsitepackages(), site.getusersitepackages()]
    folders = (Path(each).absolute() for each in sys.path)
    added = [str(each) for each in folders if each.is_dir() and not any(map(each.is_relative_to, libraries))]
    with pytest.MonkeyPatch.context() as patch:
        if added:
            patch.setenv("PYTHONPATH", os.pathsep.join(added), prepend=os.pathsep)
        yield
