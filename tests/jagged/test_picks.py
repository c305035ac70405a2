"""RecIS's ops on tables and its conversions, against plain PyTorch and against RecIS."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from harness.support import assert_same_bits, ops, raises
from harness.tensors import exact
from serrate import features

T = torch.tensor
every_float = pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16]
)
every_mode = pytest.mark.parametrize("mode", ["sum", "mean", "tile"])
NUM_ROWS = 300


def draw_batch(device, longest=6, count=200):
    """One segment is far longer than a window, and so is the list of row 7's entries."""
    lengths = torch.randint(longest + 1, (count,))
    lengths[3] = 400 * (longest > 5)
    offsets = torch.cat([T([0]), lengths.cumsum(0)])
    picks = torch.randint(NUM_ROWS, (int(offsets[-1]),))
    return picks.where(torch.rand(len(picks)) < 0.7, 7).to(device), offsets.to(device)


def pooled(table, weights, picks, offsets, mode):
    rows = table[picks] * (1 if weights is None else weights[:, None])
    rows = rows.where(picks[:, None] >= 0, 0)
    if mode == "tile":
        return rows
    sums = torch.stack([rows[start:end].sum(0) for start, end in pairwise(offsets.tolist())])
    return sums / offsets.diff().clamp(min=1)[:, None] if mode == "mean" else sums


def assert_as_in_float64(ours, reference, *sources):
    """Compares the results and the gradients.

    16-bit floats are rounded twice. Wider ones are rounded in each of a sum's 400 or so terms, and
    those errors add up as the root of their number.
    """
    outcomes, eps = [], torch.finfo(sources[0].dtype).eps
    for function, inputs in (
        (ours, sources),
        (reference, [each.cpu().double() for each in sources]),
    ):
        inputs = [each.detach().requires_grad_() for each in inputs]
        result = function(*inputs)
        grad = torch.arange(result.numel()).view(result.shape) % 5 - 2
        outcomes.append([result, *torch.autograd.grad(result, inputs, grad.to(result))])
    for actual, expected in zip(*outcomes, strict=True):
        assert actual.dtype == sources[0].dtype
        scale = (4 if actual.element_size() == 2 else 20) * eps * expected.abs().max().item()
        torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=scale)


@every_mode
@every_float
@pytest.mark.parametrize("width", [1, 7, 64, 1100])
def test_segment_reduce(mode, dtype, width, device):
    picks, offsets = draw_batch("cpu")
    picks[::17], offsets = -1, offsets[1:-1]
    table, weights = exact(NUM_ROWS, width, device=device) / 8, exact(len(picks), device=device) / 8
    on_device = picks.to(device), offsets.to(device).int()
    assert_as_in_float64(
        lambda *floats: ops.segment_reduce_forward(*floats, *on_device, mode),
        lambda *floats: pooled(*floats, picks, offsets, mode),
        table.to(dtype),
        weights.to(dtype),
    )
    assert_as_in_float64(
        lambda table: ops.segment_reduce_forward(table, None, *on_device, mode),
        lambda table: pooled(table, None, picks, offsets, mode),
        table.to(dtype),
    )


@every_mode
def test_second_derivatives_of_each_mode(mode):
    picks, offsets = T([2, 0, -1, 2, 1]), T([0, 3, 3, 5])
    sources = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 2), 5)]
    reduce = lambda *floats: ops.segment_reduce_forward(*floats, picks, offsets, mode)  # noqa: E731
    assert torch.autograd.gradgradcheck(reduce, sources)


@pytest.mark.parametrize("longest", [1, 40])
def test_a_mean_divides_by_the_length_however_long_the_segments_are(longest, device):
    batch = draw_batch(device, longest)
    table, weights = torch.ones(NUM_ROWS, 2, device=device), torch.full_like(batch[0], 3).float()
    means = features.ragged_embedding_segment_reduce(table, weights, *batch, "mean")
    assert torch.equal(means[:, 0], 3.0 * (batch[1].diff() > 0))


