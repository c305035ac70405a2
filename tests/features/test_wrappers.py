"""The functions of `serrate.features`, with RecIS's assertions."""

import contextlib
import weakref

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_flatten

from harness.support import assert_same_bits, forbidding_syncs, ops, raises
from serrate import _reference, features
from tests.features.support import HASHES, as_columns, draw_coarse, draw_ids, lists

NOT_ON_CUDA = "tensors must be on cuda, but got cpu"
NO_LIST = "inputs must be a non-empty list"
NOT_1D = "All inputs must be 1-dimensional, but inputs[1] is 2D"


def wrong(expected, actual):
    return f"tensors must be torch.{expected}, but got torch.{actual}"


def assert_asserts(name, call, message, device):
    ones = torch.ones(1, device=device)
    with pytest.raises(AssertionError) as raised:
        getattr(features, name)(*call(ones, ones.long(), ones.char()))
    if message == NOT_ON_CUDA and name != "fused_multi_hash":
        op = name.removesuffix("_gpu").replace("bucketize", "bucketized")
        message += f". serrate.ops.{op} runs on the CPU too"
    assert str(raised.value) == message


def cases(by_name):
    listed = [(name, *case) for name in by_name for case in by_name[name]]
    return pytest.mark.parametrize(("name", "call", "message"), listed)


@cases(
    {
        "fused_bucketize_gpu": [
            (lambda x, i, b: ([x], []), "values and boundaries must have the same length"),
            (lambda x, i, b: ([i, x.cpu()], [i, i]), NOT_ON_CUDA),
        ],
        "fused_uint64_mod_gpu": [(lambda x, i, b: ([i.cpu()], [3]), NOT_ON_CUDA)],
        "fused_ids_encode_gpu": [
            (lambda x, i, b: ((i,), [0]), "ids_list must be a list"),
            (lambda x, i, b: (i, [0]), "ids_list must be a list"),
            (lambda x, i, b: ([1], [0]), "ids must be a tensor"),
            (lambda x, i, b: ([i, [1]], [0, 1]), "ids must be a tensor"),
            (lambda x, i, b: ([i, None], [0, 1]), "ids must be a tensor"),
        ],
        "fused_multi_hash": [
            (lambda x, i, b: ([i], [i], [i], []), ""),
            (lambda x, i, b: ([], [], [], []), ""),
            (lambda x, i, b: ([i.int()], [i], [i], [i]), wrong("int64", "int32")),
            (lambda x, i, b: ([i], [i], [i], [i.int()]), wrong("int64", "int32")),
            (lambda x, i, b: ([i, i], [i, x], [b, b], [i, i]), wrong("int64", "float32")),
            (lambda x, i, b: ([i, i], [i, i], [i, i.int()], [i, i]), wrong("int64", "int32")),
        ],
        "fused_int64_to_string_int8": [
            (lambda x, i, b: ([],), NO_LIST),
            (lambda x, i, b: ((i,),), NO_LIST),
            (
                lambda x, i, b: ([i, x[None]],),
                "All inputs must be int64, but inputs[1] has dtype torch.float32",
            ),
            (lambda x, i, b: ([i, i[None], x],), NOT_1D),
        ],
        "fused_string_mask": [
            (lambda x, i, b: ((b,), [i], [[]]), NO_LIST),
            (
                lambda x, i, b: ([b], [i], []),
                "inputs, input_offsets, and masks must have the same length",
            ),
            (lambda x, i, b: ([x, b.cpu()], [i, i], [[], []]), NOT_ON_CUDA),
        ],
        "fused_number_mask": [
            (lambda x, i, b: ([], []), NO_LIST),
            (lambda x, i, b: ([x], []), "inputs and masks must have the same length"),
            (lambda x, i, b: ([b, x.cpu()], [[], []]), NOT_ON_CUDA),
        ],
    }
)
def test_assertions(name, call, message, device):
    assert_asserts(name, call, message, device)


