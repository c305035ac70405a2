"""However a batch's entries are sorted and cut into tiles, each row gets exactly its own sum."""

import pytest
import torch

from harness.embedding.training import Batch, split
from harness.support import assert_same_bits
from serrate import _reference

# The GPU ranks the two shorter batches, and gives the longest to its radix sort.
BATCH_SIZES = [3, 200, 2100]
ROWS = [900, 3, 1000, 700, 1023]
MAPS = {
    "in turn": [0, 1, 2, 3, 4],
    "neighbours share": [0, 0, 1, 2, 2, 2, 3, 4, 4],
    "out of turn": [0, 1, 2, 0, 4, 3],
}


def skewed_batch(module, batch_size, max_lengths):
    """Some ids are padding, and some lie outside their table."""
    features = module.feature_table_map
    lengths = [torch.randint(most + 1, (batch_size,)) for most in max_lengths[: len(features)]]
    ids = [
        (torch.rand(int(of.sum())) ** 6 * (ROWS[table] + 30)).long() - 1
        for table, of in zip(features, lengths, strict=True)
    ]
    return Batch(torch.cat(ids), _reference.complete_cumsum(torch.cat(lengths)))


def summed(module, batch, gradient):
    """The gradients are small integers, so no sum depends on its order."""
    tables = [torch.zeros(rows, dim) for rows, dim in zip(ROWS, module.dims, strict=True)]
    bags = torch.repeat_interleave(batch.offsets.diff())
    factors = torch.ones(len(bags)) if batch.weights is None else batch.weights
    features = module.feature_table_map
    columns = gradient.split([module.dims[table] for table in features], 1)
    for feature, table in enumerate(features):
        is_own = (bags // len(gradient) == feature) & (batch.ids >= 0) & (batch.ids < ROWS[table])
        terms = columns[feature][bags[is_own] % len(gradient)] * factors[is_own, None]
        tables[table].index_add_(0, batch.ids[is_own], terms)
    return tables


def zeroed(dims, device, features):
    module = split(dims, device, rows=ROWS, feature_table_map=features, learning_rate=1)
    for table in module.split_embedding_weights():
        table.zero_()
    return module


@pytest.mark.filterwarnings("ignore:an earlier batch had ids")
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("dims", [[4, 16, 8, 64, 12], [8, 520, 3, 40, 130]], ids=str)
@pytest.mark.parametrize("features", MAPS.values(), ids=MAPS)
@pytest.mark.parametrize("batch_size", BATCH_SIZES)
def test_each_row_gets_its_own_sum(batch_size, features, dims, is_weighted, device):
    module = zeroed(dims, device, features)
    batch = skewed_batch(module, batch_size, [9, 2, 20, 0, 1, 6, 4, 0, 7])
    if is_weighted:
        batch.weights = torch.randint(-2, 3, batch.ids.shape).float()
    gradient = torch.randint(-3, 4, (batch_size, module.total_D)).float()
    batch.to(device).through(module).backward(gradient.to(device))
    trained = [0 - table.cpu() for table in module.split_embedding_weights()]
    assert_same_bits(trained, summed(module, batch, gradient))


@pytest.mark.filterwarnings("ignore:an earlier batch had ids")
@pytest.mark.parametrize("batch_size", [*BATCH_SIZES, 50_000])
def test_disordered_offsets_give_no_row_two_writers(batch_size, device):
    """Two writers would race, and lose some of the ones that all terms are."""
    modules = [zeroed([8] * 5, device, MAPS["in turn"]) for _ in range(3)]
    batch = skewed_batch(modules[0], batch_size, [9] * 5)
    batch.offsets[batch_size::batch_size] = batch.offsets[batch_size::batch_size].flip(0)
    for module in modules:
        batch.to(device).through(module).sum().backward()
    first, *others = ([table.cpu() for table in each.split_embedding_weights()] for each in modules)
    assert 0 < -sum(table[:, 0].sum() for table in first) <= len(batch.ids)
    assert_same_bits(others, [first] * 2)


@pytest.mark.filterwarnings("ignore:an earlier batch had ids")
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("features", MAPS.values(), ids=MAPS)
def test_a_long_batch_is_sorted_table_by_table(features, is_weighted, device):
    """A table's rows take 20 bits, and all of them 22, so that saves a pass if it is possible."""
    rows = [2**20 - 1, 700_000, 5, 2**19, 4000]
    module = split([4] * 5, device, rows=rows, feature_table_map=features, learning_rate=1)
    module.init_embedding_weights_uniform(0, 0)
    counts = [600_000, 150_001, 0, 400_000, 4096, 0, 1, 9000, 77][: len(features)]
    ids = [
        ((1 - torch.rand(count) ** 4) * (rows[table] + 1)).long() - 1
        for count, table in zip(counts, features, strict=True)
    ]
    ids[1][::7] = -1
    weights = torch.ones(sum(counts)) if is_weighted else None
    batch = Batch(torch.cat(ids), _reference.complete_cumsum(torch.tensor(counts)), weights)
    batch.to(device).through(module).sum().backward()
    for number, table in enumerate(module.split_embedding_weights()):
        own = torch.cat([each for each, of in zip(ids, features, strict=True) if of == number])
        own = own[(own >= 0) & (own < len(table))]
        assert table[:, 3].cpu().neg().long().equal(own.bincount(minlength=len(table)))


@pytest.mark.parametrize("num_bags", [9, 5000, 300_000])
def test_ids_among_mostly_empty_bags(num_bags, device):
    module = split([4], device, rows=50, learning_rate=1)
    module.init_embedding_weights_uniform(0, 0)
    bags, ids = torch.randint(num_bags, (3000,)).sort().values, torch.randint(50, (3000,))
    batch = Batch(ids, _reference.complete_cumsum(bags.bincount(minlength=num_bags)))
    gradient = torch.randint(-3, 4, (num_bags, 4)).float()
    batch.to(device).through(module).backward(gradient.to(device))
    expected = torch.zeros(50, 4).index_add_(0, ids, gradient[bags])
    assert_same_bits(0 - module.split_embedding_weights()[0].cpu(), expected)
