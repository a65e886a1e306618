"""Dtype names, as people and config files spell them."""

from moehunt.cases.spec import DType

TORCH_NAMES: dict[DType, str] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_SPELLINGS = {long: short for short, long in TORCH_NAMES.items()} | {"half": "fp16", "float": "fp32"}


def short_name(dtype: object) -> str:
    """`torch.bfloat16`, "bfloat16" and "BF16" all give "bf16". Other names only lose their prefix."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    return _SPELLINGS.get(name, name)
