"""`moehunt check`, on layers that transformers and compressed-tensors wrote themselves."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import TARGETS, moehunt, write_target

HIDDEN, WIDTH, EXPERTS = 64, 96, 4
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": HIDDEN,
    "moe_intermediate_size": WIDTH,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}


def record(folder, x, output):
    save_file({"input": x, "output": output.detach().contiguous()}, folder / "expected.safetensors")


def check(folder, *options):
    return moehunt(folder, "check", folder, "--expect", folder / "expected.safetensors", *options)


@pytest.fixture(scope="module")
def saved_by_transformers(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("a model é")
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 16}
    config = transformers.AutoConfig.for_model(
        **CONFIG, **sizes, initializer_range=0.1, experts_implementation="eager"
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    x = torch.randn(8, HIDDEN)
    record(folder, x, model.model.layers[1].mlp.double()(x.double()[None])[0])
    return folder


def test_the_reference_and_the_kernels_agree_with_transformers(saved_by_transformers):
    ran = check(saved_by_transformers, "--layer", 1)
    assert (ran.code, ran.run.counts.judged) == (0, 3), ran


def test_a_record_that_is_off_by_one_percent_fails(saved_by_transformers, tmp_path):
    tensors = load_file(saved_by_transformers / "expected.safetensors")
    record(tmp_path, tensors["input"], tensors["output"] * 1.01)
    ran = moehunt(tmp_path, "check", saved_by_transformers, "--layer", 1, "--expect", "expected.safetensors")
    assert ran.code == 1
    assert "the reference and the recorded output differ" in ran.out


def test_a_plain_function_is_checked_on_the_real_weights(saved_by_transformers, tmp_path):
    (tmp_path / "kernel.py").write_text(
        (TARGETS / "correct.py").read_text().replace("if renormalize:", "if False:")
    )
    ran = moehunt(tmp_path, "check", saved_by_transformers, "--target", "kernel.py:in_fp32")
    assert [each.failure.summary for each in ran.run.findings] == ["renormalize is ignored"]
    assert (
        moehunt(
            tmp_path,
            "replay",
            next(tmp_path.glob(".moehunt/runs/*")),
            "--target",
            f"{TARGETS}/correct.py:in_fp32",
        ).code
        == 0
    )


def test_a_layer_that_compressed_tensors_wrote(tmp_path):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    def expert():
        shapes = {"gate_proj": (HIDDEN, WIDTH), "up_proj": (HIDDEN, WIDTH), "down_proj": (WIDTH, HIDDEN)}
        return torch.nn.ModuleDict(
            {name: torch.nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
        )

    block = torch.nn.ModuleDict(
        {
            "gate": torch.nn.Linear(HIDDEN, EXPERTS, bias=False),
            "experts": torch.nn.ModuleList(expert() for _ in range(EXPERTS)),
        }
    )
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    apply_quantization_config(block, QuantizationConfig(config_groups=groups, ignore=["gate"]))
    dequantized = {}
    for name, linear in block.experts.named_modules():
        if isinstance(linear, torch.nn.Linear):
            arguments, grouped = (
                linear.quantization_scheme.weights,
                linear.weight.detach().unflatten(1, (-1, 32)),
            )
            linear.weight_scale.data, linear.weight_zero_point.data = calculate_qparams(
                grouped.amin(2), grouped.amax(2), arguments
            )
            dequantized[name] = fake_quantize(
                linear.weight, linear.weight_scale, linear.weight_zero_point, arguments
            ).double()

    x = torch.randn(8, HIDDEN).double()
    scores, ids = (x @ block.gate.weight.double().T).softmax(1).topk(2)
    output = torch.zeros_like(x)
    for token, choice in ((token, choice) for token in range(8) for choice in range(2)):
        gate, up, down = (dequantized[f"{ids[token, choice]}.{role}_proj"] for role in ("gate", "up", "down"))
        output[token] += (
            down
            @ (torch.nn.functional.silu(gate @ x[token]) * (up @ x[token]))
            * scores[token, choice]
            / scores[token].sum()
        )
    record(tmp_path, x.float(), output)

    compressor = ModelCompressor.from_pretrained_model(block, quantization_format="pack-quantized")
    compressor.compress_model(block)
    tensors = {f"model.layers.0.mlp.{name}": each.contiguous() for name, each in block.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    compressor.update_config(tmp_path)
    ran = check(tmp_path)
    assert ran.code == 0, ran
    assert "format=packed_int, weight_bits=4, weight_scales=group, group_size=32, zero_points" in ran.out


def test_a_hub_model_is_fetched_by_range_and_only_its_layer(saved_by_transformers, tmp_path):
    served = []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.answer(body=False)

        def do_GET(self):
            self.answer(body=True)

        def answer(self, body):
            if self.path.startswith("/api/"):
                names = ("config.json", "model.safetensors")
                content = json.dumps(
                    [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
                ).encode()
            else:
                content = (saved_by_transformers / self.path.rpartition("/")[2]).read_bytes()
            if span := self.headers.get("Range"):
                first, last = map(int, span.removeprefix("bytes=").split("-"))
                content = content[first : last + 1]
            self.send_response(206 if span else 200)
            for header in {"Content-Length": len(content), "ETag": '"1"', "X-Repo-Commit": "a" * 40}.items():
                self.send_header(*header)
            self.end_headers()
            if body:
                served.append(self.wfile.write(content))

        def log_message(self, *message): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("HF_") and "proxy" not in name.lower()
        }
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }
        ran = moehunt(
            tmp_path,
            "check",
            "someone/tiny",
            "--layer",
            1,
            "--expect",
            saved_by_transformers / "expected.safetensors",
            env=env,
        )
        server.shutdown()
    assert ran.code == 0, ran
    assert sum(served) < (saved_by_transformers / "model.safetensors").stat().st_size / 2


@pytest.mark.parametrize(
    ("config", "words"), [(None, "config.json"), ({"model_type": "llama"}, "dense model")]
)
def test_a_folder_that_is_no_moe_gets_one_line(tmp_path, config, words):
    if config:
        (tmp_path / "config.json").write_text(json.dumps(config))
    assert moehunt(tmp_path, "check", ".").is_one_line_error(words)


def test_a_real_layers_gradients_are_judged(saved_by_transformers, tmp_path):
    write_target(tmp_path, ("scores.gather(1, ids)", "scores.gather(1, ids).detach()"), file="training.py")
    ran = moehunt(tmp_path, "check", saved_by_transformers, "--target", "kernel.py:eager", "--backward")
    assert [each.failure.code for each in ran.run.findings] == ["gradient:detached:routing"], ran
