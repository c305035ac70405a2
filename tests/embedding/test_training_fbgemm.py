"""The modules beside FBGEMM's own, where those are right."""

import inspect

import pytest
import torch

from harness import peers
from harness.embedding.training import (
    FUSED,
    Batch,
    assert_close,
    dense,
    every_optimizer,
    hyper_parameters,
    specs,
    split,
    step,
)
from harness.support import assert_same_bits
from serrate import embedding
from serrate.embedding import (
    CacheAlgorithm,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)

pytestmark = pytest.mark.peer("fbgemm")
DIMS = [8, 132, 16]


@pytest.fixture
def tbe():
    from fbgemm_gpu import split_table_batched_embeddings_ops_training

    return split_table_batched_embeddings_ops_training


def pair(tbe, device, optimizer, dims=DIMS, locations=None, **options):
    """FBGEMM's module, with the state of ours. Ours gets FBGEMM's enums too."""
    for name, value in options.items():
        if hasattr(value, "name"):
            options[name] = getattr(tbe, type(value).__name__)[value.name]
    optimizer = tbe.OptimType[optimizer.name]
    ours = split(dims, device, optimizer, locations=locations, **options)
    tables = [
        (rows, dim, tbe.EmbeddingLocation(location), tbe.ComputeDevice(compute))
        for rows, dim, location, compute in specs(dims, device, locations=locations)
    ]
    theirs = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        tables,
        device=device,
        optimizer=optimizer,
        uvm_host_mapped=True,
        **hyper_parameters(optimizer, options),
    )
    descriptions = {name: t for name, t in theirs.state_dict().items() if name.startswith("cache_")}
    assert_same_bits(descriptions, {name: ours.state_dict()[name] for name in descriptions})
    load_into_fbgemm(theirs, ours)
    return ours, theirs


def without_streaming(state):
    """FBGEMM saved these until version 1.7."""
    return {name: tensor for name, tensor in state.items() if not name.startswith("res_")}


def load_into_fbgemm(theirs, ours):
    missing, unexpected = theirs.load_state_dict(ours.state_dict(), strict=False)
    assert (unexpected, list(without_streaming(dict.fromkeys(missing)))) == ([], [])
    assert not missing or peers.fbgemm_release() < (1, 7)


def assert_train_alike(ours, theirs, tolerance=2e-5, **options):
    for _ in range(3):
        batch = Batch.random(ours, **options)
        assert_close(step(ours, batch), step(theirs, batch), tolerance)
        assert_close(ours.state_dict(), without_streaming(theirs.state_dict()), tolerance)


def outline(module):
    state = [
        (name, t.dtype, t.shape, t.device)
        for name, t in without_streaming(module.state_dict()).items()
    ]
    return state, [name for name, _ in module.named_parameters()]


def assert_checkpoints_pass_both_ways(tbe, device, optimizer, **options):
    ours, theirs = pair(tbe, device, optimizer, feature_table_map=[0, 1, 1, 2], **options)
    assert outline(ours) == outline(theirs)
    assert_train_alike(ours, theirs)
    new_ours, new_theirs = pair(tbe, device, optimizer, feature_table_map=[0, 1, 1, 2], **options)
    new_ours.load_state_dict(theirs.state_dict())
    load_into_fbgemm(new_theirs, ours)
    assert_train_alike(new_ours, new_theirs)
    assert_close(new_ours.split_optimizer_states(), new_theirs.split_optimizer_states(), 2e-5)


@pytest.mark.parametrize("optimizer", FUSED[:3], ids=str)
def test_training_and_checkpoints_on_the_cpu(tbe, optimizer):
    assert_checkpoints_pass_both_ways(tbe, "cpu", optimizer)


@pytest.mark.cuda
@every_optimizer
@pytest.mark.parametrize("location", list(EmbeddingLocation)[:2], ids=lambda place: place.name)
def test_training_and_checkpoints_on_the_gpu(tbe, optimizer, location):
    locations = [location, EmbeddingLocation.DEVICE, location]
    assert_checkpoints_pass_both_ways(tbe, "cuda", optimizer, locations=locations)


CACHED = [
    EmbeddingLocation.MANAGED_CACHING,
    EmbeddingLocation.DEVICE,
    EmbeddingLocation.MANAGED_CACHING,
]


@pytest.mark.parametrize(
    "options",
    [
        {"prefetch_pipeline": True, "gather_uvm_cache_stats": True},
        {"cache_algorithm": CacheAlgorithm.LFU, "cache_precision": SparseType.FP16},
    ],
    ids=["LRU", "LFU"],
)
def test_a_cache_has_fbgemms_buffers(tbe, options, device):
    """Its cache cannot run on the CPU, but can be built there."""
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import RecordCacheMetrics

    options = options | {"feature_table_map": [2, 0, 1, 2], "cache_sets": 2, "enforce_hbm": True}
    options |= {"record_cache_metrics": RecordCacheMetrics(True, True)}
    ours, theirs = pair(tbe, device, OptimType.ADAM, locations=CACHED, **options)
    assert outline(ours) == outline(theirs)


