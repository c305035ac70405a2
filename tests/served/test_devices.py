"""The ops with which TorchRec gathers a sharded model's results."""

import pytest
import torch

from harness.samples import SAMPLES
from harness.support import assert_same_bits, ops, raises


@pytest.mark.parametrize("is_to_the_cpu", [False, True])
def test_parts_from_any_devices(is_to_the_cpu, device):
    first, second = torch.randn(3, 4, requires_grad=True), torch.randn(3, 4)
    parts, target = [first.to(device), second], torch.device("cpu" if is_to_the_cpu else device)
    results = [
        *ops.all_to_one_device(parts, target),
        ops.merge_pooled_embeddings(parts, 3, target),
        ops.merge_pooled_embeddings(parts, 4, target, 0),
        ops.sum_reduce_to_one(parts, target),
    ]
    assert {each.device.type for each in results} == {target.type}
    joined = [torch.cat([first, second], dim) for dim in (1, 0)]
    assert_same_bits(results, [first, second, *joined, first + second])
    assert torch.autograd.grad(results[-1].sum(), first)[0].eq(1).all()


def test_parts_that_do_not_fit_are_refused():
    parts, cpu = [torch.ones(3, 4), torch.ones(3, 1)], torch.device("cpu")
    with raises("sum_reduce_to_one: all tensors must fit the first"):
        ops.sum_reduce_to_one(parts, cpu)
    with raises("must be a matrix of size 2 in dim 0, got [3, 4]"):
        ops.merge_pooled_embeddings(parts, 2, cpu)


@pytest.mark.peer("fbgemm")
def test_each_ids_rank_is_fbgemms(device):
    name = "block_bucketize_sparse_features_inference"
    arguments = SAMPLES[name](50, "cpu")
    ours = getattr(ops, name)(*(it.to(device) if torch.is_tensor(it) else it for it in arguments))
    assert_same_bits(ours, getattr(torch.ops.fbgemm, name)(*arguments))
