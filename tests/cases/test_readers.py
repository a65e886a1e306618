"""Our own readers on mutated files: each gives a result or InvalidInput, and never another exception."""

import contextlib
import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import SMALL, Judge, function

from moehunt.cases.captured.reading import read_dump
from moehunt.cases.checkpoints.corruption import check_values
from moehunt.cases.checkpoints.header import read_header
from moehunt.cases.checkpoints.read import first_layer, read_layer
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.errors import InvalidInput
from moehunt.cases.tensors.generate import generate
from moehunt.cases.versioned import store
from moehunt.harness.hunt.schedule.real_layers import case_of
from moehunt.kernels.tuning.tile_table import read_table
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reports.records.contracts import load_contract
from moehunt.reports.records.findings import CaseFile, Failure, load_case
from moehunt.reports.records.known import KnownFinding, load_known, save_known
from moehunt.reports.records.run import load_run

STORED = Path(__file__).parents[1] / "stored" / "v1"
READERS = {
    "case": load_case,
    "contract": load_contract,
    "known": load_known,
    "run": lambda path: load_run(path.parent),
    "tiles": read_table,
}
LAYER_CASE = SMALL.replace(experts=2, routing="router", family="qwen3_moe", files=2)
GROUPS = {"weight_bits": 4, "weight_scales": "group", "group_size": 16}
CHECKPOINTS = {
    "gemma4": LAYER_CASE.replace(family="gemma4_text", activation="gelu_tanh", renormalize=True),
    "gptq": LAYER_CASE.replace(format="gptq", **GROUPS),
    "packed_int": LAYER_CASE.replace(format="packed_int", input_quant="fp8_group", **GROUPS),
}
ODD = [
    None,
    True,
    False,
    0,
    -1,
    3,
    2**63,
    10**30,
    0.5,
    4.0,
    float("nan"),
    float("inf"),
    [],
    {},
    [[]],
    [1, "a"],
    {"a": 1},
]
ODD += ["", "none", "8", "bf16", "é\ud800", "a\0b", "../x", "(", "x" * 300]
GONE = object()
EXAMPLES = 60


