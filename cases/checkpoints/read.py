"""Reading one MoE layer of a checkpoint: names, layouts and shapes, but no values."""

import os
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from moehunt.cases.checkpoints.families import FUSED_NAMES, LATENT_NAMES, PROJ_NAMES, W_NAMES
from moehunt.cases.checkpoints.folder import (
    CONFIG,
    Folder,
    block_prefix,
    block_prefixes,
    quantization_settings,
)
from moehunt.cases.checkpoints.model_config import parse_config
from moehunt.cases.errors import InvalidCheckpoint, InvalidInput
from moehunt.cases.files import read_object
from moehunt.cases.formats.parts import FLOATS, Part, check_part, check_parts
from moehunt.cases.formats.tools import scheme_of
from moehunt.cases.tensors.stored_layer import Mlp, Projection, StoredLayer

# Other tools' names for the parts that `moehunt.cases.formats.parts` lists.
ALIASES = {"weight_scale_inv": "weight_scale", "scale": "weight_scale", "activation_scale": "input_scale"}
# What follows the name of a tensor that holds all experts.
FUSED_SUFFIXES = {
    "": "weight",
    "_bias": "bias",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale",
}


def locate(checkpoint: str | os.PathLike[str], layer: int | None) -> Path:
    """The local folder for `checkpoint`, a folder or a hub id.

    From the hub, only `layer` is downloaded, by default the first MoE layer.
    """
    path = Path(checkpoint)
    if path.is_dir():
        if not (path / CONFIG).exists():
            raise InvalidCheckpoint(f"{path} has no {CONFIG}; name the folder that holds it and the weights")
        return path
    if path.exists():
        raise InvalidInput(f"{path} is a file; name the checkpoint's folder")
    if path.is_absolute() or len(path.parts) != 2 or path.parent.exists():
        raise InvalidInput(f"{checkpoint}: no such folder, and it is no hub id (owner/name)")
    from moehunt.cases.checkpoints.hub import fetch_layer  # its HTTP client is slow to import

    return fetch_layer(str(checkpoint), layer)


def first_layer(folder: Path) -> int:
    """The number of the first MoE layer of the checkpoint in `folder`."""
    family = parse_config(read_object(folder / CONFIG)).family
    return min(block_prefixes(Folder(folder).files, family))


def read_layer(checkpoint: str | os.PathLike[str], layer: int) -> StoredLayer:
    """Layer number `layer` of `checkpoint`, a folder or a hub id. An error names the tensor at fault."""
    return _Block(locate(checkpoint, layer), layer).layer()


