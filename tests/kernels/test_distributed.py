"""Two real processes, each with its own rank of a checkpoint on disk."""

import os
import subprocess
import sys

import torch

from moehunt.cases.case import Case
from moehunt.cases.checkpoints.write import LAYER, write_checkpoint
from moehunt.cases.tensors.generate import generate
from moehunt.kernels.moe import load

from .twin import DEVICE, assert_close

RANK = """
import sys, torch, torch.distributed as distributed
from moehunt.kernels.interpreter import enable
folder, layer, rank, device = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
if device == "cpu":
    enable()
from moehunt.kernels.moe import load

distributed.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
x = torch.load(f"{folder}/x.pt", weights_only=True).to(device)
sums = []
for split in ({"tp_rank": rank, "tp_size": 2}, {"ep_rank": rank, "ep_size": 2}):
    sums.append(load(folder, layer, device, x.dtype, **split)(x).cpu())
    distributed.all_reduce(sums[-1])
torch.save(sums, f"{folder}/sums{rank}.pt")
distributed.destroy_process_group()
"""


def test_all_reduce_gives_the_whole_layer(tmp_path):
    sizes = Case(tokens=5, experts=4, top_k=2, hidden=64, intermediate=96)
    case = sizes.replace(
        routing="router",
        family="qwen2_moe",
        shared_experts=1,
        shared_gate=True,
        format="gptq",
        weight_bits=4,
        weight_scales="group",
        group_size=32,
        zero_points=True,
        act_order=True,
    )
    problem = generate(case)
    write_checkpoint(case, problem.layer, tmp_path)
    torch.save(problem.hidden_states, tmp_path / "x.pt")

    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", RANK, str(tmp_path), str(LAYER)]
    ranks = [subprocess.Popen([*command, str(rank), DEVICE.type], env=loopback) for rank in range(2)]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    whole = load(tmp_path, LAYER, DEVICE, torch.float32)(problem.hidden_states.to(DEVICE))
    for rank in range(2):
        for total in torch.load(tmp_path / f"sums{rank}.pt", weights_only=True):
            assert_close(total, whole)
