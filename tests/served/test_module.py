"""FBGEMM's module of quantised tables: its views, its cache, its copies and its programs."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from harness.embedding.served import NUM_ROWS, PRECISIONS, expected, random_bags, served
from harness.support import HAS_TORCHSCRIPT, assert_same_bits, ops, raises
from serrate.embedding import (
    CacheAlgorithm,
    EmbeddingLocation,
    IntNBitTableBatchedEmbeddingBagsCodegen,
    PoolingMode,
    RecordCacheMetrics,
    SparseType,
    rounded_row_size_in_bytes,
)

DEVICE, MANAGED, CACHED, HOST, _ = EmbeddingLocation
DIMS = [8, 20, 64, 12, 32, 4]


def mixed(device, **options):
    return served(PRECISIONS, DIMS, device, **options)


def cached(device, **options):
    options = {"cache_sets": 2, "row_alignment": 16} | options
    return mixed(device, locations=[CACHED, DEVICE, CACHED, CACHED, MANAGED, CACHED], **options)


def test_the_layout():
    assert [rounded_row_size_in_bytes(128, each, 16) for each in PRECISIONS] == [
        144,
        256,
        80,
        128,
        48,
        512,
    ]
    coded = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(torch.tensor([[-1, 0, 0.5, 2]]), 4)
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        [("t", 1, 4, SparseType.INT4, HOST)],
        device="cpu",
        weight_lists=[(coded[:, :-4], coded[:, -4:])],
    )
    assert bytes(module.weights_host).hex(" ") == "66 32 00 bc 50 f8" + " 00" * 122
    ((codes, scales, biases),) = module.split_embedding_weights_with_scale_bias(2)
    assert (codes.tolist(), scales.item(), biases.item()) == ([[0x50, 0xF8]], 0.199951171875, -1)


@pytest.mark.parametrize("algorithm", CacheAlgorithm, ids=lambda it: it.name)
@pytest.mark.parametrize("is_hashed", [None, False, True])
def test_a_cache_changes_no_bit(algorithm, is_hashed, device):
    options = {"feature_table_map": [5, 0, 1, 2, 3, 4, 0]}
    if is_hashed is not None:
        maps = [torch.randint(-1, NUM_ROWS, (NUM_ROWS,)) if n % 2 == 0 else None for n in range(6)]
        options |= {"index_remapping": maps, "use_array_for_index_remapping": not is_hashed}
    module, twin = cached(device, cache_algorithm=algorithm, **options), mixed(device, **options)
    for step in range(6):
        bags = [each.to(device) for each in random_bags(module, 9)]
        if step % 2:
            module.prefetch(*bags[:2])
        assert_same_bits(module(*bags), twin(*bags))
    assert module.lxu_cache_state.ge(0).sum() > 32


def test_lookups_read_the_cache_and_count_its_misses(device):
    options = {
        "record_cache_metrics": RecordCacheMetrics(True, True),
        "gather_uvm_cache_stats": True,
    }
    module = served(PRECISIONS[:1], [8], device, locations=[CACHED], row_alignment=16, **options)
    for ids in ([1, 2, 1], [2, 3, 3]):
        result = module(torch.tensor(ids), torch.tensor([0, 3]))
    assert module.get_cache_miss_counter().tolist() == [2, 3, 4, 6]
    assert module.get_table_wise_cache_miss().tolist() == [3]
    assert module.get_uvm_cache_stats().tolist() == [2, 6, 4, 3, 0, 0]
    module.lxu_cache_weights.zero_()
    assert not module(torch.tensor(ids), torch.tensor([0, 3])).any()
    module.reset_cache_states()
    assert_same_bits(module(torch.tensor(ids), torch.tensor([0, 3])), result)


@pytest.mark.parametrize("how", ["view", "scales", "update", "assign"])
def test_a_write_reaches_cached_rows(how, device):
    with torch.inference_mode():
        module = cached(device, cache_sets=20)
        ids, offsets, _ = random_bags(module, 30)
        before, (rows, _) = module(ids, offsets), module.split_embedding_weights(False)[0]
        if how == "view":
            rows.zero_()
        elif how == "scales":
            module.split_embedding_weights_with_scale_bias(2)[0][1].fill_(3)
        elif how == "update":
            module.embedding_inplace_update([0], [[*range(NUM_ROWS)]], [rows.flip(0).cpu()])
        else:
            pairs = module.split_embedding_weights()
            module.assign_embedding_weights(
                [[it if it is None else it.flip(0) for it in pair] for pair in pairs]
            )
        assert_same_bits(after := module(ids, offsets), expected(module, ids, offsets))
        assert not torch.equal(before, after)


def test_a_bad_update_changes_nothing(device):
    module = mixed(device, row_alignment=16)
    before, rows = module.split_embedding_weights(False)[0][0].clone(), torch.ones(2, 16).byte()
    with raises("table 0 has 150 rows, got -1 to 3", IndexError):
        module.embedding_inplace_update([0, 0], [[1, 2], [3, -1]], [rows, rows])
    with raises("the rows for table 1 must be uint8 of [2, 48]", ValueError):
        module.embedding_inplace_update([0, 1], [[1, 2], [3, 4]], [rows, rows])
    weights = [(values[:1], ranges) for values, ranges in module.split_embedding_weights()]
    with raises("the values and ranges of table 't0' must be", AssertionError):
        module.assign_embedding_weights(weights)
    assert_same_bits(module.split_embedding_weights(False)[0][0], before)
    module.embedding_inplace_update([0], [[4, 4]], [rows.cumsum(0).byte()])
    assert module.split_embedding_weights(False)[0][0][4].tolist() == [2] * 16


def test_a_truncated_or_mismatched_buffer_raises(device):
    module, name = mixed(device), "weights_host" if device == "cpu" else "weights_dev"
    bags, buffer = random_bags(module, 3), getattr(module, name)
    setattr(module, name, buffer[:-1])
    with raises(f"the tables need a buffer of {len(buffer)} bytes, got {len(buffer) - 1}"):
        module(*bags)
    setattr(module, name, buffer.float())
    with raises("the weights must be uint8, got float32"):
        module(*bags)
    with raises("weights_tys describes other tables"):
        module.load_state_dict(served(PRECISIONS[::-1], DIMS, device).state_dict())


def test_a_state_dict_brings_its_maps_but_not_its_cache(device):
    maps = [[torch.randperm(NUM_ROWS), None], [None, torch.randperm(NUM_ROWS)]]
    source, target = (cached(device, index_remapping=[*each, *[None] * 4]) for each in maps)
    bags = random_bags(source, 20)
    result = source(*bags)
    source.lxu_cache_weights.zero_()
    target.load_state_dict(source.state_dict())
    assert_same_bits(target(*bags), result)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"reverse_qparam": True}, NotImplementedError, "reverse_qparam"),
        ({"scale_bias_size_in_bytes": 8}, NotImplementedError, "scale_bias_size_in_bytes, got 8"),
        ({"cache_assoc": 1}, NotImplementedError, "cache_assoc, got 1"),
        ({"output_dtype": SparseType.INT4}, NotImplementedError, "output_dtype INT4"),
        ({"pooling_mode": PoolingMode.NONE}, AssertionError, "Mixed dimension tables"),
        (
            {"feature_table_map": [0, 1]},
            AssertionError,
            "Each table must have at least one feature",
        ),
        (
            {"index_remapping": [torch.tensor([150])] * 6},
            AssertionError,
            "rows from 0 to 149, or -1",
        ),
    ],
)
def test_refusals(options, error, message):
    with raises(message, error):
        mixed("cpu", **options)


@pytest.mark.unsanitized
@pytest.mark.parametrize("build", [mixed, cached])
def test_many_threads_call_one_module(build, device):
    module = build(device)
    batches = [random_bags(module, 20) for _ in range(4)]
    answers = [expected(module, *bags) for bags in batches]

    def is_always_right(bags, answer):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return all(torch.equal(module(*bags).cpu(), answer) for _ in range(60))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_always_right, batches, answers))


@pytest.mark.parametrize("build", [mixed, cached])
@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))]
)
def test_a_copy_answers_alike(build, copied, device):
    module = build(device, index_remapping=[torch.randperm(NUM_ROWS)] * 6)
    bags = random_bags(module, 20)
    result = module(*bags)
    assert_same_bits([copied(module)(*bags), module(*bags)], [result, result])


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_module_moves_with_its_rows_and_maps(share, device):
    module = mixed("cpu", row_alignment=4, index_remapping=[torch.randperm(NUM_ROWS)] * 6)
    bags = random_bags(module, 20)
    result = module(*bags)
    for target in (device, "cpu"):
        module.move_to_device_with_cache(torch.device(target), share)
        assert_same_bits(module(*bags), result)
        assert module(*bags).device.type == target


def test_a_module_that_was_built_on_meta(device):
    source = mixed(device)
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        source.embedding_specs, device="meta", output_dtype=SparseType.FP32
    )
    bags = random_bags(source, 5)
    with raises("weight needs to be initialized", AssertionError):
        module(*bags)
    module.move_to_device_with_cache(torch.device(device), 1)
    module.assign_embedding_weights(source.split_embedding_weights())
    assert_same_bits(module(*bags), source(*bags))


def exported(module, bags, strict):
    count, size = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
    program = torch.export.export(
        module, bags, dynamic_shapes=({0: count}, {0: size}, {0: count}), strict=strict
    )
    torch.export.save(program.run_decompositions(), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


def scripted(module):
    if not HAS_TORCHSCRIPT:
        pytest.skip("this torch has no TorchScript")
    torch.jit.save(torch.jit.script(module), file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


PROGRAMS = {
    "export": lambda module, bags: exported(module, bags, False),
    "strict export": lambda module, bags: exported(module, bags, True),
    "compile": lambda module, _: torch.compile(module, backend="aot_eager", fullgraph=True),
    "fx": lambda module, _: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module))),
    "script": lambda module, _: scripted(module),
    "fx and script": lambda module, _: scripted(torch.fx.symbolic_trace(module)),
}


@pytest.mark.unsanitized
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", PROGRAMS)
def test_a_program_serves_other_sizes(kind, device, fresh_compiler):
    module = mixed(device, index_remapping=[torch.randperm(NUM_ROWS)] * 6)
    first, second = (tuple(it.to(device) for it in random_bags(module, size)) for size in (9, 14))
    assert_same_bits(PROGRAMS[kind](module, first)(*second), module(*second))


@pytest.mark.unsanitized
def test_a_cached_module_compiles_but_is_not_exported(device, fresh_compiler):
    module = cached(device)
    bags = tuple(it.to(device) for it in random_bags(module, 9))
    assert_same_bits(torch.compile(module, backend="eager")(*bags), module(*bags))
    with raises("a module with a row cache cannot be exported"):
        torch.export.export(module, bags)