@pytest.mark.cuda
@cases(
    {
        "fused_bucketize_gpu": [
            (lambda x, i, b: ([x.double()],) * 2, wrong("float32", "float64")),
            (lambda x, i, b: ([x], [i.cpu()]), wrong("float32", "int64")),
            (lambda x, i, b: ([x, x], [x, x.cpu()]), NOT_ON_CUDA),
        ],
        "fused_uint64_mod_gpu": [
            (lambda x, i, b: ([i, i.int()], [2, 2]), wrong("int64", "int32")),
            (lambda x, i, b: ([i.int()], [2]), wrong("int64", "int32")),
        ],
        "fused_ids_encode_gpu": [
            (
                lambda x, i, b: ([i, i.cpu()], [0, 1]),
                "ids must be on the same device, cpu != cuda:0",
            )
        ],
        "fused_multi_hash": [(lambda x, i, b: ([i, x.cpu()], *[[i, i]] * 3), NOT_ON_CUDA)],
        "fused_int64_to_string_int8": [
            (
                lambda x, i, b: ([i, i.cpu()],),
                "All inputs must be on the same device, but inputs[1] is on cpu "
                "while inputs[0] is on cuda:0",
            )
        ],
        "fused_string_mask": [
            (lambda x, i, b: ([b[None], i], [i, i], [[], []]), wrong("int8", "int64")),
            (lambda x, i, b: ([b, b[None]], [i, i], [[], []]), NOT_1D),
        ],
        "fused_number_mask": [
            (
                lambda x, i, b: ([b], [[]]),
                "inputs[0] has unsupported dtype torch.int8, "
                "supported: float32, float64, int32, int64",
            ),
            (lambda x, i, b: ([x, i], [[], []]), wrong("float32", "int64")),
        ],
    }
)
def test_assertions_on_cuda_tensors(name, call, message):
    assert_asserts(name, call, message, "cuda")


def test_what_recis_does_not_assert_is_the_ops_error(device):
    with raises("ids_encode: table_ids must have one entry for each of the 1 ids, got 2"):
        features.fused_ids_encode_gpu([draw_ids((1,), device)], [1, 2])


def test_a_failed_call_keeps_no_tensor_alive():
    """Those who retry after running out of memory rely on it."""
    ids = draw_ids((1,), "cpu")
    reference = weakref.ref(ids)
    with contextlib.suppress(RuntimeError):
        features.fused_ids_encode_gpu([ids], [1, 2])
    del ids
    assert reference() is None


@pytest.mark.parametrize("make", [list, torch.tensor])
@pytest.mark.unsanitized
def test_new_table_ids_on_the_host_compile_nothing(make, device):
    torch.compiler.reset()
    compiled = torch.compile(features.fused_ids_encode_gpu, fullgraph=True, dynamic=True)
    ids = [draw_ids((5,), device), draw_ids((6,), device)]
    for table_ids, stance in (([8, 9], "default"), ([3, 4], "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(ids, make(table_ids)), _reference.ids_encode(ids, table_ids))


def test_no_columns():
    assert features.fused_bucketize_gpu([], []) == features.fused_uint64_mod_gpu([], []) == []
    assert features.fused_ids_encode_gpu([], []).tolist() == []


@pytest.mark.parametrize(
    "table_ids",
    [[1, 2], (1, 2), [1.0, 2], range(1, 3), np.array([1, 2]), [np.int32(1), torch.tensor(2)]],
    ids=repr,
)
def test_whatever_makes_a_tensor_passes_for_a_list(table_ids, device):
    ids = [draw_ids((2, 3), device), draw_ids((5,), device)]
    codes = features.fused_ids_encode_gpu(ids, table_ids)
    assert_same_bits(codes, _reference.ids_encode(ids, [1, 2]))


@pytest.mark.parametrize("name", HASHES)
def test_hash_wrappers(name, device):
    wrapper = getattr(features, f"{name}hash")
    assert lists(wrapper(*as_columns([[b"hello"]], device))) == [[HASHES[name](b"hello")]]


def transform_anywhere(ids, hashes):
    return features.fused_ids_encode_gpu(ids, [7, 10]), features.fused_multi_hash(ids, *hashes)


@pytest.mark.unsanitized
def test_a_chain_from_ids_to_strings_to_rows_compiles(device):
    def chain(ids):
        hashes = features.farmhash(*features.fused_int64_to_string_int8(ids))
        return transform_anywhere(hashes, [[torch.tensor([3, 5], device=device)] * 2] * 3)

    torch.compiler.reset()
    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend="aot_eager")
    for size, stance in ((17, "default"), (33, "fail_on_recompile")):
        ids = [draw_ids((size,), device), draw_ids((size + 1,), device)]
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(ids), chain(ids))