class _Block:
    """Finds the tensors of one MoE block and checks their dtypes and shapes."""

    def __init__(self, path: Path, layer: int) -> None:
        config = read_object(path / CONFIG)
        self.model = parse_config(config)
        self.family, self.spec = self.model.family, self.model.spec
        self.quantization = quantization_settings(path, config)
        self.folder = Folder(path)
        self.prefix = block_prefix(self.folder.files, self.family, layer)
        self.suffixes: dict[str, list[str]] = defaultdict(list)
        for name in self.folder.files:
            if name.startswith(self.prefix):
                module, _, suffix = name.removeprefix(self.prefix).rpartition(".")
                self.suffixes[module].append(suffix)

    def layer(self) -> StoredLayer:
        spec, tensors = self.spec, self.family.tensors
        if self._has("gate.tid2eid"):
            raise InvalidCheckpoint(
                f"{self.prefix}gate.tid2eid routes by token id, which hidden states do not hold"
            )
        latent = {}
        if spec.latent:
            latent = {
                "latent_in": self._linear(LATENT_NAMES["latent_in"], spec.latent, spec.hidden),
                "latent_out": self._linear(LATENT_NAMES["latent_out"], spec.hidden, spec.latent),
            }
        shared = self.family.shared if spec.shared_intermediate else None
        return StoredLayer(
            spec=spec,
            dtype=self.model.case.dtype,
            experts=self._experts(),
            router=self._plain(tensors.get("router"), spec.experts, spec.hidden),
            router_bias=self._plain(tensors.get("router_bias"), spec.experts),
            router_input_scale=self._plain(tensors.get("router_input_scale"), spec.hidden),
            selection_bias=self._plain(tensors.get("selection_bias"), spec.experts),
            expert_scale=self._plain(tensors.get("expert_scale"), spec.experts),
            shared=self._mlp(shared, spec.shared_intermediate, spec.hidden) if shared else None,
            shared_gate=self._plain(tensors.get("shared_gate"), spec.hidden),
            latent_in=latent.get("latent_in"),
            latent_out=latent.get("latent_out"),
        )

    def _has(self, name: str) -> bool:
        return self.prefix + name in self.folder.files

    def _plain(self, name: str | None, *shape: int) -> Tensor | None:
        if name is None:
            return None
        if not self._has(name):
            raise InvalidCheckpoint(f"tensor {self.prefix}{name} is missing")
        tensor = self.folder.tensor(self.prefix + name)
        if tensor.shape == (1, *shape):
            tensor = tensor[0]
        check_part(self.prefix + name, tensor, Part(FLOATS, shape))
        return tensor

    def _experts(self) -> list[Mlp]:
        spec = self.spec
        for gate_up, down in (self.family.fused_names, FUSED_NAMES):
            if any(self._has(stem + suffix) for stem in (gate_up, down) for suffix in FUSED_SUFFIXES):
                return self._fused(gate_up, down)
        if self.suffixes.keys() & {f"experts.{spec.experts}.{name}" for name in (*PROJ_NAMES, *W_NAMES)}:
            raise InvalidCheckpoint(
                f"{self.prefix}experts.{spec.experts} is beyond config.json's {spec.experts} experts"
            )
        return [self._mlp(f"experts.{e}", spec.intermediate, spec.expert_width) for e in range(spec.experts)]

    def _mlp(self, module: str, inner: int, outer: int) -> Mlp:
        gate, up, down = next(
            (
                names
                for names in (PROJ_NAMES, W_NAMES)
                if any(f"{module}.{name}" in self.suffixes for name in names)
            ),
            self.family.names,
        )
        return Mlp(
            self._linear(f"{module}.{gate}", inner, outer) if self.spec.activation.gated else None,
            self._linear(f"{module}.{up}", inner, outer),
            self._linear(f"{module}.{down}", outer, inner),
        )

    def _linear(self, module: str, rows: int, columns: int) -> Projection:
        parts = {
            ALIASES.get(suffix, suffix): self.folder.tensor(f"{self.prefix}{module}.{suffix}")
            for suffix in self.suffixes.get(module, ())
        }
        return self._projection(module, rows, columns, parts)

    def _projection(self, module: str, rows: int, columns: int, parts: dict[str, Tensor]) -> Projection:
        name = self.prefix + module
        scheme = scheme_of(self.quantization, name, parts)
        if scheme.storage == "mxfp4" and "weight" in parts:
            parts["weight_packed"] = parts.pop("weight").view(torch.uint8)
        projection = Projection(name, rows, columns, scheme, parts)
        check_parts(projection)
        return projection

    def _fused(self, gate_up_name: str, down_name: str) -> list[Mlp]:
        inner, outer = self.spec.intermediate, self.spec.expert_width
        gated = self.spec.activation.gated
        gate_up = self._stacks(gate_up_name, inner * (1 + gated), outer, self.model.case.w1_bias)
        down = self._stacks(down_name, outer, inner, self.model.case.w2_bias)

        def half(expert: int, which: int) -> Projection:
            parts = {
                part: stack[expert, which::2]
                if self.family.interleaved
                else stack[expert].tensor_split(1 + gated)[which]
                for part, stack in gate_up.items()
            }
            return self._projection(gate_up_name, inner, outer, parts)

        return [
            Mlp(
                half(e, 0) if gated else None,
                half(e, gated),
                self._projection(down_name, outer, inner, {part: stack[e] for part, stack in down.items()}),
            )
            for e in range(self.spec.experts)
        ]

    def _stacks(self, stem: str, rows: int, columns: int, biased: bool) -> dict[str, Tensor]:
        """The parts of one projection of all experts, each as [E, output channels, ...]."""
        experts, stacks = self.spec.experts, {}
        if biased and not self._has(f"{stem}_bias"):
            raise InvalidCheckpoint(f"tensor {self.prefix}{stem}_bias is missing")
        if self._has(f"{stem}_blocks") != self._has(f"{stem}_scales"):
            lost = "scales" if self._has(f"{stem}_blocks") else "blocks"
            raise InvalidCheckpoint(f"tensor {self.prefix}{stem}_{lost} is missing")
        for suffix, part in FUSED_SUFFIXES.items():
            if not self._has(stem + suffix):
                continue
            name = self.prefix + stem + suffix
            stack = self.folder.tensor(name)
            shape = {
                "": (experts, columns, rows) if self.family.input_major else (experts, rows, columns),
                "_bias": (experts, rows),
                "_blocks": (experts, rows, -(-columns // 32), 16),
                "_scales": (experts, rows, -(-columns // 32)),
            }.get(suffix, (experts, *(*stack.shape, 1, 1)[1:3]))
            check_part(name, stack, Part((stack.dtype,), shape))
            if suffix == "_blocks":
                stack = stack.flatten(2)
            elif self.family.input_major and suffix in ("", "_scale", "_scale_inv"):
                stack = stack.mT
            stacks[part] = stack
        return stacks
