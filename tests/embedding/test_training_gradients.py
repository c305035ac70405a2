"""The modules that leave the update to PyTorch, and batches whose size varies."""

import pytest
import torch

from harness.embedding.training import (
    Batch,
    Model,
    assert_close,
    assert_same_state,
    assert_trains_as_in_float64,
    dense,
    every_pooling,
    gradient_for,
    split,
    state_of,
    step,
)
from harness.support import assert_same_bits, forbidding_syncs, raises
from serrate.embedding import BoundsCheckMode, OptimType, PoolingMode, SparseType

BATCH_SIZES = [[3, 0, 300], [0, 0, 0], [1, 70, 2], [5, 5, 0]]


@every_pooling
@pytest.mark.parametrize("precision", [SparseType.FP32, SparseType.FP16, SparseType.BF16], ids=str)
def test_the_dense_modules_gradient(device, pooling, precision):
    dims = [6, 6] if pooling == PoolingMode.NONE else [8, 300]
    module = dense(
        dims, device, feature_table_map=[1, 0, 1], pooling_mode=pooling, weights_precision=precision
    )
    batch = Batch.random(module, 50, is_weighted=True)
    output, of_tables, of_weights, _ = Model(module).gradients(batch)
    batch.weights.requires_grad_()
    assert_close(step(module, batch), output)
    assert module.weights.grad.dtype == precision.as_dtype()
    expected = torch.cat([table.flatten() for table in of_tables])
    assert_close(module.weights.grad, expected, max(torch.finfo(precision.as_dtype()).eps, 1e-5))
    assert (batch.weights.grad is None) == (pooling == PoolingMode.NONE)
    if of_weights is not None:
        assert_close(batch.weights.grad, of_weights, 2e-5)


def test_a_second_derivative_is_refused(device):
    module = dense([8], device)
    output = Batch.random(module, 5).through(module)
    (gradient,) = torch.autograd.grad(output.square().sum(), module.weights, create_graph=True)
    with raises("have no second derivative"):
        gradient.sum().backward()


def test_the_dense_module_notices_rows_that_changed_before_their_weights_gradient(device):
    module = dense([8], device)
    batch = Batch.random(module, is_weighted=True)
    batch.weights.requires_grad_()
    output = batch.through(module)
    module.init_embedding_weights_uniform(0, 1)
    with raises("modified by an inplace operation"):
        output.sum().backward()


def table_of(module):
    return module.weights_host if module.use_cpu else module.weights_dev


@pytest.mark.parametrize("spare", [None, 0, 5])
@pytest.mark.parametrize("has_padding", [False, True])
def test_without_an_optimizer_the_gradient_is_sparse(device, spare, has_padding):
    module = split(
        [12, 12], device, OptimType.NONE, feature_table_map=[1, 0, 1], gradient_clipping=True
    )
    batch, before = Batch.random(module, 100), state_of(module)
    batch.ids.clamp_(min=1)
    if has_padding:
        batch.ids[::5] = -1
    _, expected, _, used = Model(module).gradients(batch, limit=1)
    rows = torch.cat(used).nonzero().flatten()
    step(module, batch, total_unique_indices=None if spare is None else len(rows) + spare)

    gradient = table_of(module).grad
    assert gradient._indices()[0, : len(rows)].tolist() == rows.tolist()
    assert gradient._indices().unique().tolist() == rows.tolist()
    assert gradient._values().shape == (len(rows) + (spare or 0), 12)
    assert_close(gradient.to_dense(), torch.cat(expected))
    assert_same_bits(state_of(module), before)


def test_too_few_unique_indices_are_an_error(device):
    module = split([4], device, OptimType.NONE)
    batch = Batch(torch.arange(6), torch.tensor([0, 6])).to(device)

    def train():
        step(module, batch, total_unique_indices=5).cpu()
        batch.through(module)

    with raises("total_unique_indices"):
        train()


@pytest.mark.cuda
def test_a_sparse_gradient_of_known_size_waits_for_nothing():
    module = split([4], "cuda", OptimType.NONE)
    ids, offsets = torch.arange(6, device="cuda"), torch.tensor([0, 6], device="cuda")
    with forbidding_syncs():
        module(ids, offsets, total_unique_indices=6).sum().backward()
    assert module.weights_dev.grad.to_dense().sum() == 24