@every_float
@pytest.mark.parametrize("combiner", ["sum", "mean"])
def test_segments_in_any_order(combiner, dtype, device):
    picks, _ = draw_batch("cpu")
    segments = torch.randint(150, picks.shape) * 2
    table, weights = exact(NUM_ROWS, 12, device=device), exact(len(picks), device=device).abs() + 1

    def reference(table, weights):
        if combiner == "mean":
            weights = weights / weights.new_zeros(301).index_add(0, segments, weights)[segments]
        return table.new_zeros(301, 12).index_add(0, segments, table[picks] * weights[:, None])

    lists = picks.to(device), segments.to(device)
    assert_as_in_float64(
        lambda *floats: features.sparse_embedding_segment_reduce(*floats, *lists, 301, combiner),
        reference,
        table.to(dtype),
        weights.to(dtype),
    )


def test_weights_that_add_up_to_zero_give_zeros(device):
    table, segments = torch.ones(1, 1, device=device), T([0, 0, 1, -1], device=device)
    weights = T([0.0, 0, 3, 5], device=device, requires_grad=True)
    shares = ops.segment_mean(table, weights, segments, 2)
    assert shares.tolist() == [0, 0, 1, 0]
    assert torch.autograd.grad(shares.sum(), weights)[0].tolist() == [0] * 4


def test_a_mean_counts_more_entries_than_its_dtype_can(device):
    table, segments = (
        torch.ones(1, 1, device=device).half(),
        torch.zeros(2**17, device=device).int(),
    )
    assert (ops.segment_mean(table, None, segments, 1) == 2**-17).all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.int64])
@pytest.mark.parametrize("width", [1, 6, 128, 9000])
def test_gather(dtype, width, device):
    table, ids = (
        exact(50, width, device=device).to(dtype),
        torch.randint(-1, 50, (9, 31), device=device),
    )
    expected = table[ids.flatten()].where(ids.view(-1, 1) >= 0, 0)
    assert_same_bits(ops.gather(ids.T.contiguous().T, table), expected)


def tiled(batch, seq, indices, offsets, table, left_pad):
    segments, parts = iter(pairwise(offsets.tolist())), []
    for size, length, is_left in zip(batch, seq, left_pad, strict=True):
        for _, (start, end) in zip(range(size), segments, strict=False):
            rows = table[indices[start:end][:length]]
            zeros = table.new_zeros(length - len(rows), table.shape[1])
            parts += [zeros, rows] if is_left else [rows, zeros]
    return torch.cat(parts)


@pytest.mark.parametrize("sides", [None, [True, False, True, True, False]])
def test_ragged_tile(sides, device):
    batch, seq, (picks, offsets) = [70, 0, 30, 99, 1], [4, 3, 0, 1, 50], draw_batch("cpu")
    lists, table = (picks.to(device), offsets.to(device)), exact(NUM_ROWS, 6, device=device)
    left_pad = sides and T(sides, device=device)
    reference = partial(tiled, batch, seq, picks, offsets, left_pad=sides or [False] * 5)
    ours = partial(features.ragged_tile, batch, seq, *lists, left_pad=left_pad, check_enable=True)
    assert_as_in_float64(ours, reference, table)

    rows, batch_seq = ops.ragged_tile(batch, seq, *lists, table.requires_grad_(), left_pad)
    assert batch_seq[:9].tolist() == [0, 0, 0, 70, 280, 4, 70, 280, 3]
    sides = T(sides or [False] * 5, device=device)
    gradient = ops.ragged_tile_back(batch_seq, [NUM_ROWS, 5, 99, 0], *lists, rows.detach(), sides)
    assert_same_bits(gradient, torch.autograd.grad(rows, table, rows)[0])


