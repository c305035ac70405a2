"""The ops that move the columns of matrices, and those that pick their rows."""

import io
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.support import HAS_TORCHSCRIPT, assert_same_bits, averaged, every_average, ops, raises
from serrate.sparse import PermutePooledEmbeddings, PermutePooledEmbeddingsSplit
from tests.sparse import support as plain
from tests.sparse.support import FLOATS, gradients_of, index_dtypes, ints, layouts, small, spoilt

floats = st.sampled_from(FLOATS)
widths = st.sampled_from([0, 1, 3, 4, 8, 12, 128, 260]) | st.sampled_from([4, 8, 64])


def assert_same_with_gradients(ours, expected, sources):
    assert_same_bits(ours, expected)
    # Plain PyTorch keeps the sign of a zero where it only copies.
    both = ([grad + 0 for grad in gradients_of(each, sources)] for each in (ours, expected))
    assert_same_bits(*both)


def lists_of(dims, permute, device):
    inverse = sorted(range(len(permute)), key=permute.__getitem__)
    offsets, permuted = ([0, *accumulate(each)] for each in (dims, [dims[i] for i in permute]))
    return ints(offsets, permute, permuted, inverse, device=device)


def keyed(widths, num_rows, device, dtype=torch.float32):
    keys = [[f"{i}.{j}" for j in range(len(each))] for i, each in enumerate(widths)]
    matrices = [small(num_rows, sum(each), dtype=dtype, device=device) for each in widths]
    return matrices, keys


