"""Nothing is timed that has not passed."""

import pytest
import torch
from support import DEVICE

from moehunt.harness.bench.cells import parse_cell
from moehunt.harness.bench.referee import Referee
from moehunt.harness.bench.rig import Rig
from moehunt.harness.bench.stopwatch import Failed, Refused, Stopwatch
from moehunt.harness.ops.layer import compare
from moehunt.harness.ops.layer.compare import LayerOracle
from moehunt.reference import expectation

CELL = parse_cell("4x2x32x32:bf16:24:even")
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it counts calls, which a graph replays unseen")
TARGET = """
from moehunt.harness.adapters.torch.grouped_mm import grouped_mm
calls = 0
def layer(hidden_states, w1, w2, router_logits, top_k, renormalize):
    global calls
    calls += len(hidden_states) > 1  # not the miniature that looks for interpreted kernels
    out = grouped_mm(hidden_states, w1, w2, router_logits, top_k, renormalize)
    {}
    return out
"""


@pytest.fixture
def stopwatch(tmp_path):
    def make(line, ending=""):
        file = tmp_path / f"{tmp_path.name}.py"
        file.write_text(TARGET.format(line) + ending)
        return Stopwatch(f"{file}:layer", CELL, DEVICE)

    return make


@pytest.fixture
def problem():
    return Rig(CELL.layer, "cpu").problem(CELL.case)


def exact(problem):
    return expectation.Expectation(problem).output.value.bfloat16()


def test_the_referee_judges_every_chunk_and_computes_each_once(problem, monkeypatch):
    right, chunks, forward = exact(problem), [], expectation.forward
    share = LayerOracle(problem).compare([right]).error_ratio
    monkeypatch.setitem(compare._LARGEST_CHUNK, "cpu", 8 * 2 * 32)
    monkeypatch.setattr(expectation, "forward", lambda *given: chunks.append(1) or forward(*given))
    judge = Referee(problem).judge
    assert judge(right) == (None, pytest.approx(share))
    right[-1, -1] += 1  # in place: what passed must have been remembered by value
    failure, share = judge(right)
    assert (failure.check, share > 1) == ("budget", True)
    assert "token 23, column 31" in failure.evidence
    assert judge(right.float())[0].check == "output"
    assert len(chunks) == 3


def test_the_referee_takes_smaller_chunks_when_memory_is_short(problem, monkeypatch):
    def short_of_memory(oracle, outputs, best=LayerOracle._best):
        if oracle._elements > 2**21:
            raise torch.OutOfMemoryError
        return best(oracle, outputs)

    monkeypatch.setattr(LayerOracle, "_best", short_of_memory)
    assert Referee(problem).judge(exact(problem))[0] is None


def test_a_stopwatch_times_a_correct_target():
    watch = Stopwatch("torch", CELL, DEVICE)
    assert 0 < watch.share <= 1
    assert watch.sample() > 0


@on_cpu
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("out[-1] *= 1.2", "outside its error budget"),
        ("out = out.float()", "dtype"),
        ("hidden_states.zero_()", "it changed hidden_states"),
        ("1 / 0", "ZeroDivisionError"),
        ("out[0, 0] *= 1 + (calls > 1) / 128", "other bits"),
        ("out[0, 0] *= 1 + (calls > 13) / 128", "other bits"),  # only once it is being timed
        ("out[0, 0] /= calls != 5", "not finite"),  # on an input that is not the judged one
    ],
)
def test_a_wrong_target_gets_no_time(stopwatch, line, cause):
    with pytest.raises(Failed, match=cause):
        stopwatch(line)


@on_cpu
@pytest.mark.parametrize("factor", [1 + 2**-7, 100])
def test_with_atomics_the_timed_output_is_judged_again(stopwatch, factor):
    target = f"out[0, 0] *= {factor} if calls > 1 else 1", "layer.supports = {'atomics': True}"
    if factor < 2:
        assert stopwatch(*target).sample() > 0
    else:
        with pytest.raises(Failed, match="outside its error budget"):
            stopwatch(*target)


@pytest.mark.skipif(DEVICE != "cpu", reason="Triton is compiled here")
def test_interpreted_kernels_are_refused_before_a_real_layer_is_drawn(monkeypatch):
    drawn, draw = [], Rig._drawn
    monkeypatch.setattr(Rig, "_drawn", lambda rig, case: drawn.append(case.hidden) or draw(rig, case))
    with pytest.raises(Refused, match="interpreter"):
        Stopwatch("triton", parse_cell("qwen3-30b:bf16:16:even"), "cpu")
    assert drawn == [128]


@pytest.mark.gpu
def test_a_target_that_waits_for_the_gpu_is_refused_and_the_next_is_timed(stopwatch):
    with pytest.raises(Refused, match="waits for the GPU"):
        stopwatch("out.sum().item()")
    assert Stopwatch("torch", CELL, DEVICE).sample() > 0
