"""One of two ranks, which wraps the modules for data parallelism."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from harness.embedding.training import bags, dense, split, table_of
from harness.support import assert_same_bits, raises
from serrate.embedding import EmbeddingLocation

STORE, RANK = sys.argv[1], int(sys.argv[2])
BATCH = bags(RANK, device="cpu")
REFUSAL = "would lose the updates of a SplitTableBatchedEmbeddingBagsCodegen"


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.bias = tables, nn.Parameter(torch.zeros(2))

    def forward(self):
        return self.tables(*BATCH).half().float().sum() + self.bias.sum() * 2**-7


def shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def refusals():
    for locations in (None, [EmbeddingLocation.DEVICE]):
        for wrap in (DistributedDataParallel, shard, lambda model: replicate(model)()):
            tables = split([4], "cpu", locations=locations)
            tables.split_embedding_weights()[0].fill_(RANK)
            with raises(REFUSAL):
                wrap(Model(tables))
            assert table_of(tables).unique().tolist() == [RANK]


def frozen_tables():
    model = Model(split([4], "cpu").requires_grad_(False))
    wrapped = DistributedDataParallel(model)
    wrapped().backward()
    model.requires_grad_()
    with raises(REFUSAL):
        wrapped()


def with_own_tables():
    model = Model(split([4], "cpu"))
    own = [f"tables.{name}" for name in (*model.tables._parameters, *model.tables._buffers)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, own)
    return DistributedDataParallel(model)


def ignored_tables():
    model, twin = with_own_tables(), Model(split([4], "cpu"))
    for _ in range(2):
        (model() + twin()).backward()
    assert_same_bits(table_of(model.module.tables), table_of(twin.tables))


def an_overflow_in_one_ranks_tables():
    """Every rank's scaler backs off, and in the same step."""
    model, scaler, scales = with_own_tables(), torch.amp.GradScaler("cpu"), []
    optimizer, before = torch.optim.SGD([model.module.bias], 1), table_of(model.module.tables)
    for _ in range(4):
        optimizer.zero_grad()
        scaler.scale(model() * (1 if RANK else 2**-4)).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [2**16, 2**15, 2**15, 2**15]
    moved = before[RANK] - table_of(model.module.tables)[RANK]
    torch.testing.assert_close(moved, torch.full((4,), 0.5 if RANK else 2**-4))


def dense_tables():
    for wrap in (DistributedDataParallel, shard):
        model = Model(dense([4], "cpu"))
        wrapped = wrap(model)
        wrapped().backward()
        gradient = model.tables.weights.grad
        gradient = gradient.full_tensor() if wrap is shard else gradient
        assert gradient[:9].tolist() == [0.5] * 8 + [0]


dist.init_process_group("gloo", f"file://{STORE}", rank=RANK, world_size=2)
for probe in (
    refusals,
    frozen_tables,
    ignored_tables,
    an_overflow_in_one_ranks_tables,
    dense_tables,
):
    probe()
dist.barrier()
dist.destroy_process_group()
