import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.embedding.lookups import hostile
from harness.support import LAYOUTS, assert_same_bits, forbidding_syncs, ops, raises

FATAL, WARNING, IGNORE = range(3)
check = ops.bounds_check_indices


def tensors(device, *lists, dtype=torch.int64):
    return [torch.tensor(each, dtype=dtype, device=device) for each in lists]


def faulty(device):
    """Its warning should count two."""
    rows, ids, offsets, warning = tensors(device, [5, 2], [4, -1, 5, 1, 2], [0, 1, 3, 3, 5], [77])
    return rows, ids, offsets, WARNING, warning


def assert_repaired(args):
    assert (args[1].tolist(), args[4].item()) == ([4, -1, 0, 1, 0], 2)


def repaired(rows, ids, offsets, first_bags=None):
    """The ids, the offsets and the number of faults."""
    right = offsets.clamp(0, len(ids)).cummax(0).values
    right[-1] = len(ids)
    if first_bags is None:
        first_bags = torch.arange(len(rows) + 1) * ((len(offsets) - 1) // len(rows))
    starts = right[first_bags].long()
    limits = rows.repeat_interleave(starts.diff())
    in_bags = ids[starts[0] : starts[-1]]
    is_bad = torch.zeros(len(ids), dtype=torch.bool)
    is_bad[starts[0] : starts[-1]] = (in_bags != -1) & ((in_bags < 0) | (in_bags >= limits))
    return ids.masked_fill(is_bad, 0), right, (is_bad.sum() + (right != offsets).sum()).view(1)


def assert_checks(rows, ids, offsets, device, first_bags=None, layout=torch.clone):
    expected = repaired(rows, ids, offsets, first_bags)
    options = {} if first_bags is None else {"B_offsets": layout(first_bags.to(device))}
    for mode in (FATAL, WARNING, IGNORE):
        args = [
            layout(each.to(device, copy=True)) for each in (rows, ids, offsets, torch.tensor([77]))
        ]
        if mode == FATAL and expected[2] > 0:
            with raises("bounds_check_indices: "):
                check(*args[:3], mode, args[3], **options)
        else:
            assert check(*args[:3], mode, args[3], **options) is None
        assert_same_bits(args[1:3], (ids, offsets) if mode == FATAL else expected[:2])
        assert args[3].item() == (expected[2] if mode == WARNING else 77)


def test_by_eye(device, capfd):
    args = faulty(device)
    check(*args)
    assert_repaired(args)
    if device == "cpu":
        assert capfd.readouterr().err.count("bounds_check_indices") == 1
    check(*args)
    assert args[4].item() == 0


def test_fatal_names_the_fault_and_the_device_survives(device):
    rows, ids, offsets, _, warning = faulty(device)
    with raises("indices must be -1 or below the 5 rows of feature 0, got 5 at index 2"):
        check(rows, ids, offsets, FATAL, warning)
    offsets[2] = 0
    with raises("offsets must rise from 0 or more to 5, got 0 at index 2"):
        check(rows, ids, offsets, FATAL, warning)
    assert ids.sum() == 11


@given(data=st.data(), num_ids=st.sampled_from([0, 1, 30]), batch_size=st.sampled_from([0, 1, 4]))
def test_hostile_input(data, num_ids, batch_size, device):
    values = hostile | st.integers(-2, 31)
    rows, ids, offsets = (
        torch.tensor(data.draw(st.lists(values, min_size=size, max_size=size)), dtype=torch.int64)
        for size in (3, num_ids, 3 * batch_size + 1)
    )
    assert_checks(rows, ids, offsets, device)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("fault", ["none", "ids", "first", "last", "dip", "peak"])
@pytest.mark.parametrize("first_bags", [None, [0, 0, 7, 1400, 3000]], ids=["equal", "variable"])
def test_many_tiles(fault, first_bags, dtype, device):
    offsets = torch.randint(20, (3001,)).index_fill(0, torch.tensor(0), 0).cumsum(0).to(dtype)
    ids = torch.randint(-1, 50 if fault == "none" else 100, (int(offsets[-1]),), dtype=dtype)
    index, change = {
        "first": (0, 3),
        "last": (-1, -5),
        "dip": (2000, -900),
        "peak": (600, 9000),
    }.get(fault, (0, 0))
    offsets[index] += change
    first_bags = first_bags and torch.tensor(first_bags, dtype=torch.int32)
    assert_checks(torch.tensor([50, 99, 100, 70]), ids, offsets, device, first_bags)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout_is_repaired_in_place(layout, device):
    rows, ids, offsets = tensors("cpu", [5, 2], [4, -1, 5, 1, 2], [0, 2, 1, 3, 9])
    assert_checks(rows, ids, offsets, device, layout=layout)


def test_misaligned_elements_are_repaired_in_place():
    rows, ids, *rest = faulty("cpu")
    memory = bytearray(b"\0" + ids.numpy().tobytes())
    args = rows, torch.frombuffer(memory, dtype=torch.int64, offset=1), *rest
    check(*args)
    assert_repaired((rows, args[1].clone(), *rest))


def test_a_lazy_clone_leaves_its_original_alone():
    rows, ids, *rest = faulty("cpu")
    args = rows, torch._lazy_clone(ids), *rest
    check(*args)
    assert_repaired(args)
    assert ids.sum() == 11


@pytest.mark.unsanitized
def test_opcheck_and_compile(device):
    torch.library.opcheck(check.default, faulty(device))
    args = faulty(device)
    torch.compile(lambda *args: check(*args), fullgraph=True, dynamic=True)(*args)
    assert_repaired(args)


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_replay_from_a_cuda_graph_without_a_sync():
    args, graph = faulty("cuda"), torch.cuda.CUDAGraph()
    with forbidding_syncs():
        check(*args)
    with torch.cuda.graph(graph):
        check(*args)
    args[1].copy_(faulty("cuda")[1])
    graph.replay()
    assert_repaired(args)


def test_errors(device):
    rows, ids, offsets, mode, warning = faulty(device)
    for args, message in (
        ((rows, ids, offsets, 3, warning), "must be 0 (FATAL), 1 (WARNING) or 2 (IGNORE), got 3"),
        (
            (rows, ids, offsets[1:], mode, warning),
            "T * B + 1 entries for the T = 2 features, got 4",
        ),
        ((rows, ids, offsets, mode, warning[:0]), "warning must have shape [1], got [0]"),
        ((rows, ids, offsets, mode, warning, ids[1:]), "must have the same length, got 5 and 4"),
        ((rows, ids, offsets, mode, warning, None, rows), "B_offsets must have shape [3], got [2]"),
        (
            (rows, ids[:1].expand(5), offsets, mode, warning),
            "indices is written, so it must not be",
        ),
        (
            (rows, ids.float(), offsets, mode, warning),
            "indices must be int32 or int64, got float32",
        ),
    ):
        with raises(message):
            check(*args)
    assert ids.sum() == 11


@pytest.mark.peer("fbgemm")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_equals_fbgemm(dtype, device):
    offsets = torch.randint(20, (3001,)).index_fill(0, torch.tensor(0), 0).cumsum(0)
    ids, results = torch.randint(-3, 100, (int(offsets[-1]),)), []
    for namespace in (ops, torch.ops.fbgemm):
        rows, warning = tensors(device, [50, 99, 100, 70], [77])
        results.append([each.to(device, dtype, copy=True) for each in (ids, offsets)] + [warning])
        namespace.bounds_check_indices(rows, *results[-1][:2], WARNING, warning)
    assert_same_bits(*results)


def test_autograd_notices_a_repair_of_ids_that_it_has_saved(device):
    args = faulty(device)
    weights = torch.ones(len(args[1]), device=device, requires_grad=True)
    loss = (weights * args[1]).sum()
    check(*args)
    with raises("has been modified by an inplace operation"):
        loss.backward()
