"""The `triton-ranks` target: the built-in layer with a `process_group`."""

from moehunt.cases.checkpoints.families import FAMILIES
from moehunt.cases.fields import OPTIONS
from moehunt.harness.adapters.builtin.layer import _COMMON, declared
from moehunt.kernels import moe

_ON_RANKS = _COMMON | {"process_group": True, "claims": ["independent_tokens"]}

ENTRIES = (
    declared(
        moe.fused_moe, **_ON_RANKS, scoring_func=OPTIONS["scoring_func"], format=["unquantized", "fp8", "int"]
    ),
    declared(
        moe.load,
        **_ON_RANKS,
        family=list(FAMILIES),
        format=OPTIONS["format"],
        routing=OPTIONS["routing"],
        hash_routing=OPTIONS["hash_routing"],
        backward=False,
    ),
)
