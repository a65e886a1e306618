"""Every setting of a config that changes the arithmetic is obeyed, or is refused by its name."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from moehunt.cases.checkpoints.corruption import check_values
from moehunt.cases.checkpoints.families import (
    ALIASES,
    CORE_FAMILIES,
    FAMILIES,
    PROJ_NAMES,
    UNSUPPORTED,
    W_NAMES,
)
from moehunt.cases.checkpoints.model_config import disagreements, parse_config
from moehunt.cases.checkpoints.read import first_layer, read_layer
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.errors import InvalidInput
from moehunt.cases.formats.read_config import Module, check_runtime_steps, declared_scheme, is_excluded
from moehunt.cases.scheme import BLOCK_FP8
from moehunt.cases.search.space import Space
from moehunt.cases.tensors.generate import generate
from moehunt.harness.hunt.schedule.real_layers import case_of
from moehunt.reference.arithmetic.emulation import Emulation
from moehunt.reference.decode import Decoder

SIZES = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32, "num_experts": 16}
SIZES |= {"num_experts_per_tok": 2, "dtype": "float16"}
W2 = Module("model.layers.3.block_sparse_moe.experts.0.w2")
SHARED = Module("model.layers.3.mlp.shared_experts.up_proj", routed=False)


def parsed(model_type, **keys):
    return parse_config(SIZES | {"model_type": model_type} | keys)


def written(folder, family="qwen3_moe", **options):
    sizes = {"tokens": 4, "experts": 4, "top_k": 2, "hidden": 64, "intermediate": 64}
    case = Space({"family": (family,), "routing": ("router",)}).nearest_valid(sizes | options, options)
    problem = generate(case)
    write_checkpoint(case, problem.layer, folder)
    return case, problem


def edit(folder, tensors=None, **keys):
    config, file = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))
    if tensors:
        save_file({name: each.contiguous().clone() for name, each in tensors(load_file(file)).items()}, file)


def assert_reads_as(folder, case, problem):
    read = generate(case, layer=read_layer(folder, LAYER))
    torch.testing.assert_close(Emulation(read).run(), Emulation(problem).run(), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    ("model_type", "keys", "fields", "disputed"),
    [
        ("deepseek_v3", {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}, {"topk_group": 4}, []),
        ("deepseek_v3", {"scoring_func": "softmax"}, {"scoring_func": "softmax"}, ["scoring_func"]),
        (
            "deepseek_v3",
            {"topk_method": "group_limited_greedy"},
            {"e_score_correction_bias": None, "num_expert_group": 8},
            ["topk_method"],
        ),
        ("deepseek_v2", {"norm_topk_prob": True}, {"renormalize": True}, ["norm_topk_prob"]),
        ("deepseek_v2", {"n_group": 4, "topk_group": 2}, {"num_expert_group": None}, []),
        (
            "deepseek_v2",
            {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "n_group": 4, "topk_group": 2},
            {"e_score_correction_bias": "small", "scoring_func": "sigmoid", "num_expert_group": 4},
            ["scoring_func", "topk_method"],
        ),
        ("deepseek_v4", {"norm_topk_prob": False}, {"renormalize": False}, ["norm_topk_prob"]),
        ("gpt_oss", {"swiglu_limit": 3.0, "swiglu_alpha": 2}, {"swiglu_limit": 3.0, "swiglu_alpha": 2.0}, []),
        ("gpt_oss", {"dtype": None}, {"dtype": "bf16"}, []),
        ("lfm2_moe", {"use_expert_bias": False}, {"e_score_correction_bias": None}, []),
        ("cohere2_moe", {"norm_topk_prob": False}, {"scoring_func": "topk_softmax"}, []),
        ("mistral4", {"n_group": 4, "topk_group": 2}, {"group_score": "top2"}, []),
        ("mimo_v2_flash", {"routed_scaling_factor": None}, {"routed_scaling_factor": 1.0}, []),
        ("hunyuan_v1_moe", {"moe_topk": [2, 2], "num_shared_expert": [1, 1]}, {"top_k": 2}, []),
        ("qwen2_moe", {"shared_expert_intermediate_size": 0}, {"shared_experts": 0}, []),
    ],
)
def test_a_key_is_obeyed(model_type, keys, fields, disputed):
    case = parsed(model_type, **keys).case
    assert {name: getattr(case, name) for name in fields} == fields
    assert [line.split()[0].partition("=")[0] for line in disagreements(case)] == disputed


@pytest.mark.parametrize(
    ("model_type", "keys", "words"),
    [
        ("mixtral", {"norm_topk_prob": False}, "norm_topk_prob=False is not supported"),
        ("qwen3_moe", {"scoring_func": "sigmoid"}, "scoring_func='sigmoid' is not supported"),
        ("qwen3_moe", {"routed_scaling_factor": 2.0}, "routed_scaling_factor=2.0"),
        ("qwen3_moe", {"n_group": 4, "topk_group": 2}, "n_group=4"),
        ("qwen3_moe", {"topk_method": "noaux_tc"}, "topk_method 'noaux_tc'"),
        ("qwen3_moe", {"num_local_experts": 8}, "mean the same, but differ"),
        ("deepseek_v3", {"swiglu_limit": 10.0}, "swiglu_limit=10.0"),
        ("deepseek_v3", {"topk_method": "sinkhorn"}, "unknown topk_method"),
        ("minimax_m2", {"shared_intermediate_size": 64}, "shared_intermediate_size=64"),
        ("phimoe", {"num_experts_per_tok": 3}, "num_experts_per_tok=3"),
        ("laguna", {"moe_router_logit_softcapping": 30.0}, "soft-capped router logits"),
        ("cohere2_moe", {"num_shared_experts": 1}, "shared_expert_combination_strategy 'average'"),
        ("hunyuan_v1_moe", {"moe_topk": [2, 3]}, "moe_topk differs from layer to layer"),
        ("kimi_linear", {"routed_expert_hidden_size": 32, "hidden_act": "situ"}, "with a norm.*'situ'"),
        ("qwen3_moe", {"zero_expert_num": 4}, "zero experts"),
        ("gemma4", {"enable_moe_block": False}, "is a dense model"),
        *((name, {}, feature) for name, feature in UNSUPPORTED.items()),
    ],
)
def test_a_key_is_refused_by_name(model_type, keys, words):
    with pytest.raises(InvalidInput, match=words):
        parsed(model_type, **keys)


@pytest.mark.parametrize(
    ("config", "family"),
    [
        ({"model_type": "kimi_k25", "text_config": SIZES | {"model_type": "kimi_k2"}}, "deepseek_v3"),
        ({"model_type": "qwen3_vl_moe", "text_config": SIZES}, "qwen3_vl_moe_text"),
        ({"model_type": "qwen3_omni_moe", "thinker_config": {"text_config": SIZES}}, "qwen3_omni_moe_text"),
        ({"model_type": "internvl_chat", "llm_config": SIZES | {"model_type": "qwen3_moe"}}, "qwen3_moe"),
    ],
)
def test_a_wrapper_resolves_to_its_text_model(config, family):
    assert parse_config(config).case.family == family


def test_only_the_language_models_layers_are_read(tmp_path):
    case, problem = written(tmp_path, "qwen3_omni_moe_text")
    edit(tmp_path, lambda own: own | {name.replace("thinker", "talker"): -each for name, each in own.items()})
    assert_reads_as(tmp_path, case, problem)
    edit(tmp_path, model_type="qwen3_moe")
    with pytest.raises(InvalidInput, match="cannot tell which are the language model's"):
        read_layer(tmp_path, LAYER)


@pytest.mark.parametrize(
    ("family", "keys", "words"),
    [
        ("deepseek_v3", {"num_hash_layers": 1}, "routing by token id"),
        ("step3p5", {"swiglu_limits": [7, 0]}, r"a clamp after the activation \(swiglu_limits\)"),
    ],
)
def test_a_layer_that_needs_a_missing_feature_is_not_the_default(tmp_path, family, keys, words):
    written(tmp_path, family, other_layers=True)
    edit(tmp_path, **keys)
    assert first_layer(tmp_path) == 1
    with pytest.raises(InvalidInput, match=f"layer 0 needs {words}"):
        read_layer(tmp_path, 0)


TABLE = "model.layers.1.ffn.gate.tid2eid"


@pytest.mark.parametrize(
    "keys", [{}, {"num_hash_layers": None}, {"mlp_layer_types": ["moe", "hash_moe"], "vocab_size": None}]
)
def test_a_hash_layer_is_read_back(tmp_path, keys):
    case, problem = written(tmp_path, "deepseek_v4", hash_routing=True)
    edit(tmp_path, **keys)
    assert_reads_as(tmp_path, case, problem)
    assert case_of(tmp_path, read_layer(tmp_path, first_layer(tmp_path))).hash_routing


def test_a_hash_layer_is_the_default_only_if_there_is_no_other(tmp_path):
    written(tmp_path, "deepseek_v4", other_layers=True)
    table = {TABLE.replace(".1.", ".0."): torch.zeros(8, 2, dtype=torch.int64)}
    edit(tmp_path, lambda own: {n: t for n, t in own.items() if "0.ffn.gate.bias" not in n} | table)
    assert first_layer(tmp_path) == 1
    assert read_layer(tmp_path, 0).token_table.shape == (8, 2)


@pytest.mark.parametrize(
    ("change", "keys", "words"),
    [
        (lambda own: {name: each for name, each in own.items() if name != TABLE}, {}, "tid2eid is missing"),
        (lambda own: own | {TABLE: own[TABLE][:, :1]}, {}, r"has shape \[61, 1\], not \[61, 2\]"),
        (lambda own: own | {TABLE: own[TABLE].float()}, {}, "tid2eid is torch.float32"),
        (lambda own: own | {TABLE: own[TABLE] + 1}, {}, "names an expert outside 0 to 3"),
        (None, {"vocab_size": 60}, r"not \[60, 2\]"),
        (None, {"num_hash_layers": 1}, "tid2eid is not supported"),
    ],
)
def test_a_bad_token_table_is_named(tmp_path, change, keys, words):
    written(tmp_path, "deepseek_v4", hash_routing=True)
    edit(tmp_path, change, **keys)
    with pytest.raises(InvalidInput, match=words):
        check_values(read_layer(tmp_path, LAYER))


def test_w4afp8_has_signed_nibbles_and_a_block_fp8_shared_expert(tmp_path):
    written(tmp_path, "deepseek_v3", format="w4afp8")
    name = "model.layers.1.mlp.experts.0.up_proj.weight"
    pairs = torch.tensor([0x70, 0x8F], dtype=torch.uint8).view(torch.int8)
    edit(tmp_path, lambda own: own | {name: pairs.repeat(128, 32)})
    layer = read_layer(tmp_path, LAYER)
    assert Decoder(torch.device("cpu"))(layer.experts[0].up).codes[0, :4].tolist() == [0, 7, -1, -8]
    assert (layer.experts[0].up.scheme.inputs, layer.shared.up.scheme) == ("fp8_static", BLOCK_FP8)


def test_w4afp8_is_read_as_it_is_published(tmp_path):
    """ModelOpt's config, and input scales under the names w1, w3 and w2."""
    case, problem = written(tmp_path, "deepseek_v3", format="w4afp8")

    def respelled(name):
        for usual, other in zip(PROJ_NAMES, W_NAMES, strict=True):
            name = name.replace(f"{usual}.input_scale", f"{other}.input_scale")
        return name

    algorithms = {"experts": "W4A8_AWQ", "shared_experts": "FP8_BLOCK_SCALES"}
    layers = {f"model.layers.1.mlp.{name}": {"quant_algo": each} for name, each in algorithms.items()}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit(
        tmp_path,
        lambda own: {respelled(name): each for name, each in own.items()},
        quantization_config=settings,
    )
    assert_reads_as(tmp_path, case, problem)
    edit(tmp_path, quantization_config={"quant_method": "w4afp8", "group_size": 64})
    with pytest.raises(InvalidInput, match="group_size=64"):
        read_layer(tmp_path, LAYER)


