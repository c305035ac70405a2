"""The stress tests and `benches.soak` find faults that are planted for them."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benches.case import OURS, Case
from benches.soak import growth, leaks
from tests.stress import test_arguments as stress
from tests.stress.call import Call
from tests.support import ops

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


def test_a_call_that_leaks_is_named(device):
    kept = SimpleNamespace(tensors=[], objects=[])
    calls = {
        "sound": lambda: torch.ones(9, device=device),
        "tensors": lambda: kept.tensors.append(torch.ones(9, device=device)),
        "objects": lambda: kept.objects.append(object()),
    }
    report = "\n".join(leaks.find(calls, 3000, torch.device(device)))
    assert re.search(rf"tensors leaks \d+ {'GPU' if device == 'cuda' else 'heap'} bytes", report)
    assert re.search(r"objects leaks [12] Python objects", report)
    assert "sound" not in report


def test_quadratic_time_and_memory_are_named(device, monkeypatch):
    clock = [1.0]  # A real one would depend on the other workers.
    for name in ("now", "process_time"):
        monkeypatch.setattr(growth, name, lambda: clock[0])

    def work(time_exponent, memory_exponent, scale):
        clock[0] += scale**time_exponent
        return torch.ones(scale**memory_exponent << 19, dtype=torch.uint8, device=device)

    def build(name, scale):
        return Case({OURS: work}, [(*exponents[name], scale)], floor_bytes=scale)

    exponents = {"linear": (1, 1), "slow": (2, 1), "greedy": (1, 2)}
    slow, greedy = growth.find(exponents, build, torch.device(device), noise_seconds=0)
    assert slow == "slow takes 100 times the time at 10.0 times the size"
    assert re.fullmatch(r"greedy takes \d+ times the memory at 10.0 times the size", greedy)
