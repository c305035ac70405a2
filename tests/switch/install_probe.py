"""Runs in the subprocesses of `test_install.py`, after `serrate.install()`."""

import contextlib

import pytest
import torch

from harness.samples import DIFFERENTIABLE, SAMPLES, first_tensor, gradients, with_gradients
from harness.support import assert_same_bits, ops
from serrate import embedding
from serrate._switch import UPSTREAMS
from serrate._switch.ops import served

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def assert_switched(namespace, but=()):
    (upstream,) = (upstream for upstream in UPSTREAMS if upstream.namespace == namespace)
    if namespace == "fbgemm":
        assert_ops_without_a_sample_are_switched()
    for name in (set(upstream.ops) & set(SAMPLES)) - set(but):
        theirs, ours = getattr(getattr(torch.ops, namespace), name), getattr(ops, name)
        for device in DEVICES:
            for mode in (contextlib.nullcontext, torch.no_grad, torch.inference_mode):
                for requires_grad in (False, True):
                    args = SAMPLES[name](5, device)
                    source = first_tensor(args)
                    source.requires_grad_(requires_grad and source.is_floating_point())
                    with mode():
                        assert_same_bits(theirs(*args), ours(*args))
                        assert_reaches_rust(theirs, args)
            if name in DIFFERENTIABLE:
                assert_our_gradient(theirs, ours, SAMPLES[name](5, device))


def assert_ops_without_a_sample_are_switched():
    theirs = torch.ops.fbgemm
    for device in DEVICES:
        rows, ids, offsets, count = (
            torch.tensor(x, device=device) for x in ([2], [2], [0, 1], [0])
        )
        theirs.bounds_check_indices(rows, ids, offsets, 1, count)
        assert (ids.item(), count.item()) == (0, 1)
        assert theirs.get_infos_metadata(ids, 0, 3) == (30, 2**30 - 1)
        # A GPU build of FBGEMM keeps this op, for which 1.9 has no CPU kernel.
        if device == "cuda" or "fbgemm::new_host_mapped_tensor" in served:
            mapped = theirs.new_host_mapped_tensor(ids, [2, 3])
            assert mapped.shape == (2, 3)
            assert theirs.is_uvm_tensor(mapped) == theirs.uvm_storage(mapped) == (device == "cuda")
        assert_reaches_rust(theirs.bounds_check_indices, (rows, ids, offsets, 1, count))


def assert_reaches_rust(op, args):
    """No other library has this check."""
    first_tensor(args).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="needs a storage of"):
        op(*args)


def assert_our_gradient(theirs, ours, args):
    sources = with_gradients(args)
    results = [op(*args) for op in (theirs, ours)]
    assert len({type(first_tensor(result).grad_fn) for result in results}) == 1
    assert_same_bits(*(gradients(result, sources) for result in results))


def assert_compiles(namespace, name):
    torch.compiler.reset()
    op, args = getattr(getattr(torch.ops, namespace), name), SAMPLES[name](5, "cpu")
    compiled = torch.compile(lambda *args: op(*args), fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*args), getattr(ops, name)(*args))
    if name in DIFFERENTIABLE:
        sources = with_gradients(args)
        assert_same_bits(*(gradients(f(*args), sources) for f in (compiled, getattr(ops, name))))
    torch.library.opcheck(op.default, args)


def assert_modules_switched():
    """Trains a module that is built from upstream's import paths alone."""
    from fbgemm_gpu import split_table_batched_embeddings_ops as oldest
    from fbgemm_gpu import split_table_batched_embeddings_ops_common as common
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as training
    from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

    for name in ("SplitTableBatchedEmbeddingBagsCodegen", "DenseTableBatchedEmbeddingBagsCodegen"):
        assert getattr(training, name) is getattr(oldest, name) is getattr(embedding, name)
    assert training.PoolingMode is common.PoolingMode
    module = training.SplitTableBatchedEmbeddingBagsCodegen(
        [(3, 1, common.EmbeddingLocation.HOST, training.ComputeDevice.CPU)],
        weights_precision=SparseType.FP16,
        optimizer=EmbOptimType.EXACT_SGD,
        learning_rate=0.5,
    )
    module(torch.tensor([2, 0, 2]), torch.tensor([0, 3])).sum().backward()
    assert module.split_embedding_weights()[0].flatten().tolist() == [-0.5, 0, -1]
    assert module.optimizer == EmbOptimType.EXACT_SGD
    assert_newer_paths_lead_to_the_same_names(common, training, module)


def assert_newer_paths_lead_to_the_same_names(common, training, module):
    from fbgemm_gpu.tbe import config, monitoring
    from fbgemm_gpu.tbe.cache import cache_config
    from fbgemm_gpu.tbe.config import embedding_config, optimizer_config
    from fbgemm_gpu.tbe.monitoring import runtime_monitor
    from fbgemm_gpu.tbe.ssd import ssd_config

    for name, paths in {
        "ComputeDevice": (training, config, embedding_config),
        "CowClipDefinition": (training, config, optimizer_config),
        "DoesNotHavePrefix": (training, config, optimizer_config),
        "MultiPassPrefetchConfig": (training, cache_config),
        "TBEStatsReporterConfig": (training, monitoring, runtime_monitor),
        "BackendType": (common, ssd_config),
    }.items():
        assert len({getattr(path, name) for path in paths}) == 1, name
    assert config.GlobalWeightDecayDefinition(start_iter=3).start_iter == 3
    with pytest.raises(config.DoesNotHavePrefix):
        module.get_states("momentum1")
