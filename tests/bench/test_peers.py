import gc
import weakref
from importlib.util import find_spec

import pytest
import torch
from support import Judge

from moehunt.cases.errors import InvalidInput
from moehunt.harness.adapters.prepared import once_per_weight
from moehunt.harness.adapters.torch.grouped_mm import grouped_mm
from moehunt.harness.targets.resolve import import_target


def test_the_torch_target_passes_a_hunt():
    judge = Judge(grouped_mm)
    verdicts = [judge(case) for case in judge.cases(25)]
    assert [each.failure for each in verdicts if each.failure] == []
    assert sum(each.outcome == "passed" for each in verdicts) >= 20


def test_a_weight_is_prepared_once_until_it_changes_and_is_not_kept_alive():
    scaled, weight, scale = once_per_weight(torch.mul), torch.ones(2), torch.tensor(2.0)
    first = scaled(weight, scale)
    assert scaled(weight, scale) is first
    weight += 1
    assert scaled(weight, scale).tolist() == [4, 4]
    assert scaled(weight, torch.tensor(3.0)).tolist() == [6, 6]
    result = weakref.ref(scaled(weight, scale))
    del weight
    gc.collect()
    assert result() is None


@pytest.mark.skipif(bool(find_spec("vllm") or find_spec("triton_kernels")), reason="a peer is installed")
@pytest.mark.parametrize("target", ["marlin", "triton_kernels"])
def test_a_missing_peer_is_named(target):
    with pytest.raises(InvalidInput, match=r"(?i)vllm"):
        import_target(target)
