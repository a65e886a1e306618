"""An engine's model with nothing in it but one MoE block, on one rank of several."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from moehunt.harness.adapters.engine_checkpoint import is_in_moe_block

_TOKEN_MIXERS = re.compile(
    r"Attention|Attn|MLA$|DeltaNet|Mamba(Mixer)?2?(Mixer)?$|MambaMixer|ShortConv$|Indexer$|LogitsProcessor"
)


@dataclass
class Group:
    """In place of a process group. Its all-reduce leaves each rank's part, which the judge then adds up."""

    world_size: int = 1
    rank_in_group: int = 0
    device: str = "cpu"

    @property
    def is_first_rank(self) -> bool:
        return self.rank_in_group == 0

    @property
    def is_last_rank(self) -> bool:
        return self.rank_in_group == self.world_size - 1

    @property
    def device_group(self) -> "Group":
        return self

    def size(self) -> int:
        return self.world_size

    def rank(self) -> int:
        return self.rank_in_group

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return tensor


def _subclasses(base: type) -> Iterator[type]:
    direct: list[type] = base.__subclasses__()
    for each in direct:
        yield each
        yield from _subclasses(each)


def _empty(self: nn.Module, *arguments: Any, **keywords: Any) -> None:
    nn.Module.__init__(self)
    # What the engines ask of an attention outside its forward.
    vars(self).update(process_weights_after_loading=lambda *_: None, qkv_proj=None)


@contextmanager
def without_attention(package: str) -> Iterator[None]:
    """The attention modules of `package` are built empty, since they need a KV cache and its kernels."""
    with ExitStack() as stack:
        for each in set(_subclasses(nn.Module)):
            name = each.__name__
            if (
                each.__module__.startswith(package)
                and _TOKEN_MIXERS.search(name)
                and "DecoderLayer" not in name
            ):
                stack.enter_context(patch.object(each, "__init__", _empty))
        yield


def keep_only_moe_block(
    model: nn.Module, layer: int, family: str, experts: type
) -> tuple[dict[str, Any], Any]:
    """Drops all other parameters, which no tensor will fill. Returns the block's modules and experts."""
    block = {name: each for name, each in model.named_modules() if is_in_moe_block(name, layer, family)}
    found = next((each for each in block.values() if isinstance(each, experts)), None)
    if found is None:
        raise NotImplementedError(f"the engine builds layer {layer} without a {experts.__name__}")
    for name, module in model.named_modules():
        if name not in block:
            vars(module).pop("quant_method", None)  # or the engine would process its weights
            for parameter, _ in list(module.named_parameters(recurse=False)):
                setattr(module, parameter, None)
    outermost = (name for name in block if name.rpartition(".")[0] not in block)
    return {name.rpartition(".")[2]: block[name] for name in outermost}, found
