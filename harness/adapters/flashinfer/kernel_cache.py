"""Keeps FlashInfer's CuTe kernels for Hopper on disk. It compiles them anew in each process, seconds each."""

import hashlib
from pathlib import Path
from typing import Any

from flashinfer.fused_moe.cute_dsl import sm90_contiguous_gather_grouped_gemm_act_fusion as gemm1
from flashinfer.fused_moe.cute_dsl import sm90_contiguous_grouped_gemm_finalize_fusion as gemm2
from flashinfer.jit.cute_dsl_core import JitSpecCuteDsl


class _OnDisk(dict[Any, Any]):
    """Replaces a GEMM's dict of compiled kernels, and stores them where FlashInfer stores its others."""

    def __init__(self, name: str, sources: str) -> None:
        self._name, self._sources = name, sources

    def get(self, key: Any, default: Any = None) -> Any:
        if key not in self and (kernel := self._entry(key).try_load()) is not None:
            super().__setitem__(key, kernel)
        return super().get(key, default)

    def __setitem__(self, key: Any, kernel: Any) -> None:
        super().__setitem__(key, kernel)
        self._entry(key, kernel).compile_and_persist(force=False)

    def _entry(self, key: Any, kernel: Any = None) -> Any:
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        return JitSpecCuteDsl(self._name, name, lambda: kernel, self._sources)


def keep_kernels_on_disk() -> None:
    files = sorted(Path(gemm1.__file__).parent.rglob("*.py"))
    sources = hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()
    gemm1._gather_kernel_cache = _OnDisk("moehunt_sm90_gemm1", sources)
    gemm2._finalize_kernel_cache = _OnDisk("moehunt_sm90_gemm2", sources)
