"""The operations that a target can compute: which parameters and case fields each one has.

This half of an op needs no torch. Its inputs and its check are in `moehunt.harness.ops`.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class OpSpec:
    required: tuple[str, ...]  # a function that names all of these parameters computes this op
    sizes: tuple[str, ...]  # the sizes of a case that it has; the others are 1
    dtype: str  # the case field with the dtype of its main input
    fields: tuple[str, ...] | None = None  # the other case fields that it has; None: all of them


# A function's op is the first one here whose required parameters it names.
OPS = {
    "layer": OpSpec(
        required=("hidden_states", "w1", "w2"),
        sizes=("tokens", "experts", "top_k", "hidden", "intermediate"),
        dtype="dtype",
    ),
    "router": OpSpec(
        required=("router_logits", "top_k"),
        sizes=("tokens", "experts", "top_k"),
        dtype="logits_dtype",
        fields=(
            "scoring_func",
            "renormalize",
            "num_expert_group",
            "topk_group",
            "group_score",
            "e_score_correction_bias",
            "routed_scaling_factor",
            "router_jitter_noise",
            "logit_values",
            "row_padding",
            "claim",
        ),
    ),
}
