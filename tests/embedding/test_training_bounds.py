"""What the modules make of ids and offsets that are out of range."""

import warnings
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.embedding.lookups import hostile
from harness.embedding.training import (
    NUM_ROWS,
    Batch,
    assert_trains_as_in_float64,
    dense,
    every_pooling,
    split,
    state_of,
    step,
    values_of,
)
from harness.support import assert_same_bits, forbidding_syncs, raises
from serrate.embedding import BoundsCheckMode, OptimType, PoolingMode

WARNING, FATAL = BoundsCheckMode.WARNING, BoundsCheckMode.FATAL
BAD_IDS = [NUM_ROWS, -2, 2**31, 2**63 - 1, -(2**63)]


def assert_acts_as(module, faulty, repaired, num_faults):
    clean = split(module.dims, module.current_device.type, pooling_mode=module.pooling_mode)
    before = faulty.ids.clone(), faulty.offsets.clone()
    assert_same_bits(step(module, faulty), step(clean, repaired))
    assert_same_bits(module.split_embedding_weights(), clean.split_embedding_weights())
    assert module.bounds_check_warning.item() == num_faults
    assert clean.bounds_check_warning.item() == 0
    assert_same_bits((faulty.ids, faulty.offsets), before)


@every_pooling
@pytest.mark.parametrize(("dim", "max_length"), [(8, 5), (1100, 5), (8, 700)])
@pytest.mark.parametrize(
    "mode", [WARNING, BoundsCheckMode.IGNORE, BoundsCheckMode.NONE], ids=lambda mode: mode.name
)
def test_a_bad_id_is_padding_or_where_it_is_not_reported_row_0(
    device, pooling, dim, max_length, mode
):
    module = split([dim, dim], device, pooling_mode=pooling, bounds_check_mode=mode)
    batch = Batch.random(module, max_length=max_length)
    batch.ids[::3], ids = -1 if mode == WARNING else 0, batch.ids.clone()
    count = len(ids[::3])
    ids[::3] = torch.tensor(BAD_IDS * count)[:count]
    assert_acts_as(module, replace(batch, ids=ids), batch, count * (mode == WARNING))


@every_pooling
def test_minus_one_is_padding(device, pooling):
    module = split([8, 8], device, OptimType.ADAM, pooling_mode=pooling, bounds_check_mode=FATAL)
    batch = Batch.random(module, 100, is_weighted=True)
    batch.ids[torch.rand(len(batch.ids)) < 0.6] = -1
    assert_trains_as_in_float64(module, [batch])


@every_pooling
def test_a_buffer_may_end_in_padding(device, pooling):
    module, clean = (split([8, 8], device, pooling_mode=pooling) for _ in "ab")
    batch = Batch(torch.arange(8), torch.tensor([0, 1, 3, 5, 8])).to(device)
    padded = replace(batch, ids=torch.cat([batch.ids, batch.ids.new_full((3000,), -1)]))
    output, expected = padded.through(module), batch.through(clean)
    assert_same_bits(output[: len(expected)], expected)
    assert not output[len(expected) :].any()
    (output.sum() + expected.sum()).backward()
    assert_same_bits(state_of(module), state_of(clean))

    padded.ids[[100, 3000]] = 5
    assert_same_bits(padded.through(module)[: len(expected)], batch.through(clean))
    assert module.bounds_check_warning.item() == 2


@every_pooling
@pytest.mark.parametrize(
    ("stated", "repaired", "num_faults"),
    [
        ([-5, 1, 3, 5, 8], [0, 1, 3, 5, 8], 1),
        ([0, 1, 3, 5, 6], [0, 1, 3, 5, 8], 1),
        ([0, 1, 3, 99, 2**62], [0, 1, 3, 8, 8], 2),
        ([0, 1, 3, 5, -1], [0, 1, 3, 5, 8], 1),
        ([0, 5, 6, 7, 0], [0, 5, 6, 7, 8], 1),
        ([2, 2, 3, 5, 8], [2, 2, 3, 5, 8], 0),
    ],
)
def test_offsets_are_clamped(device, pooling, stated, repaired, num_faults):
    faulty, clean = (
        Batch(torch.arange(8), torch.tensor(each)).to(device) for each in (stated, repaired)
    )
    assert_acts_as(split([8, 8], device, pooling_mode=pooling), faulty, clean, num_faults)


@every_pooling
def test_a_table_without_rows_gives_zeros(device, pooling):
    module = split([4, 4, 4], device, OptimType.ADAM, rows=[2, 0, 2], pooling_mode=pooling)
    before = values_of(module)
    output = step(module, Batch(torch.tensor([0, 1]), torch.tensor([0, 0, 2, 2])).to(device))
    assert not output.any()
    assert module.bounds_check_warning.item() == 2
    assert_same_bits(values_of(module), before)


def test_the_dense_module_raises_on_the_cpu():
    with raises("indices[0] is 40, but the table of feature 0 has 40 rows"):
        dense([8], "cpu")(torch.tensor([NUM_ROWS]), torch.tensor([0, 1]))


