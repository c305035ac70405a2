"""One of two ranks, which trains `serrate.nn`'s tables under PyTorch's wrappers."""

import copy
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from harness.support import assert_same_bits
from serrate import nn, optim
from tests.nn.support import Model, assert_close, batch_on, optimizer_for, plain_step, values_of

STORE, RANK, DEVICE = sys.argv[1], int(sys.argv[2]), sys.argv[3]


def both_batches():
    return batch_on(DEVICE, 4), batch_on(DEVICE, 7)


def assert_replicas_are_equal(model):
    replicas = [None, None]
    dist.all_gather_object(replicas, values_of(model))
    assert_same_bits(*replicas)


def wrapped_with_a_twin(**options):
    """The second rank begins with other values, which the wrapper must replace."""
    model = Model(DEVICE, **options)
    twin = model.twin()
    with torch.no_grad():
        for weight in model.parameters():
            weight += RANK
    return DistributedDataParallel(model), twin


def two_ranks_equal_one():
    for name, place in (("SGD", "device"), ("Adagrad", "device"), ("Adagrad", "cached")):
        wrapped, twin = wrapped_with_a_twin(place=place)
        ours, theirs = optimizer_for(wrapped, name), optimizer_for(twin, name, torch.optim)
        for _ in range(3):
            batches = both_batches()
            plain_step(wrapped, ours, batches[RANK])
            plain_step(lambda both, twin=twin: sum(map(twin, both)) / 2, theirs, batches)
        assert_close(values_of(wrapped.module), values_of(twin))
        assert_replicas_are_equal(wrapped)


def accumulation_and_clipping():
    wrapped, twin = wrapped_with_a_twin()
    passes = [both_batches() for _ in range(3)]
    with wrapped.no_sync():
        wrapped(passes[0][RANK]).backward()
    for batches in passes[1:]:
        wrapped(batches[RANK]).backward()
    (sum(twin(batch) for batches in passes for batch in batches) / 2).backward()
    assert_close(*(clip_grad_norm_(each.parameters(), 0.1) for each in (wrapped, twin)))
    optimizer_for(wrapped, "Adagrad").step()
    optimizer_for(twin, "Adagrad", torch.optim).step()
    assert_close(values_of(wrapped.module), values_of(twin))
    assert_replicas_are_equal(wrapped)


def a_direct_call_of_forward_and_then_a_rank_alone():
    (wrapped, twin), batches = wrapped_with_a_twin(), both_batches()
    plain_step(wrapped.forward, optimizer_for(wrapped, "SGD"), batches[RANK])
    plain_step(lambda both: sum(map(twin, both)) / 2, optimizer_for(twin, "SGD"), batches)
    if RANK == 0:
        wrapped.module.tables(batches[0]).pooled.sum().backward()
    assert_close(values_of(wrapped.module), values_of(twin))
    assert_replicas_are_equal(wrapped)


def a_loss_that_the_output_hides():
    class Hiding(Model):
        def forward(self, batch):
            return SimpleNamespace(loss=super().forward(batch))

    wrapped = DistributedDataParallel(Hiding(DEVICE))
    plain_step(lambda it: wrapped(it).loss, optimizer_for(wrapped, "SGD"), both_batches()[RANK])
    assert_replicas_are_equal(wrapped)


def narrow_tables_round_alike():
    wrapped = DistributedDataParallel(Model(DEVICE, dtype=torch.bfloat16))
    optimizer, batches = optimizer_for(wrapped, "Adam"), [both_batches() for _ in range(3)]
    with torch.random.fork_rng():
        torch.manual_seed(RANK)
        for both in batches:
            plain_step(wrapped, optimizer, both[RANK])
    assert_replicas_are_equal(wrapped)


def an_overflow_on_one_rank_skips_both():
    module, scaler = nn.Embedding(9, 4, device=DEVICE), torch.amp.GradScaler(DEVICE)
    wrapped, optimizer = DistributedDataParallel(module), optim.SGD(module.parameters(), 1)
    before = values_of(module)
    scaler.scale(wrapped(torch.tensor([RANK], device=DEVICE)).sum() * 1e36**RANK).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15
    assert_same_bits(values_of(module), before)


def no_table_is_exchanged():
    module = nn.Embedding.from_pretrained(torch.zeros(5000, 4, device=DEVICE), freeze=False)
    wrapped = DistributedDataParallel(module)
    with (
        patch.object(dist, "all_gather", wraps=dist.all_gather) as gather,
        patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
    ):
        # The first rank has no ids at all.
        wrapped(torch.arange(2 * RANK, device=DEVICE)).sum().backward()
    sent = [call.args[1] for call in gather.mock_calls] + [c.args[0] for c in reduce.mock_calls]
    assert 0 < sum(each.numel() for each in sent) < 50
    optim.SGD(module.parameters(), 1).step()
    assert module.weight[:3, 0].tolist() == [-0.5, -0.5, 0]


def a_table_that_the_model_also_uses_whole():
    class Penalised(Model):
        def forward(self, batch):
            return super().forward(batch) + self.tables["item"].weight.square().mean()

    model, batches = Penalised(DEVICE), both_batches()
    twin, wrapped = model.twin(), DistributedDataParallel(model)
    plain_step(wrapped, optimizer_for(model, "SGD"), batches[RANK])
    plain_step(lambda both: sum(map(twin, both)) / 2, optimizer_for(twin, "SGD"), batches)
    assert_close(values_of(model), values_of(twin))


def a_compiled_model():
    wrapped, twin = wrapped_with_a_twin()
    compiled, batches = torch.compile(wrapped, backend="aot_eager"), both_batches()
    plain_step(compiled, optimizer_for(wrapped, "SGD"), batches[RANK])
    plain_step(lambda both: sum(map(twin, both)) / 2, optimizer_for(twin, "SGD"), batches)
    assert_close(values_of(wrapped.module), values_of(twin))


def fully_sharded():
    model = Model("cpu")
    twin = copy.deepcopy(model)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    ours, theirs = optimizer_for(model, "Adagrad"), optimizer_for(twin, "Adagrad")
    for _ in range(2):
        batches = batch_on("cpu"), batch_on("cpu")
        plain_step(model, ours, batches[RANK])
        plain_step(lambda both: sum(map(twin, both)) / 2, theirs, batches)
    whole = {name: each.full_tensor().detach() for name, each in model.named_parameters()}
    assert_close(whole, values_of(twin))


def replicated():
    from torch.distributed._composable import replicate

    model, batches = Model("cpu"), (batch_on("cpu"), batch_on("cpu"))
    twin = model.twin()
    plain_step(replicate(model), optimizer_for(model, "SGD"), batches[RANK])
    plain_step(lambda both: sum(map(twin, both)) / 2, optimizer_for(twin, "SGD"), batches)
    assert_close(values_of(model), values_of(twin))


dist.init_process_group("gloo", f"file://{STORE}", rank=RANK, world_size=2)
for probe in (
    two_ranks_equal_one,
    accumulation_and_clipping,
    a_direct_call_of_forward_and_then_a_rank_alone,
    a_loss_that_the_output_hides,
    narrow_tables_round_alike,
    an_overflow_on_one_rank_skips_both,
    no_table_is_exchanged,
    a_table_that_the_model_also_uses_whole,
    a_compiled_model,
    *[fully_sharded, replicated] * (DEVICE == "cpu"),
):
    torch.manual_seed(0)
    probe()
dist.barrier()
dist.destroy_process_group()
