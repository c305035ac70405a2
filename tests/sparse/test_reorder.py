"""Requests become one batch of features, as in Python's lists and in FBGEMM."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.support import assert_same_bits, ops, raises


def offsets_of(lengths):
    return ops.asynchronous_complete_cumsum(lengths)


def reordered(library, lengths, values, ads, is_broadcast):
    requests = offsets_of(torch.tensor(ads, dtype=torch.int32, device=values.device)), sum(ads)
    new_lengths = library.reorder_batched_ad_lengths(lengths, *requests, is_broadcast)
    args = offsets_of(lengths), values, offsets_of(new_lengths), *requests
    if values.dim() == 2 and not is_broadcast:
        return new_lengths, library.reorder_batched_sequence_embeddings(*args)
    return new_lengths, library.reorder_batched_ad_indices(
        *args, is_broadcast, int(new_lengths.sum())
    )


def random_bags(ads, num_features, is_broadcast, row, device):
    count = num_features * (len(ads) if is_broadcast else sum(ads))
    lengths = torch.randint(4, (count,), dtype=torch.int32, device=device)
    return lengths, torch.randn(int(lengths.sum()), *row, device=device)


@given(
    st.lists(st.sampled_from([0, 1, 2, 5, 140]), max_size=5),
    st.integers(1, 10),
    st.booleans(),
    st.sampled_from([(), (3,)]),
)
def test_bags_go_feature_by_feature(device, ads, num_features, is_broadcast, row):
    lengths, values = random_bags(ads, num_features, is_broadcast, row, device)
    bags, features = (
        iter(values.split(lengths.tolist()) if len(lengths) else ()),
        [[] for _ in range(num_features)],
    )
    for count in ads:
        for feature in features:
            feature += [next(bags)] * count if is_broadcast else [next(bags) for _ in range(count)]
    expected = [bag for feature in features for bag in feature]
    assert_same_bits(
        reordered(ops, lengths, values, ads, is_broadcast),
        (lengths.new_tensor([*map(len, expected)]), torch.cat([values[:0], *expected])),
    )


def test_empty_bags_pad_each_feature(device):
    lengths, requests = torch.arange(1, 5, device=device), torch.arange(3, device=device)
    assert ops.reorder_batched_ad_lengths(lengths, requests, 2, False, 3).tolist() == [
        1,
        3,
        0,
        2,
        4,
        0,
    ]


def test_the_gradient_of_a_broadcast_sums_the_copies(device):
    values = torch.ones(2, device=device, requires_grad=True)
    reordered(ops, torch.ones(2, dtype=torch.int32, device=device), values, [3, 2], True)[
        1
    ].sum().backward()
    assert values.grad.tolist() == [3, 2]


def test_offsets_that_miss_the_ads_are_named():
    with raises("batch_offsets must run from 0 to the 3 ads, got 0 to 2"):
        ops.reorder_batched_ad_lengths(torch.arange(6), torch.arange(3), 3)


@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize(("is_broadcast", "row"), [(False, ()), (True, ()), (False, (4,))])
def test_results_are_fbgemms(is_broadcast, row, device):
    ads = [3, 1, 0, 40]
    args = *random_bags(ads, 5, is_broadcast, row, device), ads, is_broadcast
    assert_same_bits(reordered(ops, *args), reordered(torch.ops.fbgemm, *args))