def test_ragged_tile_takes_more_than_65535_segments(device):
    offsets = torch.arange(70_001, device=device)
    sizes = {"bs": [70_000], "tile_len": [2]}
    table = T([[1.0], [2]], device=device)
    rows = features.ragged_embedding_segment_reduce(
        table, None, offsets % 2, offsets, "tile", sizes
    )
    assert rows.flatten().tolist() == [1, 0, 2, 0] * 35_000


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_the_segment_of_each_row(dtype, device):
    offsets = draw_batch(device, count=5000)[1].to(dtype)
    expected = torch.repeat_interleave(offsets.diff()).to(dtype)
    assert_same_bits(ops.gen_segment_indices_by_offset(offsets), expected)
    assert ops.gen_segment_indices_by_offset(offsets + 2)[:3].tolist() == [-1, -1, expected[0]]


def test_ragged_to_dense_cuts_nothing(device):
    values, inner = draw_batch(device)
    levels = [T([0, 2, 2, 9, 200], device=device), inner]
    expected = ops.jagged_to_padded_dense(values, levels, [191, 400], -1)
    assert_same_bits(features.ragged_to_dense(values, levels, -1), expected)
    assert ops.ragged_to_dense(values, [inner[:1]], 0).shape == (0, 0)


@pytest.mark.parametrize(
    ("dtype", "padding"), [(torch.int64, 2**63 - 3), (torch.float16, -0.0), (torch.bool, True)]
)
def test_ragged_to_dense_pads_exactly(dtype, padding, device):
    values, offsets = torch.zeros(1, dtype=dtype, device=device), T([0, 1, 1], device=device)
    assert_same_bits(ops.ragged_to_dense(values, [offsets], padding)[1], T([padding], dtype=dtype))


@pytest.mark.parametrize(
    ("dtype", "padding"),
    [(torch.int64, -(2**63)), (torch.int8, 0), (torch.bfloat16, -1), (torch.float64, torch.nan)],
)
@pytest.mark.parametrize("width", [0, 5, 32, 100])
def test_dense_to_ragged_drops_only_the_padding_at_the_end(dtype, padding, width, device):
    lengths = torch.randint(width + 1, (300, 1))
    columns = torch.arange(width)
    is_kept = (columns == lengths - 1) | (columns < lengths) & (torch.rand(300, width) < 0.5)
    dense = torch.full((300, width), padding, dtype=dtype).masked_fill(is_kept, 3)
    values, (offsets,) = features.dense_to_ragged(dense.to(device), True, padding)
    assert_same_bits(values, dense[columns < lengths])
    assert_same_bits(offsets, ops.asynchronous_complete_cumsum(lengths.flatten().int()))


def test_dense_to_ragged_takes_both_zeros_and_has_a_gradient(device):
    dense = T([[1, 0, 2, -0.0], [0, 0, 0, 0]], device=device, requires_grad=True)
    values, (offsets,) = features.dense_to_ragged(dense, True)
    assert (values.tolist(), offsets.tolist()) == ([1, 0, 2], [0, 3, 3])
    assert torch.autograd.grad(values.sum(), dense)[0].tolist() == [[1, 1, 1, 0], [0] * 4]


def test_unchecked_dense_to_ragged_is_undone_by_ragged_to_dense(device):
    dense = exact(2, 3, 4, device=device)
    values, levels = features.dense_to_ragged(dense)
    assert_same_bits(levels, [torch.arange(3).int() * 3, torch.arange(7).int() * 4])
    assert_same_bits(features.ragged_to_dense(values, levels, 0), dense)