@pytest.mark.cuda
class TestOnTheGpu:
    def draw(self):
        strings = as_columns(
            [[b"%02d" % x for x in torch.randint(20, (99,))] for _ in "ab"], "cuda"
        )
        values = [draw_coarse((9, 11), "cuda") for _ in "ab"]
        boundaries = [draw_coarse(5, "cuda").sort().values for _ in "ab"]
        return values, boundaries, [draw_ids((99,), "cuda") for _ in "ab"], *strings

    def transform(self, values, boundaries, ids, *strings):
        return (
            features.fused_bucketize_gpu(values, boundaries),
            features.fused_uint64_mod_gpu(ids, [7, 10]),
            features.fused_number_mask(values, [[0.5, 1], [0]]),
            features.fused_string_mask(*strings, [["07"], ["10", "11"]]),
            features.murmurhash(*strings),
            transform_anywhere(ids, [[column[:3] for column in ids]] * 3),
        )

    def expected(self, values, boundaries, ids, *strings):
        return (
            _reference.fused_bucketized(values, boundaries),
            _reference.fused_uint64_mod(ids, [7, 10]),
            _reference.fused_number_mask(values, [[0.5, 1], [0]]),
            ops.fused_string_mask(*strings, [["07"], ["10", "11"]]),
            ops.fused_hash(*strings, "murmur"),
            _reference.ids_encode(ids, [7, 10]),
            ops.fused_multi_hash(ids, *[[column[:3] for column in ids]] * 3),
        )

    def test_python_lists_cost_no_sync(self):
        args = self.draw()
        with forbidding_syncs():
            results = self.transform(*args)
        assert_same_bits(results, self.expected(*args))

    @pytest.mark.unsanitized
    def test_a_cuda_graph_keeps_its_python_lists(self):
        graph, args, new_args = torch.cuda.CUDAGraph(), self.draw(), self.draw()
        with torch.cuda.graph(graph):
            results = self.transform(*args)
        features.fused_number_mask(args[0], [[9], [9]])
        for target, source in zip(tree_flatten(args)[0], tree_flatten(new_args)[0], strict=True):
            target.copy_(source)
        graph.replay()
        assert_same_bits(results, self.expected(*new_args))

    @pytest.mark.unsanitized
    def test_compile(self):
        args = self.draw()
        compiled = torch.compile(self.transform, fullgraph=True, dynamic=True)
        assert_same_bits(compiled(*args), self.expected(*args))

    def test_a_zero_in_a_list_of_moduli_raises(self):
        with raises("fused_uint64_mod: mods[1] must not be zero"):
            features.fused_uint64_mod_gpu([draw_ids((9,), "cuda")] * 2, [3, 0])


def test_a_subclass_of_the_columns_sees_the_op(device):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    ids = [draw_ids((3,), device), draw_ids((4,), device)]
    encoded = features.fused_ids_encode_gpu([ids[0], ids[1].as_subclass(Watched)], [1, 2])
    assert ops.ids_encode.default in seen
    assert_same_bits(encoded.as_subclass(torch.Tensor), features.fused_ids_encode_gpu(ids, [1, 2]))
