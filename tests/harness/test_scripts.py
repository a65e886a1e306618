"""A script shows its finding without moehunt, and passes once the target is mended."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support import DEVICE, SMALL, edited, moehunt

from moehunt.cases.versioned import store
from moehunt.harness import adapters
from moehunt.harness.execute.check import CaseRunner
from moehunt.harness.execute.reproducer import literals
from moehunt.harness.jobs import CheckJob, RoundingQuery, Script, ScriptJob
from moehunt.harness.targets.resolve import ADAPTERS, import_target
from moehunt.harness.targets.target import make_target
from moehunt.reports.records.findings import CaseFile, Failure, printable
from moehunt.reports.records.known import KnownFinding, save_known

GIVEN = SMALL.replace(routing="given")
BF16 = GIVEN.replace(dtype="bf16", top_k=3, hidden=64)
TINY = GIVEN.replace(tokens=2, experts=2, hidden=4, intermediate=4)
FP8 = TINY.replace(format="fp8", weight_bits=8, weight_scales="channel", input_quant="fp8_token")
TIED = SMALL.replace(experts=8, top_k=3, logit_values="tied")
GPTQ = SMALL.replace(
    routing="router",
    family="qwen3_moe",
    format="gptq_v2",
    weight_bits=4,
    weight_scales="group",
    group_size=16,
).replace(dtype="fp16", tp_size=2, files=3)
RESULT = "return results.float().sum(1).to(dtype)"
CAST = ("* topk_weights[tokens", "* topk_weights.to(dtype)[tokens")
DECODE_CAST = (CAST[0], "* (topk_weights.to(dtype) if len(topk_ids) == 1 else topk_weights)[tokens")
SECOND_BEST = ("ranks.topk(top_k).indices", "ranks.topk(top_k + 1).indices[:, 1:]")
LAST_WINS = (
    "ids = ranks.topk(top_k).indices",
    "ids = ranks.shape[1] - 1 - ranks.flip(1).argsort(dim=1, descending=True, stable=True)[:, :top_k]",
)
WRONG = Failure(check="budget", kind="wrong result", summary='it says """ and \\N')


def before_result(statement):
    return RESULT, f"{statement}\n    {RESULT}"


def kept(name):
    """Its first value is used in every later call."""
    first = f"{name} = minimal.__dict__.setdefault('kept', {name}.clone())"
    signature = "def minimal(hidden_states, w1, w2, topk_weights, topk_ids):"
    return signature, f"{signature}\n    {first}"


class Bench:
    """A target's file, and scripts for it that run in this process."""

    def __init__(self, folder, capsys):
        self.folder, self.script, self._capsys = folder, folder / "repro.py", capsys

    def edit(self, *edits, file="correct.py"):
        (self.folder / "scripted.py").write_text(edited(*edits, file=file))
        sys.modules.pop("scripted", None)

    def write(self, name, case, failure=None, pinned=None, after=(), file=None):
        target = name if name in ADAPTERS else f"{file or self.folder / 'scripted.py'}:{name}"
        entries = [make_target(each, gpu=DEVICE == "cuda") for each in import_target(target)]
        trials, after = CaseRunner(entries, DEVICE), tuple(CheckJob(each, 0) for each in after)
        request = CheckJob(case, 0, rounding=RoundingQuery(pinned=pinned))
        failure = failure or [*map(trials.run, (*after, request))][-1].failure
        script = Script(
            path=self.script,
            name="F",
            target=target,
            failure=failure,
            after=after,
            environment={"moehunt": "1", "torch": "2", "cuda": "13"},
        )
        assert trials.write_script(ScriptJob(case, 0, request, script)).is_file()
        return failure

    def run(self):
        sys.modules.pop("scripted", None)
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(self.script), run_name="__main__")
        return ended.value.code, self._capsys.readouterr().out


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield Bench(tmp_path, capsys)
    sys.modules.pop("scripted", None)


def imported(source):
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    return {getattr(node, "module", each.name).partition(".")[0] for node in nodes for each in node.names}