@pytest.mark.parametrize("name", ["gate.bias", "experts.1.up_proj.pre_quant_scale"])
def test_a_tensor_that_nothing_reads_is_refused(tmp_path, name):
    written(tmp_path, format="nvfp4_modelopt")
    edit(tmp_path, lambda own: own | {f"model.layers.1.mlp.{name}": torch.ones(4)})
    with pytest.raises(InvalidInput, match=f"{name} is not supported"):
        read_layer(tmp_path, LAYER)


@pytest.mark.parametrize(("options", "dtype"), [({"dtype": "fp16"}, "fp16"), ({"format": "awq"}, "bf16")])
def test_without_a_dtype_it_is_that_of_plain_weights_or_else_bf16(tmp_path, options, dtype):
    written(tmp_path, **options)
    edit(tmp_path, dtype=None)
    assert case_of(tmp_path, read_layer(tmp_path, LAYER)).dtype == dtype


def test_qwen3_vl_is_read_in_either_orientation(tmp_path):
    case, problem = written(tmp_path, "qwen3_vl_moe_text")
    edit(tmp_path, lambda own: {name: each.mT if each.ndim == 3 else each for name, each in own.items()})
    assert_reads_as(tmp_path, case, problem)


@pytest.mark.parametrize("format", ["fp8_modelopt", "nvfp4_modelopt"])
def test_modelopts_fused_llama4_experts_are_read(tmp_path, format):
    """ModelOpt stores input-major stacks, and one scalar of each kind for all experts."""
    case, _ = written(tmp_path, "llama4_text", format=format)

    def is_scalar(name, tensor):
        return ".experts." in name and tensor.ndim == 0

    edit(tmp_path, lambda own: own | {n: torch.tensor(0.01) for n, each in own.items() if is_scalar(n, each)})
    expected = generate(case, layer=read_layer(tmp_path, LAYER))
    output = Emulation(expected).run()

    def fused(own):
        prefix = "model.layers.1.feed_forward.experts."
        tensors = {name: each for name, each in own.items() if not name.startswith(prefix)}
        for suffix in {name.rpartition(".")[2] for name in own if name.startswith(prefix)}:
            for stem, roles in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
                parts = [[own[f"{prefix}{e}.{role}_proj.{suffix}"] for role in roles] for e in range(4)]
                stack = (
                    torch.stack([torch.cat(each).T for each in parts]) if parts[0][0].ndim else parts[0][0]
                )
                tensors[prefix + stem + ("" if suffix == "weight" else f"_{suffix}")] = stack
        return tensors

    edit(tmp_path, fused)
    read = generate(case, layer=read_layer(tmp_path, LAYER))
    torch.testing.assert_close(Emulation(read).run(), output, rtol=1e-10, atol=1e-10)