class TestColumns:
    def test_by_eye(self, device):
        embs = torch.tensor([[0.0, 1, 2, 3, 4, 5]], device=device, requires_grad=True)
        permuted = PermutePooledEmbeddings([1, 2, 3], [2, 0, 1])(embs)
        assert permuted.tolist() == [[3, 4, 5, 0, 1, 2]]
        groups = ops.regroup_keyed_tensor(
            [embs], [["a", "b", "c"]], [[1, 2, 3]], [["b"], ["b", "a"]]
        )
        assert [group.tolist() for group in groups] == [[[1, 2]], [[1, 2, 0]]]
        total = sum(group.sum() for group in groups)
        assert torch.autograd.grad(total, embs)[0].tolist() == [[1, 2, 2, 0, 0, 0]]

    @given(data=st.data(), dims=st.lists(widths, min_size=1, max_size=9), dtype=floats)
    def test_permute_with_any_widths_and_layout(self, data, dims, dtype, device):
        permute = data.draw(st.permutations(range(len(dims))))
        embs = small(data.draw(st.sampled_from([0, 1, 70])), sum(dims), dtype=dtype, device=device)
        embs = data.draw(layouts)(embs).requires_grad_()
        lists = (each.to(data.draw(index_dtypes)) for each in lists_of(dims, permute, device))
        ours = ops.permute_pooled_embs_auto_grad(embs, *map(data.draw(layouts), lists))
        expected = torch.cat([embs.split(dims, 1)[feature] for feature in permute], 1)
        assert_same_with_gradients([ours], [expected], embs)

    @given(data=st.data(), dims=st.lists(st.lists(widths, min_size=1, max_size=4), min_size=1))
    def test_regroup_with_repeats_and_omissions(self, data, dims, device):
        matrices, keys = keyed(dims, 37, device, data.draw(floats))
        matrices = [data.draw(layouts)(matrix).requires_grad_() for matrix in matrices]
        names = st.sampled_from([key for each in keys for key in each])
        groups = data.draw(st.lists(st.lists(names, max_size=6), min_size=1, max_size=4))
        args = matrices, keys, dims, groups
        assert_same_with_gradients(ops.regroup_keyed_tensor(*args), plain.regroup(*args), matrices)

    def test_narrow_features_that_many_groups_share(self, device):
        dims = [[1, 2, 1, 4] * 30]
        matrices, keys = keyed(dims, 70, device)
        groups = [
            [keys[0][index] for index in each] for each in torch.randint(120, (9, 72)).tolist()
        ]
        args = [matrices[0].requires_grad_()], keys, dims, groups
        assert_same_with_gradients(ops.regroup_keyed_tensor(*args), plain.regroup(*args), matrices)

    @pytest.mark.parametrize("num_tensors", [2, 150])
    def test_many_features_in_many_tensors(self, num_tensors, device):
        dims = [[4, 12] * (600 // num_tensors)] * num_tensors
        matrices, keys = keyed(dims, 300, device)
        names = [key for each in keys for key in each]
        order = torch.randint(len(names), (num_tensors, len(dims[0]))).tolist()
        groups = [[names[index] for index in group] for group in order]
        args = [matrix.requires_grad_() for matrix in matrices], keys, dims, groups
        assert_same_with_gradients(ops.regroup_keyed_tensor(*args), plain.regroup(*args), matrices)

    @pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64])
    @pytest.mark.parametrize("dims", [[4, 8], [3, 5]], ids=str)
    def test_every_bit_pattern_survives(self, dtype, dims, device):
        size = 999 * sum(dims) * dtype.itemsize
        embs = (
            torch.randint(256, (size,), dtype=torch.uint8, device=device).view(dtype).view(999, -1)
        )
        embs[0] = -0.0
        permuted = ops.permute_pooled_embs(embs, *lists_of(dims, [1, 0], device))
        assert_same_bits(permuted, torch.cat(embs.split(dims, 1)[::-1], 1))

    def test_gradients_of_any_order(self, device):
        matrices, keys = keyed([[2, 1], [3]], 2, device, torch.float64)

        def regroup(*matrices):
            groups = [["1.0", "0.0"], ["0.0"]]
            return tuple(ops.regroup_keyed_tensor(matrices, keys, [[2, 1], [3]], groups))

        assert torch.autograd.gradgradcheck(regroup, [each.requires_grad_() for each in matrices])

    @pytest.mark.peer("fbgemm")
    @pytest.mark.parametrize("num_ranks", [2, 8, 64])
    @pytest.mark.parametrize("dtype", FLOATS[:3])
    def test_column_shards_come_together_as_in_fbgemm(self, num_ranks, dtype, device):
        dims, permute = [4, 32, 12] * num_ranks, torch.randperm(3 * num_ranks).tolist()
        embs = torch.randn(130, sum(dims), device=device).to(dtype).requires_grad_()
        for name in ("permute_pooled_embs_auto_grad", "permute_pooled_embs_auto_grad_split"):
            both = (getattr(each, name) for each in (ops, torch.ops.fbgemm))
            ours, theirs = (op(embs, *lists_of(dims, permute, device)) for op in both)
            assert_same_with_gradients([ours], [theirs], embs)

    @pytest.mark.peer("fbgemm")
    def test_regrouping_equals_fbgemms(self, device):
        dims = [[4, 3, 16], [8, 5]]
        matrices, keys = keyed(dims, 70, device)
        groups = [["1.1", "0.0", "0.2"], ["0.0", "1.0"], ["0.1", "0.0", "1.1", "0.0"]]
        args, theirs = (keys, dims, groups), torch.ops.fbgemm
        tables = ops.kt_regroup_arguments(matrices[0], *args)
        assert_same_bits(tables, theirs.kt_regroup_arguments(matrices[0], *args))
        matrices = [matrix.requires_grad_() for matrix in matrices]
        for name, rest in (("permute_multi_embedding", tables), ("regroup_keyed_tensor", args)):
            both = (getattr(each, name)(matrices, *rest) for each in (ops, theirs))
            assert_same_with_gradients(*both, matrices)

    @pytest.mark.peer("fbgemm")
    def test_the_module_has_fbgemms_state(self):
        from fbgemm_gpu import permute_pooled_embedding_modules_split as theirs

        classes = PermutePooledEmbeddingsSplit, theirs.PermutePooledEmbeddingsSplit
        ours, expected = (each([4, 8, 2], [2, 0, 1]).state_dict() for each in classes)
        assert list(ours) == list(expected)
        assert_same_bits(dict(ours), dict(expected))

    @every_average
    def test_averaging_leaves_the_module_as_it_is(self, average, device):
        widths = [2**24 + 1, *range(1, 99)]
        module = PermutePooledEmbeddingsSplit(widths, torch.randperm(99).tolist(), device)
        assert_same_bits(dict(averaged(module, **average).state_dict()), dict(module.state_dict()))

    def test_the_module_traces(self):
        module, embs = PermutePooledEmbeddingsSplit([1, 2], [1, 0]), torch.tensor([[1.0, 2, 3]])
        for each in (module, torch.fx.symbolic_trace(module)):
            assert each(embs).tolist() == [[2, 3, 1]]

    @pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
    @pytest.mark.filterwarnings("ignore:.*torch.jit")
    def test_the_module_scripts(self):
        module, embs = PermutePooledEmbeddingsSplit([1, 2], [1, 0]), torch.tensor([[1.0, 2, 3]])
        torch.jit.save(torch.jit.script(module), saved := io.BytesIO())
        assert torch.jit.load(io.BytesIO(saved.getvalue()))(embs).tolist() == [[2, 3, 1]]

    def test_errors(self, device):
        embs, lists = torch.zeros(2, 3, device=device), lists_of([1, 2], [1, 0], device)
        with raises("permute_pooled_embs: pooled_embs must be 2-D, got shape [3]"):
            ops.permute_pooled_embs(embs[0], *lists)
        with raises("inv_offset_dim_list must have 3 entries, one more than permute_list, got 2"):
            ops.permute_pooled_embs(embs, *lists[:2], lists[1], lists[3])
        with raises("permute must hold each of the numbers from 0 to 1 once", ValueError):
            PermutePooledEmbeddings([1, 2], [1, 1])
        with raises('kt_regroup_arguments: groups[1] must name only keys, got "b"'):
            ops.kt_regroup_arguments(embs, [["a"]], [[3]], [["a"], ["b"]])
        with raises("kt_regroup_arguments: keys[0] must be a list of strings, got the string 'ab'"):
            ops.kt_regroup_arguments(embs, ["ab"], [[1, 2]], [["a"]])
        with raises("regroup_keyed_tensor: groups[0] must be a list of strings, got the string"):
            ops.regroup_keyed_tensor([embs], [["a", "b"]], [[1, 2]], ["ba"])
        with raises("lengths[0] must have 2 entries, one for each key, got 1"):
            ops.kt_regroup_arguments(embs, [["a", "b"]], [[3]], [])
        with raises("widths are the sums of lengths, [4], got shapes [[2, 3]]"):
            ops.regroup_keyed_tensor([embs], [["a"]], [[4]], [["a"]])
        tables = ops.kt_regroup_arguments(embs, [["a"], ["b"]], [[3], [3]], [["b"]])
        with raises("permute_multi_embedding: pooled_embs[1] must be 2-D with 2 rows"):
            ops.permute_multi_embedding([embs, embs[:1]], *tables)
        with raises("pooled_embs[1] must be float32, got float16"):
            ops.permute_multi_embedding([embs, embs.half()], *tables)
        with raises("in_shapes must have 1 entries, one for each tensor, got 2"):
            ops.permute_multi_embedding([embs], *tables)
        with raises("can move at most 262144 features, got 262145"):
            ops.permute_multi_embedding([embs] * 2, tables[0].repeat(2**18 + 1, 1), *tables[1:])

    def test_the_cpu_refuses_features_outside_their_tensors(self):
        embs, lists = torch.zeros(2, 3), lists_of([2, 2], [1, 0], "cpu")
        with raises("feature 0 must lie within the 3 columns of its tensor, got 2 to 4"):
            ops.permute_pooled_embs(embs, *lists)
        with raises("permute_list[0] must be at least 0 and below 2, got 2"):
            ops.permute_pooled_embs(embs, lists[0], lists[1] + 1, *lists[2:])

    @pytest.mark.cuda
    def test_the_gpu_leaves_out_features_outside_their_tensors(self):
        embs = torch.ones(70, 1200, device="cuda", requires_grad=True)
        lists = lists_of([4] * 300, torch.randperm(300).tolist(), "cuda")
        keys = [[str(key) for key in range(300)]]
        rows, *tables = ops.kt_regroup_arguments(embs, keys, [[4] * 300], keys)
        for moved in (
            ops.permute_pooled_embs(embs, *map(spoilt, lists)),
            ops.permute_multi_embedding([embs], spoilt(rows.long()), *tables)[0],
        ):
            for result in (moved, torch.autograd.grad(moved.sum(), embs)[0]):
                assert (result.min(), result.frac().max()) == (0, 0)
                assert result.max() >= 1
                assert (result == result[0]).all()

    @pytest.mark.cuda
    @pytest.mark.unsanitized
    def test_more_than_2_to_the_31_elements(self):
        embs = torch.zeros(2**28 + 1, 8, dtype=torch.float16, device="cuda")
        embs[-1] = torch.arange(8)
        permuted = ops.permute_pooled_embs(embs, *lists_of([4, 4], [1, 0], "cuda"))
        assert permuted[-1].tolist() == [4, 5, 6, 7, 0, 1, 2, 3]


