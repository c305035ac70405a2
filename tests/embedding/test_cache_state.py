"""A module with a row cache is sized, shown, saved, loaded and copied."""

import copy
from contextlib import suppress
from functools import partial

import pytest
import torch

from harness.embedding.cache import (
    CACHED,
    FP16,
    MIXED,
    ROWS,
    bag,
    cached,
    every_algorithm,
    held,
    learned,
    one_table,
    pair,
    saved,
    train_alike,
)
from harness.embedding.training import (
    Batch,
    specs,
    split,
    step,
    values_of,
)
from harness.support import assert_same_bits, gpu_memory_left, raises
from serrate.embedding import (
    CacheAlgorithm,
    OptimType,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from serrate.embedding._modules import cache_plan


@pytest.mark.parametrize(
    "show",
    [
        lambda module: module.state_dict()["momentum1_uvm"],
        lambda module: torch.nn.Sequential(module).state_dict()["0.momentum1_uvm"],
        lambda module: module.get_optimizer_state()[0]["exp_avg"],
        lambda module: module.get_optimizer_buffer("momentum1_uvm"),
        lambda module: module.get_states("momentum1")[2],
        lambda module: module.to("cpu").momentum1_uvm,
        lambda module: module.half().momentum1_uvm,
    ],
)
def test_whatever_shows_the_state_has_every_update(show, device):
    module = one_table(device)
    bag(module, [2]).through(module).sum().backward()
    assert show(module).view(ROWS, 4)[2].tolist() == [0.25] * 4


def test_pruned_rows_are_zero_in_the_cache_too(device):
    module = one_table(device, optimizer=OptimType.EXACT_ROWWISE_ADAGRAD)
    step(module, bag(module, [2, 3]))
    module.reset_embedding_weight_momentum(*map(torch.tensor, ([2], [0, 1], [0], [0])))
    assert not step(module, bag(module, [2])).any()


def test_rows_may_be_written_through_an_old_view_once_they_are_pruned(device):
    module = one_table(device, optimizer=OptimType.EXACT_SGD)
    (table,) = module.split_embedding_weights()
    step(module, bag(module, [2]))
    module.reset_embedding_weight_momentum(*map(torch.tensor, ([2], [0, 1], [0], [0])))
    table[2] = 5
    assert step(module, bag(module, [2])).tolist() == [[5] * 4]


def test_a_checkpoint_has_fbgemms_keys_and_an_empty_cache(device):
    module = cached(device, feature_table_map=[2, 0, 1, 2, 3], prefetch_pipeline=True, cache_sets=2)
    step(module, Batch.random(module))
    state = module.state_dict()
    names = list(state)[list(state).index("table_wise_cache_miss") + 1 :]
    assert {name: (state[name].dtype, *state[name].shape) for name in names} == {
        "cache_hash_size_cumsum": (torch.int64, 6),
        "cache_index_table_map": (torch.int32, 300),
        "lxu_cache_state": (torch.int64, 2, 32),
        "lxu_cache_weights": (torch.float32, 64, 132),
        "lxu_state": (torch.int64, 2, 32),
        "cache_miss_counter": (torch.int64, 2),
        "lxu_cache_locking_counter": (torch.int32, 2, 32),
    }
    assert state["cache_hash_size_cumsum"].tolist() == [150, 0, -1, 150, -1, 300]
    assert state["cache_index_table_map"].tolist() == [1] * 150 + [3] * 150
    assert state["weights_placements"].tolist() == [2, 2, 0, 2, 1]
    assert state["momentum1_placements"].tolist() == [1, 1, 0, 1, 1]
    assert state["lxu_cache_state"].unique().tolist() == [-1]


@pytest.mark.parametrize("assign", [False, True])
def test_the_cached_rows_of_a_checkpoint_override_its_tables(assign, device):
    """FBGEMM saves without a flush. Its cache need not be like ours."""
    state = saved(cached(device, cache_sets=3, cache_precision=FP16).state_dict())
    state["lxu_cache_state"][2, 5], state["lxu_cache_weights"][69] = ROWS + 7, 3
    module = cached(device)
    expected = values_of(module)
    expected[2][7] = 3
    step(module, Batch.random(module))
    module.load_state_dict(state, assign=assign)
    assert_same_bits(values_of(module), expected)
    assert not module.momentum1_uvm.any()


def test_such_a_checkpoint_may_be_read_in_place(device):
    """As torch.distributed.checkpoint does it."""
    module = one_table(device)
    state = module.state_dict()
    state["lxu_cache_state"][0, 5], state["lxu_cache_weights"][5] = 7, 3
    assert not held(module)
    module.load_state_dict(state)
    assert bag(module, [7]).through(module).tolist() == [[3] * 4]


def test_a_load_that_is_refused_or_partial_loses_nothing(device):
    modules = pair(device)
    train_alike(modules)
    with raises("weights_offsets must be"):
        modules[0].load_state_dict(modules[1].state_dict())
    train_alike(modules)
    modules[0].load_state_dict({}, strict=False)
    assert_same_bits(*map(learned, modules))


@every_algorithm
@pytest.mark.parametrize("way", ["to_empty", "assign", "shallow copy"])
def test_ways_to_make_a_module(way, algorithm, device):
    source, twin = pair(device, cache_algorithm=algorithm)
    train_alike([source, twin])
    options = {"cache_algorithm": algorithm, "cache_sets": 1}
    module = copy.copy(source) if way == "shallow copy" else cached("meta", **options)
    if way != "shallow copy":
        module = module.to_empty(device=device) if way == "to_empty" else module
        module.load_state_dict(saved(source.state_dict()), assign=way == "assign")
    train_alike([module, twin])
    assert held(module)
    assert_same_bits(learned(source if way == "shallow copy" else module), learned(twin))


def test_a_replaced_table_is_refused(device):
    module = one_table(device)
    batch, others = bag(module, [1]), {"weights_uvm": torch.zeros_like(module.weights_uvm)}
    with raises("weights_uvm has been replaced, but the row cache belongs to the old one"):
        torch.func.functional_call(module, others, (batch.ids, batch.offsets))


def test_its_size(device):
    def num_sets(rows=1000, **options):
        tables = specs([4, 8], device, [rows, 5000], MIXED[:2])
        module = SplitTableBatchedEmbeddingBagsCodegen(tables, device=device, **options)
        return len(module.lxu_cache_weights) / 32

    assert [num_sets(), num_sets(cache_load_factor=0.5), num_sets(cache_sets=3)] == [7, 16, 3]
    assert [num_sets(1), num_sets(0)] == [1, 0]
    with raises("cache_load_factor must be positive, got 0", AssertionError):
        num_sets(cache_load_factor=0)
    with raises("cache_sets must be at most 2^26, got 67108865", AssertionError):
        num_sets(cache_sets=2**26 + 1)
    with raises("does not offer cache_precision INT4", NotImplementedError):
        num_sets(cache_precision=SparseType.INT4)


def gpu_bytes_of(module):
    return sum(each.nbytes for name, each in module.named_buffers() if not name.endswith("_uvm"))


def test_it_shrinks_to_fit_with_its_states(monkeypatch):
    monkeypatch.setattr(cache_plan, "_bytes_left", lambda device: 1_500_000)
    build = partial(split, [64], "cpu", OptimType.ADAM, 10**4, [CACHED], cache_load_factor=1)
    assert 850_000 < gpu_bytes_of(build(cache_reserved_memory=500_000)) < 901_000
    with raises(
        "the cache needs at least 65256 bytes of cpu, but may take only 9000", AssertionError
    ):
        build(cache_reserved_memory=1_490_000)


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_it_trains_within_pytorchs_limit():
    torch.cuda.empty_cache()
    with gpu_memory_left(500_000_000):
        tables = specs([128], "cuda", 2 * 10**6, [CACHED])
        reserved = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        module = SplitTableBatchedEmbeddingBagsCodegen(
            tables, cache_load_factor=1, cache_reserved_memory=reserved
        )
        bag(module, [7]).through(module).sum().backward()
    assert 400_000_000 < gpu_bytes_of(module) < 500_000_000
    assert module.split_embedding_weights()[0][7].lt(0).all()


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_a_prefetch_that_runs_out_of_memory_loses_no_update():
    modules = pair("cuda", dims=[16], locations=[CACHED])
    strangers = bag(modules[0], [*range(100, ROWS)] * 40_000)
    has_failed = []
    for megabytes in range(0, 600, 24):
        for module in modules:
            step(module, bag(module, range(32)))
        torch.cuda.empty_cache()
        with gpu_memory_left(megabytes * 10**6), suppress(RuntimeError):
            modules[0].prefetch(strangers.ids, strangers.offsets)
        has_failed.append(held(modules[0]) == set(range(32)))
        # It takes the prefetch, so that the next step fetches its own rows.
        assert_same_bits(*(bag(module, [100]).through(module) for module in modules))
        assert_same_bits(*map(learned, modules))
    assert (has_failed[0], has_failed[-1]) == (True, False)


def test_a_module_made_in_inference_mode_works_outside_it(device):
    with torch.inference_mode():
        module = one_table(device, cache_algorithm=CacheAlgorithm.LFU, gather_uvm_cache_stats=True)
    with torch.no_grad():
        output = bag(module, [3]).through(module)
    module.reset_cache_states()
    assert_same_bits(output[0], module.state_dict()["weights_uvm"][12:16])