@pytest.mark.cuda
def test_the_dense_module_gives_a_bad_id_no_gradient_on_a_gpu():
    module = dense([8], "cuda")
    assert not step(module, Batch(torch.tensor([NUM_ROWS]), torch.tensor([0, 1])).to("cuda")).any()
    assert not module.weights.grad.any()


@pytest.mark.parametrize(
    ("device", "make"),
    [
        ("cpu", split),
        *(pytest.param("cuda", each, marks=pytest.mark.cuda) for each in (split, dense)),
    ],
)
def test_a_later_call_warns_once(device, make):
    module = make([8], device)
    good = Batch.random(module)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        replace(good, ids=good.ids + NUM_ROWS).through(module).cpu()
        with pytest.warns(UserWarning, match="an earlier batch had ids or offsets out of range"):
            good.through(module).cpu()
        good.through(module)
    assert module.bounds_check_warning.item() == 0


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:an earlier batch")
def test_counting_and_warning_wait_for_nothing():
    module = split([8], "cuda", OptimType.ADAM)
    ids, offsets = torch.tensor([99, 1], device="cuda"), torch.tensor([0, 2], device="cuda")
    with forbidding_syncs():
        for rate in (0.5, 0.5, 0.25):
            module.set_learning_rate(rate)
            module(ids, offsets).sum().backward()
    assert module.bounds_check_warning.item() == 1


@every_pooling
@pytest.mark.parametrize(
    ("ids", "offsets", "message"),
    [
        ([1, 2, 77], [0, 1, 3], "indices[2] is 77, but the table of feature 1 has 40 rows"),
        ([-2, 2, 3], [0, 1, 3], "indices[0] is -2, but the table of feature 0 has 40 rows"),
        ([1, 2, 3], [0, 2, 1, 3, 3], "offsets[2] must be in 2..=3, got 1"),
        ([1, 2, 3], [0, 1, 2], "the last offset must be the number of indices, 3, got 2"),
        ([1, -1, 3], [0, 1, 1], "indices[2] is after the last bag, so it must be -1, got 3"),
    ],
)
def test_fatal_raises_before_any_change(device, pooling, ids, offsets, message):
    module = split(
        [8, 8],
        device,
        OptimType.ADAM,
        pooling_mode=pooling,
        bounds_check_mode=BoundsCheckMode.V2_FATAL,
    )
    before = state_of(module)
    with raises(message):
        Batch(torch.tensor(ids), torch.tensor(offsets)).to(device).through(module)
    assert_same_bits(state_of(module), before)
    assert_trains_as_in_float64(module, [Batch.random(module)])


def test_the_environment_overrides_the_mode(device, monkeypatch):
    monkeypatch.setenv("FBGEMM_TBE_BOUNDS_CHECK_MODE", "0")
    with raises("indices[0] is 99"):
        Batch(torch.tensor([99]), torch.tensor([0, 1])).to(device).through(split([4], device))


@pytest.mark.filterwarnings("ignore:an earlier batch")
@pytest.mark.parametrize(
    ("pooling", "batch_sizes"),
    [(PoolingMode.MEAN, None), (PoolingMode.NONE, None), (PoolingMode.SUM, [[1, 0], [2, 3]])],
)
def test_hostile_ids_and_offsets_touch_only_rows_that_they_name(device, pooling, batch_sizes):
    module = split([4, 4], device, OptimType.ADAM, rows=500, pooling_mode=pooling)
    before = torch.stack(values_of(module))

    @settings(max_examples=25)
    @given(st.lists(hostile, min_size=1, max_size=8), st.lists(hostile, min_size=7, max_size=7))
    def check(ids, offsets):
        weights = torch.ones(40 * len(ids))
        batch = Batch(torch.tensor(ids * 40), torch.tensor(offsets), weights, batch_sizes).to(
            device
        )
        batch.weights.requires_grad_()
        assert step(module, batch).isfinite().all()

    check()
    after = torch.stack(values_of(module))
    assert after.isfinite().all()
    assert_same_bits(after[:, 401:], before[:, 401:])


def test_an_assigned_buffer_of_another_size_is_refused(device):
    module = split([4], device, OptimType.ADAM, locations=[0])
    module.weights_dev = module.weights_dev[:20]
    with pytest.raises(RuntimeError, match="weights_dev must have 160 elements for this module's"):
        step(module, Batch(torch.arange(3), torch.tensor([0, 3])).to(device))


def test_a_buffer_that_shrinks_unnoticed_is_not_overrun(device):
    module = split([4], device, OptimType.ADAM, locations=[0])
    whole = module.weights_dev.data
    module.weights_dev.data, before = whole[:20], whole.clone()
    step(module, Batch(torch.arange(NUM_ROWS), torch.tensor([0, NUM_ROWS])).to(device))
    assert (whole != before).tolist() == [True] * 20 + [False] * 140