def flat_select(inputs, picks, is_side_by_side, op=ops.batch_index_select_dim0):
    flat = torch.cat([each.flatten() for each in inputs])
    sizes = [len(each) for each in picks], *zip(*(each.shape for each in inputs), strict=True)
    return op(flat, torch.cat(picks), *sizes, is_side_by_side)


def assert_rows_agree(inputs, picks):
    def picked():
        return [each[rows.long()] for each, rows in zip(inputs, picks, strict=True)]

    assert_same_with_gradients(ops.group_index_select_dim0(inputs, picks), picked(), inputs)
    expected = torch.cat([each.flatten() for each in picked()])
    assert_same_with_gradients([flat_select(inputs, picks, False)], [expected], inputs)
    if len({len(each) for each in picks}) == 1:
        expected = torch.cat(picked(), 1).flatten()
        assert_same_with_gradients([flat_select(inputs, picks, True)], [expected], inputs)


def draw_rows(shapes, counts, device, dtype=torch.float32):
    inputs = [small(*shape, dtype=dtype, device=device) for shape in shapes]
    pairs = zip(shapes, counts, strict=True)
    picks = [torch.randint(max(rows, 1), (rows and n,), device=device) for (rows, _), n in pairs]
    return inputs, picks


class TestRows:
    def test_by_eye(self, device):
        inputs = torch.arange(7.0, device=device).requires_grad_()
        args = inputs, *ints([1, 1, 2, 0], device=device), [2, 2], [2, 3], [2, 1]
        assert ops.batch_index_select_dim0(*args).tolist() == [2, 3, 2, 3, 6, 4]
        rows = ops.batch_index_select_dim0(*args, True)
        assert rows.tolist() == [2, 3, 6, 2, 3, 4]
        assert torch.autograd.grad(rows.sum(), inputs)[0].tolist() == [0, 0, 2, 2, 1, 0, 1]

    @given(data=st.data(), shapes=st.lists(st.tuples(st.integers(0, 9), widths), min_size=1))
    def test_any_widths_dtype_and_layout(self, data, shapes, device):
        count, dtype = st.sampled_from([0, 1, 40]), data.draw(index_dtypes)
        counts = data.draw(st.lists(count, min_size=len(shapes), max_size=len(shapes)))
        counts = counts if data.draw(st.booleans()) else counts[:1] * len(shapes)
        inputs, picks = draw_rows(shapes, counts, device, data.draw(floats))
        inputs = [data.draw(layouts)(each).requires_grad_() for each in inputs]
        assert_rows_agree(inputs, [data.draw(layouts)(each.to(dtype)) for each in picks])

    @pytest.mark.parametrize("width", [3, 128, 1100])
    @pytest.mark.parametrize("rows", [[1, 5, 700, 33], [9] * 40], ids=["hot rows", "many"])
    def test_many_tiles(self, width, rows, device):
        shapes = [(count, width if index % 2 else 8) for index, count in enumerate(rows)]
        inputs, picks = draw_rows(shapes, [4000 // len(rows)] * len(rows), device)
        assert_rows_agree([each.requires_grad_() for each in inputs], picks)

    def test_inputs_of_any_rank_and_none(self, device):
        inputs = [small(*shape, device=device).requires_grad_() for shape in ([3], [3, 2, 5])]
        picks = ints([2, 2], [1, 0, 1], device=device)
        expected = [inputs[0][picks[0]], inputs[1][picks[1]]]
        assert_same_with_gradients(ops.group_index_select_dim0(inputs, picks), expected, inputs)
        assert ops.group_index_select_dim0([], []) == []

    def test_the_gradient_of_a_hot_row_is_accurate_and_repeats(self, device):
        matrix = torch.zeros(2, 64, dtype=torch.float16, device=device, requires_grad=True)
        picks = torch.zeros(20_000, dtype=torch.int64, device=device)
        (rows,), grad = (
            ops.group_index_select_dim0([matrix], [picks]),
            torch.rand(20_000, 64).half(),
        )
        sums = [torch.autograd.grad(rows, matrix, grad.to(device), retain_graph=True) for _ in "ab"]
        assert_same_bits(*sums)
        torch.testing.assert_close(sums[0][0][0].cpu(), grad.double().sum(0).half())

    def test_gradients_of_any_order(self, device):
        inputs, picks = draw_rows([(3, 2), (2, 1)], [4, 4], device, torch.float64)
        for select in (
            lambda *inputs: tuple(ops.group_index_select_dim0(inputs, picks)),
            lambda *inputs: flat_select(inputs, picks, True),
        ):
            assert torch.autograd.gradgradcheck(select, [each.requires_grad_() for each in inputs])

    def test_changing_the_indices_before_backward_is_noticed(self):
        (matrix,), picks = draw_rows([(3, 2)], [4], "cpu")
        (rows,) = ops.group_index_select_dim0([matrix.requires_grad_()], picks)
        picks[0].zero_()
        with raises("modified by an inplace operation"):
            rows.sum().backward()

    @pytest.mark.peer("fbgemm")
    def test_results_and_gradients_equal_fbgemms(self, device):
        inputs, picks = draw_rows([(50, 16), (3, 128), (200, 4)], [300] * 3, device)
        inputs, theirs = [each.requires_grad_() for each in inputs], torch.ops.fbgemm
        both = (each.group_index_select_dim0(inputs, picks) for each in (ops, theirs))
        assert_same_with_gradients(*both, inputs)
        for flag in (False, True):
            both = (
                [flat_select(inputs, picks, flag, e.batch_index_select_dim0)] for e in (ops, theirs)
            )
            assert_same_with_gradients(*both, inputs)

    def test_errors(self, device):
        matrix, (picks,) = torch.zeros(2, 3, device=device), ints([0, 1, 0], device=device)
        with raises("group_index_select_dim0: input_group and indices_group must have the same"):
            ops.group_index_select_dim0([matrix], [picks, picks])
        with raises("input_group[1] must be float32, got float16"):
            ops.group_index_select_dim0([matrix, matrix.half()], [picks, picks])
        with raises("input_group[0] must have at least one dimension"):
            ops.group_index_select_dim0([matrix[0, 0]], [picks])
        with raises("batch_index_select_dim0: inputs must be 1-D, got shape [2, 3]"):
            ops.batch_index_select_dim0(matrix, picks, [3], [2], [3])
        for sizes, message in (
            (([3], [2], [4]), "inputs must have 8 entries, input_rows times input_columns, got 6"),
            (([2], [2], [3]), "indices must have 2 entries, the sum of input_num_indices, got 3"),
            (([3], [2, 1], [3]), "input_num_indices and input_rows must have the same length"),
            (([3], [-2], [-3]), "input_rows[0] must not be negative, got -2"),
            (([1, 2], [1, 1], [3, 3], True), "All input_num_indices must be the same if"),
        ):
            with raises(f"batch_index_select_dim0: {message}"):
                ops.batch_index_select_dim0(matrix.flatten(), picks, *sizes)

    def test_the_cpu_refuses_an_index_out_of_range(self):
        with raises("indices_group of input 0 must be at least 0 and below 2, got -1"):
            ops.group_index_select_dim0([torch.zeros(2, 3)], [torch.tensor([0, -1])])

    @pytest.mark.cuda
    def test_on_the_gpu_an_index_out_of_range_picks_zeros(self):
        (matrix,), (picks,) = draw_rows([(5, 8)], [900], "cuda")
        picks, padded = spoilt(picks), torch.cat([matrix.requires_grad_(), matrix.new_zeros(1, 8)])
        expected = padded[torch.where((picks >= 0) & (picks < 5), picks, 5)]
        assert_same_with_gradients(
            ops.group_index_select_dim0([matrix], [picks]), [expected], matrix
        )

    @pytest.mark.cuda
    @pytest.mark.unsanitized
    def test_more_than_2_to_the_31_elements(self):
        matrix = torch.zeros(2**21 + 1, 1024, dtype=torch.float16, device="cuda")
        matrix[-1] = 1
        picks = torch.arange(len(matrix), device="cuda").flip(0)
        (rows,) = ops.group_index_select_dim0([matrix.requires_grad_()], [picks])
        assert (rows[0].sum(), rows[-1].sum()) == (1024, 0)
        assert torch.autograd.grad(rows, matrix, rows)[0][-1].sum() == 1024