def test_a_block_of_scales_that_straddles_gate_and_up_is_refused(tmp_path):
    written(tmp_path, fused_layout=True, intermediate=48)
    stem = "model.layers.1.mlp.experts.gate_up_proj"
    edit(
        tmp_path,
        lambda own: own | {stem: own[stem].to(torch.float8_e4m3fn), f"{stem}_scale_inv": torch.ones(4, 2, 1)},
        quantization_config={"quant_method": "fp8", "weight_block_size": [64, 64]},
    )
    with pytest.raises(InvalidInput, match="gate and up in one tensor are not supported"):
        read_layer(tmp_path, LAYER)


def test_ue8m0_is_written_read_and_changes_the_output(tmp_path):
    case, problem = written(tmp_path, format="fp8_deepseek", scale_fmt="ue8m0")
    assert case_of(tmp_path, read_layer(tmp_path, LAYER)).scale_fmt == "ue8m0"
    assert_reads_as(tmp_path, case, problem)
    edit(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": case.block_shape})
    with pytest.raises(AssertionError, match="not close"):
        assert_reads_as(tmp_path, case, problem)


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CHANNEL = {"num_bits": 8, "type": "float", "strategy": "channel"}
TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
W8A8, W8A16 = {"weights": CHANNEL, "input_activations": TOKEN}, {"weights": CHANNEL}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True}
QUARK_FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
NVFP4_EXPERTS = FP8 | {"scale_fmt": "ue8m0", "quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4"}


