"""A quantised lookup gives the bits of a lookup of the decoded tables."""

import pytest
import torch

from harness.embedding.plans import forced
from harness.embedding.served import (
    NUM_ROWS,
    PRECISIONS,
    arguments_of,
    expected,
    random_bags,
    served,
)
from harness.support import assert_same_bits, forbidding_syncs, ops, raises
from serrate.embedding import BoundsCheckMode, EmbeddingLocation, PoolingMode, SparseType

every_pooling = pytest.mark.parametrize("pooling", PoolingMode, ids=lambda it: it.name)
INT8, INT4 = SparseType.INT8, SparseType.INT4


def assert_right(module, ids, offsets, weights=None, **options):
    weights = None if module.pooling_mode == PoolingMode.NONE else weights
    assert_same_bits(
        module(ids, offsets, weights), expected(module, ids, offsets, weights, **options)
    )


@every_pooling
@pytest.mark.parametrize("dim", [4, 20, 128, 1032, 4104])
@pytest.mark.parametrize("alignment", [1, 16])
def test_every_type_in_one_module(pooling, dim, alignment, device):
    module = served(PRECISIONS, [dim] * 6, device, pooling_mode=pooling, row_alignment=alignment)
    ids, offsets, weights = random_bags(module, 37, 11, dtype=torch.int32)
    assert_right(module, ids, offsets)
    assert_right(module, ids.long(), offsets, weights)


@pytest.mark.parametrize("output", ["FP32", "FP16", "BF16", "INT8"])
@pytest.mark.parametrize("alignment", [1, 3, 4])
def test_odd_widths_and_shared_tables(output, alignment, device):
    options = {"output_dtype": SparseType[output], "row_alignment": alignment}
    options |= {"feature_table_map": [5, 0, 1, 0, 2, 3, 4, 2], "cacheline_alignment": False}
    module = served(PRECISIONS, [7, 9, 6, 3, 12, 5], device, **options)
    assert_right(module, *random_bags(module, 19))


@pytest.mark.parametrize(
    "dims", [[8, 16, 32, 8, 16, 4], [128, 64, 384, 24, 256, 96], [5, 3, 6, 1, 4, 2]]
)
@pytest.mark.parametrize("longest", [3, 70])
def test_large_and_uneven_batches(dims, longest, device):
    module = served(PRECISIONS, dims, device, row_alignment=16)
    ids, offsets, weights = random_bags(module, 600, longest)
    # Every 150 bags, one takes the ids of the next forty.
    starts = torch.arange(len(offsets))
    offsets = offsets[
        starts.where((starts % 150 > 40) | (starts % 150 == 0), starts - starts % 150 + 41)
    ]
    assert_right(module, ids, offsets, weights)


@pytest.mark.cuda
@pytest.mark.parametrize("rows_in_flight", [4, 8, 16, 32])
@pytest.mark.parametrize("bags_per_block", [1, 16, 256])
def test_no_plan_changes_a_bit(rows_in_flight, bags_per_block):
    module = served(PRECISIONS, [64, 20, 136, 8, 32, 16], "cuda")
    for longest in (9, 200):
        with forced({"rows_in_flight": rows_in_flight, "bags_per_block": bags_per_block}):
            assert_right(module, *random_bags(module, 90, longest))


def test_a_large_scale_does_not_overflow(device):
    module = served([INT8], [8], device)
    codes, ranges = module.split_embedding_weights()[0]
    codes[0], ranges[0] = 255, torch.tensor([1000.0, 1]).half().view(torch.uint8)
    assert module(torch.tensor([0]), torch.tensor([0, 1])).tolist() == [[255_001] * 8]


def test_another_fp8_format(device):
    module = served([SparseType.FP8], [8], device, fp8_exponent_bits=5, fp8_exponent_bias=15)
    assert_right(module, *random_bags(module, 9), fp8=(5, 15))