@pytest.mark.parametrize(
    ("name", "edit", "case", "check", "words"),
    [
        ("minimal", ("gate, up = y.chunk", "up, gate = y.chunk"), TINY, "budget", "2 of 2 rows are wrong"),
        ("minimal", before_result("results[-1, 0, -1] += 1e-4"), GIVEN, "budget", "output[15, 31] is"),
        ("in_fp32", SECOND_BEST, TIED, "budget", "rows are wrong"),
        ("fp8", ("if per_token else", "if False else"), FP8, "budget", "right is"),
        ("minimal", (RESULT, RESULT + " / 0 * 0"), TINY, "finite", "is nan; right is"),
        ("minimal", (RESULT, "return results[9]"), TINY.replace(tokens=0), "exception", "raised IndexError"),
        ("minimal", (RESULT, RESULT + ".double()"), TINY, "output", "torch.float64"),
        (
            "minimal",
            ("new_zeros", "new_empty"),
            GIVEN.replace(empty_slots=True),
            "repeat",
            "is nan; right is",
        ),
        (
            "minimal",
            ("linear(hidden_states[", "linear(hidden_states.as_strided((2, 4), (4, 1))["),
            TINY.replace(row_padding=3),
            "repeat",
            "is nan; right is",
        ),
        (
            "minimal",
            (RESULT, RESULT + " * (1 + 2**-23 * (torch.rand(16, 1) < 0.5)).to(results)"),
            GIVEN,
            "repeat",
            "differ between two calls",
        ),
        ("minimal", before_result("w2[1, 2, 3] = 7"), TINY, "inputs", "changed w2: at [1, 2, 3] it is 7.0"),
        ("minimal", CAST, BF16, "rounding", "rounds as the first list says"),
        ("minimal", DECODE_CAST, BF16.replace(tokens=1), "rounding", "rounds as the first list says"),
        ("minimal", kept("topk_ids"), GIVEN, "budget", "rows are wrong"),
        ("minimal", kept("w2"), GIVEN.replace(claim="weight_updates"), "claim", "rows are wrong"),
        (
            "minimal",
            before_result("results = results * 0.99"),
            BF16.replace(tokens=128),
            "mean",
            "together they are further",
        ),
        (
            "minimal",
            (RESULT, RESULT + " + 0 * hidden_states.abs().max()"),
            GIVEN.replace(claim="independent_tokens"),
            "claim",
            "other rows hold NaN",
        ),
        (
            "minimal",
            (RESULT, RESULT + " * (1 + 2**-23 * (torch.arange(16)[:, None] % 2)).to(results)"),
            GIVEN.replace(claim="token_order"),
            "claim",
            "reordering the tokens",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_script_fails_until_the_target_is_mended(bench, name, edit, case, check, words):
    bench.edit(edit)
    assert bench.write(name, case).check == check
    assert imported(bench.script.read_text()) - sys.stdlib_module_names == {"torch"}
    code, printed = bench.run()
    assert (code, words in printed) == (1, True), printed
    bench.edit()
    assert bench.run()[0] == 0


@pytest.mark.parametrize("stage", ["combine", "second call"])
def test_a_stages_small_bias_shows_in_either_call(bench, stage):
    case = BF16.replace(op="combine", routing="logits", tokens=64, experts=16, top_k=8, intermediate=1)
    bench.edit(("terms.sum(1).to", "terms.sum(1).mul(1.01).to"), file="stages.py")
    bench.write("combine", case, Failure(check="mean", kind="precision", summary="", stage=stage))
    code, printed = bench.run()
    assert (code, "together they are further" in printed) == (1, True), printed
    bench.edit(file="stages.py")
    assert bench.run()[0] == 0


def test_a_changed_rounding_is_held_to_its_pin(bench):
    bench.edit(("activate(gate_up.float(), ", "activate(gate_up, "))
    pinned = dict.fromkeys(("gemm1", "product", "weighted_result"), "bf16")
    assert bench.write("minimal", BF16, pinned=pinned).check == "contract"
    assert bench.run()[0] == 1
    bench.edit()
    assert bench.run()[0] == 0


@pytest.mark.parametrize(
    "case", [TIED, TIED.replace(experts=32, top_k=8, logit_values="near_tied", logits_dtype="bf16")]
)
def test_either_side_of_a_tie_passes(bench, case):
    bench.edit()
    bench.write("in_fp32", case, WRONG)
    assert bench.run()[0] == 0
    bench.edit(LAST_WINS)
    assert bench.run()[0] == 0


def test_earlier_calls_come_first(bench):
    bench.edit(
        ("FP8 = ", "KEPT = {}\nFP8 = "),
        before_result('results = results * (KEPT.setdefault("x", dtype) == dtype)'),
    )
    bench.write("minimal", TINY, after=[TINY.replace(dtype="bf16")])
    assert bench.run()[0] == 1
    bench.write("minimal", TINY, WRONG)
    assert bench.run()[0] == 0


def test_a_loader_gets_its_checkpoint_and_its_ranks(bench, monkeypatch):
    monkeypatch.setattr(literals, "_LARGEST_EMBEDDED", 1000)
    bench.edit(("[tp_rank]", "[0]"), file="loader.py")
    assert bench.write("load", GPTQ).check == "budget"
    assert (bench.folder / "repro.zip").exists()
    assert bench.run()[0] == 1
    bench.edit(file="loader.py")
    assert bench.run()[0] == 0


def test_a_script_names_the_error_of_a_load(bench):
    bench.edit(('config["num_experts"]', 'config["no_such_key"]'), file="loader.py")
    bench.write("load", GPTQ)
    code, printed = bench.run()
    assert (code, "DEFECT: it raised KeyError" in printed) == (1, True)


def test_a_damaged_checkpoint_must_be_refused(bench):
    bench.edit(('range(config["num_experts"])', "range(0)"), file="loader.py")
    assert bench.write("load", GPTQ.replace(tp_size=1, damage="missing_expert")).check == "damage"
    assert bench.run()[0] == 1
    bench.edit(file="loader.py")
    assert bench.run()[0] == 0


def test_a_routing_function_and_positional_parameters_are_served(bench):
    custom = """def custom(hidden_states, w1, n=64, w2=None, /, *, router_logits, top_k, routing_function):
    assert n == 64
    return minimal(hidden_states, w1, w2, *routing_function(router_logits, top_k))


def minimal("""
    bench.edit(("def minimal(", custom))
    bench.write("custom", TINY.replace(routing="custom"), WRONG)
    assert bench.run()[0] == 0


@pytest.mark.parametrize(
    ("adapter", "case", "libraries"),
    [
        ("torch", SMALL.replace(dtype="bf16"), {"torch"}),
        ("triton", TINY, {"torch", "moehunt"}),
    ],
)
def test_an_adapters_script_runs(bench, adapter, case, libraries, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda", sys)  # NVIDIA's bindings, which are not the CUDA version
    bench.write(adapter, case, WRONG)
    assert bench.script.read_text().endswith('run(main, "torch")\n')
    assert imported(bench.script.read_text()) - sys.stdlib_module_names == libraries
    assert bench.run()[0] == 0


def test_every_adapter_can_be_copied():
    """Most cannot be imported here. A script copies an adapter, those that it names, and the helpers."""
    root = Path(adapters.__file__).parent
    files = [file for file in root.glob("**/*.py") if file.parent.name != "builtin"]
    assert len(files) > len(ADAPTERS)
    for file in files:
        for module in re.findall(r"^\s*(?:from|import) (moehunt\S*)", file.read_text(), re.MULTILINE):
            assert module.startswith(adapters.__name__) and "builtin" not in module, (file, module)


def test_the_runtime_is_whole_and_its_names_stay_apart(bench):
    bench.edit((RESULT, RESULT + " + 0 * hidden_states.abs().max()"))
    bench.write("minimal", GIVEN.replace(claim="independent_tokens"))
    command = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--no-cache",
        "--select",
        "F821",
        bench.script,
    ]
    checked = subprocess.run(command, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout
    body = ast.parse(bench.script.read_text()).body
    names = [each.name for each in body if isinstance(each, ast.FunctionDef | ast.ClassDef)]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("message", ["gemm\0\0", "j\udcfcrgen", 'a quote "', "a backslash \\"])
def test_any_message_stays_text(bench, message):
    bench.edit()
    bench.write("minimal", TINY, Failure(check="exception", kind="exception", summary=message))
    assert printable(message) in ast.get_docstring(ast.parse(bench.script.read_text()))
    assert bench.run()[0] == 0


def test_a_target_that_changes_directory_gets_its_script(bench, monkeypatch):
    monkeypatch.chdir(bench.folder)
    bench.edit((RESULT, f"__import__('os').chdir('/')\n    {RESULT} * 2"))
    bench.write("minimal", TINY, file="scripted.py")
    assert bench.run()[0] == 1


def test_replay_scripts_a_crash_a_hang_and_known_findings(tmp_path):
    dying = "if len(results) == 3: __import__('os').abort()\n    while len(results) == 5: pass"
    folder = tmp_path / "mes cas à part"
    folder.mkdir()
    (folder / "kernel.py").write_text(edited(before_result(dying)))
    store(folder / "crash.json", "moehunt-case", CaseFile(case=TINY.replace(tokens=3)))
    store(folder / "fine.json", "moehunt-case", CaseFile(case=TINY))
    hang = Failure(check="hang", kind="hang", summary="no answer")
    known = KnownFinding(id="F-1234", reason="It waits for ever.", case=TINY.replace(tokens=5), failure=hang)
    save_known((known,), folder / "kernel.minimal.known.json")
    target = ["--target", f"{folder.name}/kernel.py:minimal", "--timeout", "1"]
    assert moehunt(tmp_path, "replay", "F-1235", *target).is_one_line_error("did you mean 'F-1234'")

    ran = moehunt(tmp_path, "replay", folder.name, *target, "--script", "--out", "run")
    assert (ran.code, "F-1234: still fails" in ran.out, "no script: nothing fails" in ran.out) == (
        1,
        True,
        True,
    )

    def run(name):
        script = tmp_path / "run" / "scripts" / f"repro_{name}.py"
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
        return done.returncode, done.stdout + done.stderr

    code, printed = run("crash")
    assert (code, "DEFECT: the process ended with SIGABRT" in printed) == (1, True), printed
    code, printed = run("F_1234")
    assert (code, "in like_a_kernel" in printed) == (1, True), printed
    (folder / "kernel.py").write_text("import a_library_that_is_missing")
    assert run("F_1234")[0] == 2


HALF = "(0.5 * {0} + 0.5 * {0}.detach())"  # the same values, with half the gradient


@pytest.mark.parametrize(
    ("file", "name", "source", "case"),
    [
        ("ways.py", "Experts", "w2.float()", TINY.replace(grad_schedule="two_forwards")),
        ("ways.py", "explicit", "x.float()", TINY.replace(routing="logits", grad_layout="transposed")),
        ("training.py", "in_fp32", "scores.gather(1, ids)", TIED.replace(grad_schedule="checkpoint")),
        ("stages.py", "permute", "hidden_states[order // topk_ids.shape[1]]", SMALL.replace(op="permute")),
    ],
)
def test_a_wrong_gradient_shows_until_it_is_mended(bench, file, name, source, case):
    bench.edit((source, HALF.format(source)), file=file)
    failure = bench.write(name, case.replace(backward=True))
    code, out = bench.run()
    assert (code, f"DEFECT: wrong: {failure.gradient}.grad" in out) == (1, True), out
    assert "moehunt" not in imported(bench.script.read_text())
    bench.edit(file=file)
    assert bench.run()[0] == 0
