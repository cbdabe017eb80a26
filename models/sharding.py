"""The GPT over several devices: its layers split under ModelParallelStrategy, and clipping across shards."""

import zlib
from typing import TYPE_CHECKING

import torch
from torch import nn

from .gpt import GPT

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def align_generators(mesh: "DeviceMesh") -> None:
    """Ranks that share a batch need the same weights and dropout, also if nobody has seeded them."""
    group = mesh["tensor_parallel"].get_group()
    states = [b""] * group.size()
    torch.distributed.all_gather_object(states, torch.get_rng_state().numpy().tobytes(), group)
    if len(set(states)) > 1:
        torch.manual_seed(zlib.crc32(states[0]))


def shard(gpt: GPT, mesh: "DeviceMesh") -> None:
    """Split the blocks' matrices over tensor-parallel ranks, and every weight over data-parallel ones."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for block in gpt.blocks:
        if mesh["tensor_parallel"].size() > 1:
            # Queries, keys and values come from one matrix, so attention itself is done whole on each rank.
            plan = {
                "attention_in": ColwiseParallel(output_layouts=Replicate()),
                "attention_out": RowwiseParallel(input_layouts=Replicate()),
                "mlp_in": ColwiseParallel(),
                "mlp_out": RowwiseParallel(),
            }
            parallelize_module(block, mesh["tensor_parallel"], plan)
        fully_shard(block, mesh=mesh["data_parallel"])
    fully_shard(gpt, mesh=mesh["data_parallel"])


def clip_shards(model: nn.Module, limit: float, by_value: bool) -> None:
    """Clip by the norm of the whole gradient, of which each rank holds a part."""
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    own = [each.to_local() if isinstance(each, DTensor) else each for each in gradients]
    if by_value:
        for gradient in own:
            gradient.clamp_(-limit, limit)
    elif isinstance(model, FullyShardedDataParallel):
        model.clip_grad_norm_(limit)
    else:
        # torch's own function needs every gradient on one mesh.
        norms = []
        for mesh in dict.fromkeys(getattr(each, "device_mesh", None) for each in gradients):
            norm = nn.utils.get_total_norm(
                [each for each in gradients if getattr(each, "device_mesh", None) == mesh]
            )
            norms.append(norm.full_tensor() if isinstance(norm, DTensor) else norm)
        scale = (limit / (torch.stack(norms).norm() + 1e-6)).clamp(max=1)
        for gradient in own:
            gradient.mul_(scale)
