"""The modules inside PyTorch's wrappers of models."""

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from harness.embedding.cache import CACHED, DEVICE
from harness.embedding.training import Batch, assert_close, bags, dense, split, step, values_of
from harness.support import assert_ranks_succeed, raises
from serrate.embedding import OptimType, SparseType


@pytest.mark.unsanitized
def test_data_parallel_wrappers_on_two_ranks(tmp_path):
    assert_ranks_succeed(2, "tests.embedding.two_ranks_probe", tmp_path / "store")


@pytest.mark.parametrize("decay", [0.9, None], ids=["EMA", "SWA"])
@pytest.mark.parametrize("place", [None, DEVICE, CACHED])
def test_an_averaged_model_has_the_average_of_the_tables(device, place, decay):
    """Many features make constants that an average in floats would round down."""
    dims, options = [3] * 9, {"optimizer": OptimType.EXACT_ADAGRAD, "cache_sets": 1}
    module = (
        dense(dims, device)
        if place is None
        else split(dims, device, locations=[place] * 9, **options)
    )
    blend = get_ema_multi_avg_fn(decay) if decay else None
    options = (
        {"multi_avg_fn": blend} if decay else {"avg_fn": lambda a, b, n: a + (b - a) / (n + 1)}
    )
    average, expected = AveragedModel(module, use_buffers=True, **options), 0
    for number in range(4):
        step(module, batch := Batch.random(module))
        average.update_parameters(module)
        share = (1 - decay if decay else 1 / (number + 1)) if number else 1
        expected = torch.stack(values_of(module)) * share + expected * (1 - share)
        with torch.no_grad():
            assert_close(average(*bags(*[2] * 9, device=device)).view(9, 3), expected[:, 2])
            batch.through(average)
    module.load_state_dict(average.module.state_dict())
    assert_close(torch.stack(values_of(module)), expected)


def test_a_copied_model_follows_a_cached_one(device):
    module = split([4], device, locations=[CACHED], cache_sets=1)
    average = AveragedModel(module)
    for _ in range(3):
        step(module, batch := Batch.random(module))
        average.update_parameters(module)
        assert_close(batch.through(average), batch.through(module), 0)


def test_averaging_the_bytes_of_int8_tables_is_refused(device):
    module, batch = split([4], device, weights_precision=SparseType.INT8), bags(1, device=device)
    assert_close(AveragedModel(module)(*batch), module(*batch), 0)
    average = AveragedModel(module, use_buffers=True)
    for use in (lambda: average(*batch), average.state_dict):
        with raises("averages the bytes of INT8 tables"):
            use()