TABLE, PICKS, OFFSETS = torch.ones(2, 3), T([0, 1]), T([0, 2])


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("gather", (T([0, 2]), TABLE), "ids[1] must be at least 0 and below 2, got 2"),
        ("segment_reduce_forward", (TABLE, None, PICKS, OFFSETS, "max"), "Invalid mode: max"),
        ("segment_reduce_forward", (TABLE, None, -2 * PICKS, OFFSETS, "sum"), "reverse_indices[1]"),
        ("segment_reduce_forward", (TABLE, T([1.0]), PICKS, OFFSETS, "sum"), "weight must have sh"),
        (
            "segment_reduce_backward",
            (TABLE, None, PICKS, OFFSETS, 2, "sum"),
            "grad must have shape",
        ),
        ("segment_sum", (TABLE, None, PICKS, PICKS, 1), "segment_ids[1] must be at least 0 and"),
        ("ragged_tile", ([2], [1], PICKS, OFFSETS, TABLE), "offset must have 3 entries"),
        ("ragged_to_dense", (TABLE, [OFFSETS], 0), "values must dim == 1"),
        ("dense_to_ragged", (PICKS, True, T([0])), "Input must be a 2D tensor"),
        ("dense_to_ragged", (TABLE, True, T([0])), "invalid_value must be float32, got int64"),
    ],
)
def test_bad_arguments(name, args, message):
    with raises(message):
        getattr(ops, name)(*args)


@pytest.mark.cuda
@pytest.mark.peer("recis")
class TestAgainstRecis:
    """The sums are exact, so the order of RecIS's atomics does not show."""

    @staticmethod
    def compare(name, *args, assertion=assert_same_bits):
        assertion(getattr(ops, name)(*args), getattr(torch.ops.recis, name)(*args))

    @every_mode
    @pytest.mark.parametrize("is_weighted", [False, True])
    def test_segment_reduce(self, mode, is_weighted):
        (picks, offsets), table = draw_batch("cuda"), exact(NUM_ROWS, 16, device="cuda")
        entries = exact(len(picks), device="cuda") if is_weighted else None, picks, offsets
        close = partial(torch.testing.assert_close, rtol=1e-5, atol=1e-4 * (mode == "mean"))
        self.compare("segment_reduce_forward", table, *entries, mode, assertion=close)
        grad = exact(*ops.segment_reduce_forward(table, *entries, mode).shape, device="cuda")
        self.compare("segment_reduce_backward", grad, *entries, NUM_ROWS, mode, assertion=close)

    def test_the_ops_on_segment_ids(self):
        (picks, offsets), table = draw_batch("cuda"), exact(NUM_ROWS, 16, device="cuda")
        self.compare("gen_segment_indices_by_offset", offsets)
        segments = ops.gen_segment_indices_by_offset(offsets)
        for weights in (None, exact(len(picks), device="cuda").abs() + 1):
            self.compare("segment_sum", table, weights, picks, segments, 200)
            self.compare("segment_mean", table, weights, segments, 200)
        self.compare("gather", picks, table)

    def test_ragged_tile(self):
        """RecIS 1.0.0 has no `left_pad`."""
        entries, table = draw_batch("cuda"), exact(NUM_ROWS, 16, device="cuda")
        args = [120, 80], [4, 2], *entries, table
        has_sides = len(torch.ops.recis.ragged_tile.default._schema.arguments) > len(args)
        sides = T([has_sides, False], device="cuda")
        rows, batch_seq = ours = ops.ragged_tile(*args, sides)
        assert_same_bits(ours, torch.ops.recis.ragged_tile(*args, *[sides] * has_sides))
        args = batch_seq, [NUM_ROWS, 2, 120, 2], *entries, rows
        theirs = torch.ops.recis.ragged_tile_back(*args, *[sides] * has_sides)
        assert_same_bits(ops.ragged_tile_back(*args, sides), theirs)

    def test_the_conversions(self):
        values, offsets = draw_batch("cuda", longest=5)
        self.compare("ragged_to_dense", values, [offsets.int()], -1)
        dense, args = ops.ragged_to_dense(values, [offsets], -1), (True, T([-1]))
        # RecIS 1.0.0 returns bare offsets, and only its CPU kernel writes the first of them.
        theirs = torch.ops.recis.dense_to_ragged(dense.cpu(), *args)
        assert_same_bits(ops.dense_to_ragged(dense, *args), theirs)
