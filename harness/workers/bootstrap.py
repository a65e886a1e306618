"""Starts the fork server in an environment that lacks moehunt: `python -P bootstrap.py FOLDERS ARGUMENTS...`.

FOLDERS is JSON. For each of moehunt's packages and each missing library, it has the folder to import it from.
"""

import json
import pathlib
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _Finder:
    """Finds only these names, so the target sees no other package of moehunt's environment."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == "moehunt":
            return ModuleSpec(name, None, is_package=True)
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


if __name__ == "__main__":
    if sys.version_info < (3, 13):  # a path that 3.13 pickled names this module
        sys.modules["pathlib._local"] = pathlib
    sys.meta_path.insert(0, _Finder(json.loads(sys.argv.pop(1))))
    runpy.run_module("moehunt.harness.workers.forkserver", run_name="__main__")
