"""One pipeline stage of a vLLM model, which holds one MoE block, built and filled by vLLM's own loader."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from vllm.config import KernelConfig, LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import ModelRegistry
from vllm.utils.torch_utils import current_stream
from vllm.v1.worker.workspace import init_workspace_manager

from moehunt.harness.adapters import engine_checkpoint as files
from moehunt.harness.adapters.declaring import declared_refusals, require
from moehunt.harness.adapters.engine_model import Group, keep_only_moe_block, without_attention
from moehunt.harness.adapters.torch_operators import without_accelerator
from moehunt.harness.adapters.vllm_layer.families import ARCHITECTURES, CORE

Weights = Callable[[], Iterator[tuple[str, Tensor]]]


@cache
def import_model_class(architecture: str) -> None:
    """Until it is registered as a class, vLLM inspects a model by importing it in a subprocess."""
    if architecture not in ModelRegistry.models:
        architecture = "TransformersMoEForCausalLM"  # which vLLM then falls back to
    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


def import_usual_modules() -> None:
    """Those that vLLM imports on first use, so that forked workers need not. A case reports what fails."""
    get_quantization_config("fp8")
    for architecture in (*CORE.values(), "Cohere2MoeForCausalLM"):  # custom routers import the last
        with suppress(ImportError, NotImplementedError):
            import_model_class(architecture)


@contextmanager
def _loading_stream(device: str, ranks: int) -> Iterator[None]:
    """The stream on which a server loads, whatever this process has run before.

    vLLM leaves the default stream for one of its own when it first asks for it. With several ranks that is as
    it sets up NCCL, and with one only after loading.
    """
    own = None if device == "cpu" else current_stream()
    if own is None or ranks > 1:
        yield
        return
    default = torch.cuda.default_stream()
    default.wait_stream(own)
    with torch.cuda.stream(default):
        yield
    own.wait_stream(default)


class _Loader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, stage: "Stage", weights: Weights, check: Callable[[Any], None]) -> None:
        super().__init__(LoadConfig())
        self._stage, self.weights, self._check = stage, weights, check

    def load_model(self, *arguments: Any) -> Any:
        with patch.object(base_loader, "initialize_model", self._initialize):  # older releases have no hook
            return super().load_model(*arguments)

    def _initialize(self, *arguments: Any, **keywords: Any) -> nn.Module:
        with without_attention("vllm"), declared_refusals("vllm", any_check=True):
            model: nn.Module = initialize_model(*arguments, **keywords)
        stage = self._stage
        stage.modules, stage.runner = keep_only_moe_block(model, stage.layer, stage.family, MoERunner)
        self._check(stage)
        return model

    def get_all_weights(self, *_: Any) -> Iterator[tuple[str, Tensor]]:
        return self.weights()


class Stage:
    """One rank's MoE block of `layer`. With `expert_parallel`, the ranks divide the experts among them."""

    modules: dict[str, Any]  # those of the decoder layer that make up the block
    runner: Any

    def __init__(
        self,
        checkpoint: Path,
        layer: int,
        dtype: torch.dtype,
        backend: str,
        ranks: Group,
        expert_parallel: bool,
    ) -> None:
        settings = files.read_config(checkpoint)
        self.layer, self.family, self._ranks = layer, settings["model_type"], ranks
        require(self.family in ARCHITECTURES, f"the adapter has no vLLM model for {self.family}")
        settings = files.with_expert_dtype(settings, files.moe_tensors(checkpoint, layer, self.family))
        self._settings = files.completed(settings, ARCHITECTURES[self.family], ranks.world_size)
        self._checkpoint, self._dtype, self._backend = checkpoint, dtype, backend
        self._expert_parallel = expert_parallel

    def load(self, weights: Weights, device: str, check: Callable[[Any], None]) -> None:
        """`check` gets this stage once it is built, before any weight is read."""
        with declared_refusals("vllm"):
            import_model_class(self._settings["architectures"][0])
        init_workspace_manager(torch.device(device))
        with files.config_folder(self._checkpoint, self._settings) as folder:
            with declared_refusals("vllm", any_check=True):
                self.config = self._configured(folder)
            self._loader = _Loader(self, weights, check)
            with self._current(), _loading_stream(device, self._ranks.world_size):
                self.model = self._loader.load_model(self.config, self.config.model_config)

    def load_again(self, weights: Weights) -> None:
        """In place, as after a step of reinforcement learning."""
        require(hasattr(self._loader, "reload_model"), "this vLLM's loader has no reload_model")
        self._loader.weights = weights
        with self._current():
            self._loader.reload_model(self.config, self.config.model_config, self.model)

    @contextmanager
    def forwarding(self, tokens: int) -> Iterator[None]:
        with self._current(), set_forward_context(None, self.config, num_tokens=tokens):
            yield

    def _configured(self, folder: str) -> Any:
        model = ModelConfig(folder, dtype=self._dtype, skip_tokenizer_init=True, enforce_eager=True)
        config = VllmConfig(model_config=model, kernel_config=KernelConfig(moe_backend=self._backend))
        # Set afterwards, since its checks would ask for as many GPUs, and for heads that the ranks divide.
        config.parallel_config.tensor_parallel_size = self._ranks.world_size
        config.parallel_config.enable_expert_parallel = self._expert_parallel
        return config

    @contextmanager
    def _current(self) -> Iterator[None]:
        """Makes this rank's config and groups vLLM's global ones. It is the middle stage of three."""
        groups: dict[str, Any] = dict.fromkeys(("_DP", "_PCP", "_DCP"), Group()) | {"_PP": Group(3, 1)}
        groups |= dict.fromkeys(("_TP", "_EP"), self._ranks)
        later = self.config.model_config.get_total_num_hidden_layers() - self.layer - 1
        with (
            patch.multiple(parallel_state, **groups),
            patch.dict(os.environ, VLLM_PP_LAYER_PARTITION=f"{self.layer},1,{later}"),
            set_current_vllm_config(self.config),
            # torch.compile keeps only a function's first few variants, so bits would depend on earlier cases.
            torch.compiler.set_stance("force_eager"),
            without_accelerator() if self.config.device_config.device_type == "cpu" else nullcontext(),
            declared_refusals("vllm"),
        ):
            yield
