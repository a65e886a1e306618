"""SGLang's compiled libraries, for a machine without a GPU: every name exists, and calling one is not run."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from moehunt.harness.adapters.declaring import not_run

_LIBRARIES = ("sgl_kernel", "flashinfer", "deep_gemm", "cuda", "torchvision")


class _Absent(ModuleType):
    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *arguments: Any, **keywords: Any) -> None:
        raise not_run(f"{self.__name__} needs a GPU")


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in _LIBRARIES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Absent(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def install() -> None:
    sys.meta_path.insert(0, _Finder())
