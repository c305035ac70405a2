from functools import partial

import torch

from benches import peers
from benches.case import OURS, PLAIN, Case, Cases, Contenders, num_batches, shrunk
from serrate import _reference

# The size of each column.
SHAPES = {"R1": [8192] * 200, "R2": [2_000_000] * 4 + [50_000] * 96, "sweep 4 columns": [8192] * 4}


def cases(device: torch.device) -> Cases:
    for name, shape in SHAPES.items():
        sizes = [shrunk(size, device) for size in shape]
        yield f"{name} bucketize", partial(bucketize, sizes, 64, device)
        yield f"{name} uint64 mod", partial(uint64_mod, sizes, device)
    for count in (4, 1000, 10_000):
        sizes = [shrunk(size, device) for size in SHAPES["R2"]]
        yield f"sweep bucketize {count} boundaries", partial(bucketize, sizes, count, device)


def bucketize(sizes: list[int], num_boundaries: int, device: torch.device) -> Case:
    boundaries = [torch.randn(num_boundaries, device=device).sort().values for _ in sizes]
    contenders: Contenders = {OURS: torch.ops.serrate.fused_bucketized}
    if peers.is_available("recis"):
        contenders["RecIS"] = torch.ops.recis.fused_bucketized
    contenders[PLAIN] = _reference.fused_bucketized
    batches = [
        ([torch.randn(size, device=device) for size in sizes], boundaries)
        for _ in range(num_batches(4 * sum(sizes)))
    ]
    return Case(contenders, batches, (4 + 8) * sum(sizes))


def uint64_mod(sizes: list[int], device: torch.device) -> Case:
    mods = torch.randint(1000, 10**8, (len(sizes),), device=device)
    host_mods = mods.tolist()
    contenders: Contenders = {OURS: torch.ops.serrate.fused_uint64_mod}
    if peers.is_available("recis"):
        contenders["RecIS"] = torch.ops.recis.fused_uint64_mod
    contenders[PLAIN] = lambda ids, _: _reference.fused_uint64_mod(ids, host_mods)
    batches = [
        ([torch.randint(-(2**63), 2**63 - 1, (size,), device=device) for size in sizes], mods)
        for _ in range(num_batches(8 * sum(sizes)))
    ]
    return Case(contenders, batches, (8 + 8) * sum(sizes))
