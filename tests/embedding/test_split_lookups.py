"""The lookups on rows on the device, on the host or in the cache, and the 2022 wrappers."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.embedding.lookups import (
    NUM_ROWS,
    SPARSE_TYPES,
    arguments,
    assert_matches_float64,
    both_modes,
    hostile,
    lookup,
    on_cpu,
    random_rows,
    unpooled,
)
from harness.support import LAYOUTS, assert_same_bits, ops, raises
from serrate import embedding

DEVICE, MANAGED, CACHED, HOST = range(4)
CACHE_ROWS = 64


def split_arguments(dims, places, lengths, device, dtype, cache_dtype, **options):
    """Keywords for a split op, and for the reference, in which a hit is a row after the table's."""
    keywords, on_device = arguments(dims, lengths, device, dtype, **options)
    other, on_host = arguments(dims, lengths, device, dtype)
    host = ops.new_host_mapped_tensor(other["dev_weights"], other["dev_weights"].shape)
    cache, cached = random_rows(CACHE_ROWS, max(dims), cache_dtype)
    ids = keywords["indices"]
    locations = torch.randint_like(ids, CACHE_ROWS).where(
        torch.rand(len(ids), device=device) < 0.6, -1
    )
    keywords |= {
        "uvm_weights": host.copy_(other["dev_weights"]),
        "lxu_cache_weights": cache.to(device),
        "weights_placements": torch.tensor(places, dtype=torch.int32, device=device),
        "lxu_cache_locations": locations.int(),
        "uvm_cache_stats": torch.zeros(0, dtype=torch.int32, device=device),
    }
    tables = [
        torch.cat([(on_device if place == DEVICE else on_host)[t], cached[:, : dims[t]]])
        for t, place in enumerate(places)
    ]
    is_cached = torch.tensor(places).repeat_interleave(lengths.sum(1)).to(device) == CACHED
    return keywords, tables, ids.where(~is_cached | (locations == -1), NUM_ROWS + locations)


def example(device, dtype=torch.float32, cache_dtype=torch.float32, dims=(8, 8, 8), **options):
    lengths = torch.randint(9, (3, 40)).index_fill(1, torch.tensor(7), 300)
    places = [CACHED, DEVICE, MANAGED]
    return split_arguments(dims, places, lengths, device, dtype, cache_dtype, **options)[0]


def test_by_eye(device):
    def tensors(*lists):
        return [torch.tensor(each, device=device) for each in lists]

    tables = tensors(
        [1.0, 2], [10.0, 20], [[100.0, 0], [200, 0]], [DEVICE, HOST, CACHED], [0, 0, 0]
    )
    bags = tensors([0, 1, 0, 1, 0, 1], [0, 2, 4, 6], [1, 1, 1, 1, -1, 1])
    rows = embedding.split_embedding_nobag_codegen_forward_unweighted_cuda(*tables, 1, *bags, 0)
    assert rows.flatten().tolist() == [1, 2, 10, 20, 10, 200]


