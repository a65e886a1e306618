"""Finds a package of GPU kernels: the installed one, or else the copy that vLLM ships."""

import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import torch


def make_importable(name: str) -> None:
    """Loads vLLM's copy under the package's own name. Importing vLLM for it would take half a minute."""
    if not torch.cuda.is_available():
        raise ImportError("its kernels need a GPU, and torch sees none")
    if name in sys.modules or find_spec(name) is not None:
        return
    vllm = find_spec("vllm")
    copy = Path(vllm.origin).parent / "third_party" / name if vllm and vllm.origin else None
    if copy is None or not copy.is_dir():
        raise ImportError(f"it needs the package {name}, or vLLM, which ships a copy")
    spec = spec_from_file_location(name, copy / "__init__.py")
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
