"""One of several ranks, which train keyed tables through TorchRec with no FBGEMM."""

# ruff: noqa: E402
import copy
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

import serrate
from harness.support import assert_same_bits, raises
from serrate import optim
from tests.keyed.support import Model, batch_on, rows_by_id
from tests.nn.support import assert_close, plain_step

sys.modules["fbgemm_gpu"] = None
serrate.install()

import torchrec
from torchrec.distributed import DistributedModelParallel, mc_embeddingbag, sharding_plan
from torchrec.modules import mc_embedding_modules, mc_modules

from serrate.nn.sharding import EmbeddingTablesSharder

STORE, RANK, DEVICE, SIZE = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
CHECKPOINT, PROBES = Path(sys.argv[5]), sys.argv[6:]


def with_optimizer(model):
    return model, optim.Adagrad(model.parameters(), 0.05, initial_accumulator_value=0.1)


def sharded(model):
    options = {"device": torch.device(DEVICE), "sharders": [EmbeddingTablesSharder()]}
    return with_optimizer(DistributedModelParallel(model, **options))


def gathered(tables, name):
    parts = [None] * SIZE
    dist.all_gather_object(parts, rows_by_id(tables, name))
    assert SIZE == 1 or max(map(len, parts)) < 0.75 * sum(map(len, parts))
    return sorted(pair for part in parts for pair in part.items())


def assert_same_tables(ours, whole):
    for name in ("user", "item"):
        expected = dict(sorted(rows_by_id(whole.tables, name).items()))
        pairs = gathered(ours.module.tables, name)
        assert [key for key, _ in pairs] == [*expected]
        assert_close(dict(pairs), expected)
    assert_close(ours.module.tables["city"].weight, whole.tables["city"].weight)


def clipped_step(model, optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    return norm


def train_both(ours, whole, steps=3):
    """The ranks' batches differ in size. The whole model gets the mean of their losses."""
    for _ in range(steps):
        batches = [batch_on(DEVICE, 20 + 9 * rank, rows=300) for rank in range(SIZE)]
        # All ranks' ids are counted before any is read.
        whole[0].tables.eval()
        counting = copy.deepcopy(whole[0].tables).train()
        for batch in batches:
            counting(batch)
        whole[0].tables.load_state_dict(counting.state_dict())
        norm = clipped_step(*whole, sum(map(whole[0], batches)) / SIZE)
        assert_close(clipped_step(*ours, ours[0](batches[RANK])), norm)
    assert_same_tables(ours[0], whole[0])


def trains_as_one_rank():
    whole = with_optimizer(Model(DEVICE))
    ours = sharded(copy.deepcopy(whole[0]))
    train_both(ours, whole)
    tables, server = ours[0].module.tables, Model(DEVICE)
    server.tables.apply_changes(tables.changes())
    for each in (tables, whole[0].tables):
        each.evict("item", unused_for=1)
    train_both(ours, whole, steps=1)
    server.tables.apply_changes(tables.changes(since=3))
    assert_same_tables(ours[0], server)


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def load(model, optimizer):
    dcp.load(state := state_of(model, optimizer), checkpoint_id=CHECKPOINT)
    optimizer.load_state_dict(state["optimizer"])
    model.load_state_dict(state["model"])
    return model, optimizer


def saves():
    """Each rank begins on `meta`, with a seed of its own."""
    torch.manual_seed(RANK)
    ours = sharded(Model("meta", min_count=2, max_rows=5000))
    for _ in range(3):
        plain_step(*ours, batch_on(DEVICE, 80, rows=300))
    dcp.save(state_of(*ours), checkpoint_id=CHECKPOINT)
    rows = {name: dict(gathered(ours[0].module.tables, name)) for name in ("user", "item")}
    torch.save(rows, f"{CHECKPOINT}.{RANK}")

    resumed, batch = load(*sharded(Model(DEVICE, min_count=2, max_rows=5000))), batch_on(DEVICE, 99)
    for _ in range(2):
        assert_same_bits(plain_step(*resumed, batch), plain_step(*ours, batch))
    assert rows_by_id(resumed[0].module.tables) == rows_by_id(ours[0].module.tables)


def loads():
    whole, ours = (
        load(*with_optimizer(Model(DEVICE, min_count=2))),
        load(*sharded(Model(DEVICE, min_count=2))),
    )
    for name, rows in torch.load(f"{CHECKPOINT}.0").items():
        assert (
            rows_by_id(whole[0].tables, name) == dict(gathered(ours[0].module.tables, name)) == rows
        )
    counts = torch.tensor(len(ours[0].module.tables["user"].candidates()), device=DEVICE)
    dist.all_reduce(counts)
    assert counts == len(whole[0].tables["user"].candidates()) > 0

    # With the same optimizer state, further steps agree.
    for model in (whole[0], ours[0]):
        model.eval()
    batch = batch_on(DEVICE, 50, rows=300)
    for _ in range(2):
        assert_close(plain_step(*ours, batch), plain_step(*whole, batch))
    assert_same_tables(ours[0], whole[0])


def ddp_refuses_unless_frozen():
    model = Model(DEVICE)
    with raises("cannot follow the keyed table 'user'"):
        DistributedDataParallel(model)
    model.tables.requires_grad_(False)
    wrapped = DistributedDataParallel(model)
    wrapped(batch_on(DEVICE)).backward()
    model.tables.requires_grad_()
    with raises("cannot follow the keyed table 'user'"):
        wrapped(batch_on(DEVICE))


def managed_collisions_train():
    """Each id must learn a target of its own, which no shared row could."""
    from torchrec.modules import hash_mc_evictions, hash_mc_modules

    config = torchrec.EmbeddingBagConfig(
        name="t", embedding_dim=4, num_embeddings=240, feature_names=["f"]
    )
    hashing = hash_mc_modules.HashZchManagedCollisionModule(
        240,
        torch.device(DEVICE),
        total_num_buckets=6,
        eviction_policy_name=hash_mc_evictions.HashZchEvictionPolicyName.LRU_EVICTION,
        eviction_config=hash_mc_evictions.HashZchEvictionConfig(["f"], single_ttl=1),
    )
    module = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection([config], device=torch.device("meta")),
        mc_modules.ManagedCollisionCollection({"t": hashing}, [config]),
    )
    sharder = mc_embeddingbag.ManagedCollisionEmbeddingBagCollectionSharder(
        torchrec.distributed.embeddingbag.EmbeddingBagCollectionSharder({"learning_rate": 0.25})
    )
    by_rows = sharding_plan.construct_module_sharding_plan(
        module, {"t": sharding_plan.row_wise(compute_kernel="fused")}, sharder, SIZE, SIZE, DEVICE
    )
    plan = torchrec.distributed.types.ShardingPlan({"": by_rows})
    model = DistributedModelParallel(module, None, torch.device(DEVICE), plan, [sharder])
    ids, targets = torch.randint(2**62, (100,)).to(DEVICE), torch.randn(100, 4).to(DEVICE)
    batch = torchrec.KeyedJaggedTensor(["f"], ids, lengths=torch.ones_like(ids))
    for _ in range(20):
        (model(batch)[0].values() - targets).square().sum().backward()
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(batch)[0].values(), targets, rtol=0, atol=1e-3)


backend = "nccl" if (DEVICE, SIZE) == ("cuda", 1) else "gloo"
dist.init_process_group(backend, f"file://{STORE}", rank=RANK, world_size=SIZE)
for probe in PROBES:
    torch.manual_seed(0)
    globals()[probe]()
dist.barrier()
dist.destroy_process_group()
