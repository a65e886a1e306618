"""`moehunt check` on layers that the real quantization tools wrote.

MOEHUNT_CHECKPOINTS names a folder of checkpoints. Each has an expected.safetensors, as `--expect` takes it.
"""

import os
from pathlib import Path

import pytest
from support import moehunt

FOLDER = os.environ.get("MOEHUNT_CHECKPOINTS")
CHECKPOINTS = sorted(Path(FOLDER).resolve().iterdir()) if FOLDER else []

pytestmark = pytest.mark.skipif(not FOLDER, reason="MOEHUNT_CHECKPOINTS names no folder of checkpoints")


def test_the_folder_is_not_empty():
    assert CHECKPOINTS


@pytest.mark.parametrize("checkpoint", CHECKPOINTS, ids=[each.name for each in CHECKPOINTS])
def test_the_reference_and_the_kernels_agree_with_the_recorded_output(checkpoint, tmp_path):
    ran = moehunt(tmp_path, "check", checkpoint, "--expect", checkpoint / "expected.safetensors")
    assert ran.code == 0, ran
