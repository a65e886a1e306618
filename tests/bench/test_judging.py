"""Nothing is timed that has not passed."""

from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, TARGETS

from moehunt.cases.benchmarks import BenchConfig, parse_cell
from moehunt.cases.stage_benchmarks import STAGES
from moehunt.harness.execute.loop import Context, load_functions, use_device
from moehunt.harness.execute.timing.handlers import TimingHandlers
from moehunt.harness.execute.timing.verify import judge_output
from moehunt.harness.execute.timing.workloads import LayerWeights
from moehunt.harness.jobs import TimeJob
from moehunt.harness.judge.raised import Failed, Refused
from moehunt.harness.ops.layer import compare
from moehunt.harness.ops.layer.compare import LayerOracle
from moehunt.harness.ops.layer.op import LayerOp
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


def time_of(target, cell=CELL, device=DEVICE):
    """What a worker answers to a `TimeJob`, but in this process."""
    device, runtime = use_device(device), SimpleNamespace(interpreter_flaw="")
    context = Context(None, runtime, device, lambda stage: None, None, target, load_functions(target, device))
    return TimingHandlers(context).time(TimeJob(cell.case, 0, cell))


@pytest.fixture
def time_with(tmp_path):
    def make(line, ending=""):
        file = tmp_path / f"{tmp_path.name}.py"
        file.write_text(TARGET.format(line) + ending)
        return time_of(f"{file}:layer")

    return make


@pytest.fixture
def problem():
    return LayerWeights(CELL.layer, "cpu").problem(CELL.case)


def exact(problem):
    return expectation.Expectation(problem).output.value.bfloat16()


def test_the_judge_checks_every_chunk_and_computes_each_once(problem, monkeypatch):
    right, chunks, forward = exact(problem), [], expectation.forward
    share = LayerOracle(problem).compare([right]).error_ratio
    monkeypatch.setitem(compare._LARGEST_CHUNK, "cpu", 8 * 2 * 32)
    monkeypatch.setattr(expectation, "forward", lambda *given: chunks.append(1) or forward(*given))
    op = LayerOp(CELL.case, problem, keep_reference=True)
    assert judge_output(op, right) == pytest.approx(share)
    right[-1, -1] += 1  # in place: what passed must have been remembered by value
    with pytest.raises(Failed) as wrong:
        judge_output(op, right)
    assert (wrong.value.failure.check, op.compare([{"output": right}]).error_ratio > 1) == ("budget", True)
    assert "token 23, column 31" in wrong.value.failure.evidence
    with pytest.raises(Failed) as wide:
        judge_output(op, right.float())
    assert wide.value.failure.check == "output"
    assert len(chunks) == 3


def test_the_judge_takes_smaller_chunks_when_memory_is_short(problem, monkeypatch):
    def short_of_memory(oracle, outputs, best=LayerOracle._best):
        if oracle._elements > 2**21:
            raise torch.OutOfMemoryError
        return best(oracle, outputs)

    monkeypatch.setattr(LayerOracle, "_best", short_of_memory)
    assert judge_output(LayerOp(CELL.case, problem, keep_reference=True), exact(problem)) <= 1


def test_a_correct_target_is_timed():
    assert time_of("torch") > 0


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
def test_a_wrong_target_gets_no_time(time_with, line, cause):
    with pytest.raises(Failed, match=cause):
        time_with(line)


@on_cpu
@pytest.mark.parametrize("factor", [1 + 2**-7, 100])
def test_with_atomics_the_timed_output_is_judged_again(time_with, factor):
    target = f"out[0, 0] *= {factor} if calls > 1 else 1", "layer.supports = {'atomics': True}"
    if factor < 2:
        assert time_with(*target) > 0
    else:
        with pytest.raises(Failed, match="outside its error budget"):
            time_with(*target)