@pytest.mark.parametrize("dtype", [*SPARSE_TYPES, torch.uint8])
@pytest.mark.parametrize("cache_dtype", SPARSE_TYPES)
@pytest.mark.parametrize("dims", [[8, 132, 16, 64, 4], [3, 1, 6, 2, 50]], ids=["even", "odd"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_every_place_and_pair_of_formats(dtype, cache_dtype, dims, is_weighted, device):
    lengths = torch.randint(9, (5, 40)).index_fill(1, torch.tensor(7), 300)
    places = [DEVICE, CACHED, MANAGED, HOST, CACHED]
    keywords, tables, rows = split_arguments(
        dims, places, lengths, device, dtype, cache_dtype, mode="mean", is_weighted=is_weighted
    )
    assert_matches_float64(keywords, tables, rows)

    keywords, tables, rows = split_arguments(
        [dims[0]] * 5, places, lengths, device, dtype, cache_dtype
    )
    rows = rows.cpu().split(lengths.sum(1).tolist())
    expected = torch.cat([table[each] for table, each in zip(tables, rows, strict=True)])
    assert_same_bits(unpooled(**keywords), expected.float())


def test_unused_tensors_may_be_any_empty_one(device):
    dense, _ = arguments([4, 8], torch.randint(9, (2, 5)), device, torch.float16)
    names = (
        "dev_weights",
        "uvm_weights",
        "lxu_cache_weights",
        "lxu_cache_locations",
        "uvm_cache_stats",
    )
    for place, buffer in ((DEVICE, "dev_weights"), (CACHED, "uvm_weights")):
        keywords = dense | dict.fromkeys(names, torch.zeros(0, device=device))
        keywords |= {
            buffer: dense["dev_weights"],
            "weights_placements": torch.full((2,), place, device=device),
        }
        assert_same_bits(lookup(**keywords), lookup(**dense))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(layout, device):
    keywords = example(device)
    changed = {name: layout(x) for name, x in keywords.items() if torch.is_tensor(x)}
    changed["lxu_cache_locations"] = layout(keywords["lxu_cache_locations"].long())
    for op in (lookup, unpooled):
        assert_same_bits(op(**keywords | changed), op(**keywords))


@given(data=st.data(), dtype=st.sampled_from([torch.float32, torch.uint8]), width=st.integers(1, 9))
def test_hostile_places_and_locations_read_only_the_buffers(data, dtype, width, device):
    lengths = torch.tensor([[1, 2], [40, 0]])
    keywords, *_ = split_arguments([4, 8], [0, 0], lengths, device, dtype, torch.float32)
    keywords["lxu_cache_weights"] = torch.randn(CACHE_ROWS, width, device=device)
    # Any bytes of an INT8 table may be read as a scale, so these are finite in every position.
    for name in ("dev_weights", "uvm_weights"):
        keywords[name].remainder_(64)
    for name in ("weights_placements", "weights_offsets", "indices", "lxu_cache_locations"):
        size = len(keywords[name])
        drawn = data.draw(st.lists(hostile | st.integers(-2, 3), min_size=size, max_size=size))
        keywords[name] = torch.tensor(drawn, device=device)
    for op in (lookup, unpooled):
        result = op(**keywords)
        assert result.isfinite().all()
        assert_same_bits(result, op(**on_cpu(keywords)))


def test_a_hit_outside_the_cache_counts_as_zeros(device):
    keywords, *_ = split_arguments([4], [CACHED], torch.tensor([[3]]), device, *[torch.float32] * 2)
    cache = keywords["lxu_cache_weights"]
    keywords["lxu_cache_locations"] = torch.tensor([-2, CACHE_ROWS, CACHE_ROWS - 1], device=device)
    assert_same_bits(lookup(**keywords), cache[-1:])
    assert not lookup(**keywords | {"lxu_cache_weights": cache[:, :3]}).any()


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("uvm_weights", torch.Tensor.half, "must be float32, got float16"),
        ("lxu_cache_weights", torch.Tensor.double, "must be float32 or float16 or bfloat16, got"),
        ("lxu_cache_weights", torch.Tensor.flatten, "must be 2-D, got shape [512]"),
        ("weights_placements", lambda x: x[1:], "must have shape [3], got [2]"),
        ("weights_placements", torch.Tensor.float, "must be int32 or int64, got float32"),
        ("lxu_cache_locations", lambda x: x[:0], "must have shape ["),
    ],
)
def test_errors(name, spoil, message, device):
    keywords = example(device)
    for op in (lookup, unpooled):
        with raises(f"_cuda: {name} {message}"):
            op(**keywords | {name: spoil(keywords[name])})


@pytest.mark.cuda
@pytest.mark.peer("fbgemm")
@both_modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize("cache_dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_equals_fbgemm(dtype, cache_dtype, is_weighted, mode):
    fbgemm = torch.ops.fbgemm
    keywords = example("cuda", dtype, cache_dtype, (36, 4, 256), mode=mode, is_weighted=is_weighted)
    host = keywords["uvm_weights"]
    keywords["uvm_weights"] = fbgemm.new_host_mapped_tensor(host, host.shape).copy_(host)
    assert_same_bits(lookup(**keywords), lookup(fbgemm, **keywords))
    keywords = example("cuda", dtype, cache_dtype, (36, 36, 36))
    assert_same_bits(unpooled(**keywords), unpooled(fbgemm, **keywords))


DENSE = "dev_weights weights_offsets"
SPLIT = "dev_weights uvm_weights lxu_cache_weights weights_placements weights_offsets"
POOLED = "D_offsets total_D max_D indices offsets pooling_mode"
WEIGHTED = f"{POOLED} indice_weights"
UNPOOLED = "D indices offsets"
LAST = "lxu_cache_locations output_dtype"
ARGUMENTS_OF_2022 = {
    "split_embedding_codegen_forward_unweighted_cuda": f"{SPLIT} {POOLED} {LAST}",
    "split_embedding_codegen_forward_weighted_cuda": f"{SPLIT} {WEIGHTED} {LAST}",
    "split_embedding_nobag_codegen_forward_unweighted_cuda": (
        f"{SPLIT} {UNPOOLED} lxu_cache_locations"
    ),
    "dense_embedding_codegen_forward_unweighted_cuda": f"{DENSE} {POOLED}",
    "dense_embedding_codegen_forward_weighted_cuda": f"{DENSE} {WEIGHTED}",
    "dense_embedding_nobag_codegen_forward_unweighted_cuda": f"{DENSE} {UNPOOLED}",
}


@pytest.mark.parametrize("name", ARGUMENTS_OF_2022)
def test_the_wrappers_take_the_arguments_of_2022(name, device):
    wrapper, op, names = (
        getattr(embedding, name),
        getattr(ops, name),
        ARGUMENTS_OF_2022[name].split(),
    )
    assert list(inspect.signature(wrapper).parameters) == [*names, "unused"]
    keywords = example(device, torch.float16, mode="mean", is_weighted=True)
    keywords |= {"D": 8, "output_dtype": 2 if "output_dtype" in names else 0}
    expected = op(*(keywords[argument.name] for argument in op.default._schema.arguments))
    assert_same_bits(wrapper(*(keywords[each] for each in names), 32), expected)
