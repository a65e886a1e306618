"""A nursery in an environment that lacks moehunt. Run as `python -P guest.py LOANS NURSERY_ARGUMENTS...`.

LOANS is JSON: the folder of each of moehunt's packages, and where to find each library that is missing here.
"""

import json
import runpy
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder, MetadataPathFinder
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType


class _Lender(DistributionFinder):
    """Only these names are found, so the target sees no other package of the hunt's environment."""

    def __init__(self, packages: dict[str, str], libraries: dict[str, str]) -> None:
        self._packages, self._libraries = packages, libraries

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        folder = self._packages.get(name)
        if folder and (start := Path(folder, "__init__.py")).exists():
            return spec_from_file_location(name, start)
        if folder or name == "moehunt":
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [folder] if folder else []
            return spec
        return PathFinder.find_spec(name, [self._libraries[name]]) if name in self._libraries else None

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterable[Distribution]:
        if context is None or context.name not in self._libraries:
            return ()
        there = DistributionFinder.Context(name=context.name, path=[self._libraries[context.name]])
        return MetadataPathFinder.find_distributions(there)


if __name__ == "__main__":
    if sys.version_info < (3, 13):  # a path that 3.13 pickled names this module
        sys.modules["pathlib._local"] = sys.modules["pathlib"]
    sys.meta_path.insert(0, _Lender(**json.loads(sys.argv.pop(1))))
    runpy.run_module("moehunt.harness.workers.forkserver", run_name="__main__")
