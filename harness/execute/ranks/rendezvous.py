"""How a process becomes a rank. Scripts embed this file, so it imports only torch."""

import os
import socket
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist


class Placement(NamedTuple):
    backend: str
    devices: tuple[str, ...]  # one for each rank


def placement(size: int, device: str, gpus: int) -> Placement:
    """NCCL if each rank can have one of the `gpus`. It refuses ranks that share one, so those use gloo."""
    if device != "cpu" and gpus >= size:
        return Placement("nccl", tuple(f"cuda:{rank}" for rank in range(size)))
    return Placement("gloo", (device,) * size)


def join_group(file: str, rank: int, where: Placement) -> None:
    """Makes the ranks that meet at `file` the default process group. They listen on loopback only."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    size, device = len(where.devices), torch.device(where.devices[rank])
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_RAS_ENABLE="0")
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(device.index or 0))  # as torchrun
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    dist.init_process_group(
        where.backend,
        store=dist.FileStore(file, size),  # type: ignore[attr-defined]
        rank=rank,
        world_size=size,
        timeout=timedelta(days=1),  # whoever started the ranks decides what is a deadlock
    )