@every_pooling
def test_fbgemms_op(pooling, device):
    module = served(PRECISIONS, [24] * 6, device, pooling_mode=pooling)
    ids, offsets, _ = random_bags(module, 21)
    bags = ids.to(device), offsets.to(device), int(pooling), torch.empty(0, device=device)
    result = ops.int_nbit_split_embedding_codegen_lookup_function(*arguments_of(module), *bags, 0)
    assert_same_bits(result, expected(module, ids, offsets))


@every_pooling
@pytest.mark.parametrize("is_hashed", [False, True])
def test_pruning_follows_the_features(pooling, is_hashed, device):
    maps = [torch.randint(-1, NUM_ROWS, (400,)), None, torch.randint(-1, NUM_ROWS, (300,))]
    options = {"use_array_for_index_remapping": not is_hashed, "pooling_mode": pooling}
    table_of = [2, 0, 1, 2]
    module = served(
        PRECISIONS[:3],
        [16] * 3,
        device,
        feature_table_map=table_of,
        index_remapping=maps,
        **options,
    )
    ids, offsets, _ = random_bags(module, 33)
    parts = ids.split(offsets[::33].diff().tolist())
    ids = [
        part if maps[table] is None else (2 * part).clamp(min=-1)
        for table, part in zip(table_of, parts, strict=True)
    ]
    rows = [
        part if maps[table] is None else maps[table][part].where(part >= 0, -1)
        for table, part in zip(table_of, ids, strict=True)
    ]
    for dtype in (torch.int32, torch.int64):
        assert_same_bits(
            module(torch.cat(ids).to(dtype), offsets), expected(module, torch.cat(rows), offsets)
        )
        assert module.bounds_check_warning.item() == 0


BAD_IDS = [NUM_ROWS, -2, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)]


@every_pooling
@pytest.mark.parametrize("mode", ["WARNING", "NONE", "IGNORE"])
@pytest.mark.parametrize("location", ["DEVICE", "MANAGED_CACHING"])
def test_a_bad_id_never_reads_a_neighbour(pooling, mode, location, device):
    options = {
        "pooling_mode": pooling,
        "bounds_check_mode": BoundsCheckMode[mode],
        "row_alignment": 16,
    }
    module = served(
        [INT8, INT4], [8, 8], device, locations=[EmbeddingLocation[location]] * 2, **options
    )
    ids, offsets = torch.tensor([*BAD_IDS, 3, 0, 1, *BAD_IDS]), torch.tensor([0, 7, 15])
    result = module(given := ids.to(device, copy=True), offsets)
    repaired = ids.where((ids >= 0) & (ids < NUM_ROWS), 0 if mode == "IGNORE" else -1)
    assert_same_bits([result, given], [expected(module, repaired, offsets), ids])
    if mode != "IGNORE":
        assert module.bounds_check_warning.item() == 12
        with pytest.warns(UserWarning, match="an earlier batch had ids or offsets out of range"):
            module(repaired, offsets)


