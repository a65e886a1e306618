"""Reading one MoE layer of a checkpoint: names, layouts and shapes, but no values."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from moehunt.cases.checkpoints.families import FUSED_NAMES, LATENT_NAMES, PROJ_NAMES, W_NAMES
from moehunt.cases.checkpoints.folder import (
    CONFIG,
    Folder,
    block_prefix,
    first_supported,
    is_hash_layer,
    is_hub_id,
    quantization_settings,
    refuse_gguf,
)
from moehunt.cases.checkpoints.model_config import parse_config, text_config
from moehunt.cases.errors import InvalidCheckpoint, InvalidInput
from moehunt.cases.files import read_object
from moehunt.cases.formats.parts import (
    FLOATS,
    Part,
    check_all_read,
    check_part,
    check_parts,
    scheme_of,
    standard_parts,
)
from moehunt.cases.formats.read_config import Module
from moehunt.cases.scheme import Scheme
from moehunt.cases.tensors.problem import dtype_of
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
    "_weight_scale": "weight_scale",
    "_scale_2": "weight_scale_2",
    "_weight_scale_2": "weight_scale_2",
    "_input_scale": "input_scale",
    "_activation_scale": "input_scale",
}


def locate(checkpoint: str | os.PathLike[str], layer: int | None) -> Path:
    """The local folder for `checkpoint`, a folder or a hub id.

    From the hub, only `layer` is downloaded, by default the first MoE layer.
    """
    path = Path(checkpoint)
    if path.is_dir():
        if not (path / CONFIG).exists():
            refuse_gguf(path)
            raise InvalidCheckpoint(f"{path} has no {CONFIG}; name the folder that holds it and the weights")
        return path
    if path.exists():
        refuse_gguf(path)
        raise InvalidInput(f"{path} is a file; name the checkpoint's folder")
    if not is_hub_id(path):
        raise InvalidInput(f"{checkpoint}: no such folder, and it is no hub id (owner/name)")
    from moehunt.cases.checkpoints.hub import fetch_layer  # its HTTP client is slow to import

    return fetch_layer(str(checkpoint), layer)


def first_layer(folder: Path) -> int:
    """The number of the first MoE layer that can be read from the checkpoint in `folder`."""
    model = parse_config(read_object(folder / CONFIG))
    return first_supported(Folder(folder).files, model)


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
        if needs := self.model.unsupported_layers.get(layer):
            raise InvalidCheckpoint(f"layer {layer} needs {needs}: that is not supported")
        hashed = is_hash_layer(self.folder.files, self.model, layer, self.prefix)
        self.tensors = self.family.hash_layer_tensors if hashed else self.family.tensors
        self.vocabulary = text_config(config).get("vocab_size")
        self.suffixes: dict[str, list[str]] = defaultdict(list)
        for name in self.folder.files:
            if name.startswith(self.prefix):
                module, _, suffix = name.removeprefix(self.prefix).rpartition(".")
                self.suffixes[module].append(suffix)

    def layer(self) -> StoredLayer:
        spec, tensors = self.spec, self.tensors
        self._check_router_tensors()
        latent = {}
        if spec.latent:
            latent = {
                "latent_in": self._linear(LATENT_NAMES["latent_in"], spec.latent, spec.hidden),
                "latent_out": self._linear(LATENT_NAMES["latent_out"], spec.hidden, spec.latent),
            }
        shared = self.family.shared if spec.shared_intermediate else None
        experts, dtype = self._experts(), self.model.case.dtype
        if not self.model.has_dtype and experts[0].up.scheme.storage == "dense":
            dtype = dtype_of(experts[0].up.parts["weight"])
        return StoredLayer(
            spec=spec,
            dtype=dtype,
            experts=experts,
            router=self._plain(tensors.get("router"), spec.router_width, spec.hidden),
            router_bias=self._plain(tensors.get("router_bias"), spec.experts),
            router_input_scale=self._plain(tensors.get("router_input_scale"), spec.hidden),
            selection_bias=self._plain(tensors.get("selection_bias"), spec.router_width),
            expert_scale=self._plain(tensors.get("expert_scale"), spec.experts),
            shared=self._mlp(shared, spec.shared_intermediate, spec.hidden) if shared else None,
            shared_gate=self._plain(tensors.get("shared_gate"), spec.hidden) if shared else None,
            latent_in=latent.get("latent_in"),
            latent_out=latent.get("latent_out"),
            token_table=self._token_table(),
        )

    def _has(self, name: str) -> bool:
        return self.prefix + name in self.folder.files

    def _check_router_tensors(self) -> None:
        """A tensor beside the router's weight, such as a bias or a scale, would change the routing."""
        expected = self.tensors.values()
        module = self.family.tensors["router"].rpartition(".")[0]
        for name in (f"{module}.{suffix}" for suffix in self.suffixes[module]):
            if name not in expected:
                raise InvalidCheckpoint(
                    f"tensor {self.prefix}{name} is not supported: by its config.json, "
                    f"this {self.model.case.family} model's router has no such tensor"
                )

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

    def _token_table(self) -> Tensor | None:
        if (name := self.tensors.get("token_table")) is None:
            return None
        if not self._has(name):
            raise InvalidCheckpoint(f"tensor {self.prefix}{name} is missing")
        table = self.folder.tensor(self.prefix + name)
        rows = self.vocabulary or max((*table.shape[:1], 1))
        check_part(
            self.prefix + name, table, Part((torch.int64, torch.int32), (rows, self.spec.routing.top_k))
        )
        return table.reshape(rows, -1)

    def _experts(self) -> list[Mlp]:
        spec = self.spec
        for stems in (self.family.fused_names, FUSED_NAMES):
            if any(self._has(stem + suffix) for stem in stems for suffix in FUSED_SUFFIXES):
                return self._fused(stems)
        if self.suffixes.keys() & {f"experts.{spec.experts}.{name}" for name in (*PROJ_NAMES, *W_NAMES)}:
            raise InvalidCheckpoint(
                f"{self.prefix}experts.{spec.experts} is beyond config.json's {spec.experts} experts"
            )
        return [self._mlp(f"experts.{e}", spec.intermediate, spec.expert_width) for e in range(spec.experts)]

    def _mlp(self, module: str, inner: int, outer: int) -> Mlp:
        match self.family.shared_names:
            case (gate_up, down) if f"{module}.{gate_up}" in self.suffixes:
                name = f"{module}.{gate_up}"
                return Mlp(
                    *self._halves(name, inner, outer, self._parts(name)),
                    self._linear(f"{module}.{down}", outer, inner),
                )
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

    def _parts(self, module: str) -> dict[str, Tensor]:
        return {
            ALIASES.get(suffix, suffix): self.folder.tensor(f"{self.prefix}{module}.{suffix}")
            for suffix in self.suffixes.get(module, ())
        }

    def _linear(self, module: str, rows: int, columns: int) -> Projection:
        parts = self._parts(module)
        expert, _, name = module.rpartition(".")
        if name in PROJ_NAMES:  # W4AFP8 checkpoints keep their input scales under the other spelling
            other = f"{expert}.{W_NAMES[PROJ_NAMES.index(name)]}"
            if self.suffixes.get(other) == ["input_scale"]:
                if "input_scale" in parts:
                    raise InvalidCheckpoint(f"{self.prefix}{module} has a second input_scale, in {other}")
                parts |= self._parts(other)
        return self._projection(module, rows, columns, parts)

    def _scheme(self, module: str, parts: dict[str, Tensor]) -> Scheme:
        routed = module.partition(".")[0] not in (self.family.shared, *LATENT_NAMES.values())
        return scheme_of(self.quantization, Module(self.prefix + module, routed), parts)

    def _projection(self, module: str, rows: int, columns: int, parts: dict[str, Tensor]) -> Projection:
        scheme = self._scheme(module, parts)
        projection = Projection(self.prefix + module, rows, columns, scheme, standard_parts(scheme, parts))
        check_parts(projection)
        check_all_read(projection)
        return projection

    def _halves(
        self, module: str, rows: int, columns: int, parts: dict[str, Tensor]
    ) -> tuple[Projection, Projection]:
        """Gate and up, of `rows` each, from the `parts` of a projection that holds both."""
        scheme, interleaved = self._scheme(module, parts), self.family.interleaved
        cuts_a_block = scheme.group_rows > 1 and (interleaved or rows % scheme.group_rows)
        if cuts_a_block or scheme.storage in ("gptq", "gptq_v2", "awq") or "weight_g_idx" in parts:
            raise InvalidCheckpoint(
                f"{self.prefix}{module}: gate and up in one tensor are not supported "
                f"as {scheme.storage} with {scheme.granularity} scales"
            )

        def half(which: int) -> Projection:
            own = {
                name: part
                if part.numel() == 1
                else (part[which::2] if interleaved else part.tensor_split(2)[which])
                for name, part in parts.items()
                if name != "weight_shape"
            }
            return self._projection(module, rows, columns, own)

        return half(0), half(1)

    def _fused(self, stems: Sequence[str]) -> list[Mlp]:
        """The experts, from tensors that each hold all: (gate and up, down), or (gate, up, down)."""
        inner, outer, case = self.spec.intermediate, self.spec.expert_width, self.model.case
        joined = len(stems) == 2 and self.spec.activation.gated
        rows, input_major = inner * (2 if joined else 1), self.family.input_major
        if (
            case.family == "qwen3_vl_moe_text"
        ):  # published input-major, but transformers 5 saves the transpose
            shapes = [self.folder.tensor(self.prefix + stem).shape[1:] for stem in stems if self._has(stem)]
            input_major = shapes != [(rows, outer), (outer, inner)]
        firsts = {stem: self._stacks(stem, rows, outer, case.w1_bias, input_major) for stem in stems[:-1]}
        down = self._stacks(stems[-1], outer, inner, case.w2_bias, input_major)

        def expert(index: int) -> Mlp:
            def own(stacks: dict[str, Tensor]) -> dict[str, Tensor]:
                return {part: stack[index] for part, stack in stacks.items()}

            *gate, up = (
                self._halves(stems[0], inner, outer, own(firsts[stems[0]]))
                if joined
                else [self._projection(stem, inner, outer, own(stacks)) for stem, stacks in firsts.items()]
            )
            return Mlp(gate[0] if gate else None, up, self._projection(stems[-1], outer, inner, own(down)))

        return [expert(index) for index in range(self.spec.experts)]

    def _stacks(
        self, stem: str, rows: int, columns: int, biased: bool, input_major: bool
    ) -> dict[str, Tensor]:
        """The parts of one projection of all experts, each as [E, output channels, ...] or [E]."""
        experts, stacks = self.spec.experts, {}
        if biased and not self._has(f"{stem}_bias"):
            raise InvalidCheckpoint(f"tensor {self.prefix}{stem}_bias is missing")
        if self._has(f"{stem}_blocks") != self._has(f"{stem}_scales"):
            lost = "scales" if self._has(f"{stem}_blocks") else "blocks"
            raise InvalidCheckpoint(f"tensor {self.prefix}{stem}_{lost} is missing")
        names = {stem + suffix: part for suffix, part in FUSED_SUFFIXES.items()}
        if (
            module := stem.removesuffix(".weight")
        ) != stem:  # a module, whose other tensors are named as usual
            names = {f"{module}.{each}": ALIASES.get(each, each) for each in self.suffixes[module]} | names
        for name, part in names.items():
            if not self._has(name):
                continue
            stack = self.folder.tensor(self.prefix + name)
            if "scale" in part and stack.numel() == 1:  # one for all experts
                stack = stack.reshape(1).expand(experts)
            stored_columns = columns // 2 if stack.dtype == torch.uint8 else columns  # 4-bit pairs
            shape = {
                "": (experts, stored_columns, rows) if input_major else (experts, rows, stored_columns),
                "_bias": (experts, rows),
                "_blocks": (experts, rows, -(-columns // 32), 16),
                "_scales": (experts, rows, -(-columns // 32)),
            }.get(suffix := name.removeprefix(stem), (experts, *stack.shape[1:]))
            check_part(self.prefix + name, stack, Part((stack.dtype,), shape))
            if suffix == "_blocks":
                stack = stack.flatten(2)
            elif input_major and stack.ndim == 3 and suffix != "_scales":
                stack = stack.mT
            stacks[part] = stack
        return stacks
