"""The stress tests find faults that are planted for them."""

from functools import partial

import pytest
import torch

from harness.stress.call import Call
from harness.support import ops
from tests.stress import test_arguments as stress

pytestmark = pytest.mark.unsanitized

SUBJECT = "asynchronous_inclusive_cumsum"
cumsum = getattr(ops, SUBJECT).default


def ignores_strides(lengths):
    return cumsum(lengths.as_strided(lengths.shape, (1,)))


def writes_its_input(lengths):
    return cumsum(lengths) if lengths.is_meta or (lengths >= 0).all() else cumsum(lengths.zero_())


def leaves_the_output_unwritten(lengths):
    return cumsum(lengths) if (lengths >= 0).all() else torch.empty_like(lengths)


def names_no_op(lengths):
    if lengths.dim() > 1:
        raise RuntimeError("bad shape")
    return cumsum(lengths)


def panics(lengths):
    if lengths.numel() == 0:
        raise RuntimeError(f"{SUBJECT}: internal error, please report it")
    return cumsum(lengths)


def misreads_a_dtype(lengths):
    return cumsum(lengths.view(torch.int64) if lengths.dtype == torch.float64 else lengths)


@pytest.mark.parametrize(
    ("faulty", "test", "report"),
    [
        (ignores_strides, stress.test_odd_layouts_change_no_bit, "every other element: .* differs"),
        (writes_its_input, stress.test_hostile_contents, "all lowest: .* an input has changed"),
        (leaves_the_output_unwritten, stress.test_hostile_contents, "does not repeat"),
        (names_no_op, stress.test_wrong_sizes, "(?s)in front: .* names no op.* behind"),
        (panics, stress.test_wrong_sizes, "all empty: .* internal error"),
        (misreads_a_dtype, stress.test_another_dtype_is_refused_or_gives_the_same_values, "64: "),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_faulty_op_is_reported(faulty, test, report, device, monkeypatch):
    op = partial(faulty)
    op._schema = cumsum._schema
    monkeypatch.setattr(Call, "op", property(lambda _: op))
    with pytest.raises(pytest.fail.Exception, match=report):
        test(SUBJECT, device)