def test_a_fatal_check_names_the_fault(device):
    maps = [None, torch.zeros(9, dtype=torch.int32)]
    module = served(
        [INT8, INT4], [8, 8], device, bounds_check_mode=BoundsCheckMode.FATAL, index_remapping=maps
    )
    with raises("indices[1] is 9, but the table of feature 1 has 9 rows"):
        module(torch.tensor([9, 9]), torch.tensor([0, 1, 2]))
    with raises("offsets[1] must be in 0..=2, got 5"):
        module(torch.tensor([1, 1]), torch.tensor([0, 5, 2]))


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_rows_beyond_two_billion():
    specs = [("t", 2**31 + 9, 4, SparseType.FP8, EmbeddingLocation.DEVICE)]
    module = type(served([INT8], [4], "cpu"))(specs, row_alignment=4)
    module.initialize_weights()
    module.split_embedding_weights()[0][0][-1] = 0x40
    assert module(torch.tensor([2**31 + 8]), torch.tensor([0, 1])).tolist() == [[2] * 4]


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.parametrize("location", ["DEVICE", "MANAGED", "MANAGED_CACHING"])
def test_nothing_waits_and_a_graph_replays(location):
    maps = [torch.randperm(NUM_ROWS), None]
    module = served(
        [INT8, INT4],
        [8, 16],
        "cuda",
        locations=[EmbeddingLocation[location]] * 2,
        index_remapping=maps,
    )
    ids, offsets, _ = (each.cuda() for each in random_bags(module, 50))
    with forbidding_syncs():
        module(ids, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = module(ids, offsets)
    ids.random_(NUM_ROWS)
    graph.replay()
    assert_same_bits(result, module(ids, offsets))


@pytest.mark.peer("fbgemm")
@pytest.mark.unsanitized
@every_pooling
@pytest.mark.parametrize("is_pruned", [False, True])
def test_beside_fbgemms_module(pooling, is_pruned, device):
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as fbgemm

    maps = [torch.randint(NUM_ROWS, (NUM_ROWS,), dtype=torch.int32) for _ in PRECISIONS] * is_pruned
    # Its GPU kernel gets only four columns of an INT2 table right in float32.
    dtype = SparseType.FP16 if device == "cuda" else SparseType.FP32
    options = {"pooling_mode": pooling, "index_remapping": maps, "output_dtype": dtype}
    ours = served(PRECISIONS, [32] * 6, device, **options)
    theirs = fbgemm.IntNBitTableBatchedEmbeddingBagsCodegen(
        [
            (*spec[:3], fbgemm.SparseType[spec[3].name], fbgemm.EmbeddingLocation(spec[4]))
            for spec in ours.embedding_specs
        ],
        index_remapping=[each.flip(0) for each in maps],
        pooling_mode=fbgemm.PoolingMode(pooling),
        device=device,
        weight_lists=ours.split_embedding_weights(),
        output_dtype=fbgemm.SparseType[dtype.name],
    )
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    for name in ("weights_dev", "weights_host", "weights_offsets", "weights_placements"):
        assert_same_bits(getattr(ours, name), getattr(theirs, name))

    ids, offsets, weights = (each.to(device) for each in random_bags(ours, 40, dtype=torch.int32))
    for factors in [None, weights][: 1 + (pooling == PoolingMode.SUM)]:
        # On a GPU it rounds each of six terms to float16, and on the CPU it loses bags after a -1.
        actual, wanted = (each(ids.abs(), offsets, factors) for each in (ours, theirs))
        rtol, atol = (2**-10, 6 * 2**-11 * 3 * 4) if device == "cuda" else (1e-5, 1e-3)
        torch.testing.assert_close(actual, wanted, rtol=rtol, atol=atol)


@pytest.mark.peer("fbgemm")
def test_a_hashed_map_is_fbgemms(device):
    ids, rows = (
        torch.randperm(10**6, dtype=torch.int32)[:90],
        torch.arange(-1, 89, dtype=torch.int32),
    )
    offsets, bounds = torch.tensor([0, 30, 90], dtype=torch.int32), torch.tensor([0, 64, 160])
    ours, theirs = (torch.full((160, 2), -1, dtype=torch.int32) for _ in range(2))
    torch.ops.fbgemm.pruned_hashmap_insert(ids, rows, offsets, theirs, bounds)
    ids, rows, offsets, ours, bounds = (it.to(device) for it in (ids, rows, offsets, ours, bounds))
    ops.pruned_hashmap_insert(ids, rows, offsets, ours, bounds)
    assert_same_bits(
        [ours, ops.pruned_hashmap_lookup(ids.long(), offsets, ours, bounds)], [theirs, rows.long()]
    )


def test_a_full_map_is_refused_and_unchanged(device):
    slots, ids, ends = (torch.tensor(it, device=device) for it in ([[-1, -1]], [3, 2**40], [0, 2]))
    with raises("table 0 must have a slot for each id, got only 1"):
        ops.pruned_hashmap_insert(ids, ids, ends, slots, ends // 2)
    assert slots.tolist() == [[-1, -1]]
