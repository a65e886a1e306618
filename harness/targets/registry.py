"""The targets that have a name: moehunt's adapters, and those that installed packages add."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Any

from moehunt.cases.errors import InvalidInput

ENTRY_POINT_GROUP = "moehunt.targets"


@dataclass(frozen=True)
class Package:
    name: str  # as pip knows it
    module: str

    def is_installed(self) -> bool:
        return find_spec(self.module) is not None

    def version(self) -> str:
        try:
            return metadata.version(self.name)
        except metadata.PackageNotFoundError:  # a checkout on PYTHONPATH
            return "(no version)"


@dataclass(frozen=True)
class Adapter:
    place: str  # package.module:name
    packages: tuple[Package, ...]  # it uses the first that is installed; the last is the one to install
    summary: str
    needs_gpu: bool = False
    slow_import: bool = False  # the fork server imports it once, for all workers
    compiles: bool = True  # on a GPU, a call may first build a kernel, so it gets longer to answer
    unchecked_on_cpu: str = ""  # the package's code that a run without a GPU replaces or skips
    also_needs: tuple[Package, ...] = ()

    def installed(self, is_there: Callable[[Package], bool] = Package.is_installed) -> Package | None:
        return next(filter(is_there, self.packages), None) if all(map(is_there, self.also_needs)) else None

    @property
    def install_command(self) -> str:
        return "pip install " + " ".join(each.name for each in (self.packages[-1], *self.also_needs))


def _own(place: str, summary: str, *packages: str, **traits: Any) -> Adapter:
    needed = tuple(Package(name, name.replace("-", "_")) for name in packages)
    return Adapter(f"moehunt.harness.adapters.{place}", needed, summary, **traits)


OWN = {
    "triton": _own("builtin.layer:ENTRIES", "moehunt's own kernels", "triton"),
    "triton-stages": _own("builtin.stages:ENTRIES", "each launch of moehunt's own kernels", "triton"),
    "triton-ranks": _own("builtin.ranks:ENTRIES", "moehunt's own layer on a process group", "triton"),
    "transformers": _own(
        "transformers.blocks:load", "each family's MoE block", "transformers", compiles=False
    ),
    "transformers-ranks": _own(
        "transformers.expert_parallel:ENTRIES",
        "its expert parallelism",
        "transformers",
        slow_import=True,
        compiles=False,
    ),
    "transformers-experts": _own(
        "transformers.experts:ENTRIES",
        "its experts on plain tensors",
        "transformers",
        slow_import=True,
        compiles=False,
    ),
    "vllm": _own("vllm.functions:ENTRIES", "its routers, Triton experts and Marlin", "vllm", needs_gpu=True),
    "vllm-layer": _own(
        "vllm_layer.layer:load",
        "its models' MoE layers, from a checkpoint",
        "vllm",
        slow_import=True,
        unchecked_on_cpu="every backend but triton and emulation, and vLLM's CUDA kernels for the routers, "
        "the sort, the activation, the quantizers, the sum and quantized linear layers, which torch replaces",
    ),
    "vllm-stages": _own(
        "vllm_stages.stages:ENTRIES",
        "its routers, sort, activations, quantizer and sums",
        "vllm",
        needs_gpu=True,
    ),
    "deepgemm": _own(
        "deepgemm.grouped_gemm:ENTRIES", "its grouped GEMMs", "deep_gemm", "vllm", needs_gpu=True
    ),
    "marlin": _own("vllm.functions:marlin", "vLLM's Marlin alone", "vllm", needs_gpu=True),
    "triton_kernels": _own(
        "triton_kernels.matmul_ogs:ogs", "routing and matmul_ogs", "triton_kernels", "vllm", needs_gpu=True
    ),
    "torch": _own("torch.grouped_mm:ENTRIES", "a layer around _grouped_mm", "torch", compiles=False),
    "torch-stages": _own("torch.grouped_mm:grouped_gemm", "_grouped_mm alone", "torch", compiles=False),
    "megatron": Adapter(
        "moehunt.harness.adapters.megatron.stages:ENTRIES",
        (Package("megatron-core", "megatron"),),
        "its router, permute and unpermute",
        slow_import=True,
    ),
    "megatron-ranks": Adapter(
        "moehunt.harness.adapters.megatron.dispatchers:ENTRIES",
        (Package("megatron-core", "megatron"),),
        "its token dispatchers, on a process group",
        slow_import=True,
    ),
    "sglang": _own(
        "sglang.functions:ENTRIES",
        "its router and Triton experts",
        "sglang",
        slow_import=True,
        unchecked_on_cpu="SGLang's CUDA kernels for the activation, the sort, and the grouped and softmax "
        "routers. The torch softmax router that runs instead keeps a selection bias, which the CUDA one "
        "drops in 0.5.17 and 1.0.1",
    ),
    "sglang-layer": _own(
        "sglang_layer.layer:load",
        "its models' MoE layers, from a checkpoint",
        "sglang",
        slow_import=True,
        unchecked_on_cpu="every backend but triton, SGLang's CUDA routers, which its Triton router replaces, "
        "and its CUDA kernels for the sort, the activation, the quantizers, the sum and quantized linear "
        "layers, which torch replaces",
    ),
    "flashinfer": Adapter(
        "moehunt.harness.adapters.flashinfer.experts:ENTRIES",
        (Package("flashinfer-python", "flashinfer"),),
        "its CuTe kernels for Hopper, and cutlass_fused_moe",
        needs_gpu=True,
    ),
    "liger": _own("liger.experts:fused_experts", "its fused experts", "liger-kernel"),
    "sonicmoe": Adapter(
        "moehunt.harness.adapters.sonicmoe.layer:ENTRIES",
        (Package("sonic-moe", "sonicmoe"),),
        "its layer, with its own or a given routing",
        needs_gpu=True,
    ),
    "unsloth": _own(
        "unsloth.grouped_gemm:experts", "a layer around its grouped GEMM", "unsloth", needs_gpu=True
    ),
}


def _after_vllms_router(place: str, summary: str, package: Package) -> Adapter:
    vllm = (Package("vllm", "vllm"),)
    return Adapter(f"moehunt.harness.adapters.{place}", (package,), summary, needs_gpu=True, also_needs=vllm)


_FLASHINFER, _HUMMING = Package("flashinfer-python", "flashinfer"), Package("humming-kernels", "humming")
# A benchmark times one function of a target, so each of these is one kernel that a target in OWN also hunts.
FOR_TIMING = {
    "triton-function": _own("builtin.layer:FUNCTION", "fused_moe alone, on weights as given", "triton"),
    "vllm-deepgemm": _own(
        "vllm_backends.deepgemm:ENTRIES", "a layer on DeepGEMM, in bf16 and block FP8", "vllm", needs_gpu=True
    ),
    "vllm-cutlass": _own(
        "vllm_backends.cutlass:Fp8Channel", "its CUTLASS layer, in per-channel FP8", "vllm", needs_gpu=True
    ),
    "vllm-humming": _after_vllms_router(
        "vllm_backends.humming:ENTRIES", "vLLM's layer on Humming, in int4 and FP8", _HUMMING
    ),
    "flashinfer-cute": _after_vllms_router(
        "flashinfer.layer:Cute", "vLLM's router and its CuTe kernels", _FLASHINFER
    ),
    "flashinfer-atomic": _after_vllms_router(
        "flashinfer.layer:Atomic", "the same, with an atomic sum in the down GEMM", _FLASHINFER
    ),
}
# The fastest layers on Hopper, for `--all-peers`.
PEERS = (
    *("vllm", "vllm-deepgemm", "vllm-cutlass", "vllm-humming"),
    *("flashinfer-cute", "flashinfer-atomic", "sonicmoe", "triton_kernels"),
)


def shipped() -> dict[str, Adapter]:
    return OWN | FOR_TIMING


def added() -> list[tuple[str, Adapter]]:
    """What packages declare, read without importing them. Names may clash."""
    return sorted(map(_added, metadata.entry_points(group=ENTRY_POINT_GROUP)), key=lambda each: each[0])


def _added(point: metadata.EntryPoint) -> tuple[str, Adapter]:
    assert point.dist is not None
    place = "".join(point.value.partition("[")[0].split())  # extras may follow, and spaces are allowed
    package = Package(point.dist.name, place.partition(":")[0].partition(".")[0])
    return point.name, Adapter(place, (package,), f"an entry point for {place}")


def names() -> list[str]:
    return [*shipped(), *(name for name, _ in added())]


def module_to_preload(name: str) -> str:
    """Empty if each worker is to import the target by itself."""
    adapter = OWN.get(name)
    return adapter.place.partition(":")[0] if adapter and adapter.slow_import else ""


def find(name: str) -> Adapter | None:
    """No package can take the name of one of moehunt's own."""
    if name in shipped() or ":" in name:
        return shipped().get(name)
    found = [adapter for each, adapter in added() if each == name]
    if len({each.place for each in found}) > 1:
        ways = " or ".join(sorted(f"{each.place} (from {each.packages[0].name})" for each in found))
        raise InvalidInput(f"several packages add the target {name}; name one as {ways}")
    if found and ":" not in found[0].place:
        raise InvalidInput(
            f"target {name}: {found[0].packages[0].name}'s entry point is {found[0].place}, "
            "but must be package.module:name"
        )
    return found[0] if found else None