def seeded(test):
    quiet = settings(
        max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    return seed(7)(quiet(test))


def places(value, path=()):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def changed(text, place, new):
    whole = holder = json.loads(text)
    for key in place[:-1]:
        holder = holder[key]
    if new is GONE:
        del holder[place[-1]]
    else:
        holder[place[-1]] = new
    return json.dumps(whole).encode()


def mutations(text):
    """One value replaced or removed, or some bytes."""
    at = st.integers(0, len(text))
    values = st.builds(
        changed, st.just(text), st.sampled_from(list(places(json.loads(text)))), st.sampled_from([GONE, *ODD])
    )
    spliced = st.builds(
        lambda start, count, new: text[:start] + new + text[start + count :],
        at,
        st.integers(0, 3) | at,
        st.binary(max_size=2),
    )
    return st.one_of(values, values, spliced)


def with_header(content, change):
    length = int.from_bytes(content[:8], "little")
    header = change(content[8 : 8 + length])
    return len(header).to_bytes(8, "little") + header + content[8 + length :]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    for name, case in CHECKPOINTS.items():
        write_checkpoint(case, generate(case).layer, folder / name)
    return folder


@pytest.mark.parametrize("kind", READERS)
@seeded
@given(data=st.data())
def test_a_mutated_stored_file(tmp_path, kind, data):
    path = tmp_path / f"{kind}.json"
    path.write_bytes(data.draw(mutations((STORED / path.name).read_bytes())))
    with contextlib.suppress(InvalidInput):
        assert READERS[kind](path) is not None


@pytest.mark.parametrize(
    ("name", "file"),
    [
        *((name, "config.json") for name in CHECKPOINTS),
        ("gptq", "model.safetensors.index.json"),
        ("gptq", "model-00001-of-00002.safetensors"),
    ],
)
@seeded
@given(data=st.data())
def test_a_mutated_checkpoint(checkpoints, name, file, data):
    path = checkpoints / name / file
    whole = path.read_bytes()

    def mutated(text):
        return data.draw(mutations(text))

    content = mutated(whole) if file.endswith(".json") else with_header(whole, mutated)
    try:
        path.write_bytes(content)
        with contextlib.suppress(InvalidInput):
            read_header(lambda start, count: content[start : start + count])
        with contextlib.suppress(InvalidInput):
            layer = read_layer(path.parent, first_layer(path.parent))
            check_values(layer)
            problem = generate(case_of(path.parent, layer).replace(tokens=1), layer=layer)
            assert Emulation(problem).run().shape == (1, LAYER_CASE.hidden)
    finally:
        path.write_bytes(whole)


@seeded
@given(data=st.data())
def test_a_mutated_dump(tmp_path, data):
    tensors = {"hidden_states": torch.ones(2, 4), "router_logits": torch.ones(2, 3)}
    tensors |= {"w1": torch.ones(3, 4, 4).to(torch.uint8), "w2": torch.ones(3, 4, 2).to(torch.uint8)}
    tensors |= {"w1_scale": torch.ones(3, 4, 2), "w2_scale": torch.ones(3, 4, 1)}
    path = tmp_path / "dump.safetensors"
    save_file(tensors, path, {"top_k": "2"})
    assert read_dump(path).case.group_size == 2
    for name in data.draw(
        st.lists(st.sampled_from([*tensors, "w1_zp", "topk_ids", "expert_map"]), max_size=2)
    ):
        shape = data.draw(st.lists(st.sampled_from([0, 1, 3, 4]), max_size=3))
        tensors[name] = torch.ones(shape).to(
            data.draw(st.sampled_from([torch.float32, torch.uint8, torch.int8, torch.int32]))
        )
    names = st.sampled_from(
        ["top_k", "group_size", "weight_bits", "block_shape", "per_act_token", "out_dtype"]
    )
    save_file(
        tensors,
        path,
        {"top_k": "2"} | data.draw(st.dictionaries(names, st.sampled_from(ODD).map(ascii), max_size=1)),
    )
    with contextlib.suppress(InvalidInput):
        assert read_dump(path).case.hidden == tensors["hidden_states"].shape[1]


def test_what_is_saved_is_read_back(tmp_path):
    cases = list(Judge(function("load", file="loader.py")).cases(20)) + list(Judge(function("fp8")).cases(20))
    failure = Failure(check="rounding", kind="cast", summary='"é"\n\\', rounds={"gemm1": "bf16"})
    for before, case in pairwise(cases):
        saved = CaseFile(
            case=case.replace(knobs={"tile": "16"}), after=(before,), failure=failure, flaky=True
        )
        store(tmp_path / "case.json", "moehunt-case", saved)
        assert load_case(tmp_path / "case.json") == saved
    known = tuple(
        KnownFinding(id=f"F-{at}", reason="à revoir", case=case, failure=failure)
        for at, case in enumerate(cases)
    )
    save_known(known, tmp_path / "known.json")
    assert load_known(tmp_path / "known.json") == known


@pytest.fixture
def checkpoint(checkpoints, tmp_path):
    return Path(shutil.copytree(checkpoints / "gptq", tmp_path / "modèle à moi"))


@pytest.mark.parametrize("way", ["{outside}/", "../outside/", "link/", "./sub/../../outside/"])
def test_an_index_cannot_point_outside_its_folder(checkpoint, way):
    outside = shutil.copytree(checkpoint, checkpoint.parent / "outside")
    (checkpoint / "link").symlink_to(outside)
    index = checkpoint / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"model-', f'"{way.format(outside=outside)}model-'))
    with pytest.raises(InvalidInput, match="outside its folder"):
        read_layer(checkpoint, LAYER)


def test_the_links_of_hugging_faces_cache_are_followed(checkpoint):
    snapshot = checkpoint.parent / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for file in checkpoint.iterdir():
        (snapshot / file.name).symlink_to(Path("../..", checkpoint.name, file.name))
    assert torch.equal(read_layer(snapshot, LAYER).router, read_layer(checkpoint, LAYER).router)


@pytest.mark.parametrize(
    ("name", "place", "value", "words"),
    [
        ("gemma4", ["rms_norm_eps"], [1], "rms_norm_eps is"),
        ("gemma4", ["text_config"], True, "text_config is not an object"),
        ("gemma4", ["dtype"], "\ud800", "not valid Unicode"),
        ("gptq", ["quantization_config", "sym"], "false", "not true or false"),
        ("gptq", ["quantization_config", "group_size"], 2**63, "from 1 to 65536"),
    ],
)
def test_an_odd_value_in_a_config_is_named(checkpoints, tmp_path, name, place, value, words):
    config = Path(shutil.copytree(checkpoints / name, tmp_path / name), "config.json")
    config.write_bytes(changed(config.read_bytes(), place, value))
    with pytest.raises(InvalidInput, match=words):
        read_layer(config.parent, LAYER)


def test_a_header_with_an_absurd_shape_is_refused(checkpoint):
    path = checkpoint / "model-00001-of-00002.safetensors"
    place = ("model.layers.1.mlp.gate.weight", "shape")
    path.write_bytes(with_header(path.read_bytes(), lambda text: changed(text, place, [2**30, 2**30])))
    with pytest.raises(InvalidInput, match=r"gate.weight shape \[1073741824, 1073741824\] in 256 bytes"):
        read_layer(checkpoint, LAYER)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [("norm_topk_prob", "norm_topk_probs"), ("dtype", "dtpye"), ("hidden_size", "hiden_size")],
)
def test_a_misspelt_key_of_a_config_is_named(checkpoint, right, wrong):
    config = checkpoint / "config.json"
    config.write_text(config.read_text().replace(f'"{right}"', f'"{wrong}"'))
    with pytest.raises(InvalidInput, match=f"'{wrong}'; did you mean '{right}'"):
        read_layer(checkpoint, LAYER)
