"""A checkpoint's files: its settings, and its tensors by name. Nothing is unpickled."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from moehunt.cases.checkpoints.families import Family
from moehunt.cases.checkpoints.header import read_header
from moehunt.cases.checkpoints.model_config import ModelConfig, text_config
from moehunt.cases.errors import InvalidCheckpoint
from moehunt.cases.files import read_object

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "config.json"
SIDE_CONFIGS = ("quantize_config.json", "hf_quant_config.json")
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
# Parts of a model that number their layers too, but are not its language model.
_OTHER_TOWERS = re.compile(r"(?:^|\.)(?:mtp|vision|visual|audio)")


class Folder:
    """The safetensors files in `path`. Each is opened only when one of its tensors is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open: dict[str, Any] = {}
        if (path / INDEX).exists():
            self.files = weight_map(path / INDEX)
        else:
            names = (
                [SINGLE] if (path / SINGLE).exists() else sorted(f.name for f in path.glob("*.safetensors"))
            )
            if not names:
                refuse_gguf(path)
                raise InvalidCheckpoint(f"{path} has no .safetensors file; pickled weights are never read")
            self.files = {tensor: name for name in names for tensor in self._file(name).offset_keys()}

    def tensor(self, name: str) -> "Tensor":
        """A view of the mapped file."""
        file = self._file(self.files[name], f", which holds {name},")
        try:
            tensor: Tensor = file.get_tensor(name)
        except SafetensorError as error:
            raise InvalidCheckpoint(f"cannot read tensor {name} from {self.files[name]}: {error}") from error
        return tensor

    def _file(self, name: str, holding: str = "") -> Any:
        if name not in self._open:
            path = self.path / name
            if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a name that is too long)
                raise InvalidCheckpoint(f"{path}{holding} is missing")
            try:
                self._open[name] = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise InvalidCheckpoint(f"{path} is damaged: {_first_cut_tensor(path) or error}") from error
        return self._open[name]


def weight_map(index: Path) -> dict[str, str]:
    """From each tensor's name to its file, as the shard `index` lists them."""
    files = read_object(index).get("weight_map")
    if not isinstance(files, dict):
        raise InvalidCheckpoint(f"{index} has no weight_map")
    for name, file in files.items():
        if not isinstance(file, str) or not _is_inside(index.parent, file):
            raise InvalidCheckpoint(f"{index} puts {name} outside its folder, in {file!r}")
    return files


def _is_inside(folder: Path, file: str) -> bool:
    """The file itself may be a link, as all are in Hugging Face's cache. A folder on the way may not."""
    if "/" not in file:  # as nearly always, and an index may have 100,000 lines
        return file != ".."
    path = PurePosixPath(file)
    on_the_way = (folder / each for each in path.parents[:-1])
    return not (path.is_absolute() or ".." in path.parts or any(map(os.path.islink, on_the_way)))


def quantization_settings(folder: Path, config: dict[str, Any]) -> dict[str, Any] | None:
    """The quantization settings in `config`, and in the extra files of GPTQ and ModelOpt in `folder`."""
    text = text_config(config)
    settings = (
        _object(config, "quantization_config", CONFIG)
        or _object(text, "quantization_config", CONFIG)
        or _object(text, "compression_config", CONFIG)  # early compressed-tensors
    )
    gptq, modelopt = (folder / name for name in SIDE_CONFIGS)
    if gptq.exists():
        return {"quant_method": "gptq"} | read_object(gptq) | settings
    if modelopt.exists():
        side = read_object(modelopt)
        settings = (
            {"quant_method": "modelopt"} | (_object(side, "quantization", modelopt.name) or side) | settings
        )
    if "quant_algo" in settings:
        settings = {"quant_method": "modelopt"} | settings
    return {"expert_dtype": text.get("expert_dtype")} | settings if settings else None


def _object(holder: dict[str, Any], key: str, file: str) -> dict[str, Any]:
    value = holder.get(key) or {}
    if not isinstance(value, dict):
        raise InvalidCheckpoint(f"{file}: {key} is not an object")
    return value


def refuse_gguf(path: Path) -> None:
    """Raises if `path` is a GGUF file, or a folder with one."""
    if path.suffix == ".gguf" or (path.is_dir() and any(path.glob("*.gguf"))):
        raise InvalidCheckpoint(
            f"{path} is GGUF, the format of llama.cpp, which is not supported; use the model's safetensors"
        )


def is_hub_id(path: Path) -> bool:
    """Whether `path`, which does not exist, has the form owner/name."""
    return not path.is_absolute() and len(path.parts) == 2 and not path.parent.exists()


def block_prefixes(names: Iterable[str], family: Family) -> dict[int, str]:
    """From each MoE layer's number to the prefix of its tensors' `names`.

    A layer counts if it has the router of `family`, since not every config says which layers are dense.
    """
    block = f"(?:{family.block}|mlp)\\." if family.block else "(?:mlp\\.)?"
    router = re.compile(rf"((.*\.)?layers\.(\d+)\.{block}){re.escape(family.tensors['router'])}")
    matches = [
        match for name in names if (match := router.fullmatch(name)) and not _OTHER_TOWERS.search(match[1])
    ]
    if not matches:
        raise InvalidCheckpoint(f"no layer has a router: every tensor {family.tensors['router']} is missing")
    matches = [match for match in matches if match[1].startswith(family.layers)] or matches
    if len(towers := {f"{match[2] or ''}layers" for match in matches}) > 1:
        raise InvalidCheckpoint(f"cannot tell which are the language model's: {' or '.join(sorted(towers))}")
    return {int(match[3]): match[1] for match in matches}


def first_supported(names: Collection[str], model: ModelConfig) -> int:
    """The first MoE layer that can be read. If none can, the first, so that reading it says why.

    Hash layers come last: they are a model's few exceptions, and not every loader takes token ids.
    """
    layers = block_prefixes(names, model.family)
    return min(
        layers,
        key=lambda at: (at in model.unsupported_layers, is_hash_layer(names, model, at, layers[at]), at),
    )


def is_hash_layer(names: Collection[str], model: ModelConfig, layer: int, prefix: str) -> bool:
    """Whether `layer`, whose tensors' `names` have `prefix`, routes by token id."""
    if model.hash_layers is not None:
        return layer in model.hash_layers
    return model.family.token_table is not None and prefix + model.family.token_table in names


def block_prefix(names: Iterable[str], family: Family, layer: int) -> str:
    """The entry of `block_prefixes` for `layer`. An error lists the MoE layers."""
    found = block_prefixes(names, family)
    if layer not in found:
        first, last = min(found), max(found)
        layers = (
            f"{first} to {last}" if len(found) == last - first + 1 > 2 else ", ".join(map(str, sorted(found)))
        )
        raise InvalidCheckpoint(f"layer {layer} is dense or absent; the MoE layers are {layers}")
    return found[layer]


def _first_cut_tensor(path: Path) -> str | None:
    """Names the first tensor that a truncated file has lost, which safetensors' own error does not."""
    with path.open("rb") as file:
        try:
            header = read_header(lambda start, count: os.pread(file.fileno(), count, start))
        except InvalidCheckpoint as error:
            return str(error)
    size = path.stat().st_size
    lost = [name for name, entry in header.items() if entry.end > size]
    return f"it is cut short inside tensor {min(lost, key=lambda name: header[name].end)}" if lost else None
