"""Uses TorchRec where it would lose state or train wrongly. It switches, so it is a process."""

import copy
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import serrate
from serrate import embedding as tbe

DEVICE = torch.device("cuda:0" if sys.argv[1] == "cuda" else "cpu")
FOLDER = Path(sys.argv[3])
if sys.argv[2] == "absent":
    sys.modules["fbgemm_gpu"] = None
serrate.install()

import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm_training
from fbgemm_gpu.split_table_batched_embeddings_ops_common import SplitState
from torchrec.distributed import DistributedModelParallel, model_parallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.distributed.utils import EmbeddingQuantizationUtils
from torchrec.modules import (
    fused_embedding_modules,
    mc_embedding_modules,
    mc_modules,
    object_pool_lookups,
)
from torchrec.optim import CombinedOptimizer

CPU, META = torch.device("cpu"), torch.device("meta")
Split = tbe.SplitTableBatchedEmbeddingBagsCodegen
CACHED = tbe.EmbeddingLocation.MANAGED_CACHING, tbe.ComputeDevice.CUDA
MANAGED = tbe.EmbeddingLocation.MANAGED, tbe.ComputeDevice.CUDA
FEATURES = {"shared": ["a", "b"], "other": ["c"]}


@contextmanager
def tables_at(place):
    """TorchRec asks for host memory on a GPU only."""

    def build(self, embedding_specs, *, original=Split.__init__, **options):
        original(self, [(*spec[:2], *(place or spec[2:])) for spec in embedding_specs], **options)

    with mock.patch.object(Split, "__init__", build):
        yield


def bag_configs():
    return [
        torchrec.EmbeddingBagConfig(8, 8, name, feature_names=each)
        for name, each in FEATURES.items()
    ]


def batch_of(*ids):
    lengths = torch.ones(3, dtype=torch.int64)
    return torchrec.KeyedJaggedTensor(["a", "b", "c"], torch.tensor(ids), lengths=lengths).to(
        DEVICE
    )


def sharded(collection=None, sharder=None, how=None, **fused_params):
    collection = collection or torchrec.EmbeddingBagCollection(bag_configs(), device=META)
    sharder = sharder or EmbeddingBagCollectionSharder({"learning_rate": 0.1, **fused_params})
    how = dict.fromkeys(FEATURES, how or sharding_plan.table_wise(0, compute_kernel="fused"))
    plan = sharding_plan.construct_module_sharding_plan(collection, how, sharder, 1, 1, DEVICE.type)
    return DistributedModelParallel(collection, None, DEVICE, ShardingPlan({"": plan}), [sharder])


def train(model):
    """Returns each feature's row from before the step."""
    output = model(batch_of(1, 2, 3))
    output = output.wait() if hasattr(output, "wait") else output
    rows = torch.cat(
        [output[key].values() if isinstance(output, dict) else output[key] for key in "abc"]
    )
    rows.sum().backward()
    return rows.detach()


def moves(model, optimizer=None):
    before = train(model)
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()
    return (train(model) != before).any(1).tolist()


def weight_of(model, table):
    return next(
        each for name, each in model.named_parameters() if name.endswith(f".{table}.weight")
    )


def pools():
    ids = torch.tensor([3])
    pool = object_pool_lookups.UVMCachingFloatLookup(100, 4, torch.float32, CPU)
    for value in (1.0, 2.0):
        pool.update(ids, torch.full((1, 4), value))
        assert pool.lookup(ids).tolist() == [[value] * 4]
    pool.set_state(torch.zeros(100, 4))
    assert not pool.lookup(ids).any()

    pool = object_pool_lookups.UVMCachingInt32Lookup(100, {"a": 4}, False, CPU)
    for values in ([7, -1], [2**31 - 1, 5]):
        pool.update(
            ids, torchrec.JaggedTensor(torch.tensor(values).int(), lengths=torch.tensor([2]))
        )
        assert pool.lookup(ids).values().tolist() == values


def fused_modules():
    with tables_at(CACHED):
        bags = fused_embedding_modules.FusedEmbeddingBagCollection(
            bag_configs(), torch.optim.SGD, {"lr": 1.0}, device=DEVICE
        )
    for model in (torch.nn.Sequential(bags), torch.nn.Sequential(copy.deepcopy(bags))):
        zeros = {key: torch.zeros(8, 8) for key in model.state_dict()}
        for _ in range(2):
            model.load_state_dict(zeros)
            train(model)
        assert model.state_dict()["0.embedding_bags.other.weight"][3].tolist() == [-1] * 8
        model[0].embedding_bags["other"].weight.requires_grad = False
        assert moves(model) == [True, True, False]


def views_of_sharded_tables():
    with tables_at(CACHED):
        model = sharded(optimizer=tbe.OptimType.EXACT_ADAGRAD)
    weight, state = weight_of(model, "other"), model.fused_optimizer.state_dict()["state"]
    (sums,) = state["embedding_bags.other.weight"].values()
    train(model)
    assert sums.local_shards()[0].tensor[3].tolist() == [1] * 8
    row = train(model)[2]
    assert (weight[3] < row).all()
    train(model)
    weight.data.fill_(7)
    assert train(model)[2].tolist() == [7] * 8
    model.module.reset_parameters()
    assert train(model)[2].lt(1).all()


def replicas_are_flushed_before_they_are_averaged():
    """DMPCollection refuses the CPU, so this gets only as far as its first use of `self`."""
    module = Split([(9, 4, *CACHED)], device=CPU)
    unwatched = module.weights_uvm.numpy()
    module(torch.tensor([3]), torch.tensor([0, 1])).sum().backward()
    assert not unwatched.any()
    with pytest.raises(AttributeError, match="NoneType"):
        model_parallel.DMPCollection.sync(None)
    assert unwatched[12:16].all()


