"""From a model's name or config to its layer, and to one rank's share of that."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from moehunt.cases.case import Case
from moehunt.cases.checkpoints.families import Family
from moehunt.cases.checkpoints.folder import is_hub_id
from moehunt.cases.checkpoints.model_config import family_spec
from moehunt.cases.checkpoints.summary import summarize
from moehunt.cases.errors import InvalidInput, unknown
from moehunt.cases.fields import unflatten
from moehunt.cases.formats.table import FORMATS
from moehunt.cases.models.table import MODELS, OTHER_INPUT_GROUP, OTHER_SHARED_FORMAT
from moehunt.cases.scheme import DENSE

_MOST_BYTES_FOR_TWO_WORKERS = 2**32


@dataclass(frozen=True)
class Model:
    """A model's MoE layer. `case` has no tokens, and `notes` says where it differs from the real one."""

    name: str
    case: Case
    notes: tuple[str, ...] = ()

    @property
    def workers(self) -> int:
        """How many to hunt with by default. Each holds its own copies of the weights."""
        return 2 if weight_bytes(self.case) <= _MOST_BYTES_FOR_TWO_WORKERS else 1

    def on_ranks(self, tp_size: int, ep_size: int) -> "Model":
        """One of `tp_size` tensor-parallel ranks' share as a layer of its own, on `ep_size` ranks.

        A share that would cut a group of quantized weights is padded to whole groups.
        """
        case, notes, widths = self.case, list(self.notes), {}
        if ep_size > case.experts:
            raise InvalidInput(f"{ep_size} ranks cannot share {self.name}'s {case.experts} experts")
        for name in ("intermediate", "shared_intermediate") if tp_size > 1 else ():
            if whole := getattr(case, name):
                if whole % tp_size:
                    raise InvalidInput(f"{tp_size} ranks cannot share {self.name}'s {name} size, {whole}")
                widths[name] = round_up(whole // tp_size, width_unit(case))
                if widths[name] != whole // tp_size:
                    notes.append(f"a rank's {name} of {whole // tp_size} is padded to {widths[name]}")
        return replace(self, case=case.replace(**widths, ep_size=ep_size), notes=tuple(notes))


def find_model(source: str) -> Model:
    """The layer of `source`: a name in the table, a config.json, or a folder or a hub id that has one.

    Raises:
        InvalidInput: There is no such model, or it needs something that is not supported.
    """
    if row := MODELS.get(source):
        case = unflatten({"tokens": 0, "dtype": "bf16", "routing": "router"} | row.fields)
        return Model(source, case, row.notes)
    if not source or not (Path(source).exists() or is_hub_id(Path(source))):
        raise InvalidInput(f"{unknown('model', source, MODELS)} (or give a config.json or a hub id)")
    summary = summarize(source)
    case, routed, notes = summary.case, summary.routed, list(summary.notes)
    if case.scheme.input_group != routed.input_group:
        notes.append(OTHER_INPUT_GROUP.format(case.scheme.input_group, routed.input_group))
    if case.shared_experts and summary.shared == DENSE != routed:
        case = case.replace(left_unquantized="shared")
    elif case.shared_experts and summary.shared not in (routed, case.shared_scheme):
        notes.append(OTHER_SHARED_FORMAT)
    if (generated := family_spec(case, {}).zero_experts) != summary.model.spec.zero_experts:
        notes.append(f"{generated} zero experts are generated, not {summary.model.spec.zero_experts}")
    return Model(source, case.replace(joint_order=case.act_order), tuple(notes))


def family_only_features(family: Family) -> list[str]:
    """What the layers of `family` compute that no case field says, and so no plain function is given."""
    features = {
        "zero experts": family.zero_experts_key,
        "a scale for each expert": "expert_scale" in family.tensors,
        "a shared expert without the activation's limit": not family.clamps_shared,
    }
    return [name for name, present in features.items() if present]


def weight_bytes(case: Case) -> int:
    """Of the routed experts, without their scales."""
    bits = case.weight_bits or (32 if case.dtype == "fp32" else 16)
    stored_bits = 8 if case.format == "int" else bits
    matrices = case.experts * (3 if case.spec.activation.gated else 2)
    return matrices * case.spec.expert_width * case.intermediate * stored_bits // 8


def width_unit(case: Case) -> int:
    """A width that is a multiple of this fills whole packed words, groups and blocks."""
    return math.lcm(FORMATS[case.format].multiple, case.group_size or 1, case.block_rows or 1)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
