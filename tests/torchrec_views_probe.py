"""Uses the views that TorchRec keeps of cached tables. It switches, so it is a process."""

import sys

import pytest
import torch

import serrate
from serrate import embedding as tbe

sys.modules["fbgemm_gpu"] = None
serrate.install()

import torchrec  # noqa: E402
from torchrec.distributed import embedding, embeddingbag, model_parallel  # noqa: E402
from torchrec.modules import fused_embedding_modules, object_pool_lookups  # noqa: E402

CPU = torch.device("cpu")
CACHED = tbe.EmbeddingLocation.MANAGED_CACHING, tbe.ComputeDevice.CUDA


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
    """They ask for a cache on a GPU only."""

    class Cached(tbe.SplitTableBatchedEmbeddingBagsCodegen):
        def __init__(self, embedding_specs, **options):
            super().__init__([(*spec[:2], *CACHED) for spec in embedding_specs], **options)

    fused_embedding_modules.SplitTableBatchedEmbeddingBagsCodegen = Cached
    configs = [torchrec.EmbeddingBagConfig(9, 4, "t", feature_names=["a"])]
    bags = fused_embedding_modules.FusedEmbeddingBagCollection(
        configs, torch.optim.SGD, {"lr": 1.0}, device=CPU
    )
    model, key = torch.nn.Sequential(bags), "0.embedding_bags.t.weight"
    batch = torchrec.KeyedJaggedTensor.from_lengths_sync(
        ["a"], torch.tensor([3]), torch.tensor([1])
    )
    for _ in range(2):
        model.load_state_dict({key: torch.zeros(9, 4)})
        model(batch).values().sum().backward()
    assert model.state_dict()[key][3].tolist() == [-1] * 4


def sharded_modules():
    """DMPCollection refuses the CPU, so these get only as far as their first use of `self`."""
    for method in (
        model_parallel.DMPCollection.sync,
        embedding.ShardedEmbeddingCollection.reset_parameters,
        embeddingbag.ShardedEmbeddingBagCollection.reset_parameters,
    ):
        module = tbe.SplitTableBatchedEmbeddingBagsCodegen([(9, 4, *CACHED)], device=CPU)
        (view,) = module.split_embedding_weights()
        module(torch.tensor([3]), torch.tensor([0, 1])).sum().backward()
        assert not view.any()
        with pytest.raises(AttributeError, match="NoneType"):
            method(None)
        assert view[3].all()


pools()
fused_modules()
sharded_modules()
