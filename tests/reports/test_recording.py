"""What a run records for the history: its commit, and a picture of each wrong output."""

import subprocess
from pathlib import Path

import pytest
import torch
from support import SMALL, Judge, function

from moehunt.harness.provenance import provenance


def repository(folder, subject, file):
    (folder / file).parent.mkdir(parents=True)
    (folder / file).write_text("raise SystemExit('finding it must not run it')")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", subject]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.run([*git, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()


def test_the_commit_is_the_targets_or_else_the_working_directorys(tmp_path, monkeypatch):
    def recorded(target):
        facts = provenance(target, on_gpu=False)
        return [facts.get(name) for name in ("commit", "subject", "dirty")]

    theirs = repository(tmp_path / "theirs", "Fuse the <gate> é", "fused/kernel.py")
    ours = repository(tmp_path / "ours", "Ours", "notes/a.py")
    (tmp_path / "theirs/.venv/installed").mkdir(parents=True)
    (tmp_path / "loose.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "theirs")
    monkeypatch.syspath_prepend(tmp_path / "theirs/.venv")
    monkeypatch.chdir(tmp_path / "ours")
    for target in ("../theirs/fused/kernel.py:moe", "fused.kernel:moe"):
        assert recorded(target) == [theirs, "Fuse the <gate> é", "no"]
    for target in ("../loose.py:moe", "installed:moe", "vllm"):
        assert recorded(target) == [ours, "Ours", "no"]
    Path("notes/a.py").write_text("")
    assert recorded("notes/a.py:moe") == [ours, "Ours", "yes"]
    monkeypatch.chdir(tmp_path)
    assert recorded("loose.py:moe") == [None, None, None]


def test_the_error_map_shows_one_wrong_element_in_its_band():
    correct = function("minimal")

    def wrong(hidden_states, w1, w2, topk_weights, topk_ids):
        out = correct(hidden_states, w1, w2, topk_weights, topk_ids)
        out[9, 127], out[63, 0] = 1e6, torch.nan
        return out

    errors = Judge(wrong)(SMALL.replace(tokens=64, hidden=128, routing="given")).failure.errors
    marked = {
        (r, c): level for r, row in enumerate(errors.rows) for c, level in enumerate(row) if level != "0"
    }
    assert (errors.tokens, errors.columns, len(errors.rows), len(errors.rows[0])) == (64, 128, 32, 64)
    assert marked == {(4, 63): "4", (31, 0): "5"}


@pytest.mark.parametrize("inputs", ["fp8_tensor", "fp8_token"])
def test_the_error_map_of_a_quantized_layer_leaves_right_tokens_blank(inputs):
    last = "    return (y.unflatten(0, (tokens, top_k))"
    wrong = function("fp8", (last, f"    y[:top_k] *= -9\n{last}"))
    case = SMALL.replace(
        tokens=96, routing="given", format="fp8", weight_bits=8, weight_scales="tensor", input_quant=inputs
    )
    first, *others = Judge(wrong)(case).failure.errors.rows
    assert set(first) != {"0"}
    assert set("".join(others)) == {"0"}
