"""Makes `unsloth.kernels.moe` importable by itself.

`import unsloth` patches torch and transformers throughout the process, which would change the judge as well.
"""

import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import torch


def _capabilities() -> list[tuple[int, int]]:
    return [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]


def make_importable() -> None:
    """Stands in for the modules above the grouped GEMM, with the three names that it takes from them."""
    if "unsloth" in sys.modules:
        return
    spec = find_spec("unsloth")
    if spec is None or spec.origin is None:
        raise ImportError("it needs the package unsloth")
    if not torch.cuda.is_available():
        raise ImportError("its kernels need a GPU, and torch sees none")
    root = Path(spec.origin).parent
    contents: dict[str, dict[str, object]] = {
        "unsloth": {"__spec__": spec, "__path__": [str(root)], "DEVICE_TYPE": "cuda"},
        "unsloth.device_type": {"cuda_visible_capabilities": _capabilities},
        "unsloth.kernels": {"__path__": [str(root / "kernels")]},
        "unsloth.kernels.utils": {"torch_gpu_device": torch.cuda.device},
    }
    contents["unsloth"]["__version__"] = version("unsloth")
    for name, attributes in contents.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(attributes)
