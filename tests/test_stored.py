"""Stored files: those of every release open whole, and a bad one gets a message that names the cause."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import pytest
from markupsafe import Markup
from support import SMALL, Judge

from moehunt.cases.errors import InvalidInput
from moehunt.harness.hunt.baseline import SHIPPED
from moehunt.harness.judge.raised import failure_of
from moehunt.kernels.tuning.tile_table import read_table
from moehunt.reports.records.contracts import load_contract
from moehunt.reports.records.findings import case_files, load_case
from moehunt.reports.records.known import load_known
from moehunt.reports.records.run import load_run
from moehunt.reports.render.html import run_html
from moehunt.reports.render.junit import junit_xml

STORED = Path(__file__).parent / "stored"
READERS = {
    "case": load_case,
    "contract": load_contract,
    "known": lambda path: {"findings": load_known(path)},
    "run": lambda path: load_run(path.parent),
    "tiles": lambda path: {"entries": read_table(path)},
}


def holds(read, stored):
    """A later release may add fields, but loses and changes none."""
    if isinstance(read, msgspec.Struct):  # with its defaults, which a file may spell out
        read = {each.encode_name: getattr(read, each.name) for each in msgspec.structs.fields(read)}
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return msgspec.to_builtins(read) == stored


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("*/*.json")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_a_released_file_opens_whole(path):
    stored = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in ("format", "version")
    }
    assert holds(READERS[path.stem](path), stored)


@pytest.mark.parametrize("path", sorted(SHIPPED.values()), ids=lambda path: path.stem)
def test_a_shipped_file_opens(path):
    assert READERS[path.stem.partition(".")[2]](path)


@pytest.mark.parametrize("kind", READERS)
def test_a_newer_version_is_refused_by_name(tmp_path, kind):
    path = Path(shutil.copy(STORED / "v1" / f"{kind}.json", tmp_path))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(InvalidInput, match=f"moehunt-{kind} version 99"):
        READERS[kind](path)


def case_with(tmp_path, encoding="utf-8", **changes):
    content = json.loads((STORED / "v1" / "case.json").read_text())
    content["case"] |= changes
    (tmp_path / "case.json").write_bytes(
        json.dumps(content, indent=1, sort_keys=True).replace("\n", "\r\n").encode(encoding)
    )
    return load_case(tmp_path / "case.json").case


@pytest.mark.parametrize(("encoding", "dtype"), [("utf-8-sig", "bfloat16"), ("utf-16", "torch.bfloat16")])
def test_a_case_as_people_save_it_is_the_same(tmp_path, encoding, dtype):
    assert case_with(tmp_path, encoding, dtype=dtype) == case_with(tmp_path, dtype="bf16")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"renormalise": True}, "did you mean 'renormalize'"),
        ({"activation": "gleu"}, "did you mean 'gelu'"),
        ({"top_k": 5, "experts": 4}, "top_k is at most experts"),
        ({"tokens": 10**12}, "tokens cannot be"),
        ({"experts": 1024, "hidden": 65536, "intermediate": 65536}, "at most 2\\^35 elements"),
        ({"hidden": 65536, "shared_experts": 16, "shared_intermediate": 65536}, "shared expert would have"),
        ({"tokens": 2**22, "row_padding": 65536}, "padded input would have"),
        ({"swiglu_beta": float("inf")}, "swiglu_beta cannot be"),
    ],
)
def test_a_bad_case_is_refused_with_the_cause(tmp_path, change, words):
    with pytest.raises(InvalidInput, match=words):
        case_with(tmp_path, **change)


def rewritten(tmp_path, kind, *edits, encoding="utf-8"):
    text = json.dumps(json.loads((STORED / "v1" / f"{kind}.json").read_text()), indent=1, sort_keys=True)
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    path = tmp_path / "à moi" / f"{kind}.json"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    return READERS[kind](path)


@pytest.mark.parametrize("kind", ["contract", "known", "tiles"])
def test_other_files_as_people_save_them_are_the_same(tmp_path, kind):
    edits = [] if kind == "tiles" else [('"top_k"', '"logits_dtype": "{}", "top_k"')]
    plain = rewritten(tmp_path, kind, *((old, new.format("bf16")) for old, new in edits))
    spelt = ((old, new.format("torch.bfloat16")) for old, new in edits)
    assert rewritten(tmp_path, kind, *spelt, encoding="utf-8-sig") == plain


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        ("case", "version", "verison"),
        ("case", "summary", "sumary"),
        ("contract", "rounds", "round"),
        ("contract", "tokens", "token"),
        ("known", "reason", "reasons"),
        ("known", "mistake", "mistakes"),
        ("known", "budget", "budgte"),
        ("tiles", "stages", "stage"),
    ],
)
def test_a_misspelt_word_is_named_at_any_depth(tmp_path, kind, right, wrong):
    with pytest.raises(InvalidInput, match=f"'{wrong}'; did you mean '{right}'"):
        rewritten(tmp_path, kind, (f'"{right}"', f'"{wrong}"'))


def test_a_folders_cases_are_found_as_people_name_them(tmp_path):
    for name in ("un cas à part.json", "OTHER.JSON", "._OTHER.json", "notes.txt"):
        (tmp_path / name).touch()
    assert [each.name for each in case_files(tmp_path)] == ["OTHER.JSON", "un cas à part.json"]


def test_a_real_layers_case_has_limits_too(tmp_path):
    real = '"case": {', '"source": {"checkpoint": "model", "layer": 1}, "case": {'
    with pytest.raises(InvalidInput, match="an activation would have"):
        rewritten(tmp_path, "case", real, ('"tokens": 1', '"tokens": 4194304, "latent": 65536'))


def test_a_stored_file_names_no_code_and_no_path_to_write(tmp_path):
    with pytest.raises(InvalidInput, match="unknown key 'target'"):
        rewritten(tmp_path, "case", ('"case": {', '"target": "os:abort", "case": {'))
    with pytest.raises(InvalidInput, match="no slash"):
        rewritten(tmp_path, "known", ('"id": "', '"id": "../'))

    def load(checkpoint, backend): ...

    load.supports = {"knobs": {"backend": ["eager"]}}
    with pytest.raises(InvalidInput, match="unknown backend 'someone/code'"):
        Judge(load)(SMALL.replace(family="qwen3_moe", knobs={"backend": "someone/code"}))


def test_a_targets_words_stay_text():
    run, words = load_run(STORED / "v1"), "<script>\x00&"
    failure = msgspec.structs.replace(run.findings[0].failure, summary=words)
    run.findings = [msgspec.structs.replace(run.findings[0], failure=failure)]
    assert "<script>" not in run_html(run)
    assert "<script>\ufffd&" in ElementTree.fromstring(junit_xml(run)).find(".//failure").get("message")


@pytest.mark.parametrize("path", sorted(STORED.glob("*/run.json")), ids=lambda path: path.parent.name)
def test_a_stored_run_renders_with_the_counts_that_it_holds(path):
    run, stored = load_run(path.parent), json.loads(path.read_text())
    page = Markup(run_html(run)).striptags()
    assert run.why_unproven is None
    assert f"{stored['counts']['judged']} case" in page
    for finding in stored["findings"]:
        assert f"in {finding.get('occurrences', 1)} case" in page


def test_an_exception_in_a_moved_adapter_keeps_its_stored_site():
    path = SHIPPED["vllm.known.json"].with_name("dense.py")
    assert path.exists()
    with pytest.raises(KeyError) as raised:
        exec(compile("{}[0]", path, "exec"))
    assert failure_of(raised.value, "").site.startswith("KeyError in vllm_dense.py: ")
