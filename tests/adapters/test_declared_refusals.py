"""Which of an engine's errors are refusals, and `moehunt check --backend`. No engine is needed."""

import runpy

import pytest
from support import SMALL, edited, moehunt

from moehunt.cases.checkpoints.write import write_checkpoint
from moehunt.cases.tensors.generate import generate
from moehunt.harness.adapters.declaring import declared_refusals


@pytest.mark.parametrize(
    ("statement", "any_check", "raised", "message"),
    [
        ("raise ValueError('FP6 is not supported')", False, NotImplementedError, "^FP6 is not supported"),
        ("assert 3 % 2 == 0", True, NotImplementedError, "^assert 3 % 2 == 0"),
        ("raise ValueError('it requires quark package')", False, NotImplementedError, "^not run: "),
        ("import no_such_library", False, NotImplementedError, "^not run: no_such_library"),
        ("raise ImportError('2:4 is not supported now')", False, NotImplementedError, "^2:4 is not"),
        ("from os import no_such_name", True, ImportError, "no_such_name"),
        ("int('model type `x` but Transformers does not recognize')", True, NotImplementedError, "^not run"),
        ("assert 3 % 2 == 0", False, AssertionError, None),
        ("int('not supported')", True, ValueError, "invalid literal"),
        ("None.num_bits", True, AttributeError, "num_bits"),
    ],
)
def test_only_an_engines_own_check_is_a_refusal(tmp_path, statement, any_check, raised, message):
    (tmp_path / "layer.py").write_text(statement)
    with pytest.raises(raised, match=message), declared_refusals("engine", any_check=any_check):
        runpy.run_path(str(tmp_path / "layer.py"), run_name="engine.layer")


def test_check_runs_each_backend_that_is_named(tmp_path):
    case = SMALL.replace(family="qwen3_moe", routing="router")
    write_checkpoint(case, generate(case, "cpu").layer, tmp_path)
    knob = "\nload.supports = {'knobs': {'backend': ['first', 'second', 'third']}}\n"
    (tmp_path / "kernel.py").write_text(edited(("tp_size):", "tp_size, backend):"), file="loader.py") + knob)
    check = tmp_path, "check", ".", "--target", "kernel.py:load", "--backend"
    ran = moehunt(*check, "second,third")
    assert ran.code == 0, ran
    assert [each.backend for each in ran.run.backends if each.passed] == ["second", "third"]
    ran = moehunt(*check, "fourth")
    assert (ran.code, "unknown backend" in ran.err) == (2, True), ran
