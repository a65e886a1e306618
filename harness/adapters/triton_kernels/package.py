"""Finds OpenAI's `triton_kernels`: the package, or else the copy that vLLM ships."""

import sys
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

import torch

_NAME = "triton_kernels"


def make_importable() -> None:
    """vLLM's copy imports itself by the package's name. Importing vLLM for it would take half a minute."""
    if _NAME not in sys.modules and find_spec(_NAME) is None:
        vllm = find_spec("vllm")
        copy = Path(vllm.origin).parent / "third_party" / _NAME if vllm and vllm.origin else None
        if copy is None or not copy.is_dir():
            raise ImportError("it needs the package triton_kernels, or vLLM, which ships a copy")
        spec = spec_from_file_location(_NAME, copy / "__init__.py")
        assert spec is not None
        assert spec.loader is not None
        sys.modules[_NAME] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_NAME])
    if not torch.cuda.is_available():
        raise ImportError("its kernels need a GPU, and torch sees none")
