"""A scenario's DLRM before it is sharded, and its batches. Only workers import TorchRec."""

from dataclasses import replace

import torch
import torchrec
from torch import nn
from torchrec.datasets.utils import Batch
from torchrec.models.dlrm import DLRM, DLRMTrain, SparseArch
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor, regroup_kts

DIM, NUM_DENSE, BATCH_SIZE, MAX_LENGTH = 16, 5, 12, 4
#: The rows and the features of each. The shared one is last: see "Under TorchRec" in training.md.
TABLES = {"t0": (300, ["a"]), "t1": (41, ["b"]), "t2": (6, ["c"]), "t3": (100, ["d", "e"])}
ROWS = {feature: rows for rows, features in TABLES.values() for feature in features}
FEATURES = list(ROWS)
# Not in the tables' order, so that TorchRec has to permute them.
BATCH_KEYS = ["d", "b", "e", "a", "c"]


def _configs(scenario, kind, names=TABLES, **options):
    options["data_type"] = torchrec.DataType[scenario.table_type]
    # Far above the default, so that the tables weigh as much in the loss as the dense features.
    options |= {"weight_init_min": -0.7, "weight_init_max": 0.7}
    return [kind(TABLES[n][0], DIM, n, feature_names=TABLES[n][1], **options) for n in names]


def _bags(scenario, device, names=TABLES, is_weighted=False):
    pooling = torchrec.PoolingType[scenario.pooling]
    configs = _configs(scenario, torchrec.EmbeddingBagConfig, names, pooling=pooling)
    return torchrec.EmbeddingBagCollection(configs, is_weighted or scenario.is_weighted, device)


def _fused_bags(scenario, device):
    configs = _configs(scenario, torchrec.EmbeddingBagConfig)
    return FusedEmbeddingBagCollection(configs, torch.optim.SGD, {"lr": 2.0}, device=device)


def _sequences(scenario, device):
    return torchrec.EmbeddingCollection(_configs(scenario, torchrec.EmbeddingConfig), device)


def _position_weighted(scenario, device):
    weights = PositionWeightedModuleCollection(dict.fromkeys(FEATURES, MAX_LENGTH), device)
    return FeatureProcessedEmbeddingBagCollection(
        _bags(scenario, device, is_weighted=True), weights
    )


def _collisions(configs, device):
    modules = {
        config.name: mc_modules.MCHManagedCollisionModule(
            config.num_embeddings, device, mc_modules.DistanceLFU_EvictionPolicy(), 2
        )
        for config in configs
    }
    return mc_modules.ManagedCollisionCollection(modules, configs)


def _managed_bags(scenario, device):
    bags = _bags(scenario, device)
    collisions = _collisions(bags.embedding_bag_configs(), device)
    return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(bags, collisions)


def _managed_sequences(scenario, device):
    sequences = _sequences(scenario, device)
    collisions = _collisions(sequences.embedding_configs(), device)
    return mc_embedding_modules.ManagedCollisionEmbeddingCollection(sequences, collisions)


class Lookups(nn.Module):
    """Takes the place of the DLRM's sparse half. A pipeline traces this, but not its `head`."""

    def __init__(self, head, *collections):
        super().__init__()
        self.head, self.collections = head, nn.ModuleList(collections)

    def forward(self, features):
        return self.head(*[collection(features) for collection in self.collections])


class StackBags(nn.Module):
    def forward(self, result):
        bags = (result[0] if isinstance(result, tuple) else result).to_dict()
        return torch.stack([bags[feature] for feature in FEATURES], 1)


class StackSequences(nn.Module):
    """Pools each with a weight for each position, so that its order matters."""

    def forward(self, result):
        sequences = result[0] if isinstance(result, tuple) else result
        padded = torch.stack([sequences[name].to_padded_dense(MAX_LENGTH) for name in FEATURES], 1)
        return torch.linspace(1, 0.25, MAX_LENGTH, device=padded.device) @ padded


