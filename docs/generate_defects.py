"""Writes docs/defects.md from the adapters' known findings. Run it as `python docs/generate_defects.py`."""

import re
from pathlib import Path

from moehunt.harness.hunt.baseline import SHIPPED
from moehunt.reports.records.known import load_known

PAGE = Path(__file__).with_name("defects.md")
REACH = {
    "published": "a published model",
    "uncommon": "uncommon settings",
    "none": "no model that we know",
    "no_defect": "no defect of theirs",
}
INTRODUCTION = """# Defects found

`python docs/generate_defects.py` writes this page from the known findings that ship with the
[adapters](adapters.md). Unless its section says otherwise, each is confirmed by a standalone script,
which this writes for a bug report:

```sh
moehunt replay F-ffaf --target transformers --script
```
"""
METHOD = """A finding that two adapters of one package show is counted once.

No published model was run. Who can reach a finding is read from 49 published configs, and from
the source of transformers 5.27.1, vLLM 0.36.0, and SGLang 0.5.17 and 1.0.1.

Unless a section says otherwise, the findings come from `moehunt hunt TARGET --examples 2000`, with `--seed 1`
for vLLM's code and `--seed 7` otherwise. The same hunt finds nothing in `torch` 2.13.0 on the CPU, or in
Liger 0.8.7 on the interpreter. `triton_kernels` was hunted less: nothing in 709 cases on an H200.

The examples for `vllm` and `sglang` use a one-token layer that computes `silu(32 x) * x`, with `x = 1` unless
stated. Values without an example are from the finding's own case.
"""
_LAYERS = """These come from [hunts](adapters.md#vllm-layer-and-sglang-layer) on a CPU and on an H200. A cause
that shows with several errors has a finding for each. Most scripts ran in processes that had already imported
the engine."""
_RANKS = "These come from [hunts on 2 to 8 ranks](expert-parallel.md#what-has-run), with torch 2.13."
_BACKWARD = "These come from [hunts with `--backward`](training.md#measured)."
# What a target's section says above its table, and below it. A target needs neither.
ABOVE = {
    "transformers": """These ran with torch 2.13. Those seen only in 5.27.1 come from a case aimed at each
family, and not from a hunt.""",
    "vllm": """vLLM's layer reaches the same kernels through other Python (`TritonExperts`). Only MiniCPM,
Moondream 3 and `bert_with_rope` call `fused_experts`, all with unquantized weights.""",
    "sglang": """1.0.1 ran on Triton 3.6's interpreter with torch 2.11, in bf16 and fp16, up to 17 tokens,
8 experts and widths of 96, and in fp32 only briefly. 0.5.17 ran on an H200, for 174 cases in bf16 with
8 experts, up to top-3, and widths of 128 and 192.""",
    "vllm-layer": _LAYERS,
    "sglang-layer": _LAYERS,
    "megatron-ranks": f"{_RANKS} The two findings have one cause.",
    "transformers-ranks": _RANKS,
    "vllm-stages": "These come from [hunts on an H200](adapters.md#the-stages-on-a-gpu).",
    **dict.fromkeys(("sonicmoe", "torch-stages"), _BACKWARD),
    "transformers-experts": f"{_BACKWARD} F-22dd and F-b9b3 have no script but that of F-5087.",
    "liger": "F-3d92 comes from [a hunt with `--backward`](training.md#measured).",
}
BELOW = {
    "vllm-layer": """F-c4a8 is a race, so its case may pass. This script keeps the stream busy.
On an H200, over 99% of the bytes were wrong.

```python
import torch
from vllm import _custom_ops as ops

scales = torch.rand(4096, device="cuda").to(torch.float8_e4m3fn)
right, late = ops.cutlass_pack_scale_fp8(scales), torch.zeros_like(scales)
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()):
    torch.cuda._sleep(10**9)  # the stream is busy
    packed = ops.cutlass_pack_scale_fp8(late.copy_(scales))
torch.cuda.synchronize()
print((packed.view(torch.uint8) != right.view(torch.uint8)).float().mean())  # should be 0
```""",
    "transformers": """Since 5.6.0, Qwen3's routing weights are also rounded to bf16, which is within the
budget. The router in `modeling_qwen3_moe.py` casts them to the dtype of `router_logits`. In 5.5.4 that name
was reused for the fp32 softmax, so the cast did nothing; 5.6.0 calls the softmax `router_probs`.""",
    "sglang": """1.0.1 still has F-6f6e, as [sglang-layer](#sglang-layer) shows. Without a GPU this adapter
cannot: it gets SGLang's torch router, which keeps the bias.""",
}


def table(head, rows):
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def as_markdown(reason):
    """A reason is plain text, for the terminal. Its names from code get backticks."""
    return re.sub(r"\w*(?:[a-zA-Z0-9]_|_[a-z])\w*(?:='\w+')?", r"`\g<0>`", reason.removesuffix("."))


def row(known):
    defect = known.defect
    releases = ", ".join(release for each in known.versions.values() for release in each)
    return [
        known.id,
        f"**{REACH[defect.reach].capitalize()}:** {defect.who}",
        as_markdown(known.reason),
        f"{releases} ({defect.seen_on})",
        defect.example,
        defect.wrong,
        defect.right,
    ]


def first_id(known):
    """Two adapters of one package show a defect under one id, or the reason of one names the other's."""
    named = re.search(r"It is (F-\w+) of the \S+ target", known.reason)
    return named[1] if named else known.id


def summary(findings):
    def cell(reach):
        reached = {
            target: some
            for target, known in findings.items()
            if (some := [each for each in known if each.defect.reach == reach])
        }
        listed = (
            f"[{target}](#{target}) {', '.join(each.id for each in some)}" for target, some in reached.items()
        )
        defects = {
            (target.partition("-")[0], first_id(each)) for target, some in reached.items() for each in some
        }
        return [str(len(defects)), "; ".join(listed)]

    return table(["Who can reach it", "Findings", ""], [[words, *cell(key)] for key, words in REACH.items()])


def text():
    files = sorted(name for name in SHIPPED if name.endswith(".known.json"))
    findings = {name.removesuffix(".known.json"): load_known(SHIPPED[name]) for name in files}
    parts = [INTRODUCTION, summary(findings), METHOD]
    head = ["Id", "Who can reach it", "Cause", "Seen in", "Example", "Wrong", "Right"]
    for target, known in findings.items():
        ordered = sorted(known, key=lambda each: list(REACH).index(each.defect.reach))
        parts += [f"## {target}", ABOVE.get(target), table(head, map(row, ordered)), BELOW.get(target)]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