@pytest.mark.cuda
@pytest.mark.parametrize("algorithm", CacheAlgorithm, ids=lambda each: each.name)
@pytest.mark.parametrize("optimizer", [OptimType.EXACT_ROWWISE_ADAGRAD, OptimType.ADAM], ids=str)
def test_training_and_unflushed_checkpoints_with_a_cache(tbe, optimizer, algorithm):
    options = {"locations": CACHED, "cache_algorithm": algorithm, "cache_sets": 1}
    (ours, theirs), (new_ours, new_theirs) = (pair(tbe, "cuda", optimizer, **options) for _ in "ab")
    for modules in ((ours, theirs), (new_ours, new_theirs)):
        for _ in range(3):
            batch = Batch.random(ours)
            assert_close(*(step(module, batch) for module in modules), 2e-5)
        if modules[0] is ours:
            new_ours.load_state_dict(theirs.state_dict())
            load_into_fbgemm(new_theirs, ours)
    new_theirs.flush()
    assert_close(new_ours.split_embedding_weights(), new_theirs.split_embedding_weights(), 2e-5)
    assert_close(new_ours.split_optimizer_states(), new_theirs.split_optimizer_states(), 2e-5)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options",
    [
        {"weight_decay_mode": WeightDecayMode.L2},
        {"weight_decay_mode": WeightDecayMode.DECOUPLE, "max_norm": 3.0},
        {"gradient_clipping": True, "max_gradient": 0.5},
        {"pooling_mode": PoolingMode.MEAN},
        {"pooling_mode": PoolingMode.NONE, "dims": [16, 16]},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_options_on_the_gpu(tbe, options, is_weighted):
    modules = pair(tbe, "cuda", OptimType.EXACT_ROWWISE_ADAGRAD, **options)
    assert_train_alike(*modules, is_weighted=is_weighted)


@pytest.mark.cuda
def test_float16_tables_differ_by_one_rounding_at_most(tbe):
    options = {"weights_precision": SparseType.FP16, "stochastic_rounding": False}
    ours, theirs = pair(tbe, "cuda", OptimType.EXACT_ROWWISE_ADAGRAD, **options)
    assert outline(ours) == outline(theirs)
    batch = Batch.random(ours)
    assert_same_bits(step(ours, batch), step(theirs, batch))
    torch.testing.assert_close(ours.weights_dev, theirs.weights_dev, rtol=2**-10, atol=1e-6)


def test_gradients_of_sample_weights(tbe, device):
    results, modules = [], pair(tbe, device, OptimType.EXACT_SGD)
    batch = Batch.random(modules[0], is_weighted=True)
    for module in modules:
        batch.weights = batch.weights.detach().requires_grad_()
        step(module, batch, feature_requires_grad=torch.tensor([1, 0, 1], device=device).int())
        results.append(batch.weights.grad)
    assert_close(*results)


def test_varying_batch_sizes(tbe, device):
    modules = pair(tbe, device, OptimType.EXACT_ROWWISE_ADAGRAD)
    assert_train_alike(*modules, batch_sizes=[[3, 1], [2, 7], [4, 2]])


@pytest.mark.cuda
def test_the_sparse_gradient(tbe):
    modules = pair(tbe, "cuda", OptimType.NONE, dims=[16])
    assert outline(modules[0]) == outline(modules[1])
    batch = Batch.random(modules[0])
    for module in modules:
        step(module, batch, total_unique_indices=len(batch.ids.unique()))
    ours, theirs = (module.weights_dev.grad for module in modules)
    assert_same_bits(ours._indices(), theirs._indices())
    assert_close(ours._values(), theirs._values())


def test_the_dense_module(tbe, device):
    ours = dense(DIMS, device)
    theirs = tbe.DenseTableBatchedEmbeddingBagsCodegen(
        ours.embedding_specs, use_cpu=device == "cpu"
    )
    assert outline(ours) == outline(theirs)
    ours.load_state_dict(theirs.state_dict())
    assert ours.weights_physical_offsets == theirs.weights_physical_offsets
    assert_train_alike(ours, theirs)
    assert_close(ours.weights.grad, theirs.weights.grad)


@pytest.mark.parametrize("kind", ["Split", "Dense"])
@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_arguments_and_their_defaults(tbe, kind, method):
    def arguments(namespace):
        function = getattr(getattr(namespace, f"{kind}TableBatchedEmbeddingBagsCodegen"), method)
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    # FBGEMM 1.9 has put new ones among the old, so ours are keywords after 1.6's positions.
    newer = ["ar_alpha", "ema_beta", "min_shrinkage", "is_qr_tbe", "preallocated_host_buffers"]
    ours, theirs = (dict(arguments(each)) for each in (embedding, tbe))
    older = [[name for name in each if name not in newer] for each in (ours, theirs)]
    assert older[0] == older[1]
    assert {name: ours[name] for name in theirs} == theirs


def test_enums(tbe):
    names = "BoundsCheckMode", "CacheAlgorithm", "ComputeDevice", "EmbeddingLocation", "OptimType"
    newer = [OptimType.ROWWISE_RMSPROP_AR] if peers.fbgemm_release() < (1, 9) else []
    for name in (*names, "PoolingMode", "SparseType", "WeightDecayMode"):
        ours, theirs = getattr(embedding, name), getattr(tbe, name)
        assert {m: (m.name, m.value, str(m)) for m in ours if m not in newer} == {
            m: (m.name, m.value, str(m)) for m in theirs
        }
        assert [ours(member) for member in theirs] == list(theirs)
    for theirs in tbe.SparseType:
        ours = SparseType(theirs)
        for method in ("as_int", "as_dtype", "bit_rate", "align_size", "is_float"):
            assert getattr(ours, method)() == getattr(theirs, method)()
        assert ours.default_config().config == theirs.default_config().config
        assert SparseType.from_int(ours.as_int()) is ours
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.uint8):
        assert SparseType.from_dtype(dtype) == tbe.SparseType.from_dtype(dtype)