class Regroup(nn.Module):
    """In each of TorchRec's three ways. FBGEMM leaves the gradient of an unused key unwritten."""

    def __init__(self):
        super().__init__()
        self.as_dict = KTRegroupAsDict([["e", "a", "c"], ["d", "b"]], ["first", "second"])

    def forward(self, *results):
        results = [KeyedTensor(r.keys(), r.length_per_key(), r.values()) for r in results]
        ways = (
            list(self.as_dict(results).values()),
            KeyedTensor.regroup(results, [["c", "e"], ["a", "d", "b"]]),
            regroup_kts(results, [["b"], ["c", "d", "a", "e"]]),
        )
        return sum(torch.cat(groups, 1) for groups in ways).view(-1, len(FEATURES), DIM) / 2


SPARSE_ARCHES = {
    "bags": lambda *args: SparseArch(_bags(*args)),
    "fused bags": lambda *args: SparseArch(_fused_bags(*args)),
    "sequences": lambda *args: Lookups(StackSequences(), _sequences(*args)),
    "position weights": lambda *args: Lookups(StackBags(), _position_weighted(*args)),
    "managed bags": lambda *args: Lookups(StackBags(), _managed_bags(*args)),
    "managed sequences": lambda *args: Lookups(StackSequences(), _managed_sequences(*args)),
    "regrouped": lambda *args: Lookups(
        Regroup(), _bags(*args, ["t0", "t3"]), _bags(*args, ["t1", "t2"])
    ),
}


def build_model(scenario, table_device):
    """The dense layers are on the CPU."""
    dlrm = DLRM(_bags(scenario, torch.device("meta")), NUM_DENSE, [8, DIM], [16, 1])
    dlrm.sparse_arch = SPARSE_ARCHES[scenario.module](scenario, table_device)
    return DLRMTrain(dlrm)


def build_batch(scenario, step, rank):
    """Has empty bags, and ids that repeat within a bag and between the ranks."""
    generator = torch.Generator().manual_seed(100 * step + rank)

    def below(bound, size):
        return torch.randint(bound, (size,), generator=generator)

    size = BATCH_SIZE + step + 3 * rank * scenario.is_unequal
    # FBGEMM's INT8 and MX4 codecs take only whole groups of 32 values.
    size *= 4 if scenario.message_type in ("INT8", "MX4") else 1
    sizes, options = [size] * len(BATCH_KEYS), {}
    if scenario.is_variable:
        sizes = [size // 2, size, 1, size - 3, 5]
        options["stride_per_key_per_rank"] = [[each] for each in sizes]
        options["inverse_indices"] = BATCH_KEYS, torch.stack([below(n, size) for n in sizes])
    lengths = [below(MAX_LENGTH + 1, each).int() for each in sizes]
    bags = zip(BATCH_KEYS, lengths, strict=True)
    ids = torch.cat([below(ROWS[key], int(each.sum())) for key, each in bags])
    if scenario.module.startswith("managed"):
        ids = ids * 0x123_4567_89AB + step % 2  # Raw ids, of which there are more than rows.
    if scenario.is_weighted:
        options["weights"] = torch.rand(len(ids), generator=generator) + 0.5
    features = KeyedJaggedTensor(BATCH_KEYS, ids, lengths=torch.cat(lengths), **options)
    return Batch(torch.randn(size, NUM_DENSE, generator=generator), features, below(2, size))


def expanded(batch):
    """The same samples in a batch of one size, with each shared bag written out."""
    features = batch.sparse_features
    if not features.variable_stride_per_key():
        return batch
    first_bags = torch.tensor([0, *features.stride_per_key()[:-1]]).cumsum(0)
    bags = (features.inverse_indices()[1] + first_bags[:, None]).flatten()
    places = torch.arange(len(features.values())).split(features.lengths().tolist())
    places = torch.cat([places[bag] for bag in bags])
    weights = None if features.weights_or_none() is None else features.weights()[places]
    ids, lengths = features.values()[places], features.lengths()[bags]
    return replace(batch, sparse_features=KeyedJaggedTensor(BATCH_KEYS, ids, weights, lengths))