@pytest.mark.parametrize("pooling", [PoolingMode.SUM, PoolingMode.MEAN], ids=lambda mode: mode.name)
@pytest.mark.parametrize("dims", [(8, 16, 1100), (3, 8, 20)], ids=str)
@pytest.mark.parametrize("max_length", [2, 40])
def test_batch_sizes_may_vary_by_feature_and_rank(device, pooling, dims, max_length):
    module = split(
        dims, device, OptimType.LAMB, feature_table_map=[0, 1, 2, 0], pooling_mode=pooling
    )
    options = {"max_length": max_length, "batch_sizes": BATCH_SIZES}
    batches = [
        Batch.random(module, is_weighted=is_weighted, **options) for is_weighted in (False, True)
    ]
    assert_trains_as_in_float64(module, batches, 1e-4)


def test_the_dense_module_takes_varying_batch_sizes(device):
    module = dense([4, 8, 12, 4], device)
    batch = Batch.random(module, batch_sizes=BATCH_SIZES, is_weighted=True)
    output, of_tables, of_weights, _ = Model(module).gradients(batch)
    batch.weights.requires_grad_()
    assert_close(step(module, batch), output)
    assert_close(module.weights.grad, torch.cat([table.flatten() for table in of_tables]))
    assert_close(batch.weights.grad, of_weights)


@pytest.mark.parametrize("gap", [0, 1])
def test_modules_share_a_callers_output(device, gap):
    """Blocks go by rank, and then by module, as TorchRec lays them out."""
    modules, alone = ([split([dim], device) for dim in (8, 4)] for _ in "ab")
    batches = [
        Batch.random(modules[0], batch_sizes=[[2, 3]]),
        Batch.random(modules[1], batch_sizes=[[5, 1]]),
    ]
    starts = torch.tensor([[0, 36], [16, 60]], device=device)[..., None] + gap
    output = buffer = torch.full((64 + gap,), 7.0, device=device)
    for module, batch, of_module in zip(modules, batches, starts, strict=True):
        output = batch.through(module, vbe_output=output, vbe_output_offsets=of_module)
    assert output.data_ptr() == buffer.data_ptr()

    first, second = (batch.through(module) for module, batch in zip(alone, batches, strict=True))
    blocks = [
        torch.full((gap,), 7.0, device=device),
        first[:16],
        second[:20],
        first[16:],
        second[20:],
    ]
    expected = torch.cat(blocks)
    assert_same_bits(output, expected)
    for result in (output, expected):
        result.backward(gradient_for(result))
    for pair in zip(modules, alone, strict=True):
        assert_same_state(*pair)


@pytest.mark.parametrize("start", [-1, 9, 2**63 - 1])
def test_a_block_outside_the_callers_output_is_a_fault(device, start):
    def call(module):
        starts = torch.tensor([[start]], device=device)
        return step(
            module, batch, vbe_output=torch.ones(16, device=device), vbe_output_offsets=starts
        )

    module = split([4], device)
    batch, before = (
        Batch.random(module, batch_sizes=[[2]]),
        module.split_embedding_weights()[0].clone(),
    )
    assert call(module).tolist() == [1] * 16
    assert module.bounds_check_warning.item() == 1
    assert_same_bits(module.split_embedding_weights(), before)
    with raises("vbe_output_offsets puts feature 0 outside vbe_output"):
        call(split([4], device, bounds_check_mode=BoundsCheckMode.FATAL))


def test_errors_of_varying_batch_sizes(device):
    module = split([4, 4], device)
    ids, offsets = torch.zeros(0, device=device).long(), torch.zeros(5, device=device).long()
    buffer, starts = torch.zeros(16, device=device), torch.tensor([[0, 8]], device=device)

    def call(sizes, **options):
        module(ids, offsets, batch_size_per_feature_per_rank=sizes, **options)

    with raises(
        "a list for each of the 2 features, all of one length, got lengths [2, 1]", ValueError
    ):
        call([[1, 1], [2]])
    with raises("offsets must have one entry more than the 5 bags"):
        call([[2], [3]])
    with raises("batch_size_per_feature_per_rank must not be negative, got -1"):
        call([[-1], [5]])
    with raises("must come together", AssertionError):
        call([[2], [2]], vbe_output=buffer)
    with raises("vbe_output_offsets must have the shape [1, 2]", ValueError):
        call([[2], [2]], vbe_output=buffer, vbe_output_offsets=starts.T)
    with raises("vbe_output must be float32, got float16"):
        call([[2], [2]], vbe_output=buffer.half(), vbe_output_offsets=starts)
    with raises("vbe_output must be contiguous"):
        call([[2], [2]], vbe_output=buffer[::2], vbe_output_offsets=starts)
    module = split([4, 4], device, pooling_mode=PoolingMode.NONE)
    with raises("pooled TBE only", AssertionError):
        call([[2], [2]])