def eviction():
    collisions = {
        name: mc_modules.MCHManagedCollisionModule(8, DEVICE, mc_modules.LFU_EvictionPolicy(), 1)
        for name in FEATURES
    }
    configs = bag_configs()
    collection = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
        torchrec.EmbeddingBagCollection(configs, device=META),
        mc_modules.ManagedCollisionCollection(collisions, configs),
    )
    sharder = EmbeddingBagCollectionSharder({"optimizer": tbe.OptimType.EXACT_ROWWISE_ADAGRAD})
    sharder = ManagedCollisionEmbeddingBagCollectionSharder(sharder)
    model = sharded(collection, sharder, sharding_plan.row_wise(compute_kernel="fused"))
    # The second batch has a new id in the other table only.
    before, after = (model(batch_of(100, 101, last))[0].values()[0, :16] for last in (500, 600))
    assert before.all()
    assert after.equal(before)


def step_counts():
    def build():
        model = sharded(optimizer=tbe.OptimType.ADAM)
        optimizer = CombinedOptimizer([("sparse", model.fused_optimizer)])
        return model, optimizer, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def next_step(model):
        return round(float((-train(model) + train(model))[2, 0]), 3)

    model, _, state = build()
    for _ in range(10):
        train(model)
    old = {**state, "optimizer": {"state": state["optimizer"]["state"]}}
    for name, checkpoint, expected in (("new", state, -0.1), ("old", old, -0.207)):
        dcp.save(checkpoint, checkpoint_id=FOLDER / name)
        for is_distributed in (False, True):
            resumed, optimizer, loaded = build()
            if is_distributed:
                dcp.load(loaded, checkpoint_id=FOLDER / name)
            loaded = loaded if is_distributed else checkpoint
            resumed.load_state_dict(loaded["model"])
            optimizer.load_state_dict(loaded["optimizer"])
            assert next_step(resumed) == expected, (name, is_distributed)


def freezing():
    def sequences():
        configs = [
            torchrec.EmbeddingConfig(8, 8, name, feature_names=each)
            for name, each in FEATURES.items()
        ]
        return torchrec.EmbeddingCollection(configs, device=META)

    def bags():
        return torchrec.EmbeddingBagCollection(bag_configs(), device=META)

    for make, sharder, how in (
        (bags, None, None),
        (bags, None, sharding_plan.column_wise([0, 0])),
        (bags, None, sharding_plan.data_parallel()),
        (sequences, EmbeddingCollectionSharder(), None),
    ):
        weight_of(collection := make(), "shared").requires_grad = False
        model = sharded(collection, sharder, how)
        shared, other = (weight_of(model, table) for table in FEATURES)
        dense = [each for each in (shared, other) if not hasattr(each, "_in_backward_optimizers")]
        optimizer = None
        if dense:
            optimizer = torch.optim.SGD(dense, 0.1)
        assert (shared.requires_grad, other.requires_grad) == (False, True)
        assert moves(model, optimizer) == [False, False, True]
        shared.requires_grad_()
        other.requires_grad = False
        assert moves(model, optimizer) == [True, True, False]
        model.requires_grad_(False)
        assert moves(model, optimizer) == [False] * 3


def starting_accumulator():
    def allocate(
        persistent, set_attribute, device, use_cpu, tables, split, prefix, dtype, *_, **__
    ):
        for place, size in zip(("dev", "host", "uvm"), SplitState(*split), strict=False):
            value = 0.1 * (prefix == "momentum1")
            persistent(f"{prefix}_{place}", torch.full((size,), value, dtype=dtype, device=device))

    assert callable(fbgemm_training.apply_split_helper)
    with mock.patch.object(fbgemm_training, "apply_split_helper", allocate):
        for place in (None, CACHED):
            with tables_at(place):
                model = sharded(optimizer=tbe.OptimType.EXACT_ADAGRAD)
            moved = train(model) - train(model)
            torch.testing.assert_close(moved, torch.full_like(moved, 0.1 / 1.1**0.5))
        module = Split([(2, 4, *CACHED)], optimizer=tbe.OptimType.EXACT_ADAGRAD, device=META)
        assert module.to_empty(device=DEVICE).momentum1_uvm.eq(0.1).all()


def converted_tables():
    for place in (None, MANAGED, CACHED):
        with tables_at(place):
            model, utilities = sharded(), EmbeddingQuantizationUtils()
        expected = (train(model) - 0.1).half().float()
        for data_type in (torchrec.DataType.FP16, torchrec.DataType.FP16):
            utilities.quantize_embedding_modules(model, data_type)
        with torch.no_grad():
            assert model(batch_of(1, 2, 3)).values().view(3, 8).equal(expected)
        with pytest.raises(NotImplementedError, match="a cast of tables to INT8"):
            utilities.quantize_embedding_modules(model, torchrec.DataType.INT8)
        utilities.recreate_embedding_modules(model)
        assert train(model).equal(expected)
        torch.testing.assert_close(weight_of(model, "other")[3].detach(), expected[2] - 0.1)


backend = "nccl" if DEVICE.type == "cuda" else "gloo"
dist.init_process_group(backend, f"file://{FOLDER / 'store'}", rank=0, world_size=1)
for probe in (
    *(pools, fused_modules, views_of_sharded_tables, replicas_are_flushed_before_they_are_averaged),
    *(eviction, step_counts, freezing, starting_accumulator, converted_tables),
):
    probe()
dist.destroy_process_group()
