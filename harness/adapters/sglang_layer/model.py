"""An SGLang model that holds only one MoE block, built and filled by SGLang's own loader."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.model_executor.cuda_graph_config import CudaGraphConfig
from sglang.srt.model_loader.loader import DefaultModelLoader, resolve_model_shared_experts
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_context, get_model, get_parallel
from torch import Tensor

from moehunt.harness.adapters import engine_checkpoint as files
from moehunt.harness.adapters.declaring import declared_refusals, require
from moehunt.harness.adapters.engine_model import Group, keep_only_moe_block, without_attention
from moehunt.harness.adapters.sglang_layer.families import MODELS
from moehunt.harness.adapters.torch_operators import without_accelerator

Weights = Callable[[], Iterator[tuple[str, Tensor]]]

# Given a package of other models, its registry does not import each of its own several hundred.
_NO_MODELS = sys.modules["moehunt_no_models"] = ModuleType("moehunt_no_models")
_NO_MODELS.__path__ = []
with patch.dict(os.environ, SGLANG_EXTERNAL_MODEL_PACKAGE=_NO_MODELS.__name__):
    from sglang.srt.models.registry import ModelRegistry


def _import_model_class(family: str) -> None:
    fallbacks = [("mixtral_quant", "QuantMixtralForCausalLM")] if family == "mixtral" else []
    for module, name in (MODELS[family], *fallbacks):
        ModelRegistry.models[name] = getattr(import_module(f"sglang.srt.models.{module}"), name)


def import_usual_modules() -> None:
    """So that forked workers need not. A case reports what fails."""
    for family in MODELS:
        with suppress(ImportError, NotImplementedError):
            _import_model_class(family)


class Stage:
    """One rank's MoE block of `layer`. The ranks of `tensor` divide the width, and `expert` the experts."""

    modules: dict[str, Any]  # those of the decoder layer that make up the block
    experts: Any

    def __init__(
        self,
        checkpoint: Path,
        layer: int,
        device: str,
        dtype: torch.dtype,
        backend: str,
        tensor: Group,
        expert: Group,
    ) -> None:
        settings = files.read_config(checkpoint)
        self.layer, self.family = layer, settings["model_type"]
        require(self.family in MODELS, f"the adapter has no SGLang model for {self.family}")
        settings = files.with_expert_dtype(settings, files.moe_tensors(checkpoint, layer, self.family))
        self._settings = files.completed(settings, MODELS[self.family][1], tensor.size() * expert.size())
        self._checkpoint, self._device, self._dtype = checkpoint, torch.device(device), dtype
        self._backend, self._tensor, self._expert = backend, tensor, expert
        self._shared_experts: dict[str, Any] = {}
        self._loader = DefaultModelLoader(LoadConfig())

    def load(self, weights: Weights, check: Callable[[Any], None]) -> None:
        """`check` gets the experts once they are built, before any weight is read."""
        with files.config_folder(self._checkpoint, self._settings) as folder:
            with self.current(), declared_refusals("sglang", any_check=True):
                _import_model_class(self.family)
                dtype = str(self._dtype).removeprefix("torch.")
                self.config = ModelConfig(folder, trust_remote_code=False, dtype=dtype)
                # Many of its models have no pipeline stages, so earlier layers are built and emptied.
                self.config.hf_config.num_hidden_layers = self.layer + 1
                layout = resolve_model_shared_experts(self.config, self._loader.load_config)
                self._shared_experts = {"shared_experts": layout}
            with self.current(), without_attention("sglang"), declared_refusals("sglang", any_check=True):
                device = DeviceConfig(self._device.type)
                self.model = self._loader.construct_model(model_config=self.config, device_config=device)
        self.modules, self.experts = keep_only_moe_block(self.model, self.layer, self.family, FusedMoE)
        check(self.experts)
        self._fill(weights)

    def load_again(self, weights: Weights) -> None:
        """As its `update_weights_from_disk` does."""
        with self.current():
            self._loader.restore_weights_before_loading(self.model, self._device)
        self._fill(weights)

    def _fill(self, weights: Weights) -> None:
        with self.current(), set_default_torch_dtype(self._dtype):
            self._loader.load_weights_and_postprocess(self.model, weights(), self._device)

    def _topology(self) -> dict[str, Any]:
        tensor, expert = self._tensor, self._expert
        everyone = Group(
            tensor.world_size * expert.world_size, expert.rank() * tensor.world_size + tensor.rank()
        )
        groups = {"tp": everyone, "attn_tp": everyone, "moe_tp": tensor, "moe_ep": expert}
        groups |= dict.fromkeys(("attn_cp", "moe_dp", "pp"), Group())
        fields: dict[str, Any] = {"attn_dp_size": 1, "attn_dp_rank": 0}
        for name, group in groups.items():
            fields |= {f"{name}_group": group, f"{name}_size": group.size(), f"{name}_rank": group.rank()}
        return fields

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this rank's arguments and groups SGLang's global ones."""
        arguments = get_context().override_server_args(
            cuda_graph_config=CudaGraphConfig(),
            moe_runner_backend=self._backend,
            _moe_runner_backend_explicitly_set=self._backend != "auto",
        )
        with ExitStack() as stack:
            stack.enter_context(declared_refusals("sglang"))
            stack.enter_context(arguments)
            stack.enter_context(get_parallel().override(**self._topology()))
            stack.enter_context(get_model().override(**self._shared_experts))
            # torch.compile keeps only a function's first few variants, so bits would depend on earlier cases.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self._device.type == "cpu":
                stack.enter_context(without_accelerator())
            initialize_moe_config()
            yield