@pytest.mark.skipif(DEVICE != "cpu", reason="Triton is compiled here")
def test_interpreted_kernels_are_refused_before_a_real_layer_is_generated(monkeypatch):
    drawn, draw = [], LayerWeights._generate
    monkeypatch.setattr(
        LayerWeights, "_generate", lambda self, case: drawn.append(case.hidden) or draw(self, case)
    )
    with pytest.raises(Refused, match="interpreter"):
        time_of("triton", parse_cell("qwen3-30b:bf16:16:even"), "cpu")
    assert drawn == [128]


@pytest.mark.gpu
def test_a_target_that_waits_for_the_gpu_is_refused_and_the_next_is_timed(time_with):
    with pytest.raises(Refused, match="waits for the GPU"):
        time_with("out.sum().item()")
    assert time_of("torch") > 0


@on_cpu
@pytest.mark.parametrize("stage", list(STAGES)[1:])
def test_a_correct_stage_is_timed(stage):
    assert time_of(f"{TARGETS}/stages.py:{STAGES[stage]}", parse_cell(f"4x2x128x64:bf16:6:even:{stage}")) > 0


ROUTER = """
calls = 0
def router(router_logits, top_k, renormalize):
    global calls
    calls += 1
    top, ids = router_logits.topk(top_k)
    return top.softmax(1).roll(calls, 1), (ids.roll(calls, 1) + {}) % 4
"""


@on_cpu
def test_each_output_of_a_stage_must_repeat_but_in_any_valid_order(tmp_path):
    cell = parse_cell("4x2x32x32:bf16:6:even:router")
    (tmp_path / "reorders.py").write_text(ROUTER.format(0))
    (tmp_path / "drifts.py").write_text(ROUTER.format("(calls > 14)"))  # once it is being timed
    assert time_of(f"{tmp_path}/reorders.py:router", cell) > 0
    with pytest.raises(Failed, match="other bits"):
        time_of(f"{tmp_path}/drifts.py:router", cell)


WEIGHTS_ONLY = """
from moehunt.harness.adapters.torch.grouped_mm import grouped_mm
def layer(hidden_states, w1, w2, w1_scale, w2_scale, per_act_token, router_logits, top_k, renormalize):
    weights = ((w.float() * scale).to(hidden_states.dtype) for w, scale in ((w1, w1_scale), (w2, w2_scale)))
    return grouped_mm(hidden_states, *weights, router_logits, top_k, renormalize)
layer.supports = {{"conventions": {}}}
"""


@on_cpu
def test_a_convention_is_timed_only_if_it_is_declared(tmp_path):
    cell = parse_cell("4x2x32x32:fp8-channel:24:even")
    cell = BenchConfig(cell.name, cell.case.replace(dtype="fp32"))  # so that the budget is narrow
    (tmp_path / "declares.py").write_text(WEIGHTS_ONLY.format(["unquantized_inputs"]))
    (tmp_path / "conceals.py").write_text(WEIGHTS_ONLY.format([]))
    assert time_of(f"{tmp_path}/declares.py:layer", cell) > 0
    with pytest.raises(Failed, match="outside its error budget"):
        time_of(f"{tmp_path}/conceals.py:layer", cell)


BACKWARD = parse_cell("4x2x32x32:bf16:24:even:backward")


def written(tmp_path, line):
    file = tmp_path / f"{tmp_path.name}.py"
    file.write_text(TARGET.format(line))
    return f"{file}:layer"


@pytest.mark.parametrize("name", ["backward", "gemm1:backward"])
def test_a_backward_pass_is_timed(name):
    cell = parse_cell(f"4x2x32x32:bf16:24:even:{name}")
    assert str(cell.name).endswith(f"even:{name}")
    assert time_of("torch" if cell.whole is None else "torch-stages", cell) > 0


def test_a_right_output_with_a_wrong_gradient_is_not_timed(tmp_path):
    target = written(tmp_path, "out = grouped_mm(hidden_states, w1, w2.detach(), router_logits, top_k, True)")
    assert time_of(target) > 0
    with pytest.raises(Failed) as wrong:
        time_of(target, BACKWARD)
    assert wrong.value.failure.gradient == "w2"