def compressed(*groups, **keys):
    named = {f"group_{at}": {"targets": [target]} | group for at, (target, group) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": named} | keys


def rotated(location, target="re:.*down_proj$"):
    scheme = {"type": "hadamard", "apply": [{"targets": [target], "location": location}]}
    return compressed(("Linear", W8A8), transform_config={"config_groups": {"R4": scheme}})


def mixed(layers):
    entries = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": entries}


def quark(weight, inputs, **keys):
    return {
        "quant_method": "quark",
        "global_quant_config": {"weight": weight, "input_tensors": inputs},
    } | keys


def scheme(settings, module=W2):
    check_runtime_steps(settings, module)
    return declared_scheme(settings, module)


@pytest.mark.parametrize(
    ("settings", "module", "fields"),
    [
        (compressed(("Linear", W8A8), ("re:.*experts.*down_proj$", W8A16)), W2, {"inputs": None}),
        (compressed(("re:.*", W8A8), (W2.name, W8A16)), W2, {"inputs": None}),
        (compressed(("lm_head", W8A16), ("Linear", W8A8)), W2, {"inputs": "fp8_token"}),
        (rotated("weight_input"), W2, {"inputs": "fp8_token"}),
        (rotated("input", "re:.*o_proj$"), W2, {"inputs": "fp8_token"}),
        (FP8 | {"expert_dtype": "fp4", "scale_fmt": "ue8m0"}, W2, {"storage": "mxfp4", "ue8m0": True}),
        (FP8 | {"expert_dtype": "fp4"}, SHARED, {"storage": "fp8", "ue8m0": False}),
        (NVFP4_EXPERTS, W2, {"storage": "nvfp4_modelopt", "inputs": "nvfp4"}),
        (NVFP4_EXPERTS, SHARED, {"storage": "fp8", "ue8m0": True}),
        (mixed({"model.layers.3.mlp.experts": "W4A16_NVFP4"}), W2, {"bits": 4, "inputs": None}),
        (mixed({"model.layers.3.mlp": "FP8", SHARED.name: "MXFP8"}), SHARED, {"storage": "mxfp8"}),
        (AUTO_ROUND, W2, {"storage": "gptq", "bits": 4}),
        (AUTO_ROUND | {"packing_format": "auto_round"}, W2, {"storage": "gptq_v2"}),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}, W2, {"storage": "awq"}),
        (AUTO_ROUND | {"extra_config": {W2.name: {"bits": 8}}}, W2, {"bits": 8}),
        (quark(QUARK_FP4, QUARK_FP4 | {"is_dynamic": True}), W2, {"storage": "mxfp4", "inputs": "mxfp4"}),
    ],
)
def test_a_quantization_setting_is_obeyed(settings, module, fields):
    assert {name: getattr(scheme(settings, module), name) for name in fields} == fields


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (rotated("input"), "online hadamard transform R4 in transform_config"),
        (compressed(("Linear", W8A8 | {"output_activations": TOKEN})), "output_activations"),
        (compressed(("Linear", {"input_activations": TOKEN})), "input_activations without weights"),
        (compressed(("Linear", W8A8), sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (FP8 | {"fmt": "e5m2"}, "fmt='e5m2'"),
        (FP8 | {"scale_fmt": "e4m3"}, "scale_fmt='e4m3'"),
        ({"quant_method": "fp8", "scale_fmt": "ue8m0"}, "without weight_block_size"),
        ({"quant_method": "gptq", "bits": 4, "pack_dtype": "int16"}, "pack_dtype='int16'"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type='mx_fp'"),
        (AUTO_ROUND | {"act_bits": 8}, "act_bits=8"),
        (mixed({W2.name: "NVFP4_AWQ"}), "ModelOpt's NVFP4_AWQ"),
        (mixed({SHARED.name: "FP8"}), "quantized_layers does not list it"),
        (quark(QUARK_FP4, QUARK_FP4 | {"is_dynamic": True, "scale_calculation_mode": "floor"}), "'floor'"),
        (quark(QUARK_FP4, None, algo_config=[{"name": "rotation", "r4": True}]), "online rotation"),
        ({"quant_method": "bitsandbytes"}, "NF4"),
        ({"quant_method": "gguf"}, "llama.cpp"),
    ],
)
def test_a_quantization_setting_is_refused_by_name(settings, words):
    with pytest.raises(InvalidInput, match=words):
        scheme(settings)


@pytest.mark.parametrize(
    ("pattern", "excluded"),
    [
        ("re:.*shared_experts.*", True),
        ("language_model.model.layers.3.mlp.shared_experts*", True),
        ("shared_experts", True),
        ("model.layers.31.mlp.shared_experts*", False),
        ("mtp.layers.3*", False),
        ("up", False),
    ],
)
def test_an_ignore_list_names_modules_as_its_tool_does(pattern, excluded):
    assert is_excluded({"ignore": [pattern]}, SHARED) == excluded


def test_gguf_is_refused_as_what_it_is(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(InvalidInput, match=r"the format of llama\.cpp"):
            read_layer(path, 0)


def families_table():
    rows = ["| `family` | also read as | scores | also has |", "|---" * 4 + "|"]
    for name, row in FAMILIES.items():
        fields = {
            row.zero_experts_key,
            *row.keys,
            *row.tensors,
            *(field for field, value in row.fixed.items() if value),
        }
        features = {
            "selection bias": "selection_bias",
            "groups": "num_expert_group",
            "scaling factor": "routed_scaling_factor",
            "weight on input": "apply_router_weight_on_input",
            "clamp": "swiglu_limit",
            "biases": "w1_bias",
            "shared expert": "shared_experts",
            "shared gate": "shared_gate",
            "latent": "latent",
            "zero experts": "zero_expert_num",
        }
        cells = [
            f"**`{name}`**" if name in CORE_FAMILIES else f"`{name}`",
            ", ".join(f"`{alias}`" for alias, family in ALIASES.items() if family == name),
            row.keys["scoring_func"].default
            if "scoring_func" in row.keys
            else row.fixed.get("scoring_func", "softmax"),
            ", ".join(label for label, field in features.items() if field in fields),
        ]
        rows.append(f"| {' | '.join(cells)} |")
    rows += ["", "| refused `model_type` | it needs |", "|---|---|"]
    for feature in dict.fromkeys(UNSUPPORTED.values()):
        names = ", ".join(f"`{name}`" for name, each in UNSUPPORTED.items() if each == feature)
        rows.append(f"| {names} | {feature} |")
    return "\n".join(rows)


def test_the_docs_list_every_family():
    page = Path(__file__).parents[2] / "docs" / "formats.md"
    assert families_table() in page.read_text(), f"put the output of `python {__file__}` into {page}"


if __name__ == "__main__":
    print(families_table())
