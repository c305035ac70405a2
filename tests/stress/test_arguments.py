"""Whatever its arguments, an op gives the right answer or a clear error."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from harness.samples import DIFFERENTIABLE, SAMPLES
from harness.samples.stateful import ALLOCATORS, OF_HOST_MEMORY
from harness.stress import mutations
from harness.stress.subjects import SUBJECTS, call_of, mirrors_a_public_op
from harness.stress.trial import Refusal, Trial, arguments_on, assert_same_outcome, attempt, copied
from harness.support import LAYOUTS
from harness.tensors import tensors_of
from serrate._core.registry import OPS

every_subject = pytest.mark.parametrize("subject", SUBJECTS)

# More than a block of threads has, in ids if not in bags.
LARGE = 100


def start(subject, device, *size):
    """Also returns the outcome of the valid call."""
    trial = Trial(call_of(subject, *size), device)
    outcome = trial.run(trial.call)
    assert not isinstance(outcome, Refusal), outcome
    return trial, outcome


def changed_slots(call, mutated):
    before = {slot.path: slot for slot in call.slots_of(torch.TensorType)}
    pairs = [(before.get(slot.path), slot) for slot in mutated.slots_of(torch.TensorType)]
    return [(old, new) for old, new in pairs if old and old.value is not new.value]


def test_every_op_is_a_subject():
    names = {subject.partition("-")[0] for subject in SUBJECTS}
    assert {name for name in OPS if name not in names and not mirrors_a_public_op(name)} == {
        "_no_derivative",  # It has no valid call.
        # These serve the first release's programs, and are written in Python.
        "_embedding_forward",
        "_embedding_forward__counted_step",
        "_embedding_forward__step",
    }


def may_refuse_layout(call, mutated):
    """What the docs exempt: tensors that are written, the modules' own, and the last dim in FP8."""
    return any(
        new.path[0] in call.written
        or call.trusts(new)
        or (call.name.startswith("fused_cat") and new.value.stride(-1) != 1)
        for _, new in changed_slots(call, mutated)
    )


@every_subject
def test_odd_layouts_change_no_bit(subject, device):
    trial, expected = start(subject, device, LARGE)
    for description, call in mutations.odd_layouts(trial.call):
        with trial.trying(description):
            outcome = trial.run(call)
            if not (isinstance(outcome, Refusal) and may_refuse_layout(trial.call, call)):
                assert_same_outcome(outcome, expected)
    trial.conclude()


@pytest.mark.parametrize("subject", DIFFERENTIABLE)
def test_odd_layouts_of_a_gradient_change_no_bit(subject, device):
    def expanded(gradient):
        return gradient.new_ones(()).expand(gradient.shape)

    trial, expected = start(subject, device, LARGE)
    for description in ("unaligned", "column slice", "every other element", "transposed"):
        with trial.trying(description):
            assert_same_outcome(trial.run(trial.call, lay_out=LAYOUTS[description]), expected)
    with trial.trying("expanded"):
        outcomes = (trial.run(trial.call, lay_out=each) for each in (expanded, torch.ones_like))
        assert_same_outcome(*outcomes)
    trial.conclude()


def may_race(trial, call):
    """Where a GPU gets bad offsets, or writes by bad ids, two threads may own one place."""

    def is_offsets(tensor):
        flat = tensor.flatten()
        return tensor.dtype in mutations.INDEX_DTYPES and flat.equal(flat.sort().values)

    return trial.device == "cuda" and any(
        is_offsets(old.value) or call.written for old, _ in changed_slots(trial.call, call)
    )


@every_subject
def test_an_expanded_tensor_is_as_good_as_its_copy(subject, device):
    trial, _ = start(subject, device)
    for description, call in mutations.expanded_tensors(trial.call):
        with trial.trying(description):
            outcome = trial.run(call)
            if isinstance(outcome, Refusal) and may_refuse_layout(trial.call, call):
                continue
            if not (call.written and may_race(trial, call)):
                copies = [
                    (new, new.value.contiguous()) for _, new in changed_slots(trial.call, call)
                ]
                assert_same_outcome(outcome, trial.run(call.with_values(copies)))
    trial.conclude()


@every_subject
def test_hostile_contents(subject, device):
    trial, expected = start(subject, device, LARGE)
    for description, call in mutations.hostile_contents(trial.call):
        with trial.trying(description):
            trial.run(call) if may_race(trial, call) else trial.run_twice(call)
    with trial.trying("the valid call afterwards"):
        assert_same_outcome(trial.run(trial.call), expected)
    trial.conclude()


def shapes_of(results):
    return [(tuple(tensor.shape), tensor.dtype) for tensor in tensors_of(results)]


def assert_tracing_agrees(call, results):
    """Or compiled code would misread the results of a call that the op has taken."""
    if call.name in (*ALLOCATORS, *OF_HOST_MEMORY) or call.trusted:
        return
    on_meta = tree_map_only(torch.Tensor, partial(torch.empty_like, device="meta"), call.arguments)
    on_meta = tree_map_only(torch.device, lambda _: torch.device("meta"), on_meta)
    try:
        traced = call.op(*on_meta.values())
    except Exception as error:
        if "data-dependent" in str(error):
            return
        raise AssertionError(f"tracing raises {error!r}") from error
    traced, real = shapes_of(traced), shapes_of(results)
    assert traced == real, f"traced as {traced}, not {real}"


def try_each(trial, *kinds):
    for kind in kinds:
        for description, call in kind(trial.call):
            with trial.trying(description):
                # A cache whose tensors disagree in size may have two rows in one place.
                may_race = trial.device == "cuda" and call.written
                outcome = trial.run(call) if may_race else trial.run_twice(call)
                if trial.device == "cpu" and not isinstance(outcome, Refusal):
                    assert_tracing_agrees(call, outcome[0])
    trial.conclude()


@every_subject
def test_wrong_sizes(subject, device):
    kinds = mutations.wrong_shapes, mutations.empty_tensors, mutations.hostile_scalars
    try_each(start(subject, device)[0], *kinds)


@pytest.mark.unsanitized
@every_subject
def test_wrong_lists_and_missing_arguments(subject, device):
    try_each(start(subject, device)[0], mutations.wrong_lists, mutations.missing_arguments)


@every_subject
def test_vast_tensors(subject):
    """Not on a GPU, whose kernels follow any strides, and would really go through them."""
    trial, _ = start(subject, "cpu")
    for description, call in mutations.vast_tensors(trial.call):
        with trial.trying(description):
            trial.run(call)
    trial.conclude()


def assert_same_values(actual, expected):
    """To the precision of the coarser dtype."""
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not torch.is_tensor(ours):
            assert ours == theirs
            continue
        floats = [each.dtype for each in (ours, theirs) if each.is_floating_point()]
        eps = max((torch.finfo(dtype).eps for dtype in floats), default=0)
        ours, theirs = (each.to(torch.complex128) for each in (ours, theirs.to(ours.dtype)))
        torch.testing.assert_close(ours, theirs, rtol=4 * eps, atol=4 * eps, equal_nan=True)


@pytest.mark.unsanitized
@pytest.mark.filterwarnings("ignore:Casting complex values to real")
@every_subject
def test_another_dtype_is_refused_or_gives_the_same_values(subject, device):
    trial, expected = start(subject, device)
    for description, call in mutations.wrong_dtypes(trial.call):
        with trial.trying(description):
            if isinstance(outcome := trial.run(call), Refusal):
                continue
            pairs = [(old.value, new.value) for old, new in changed_slots(trial.call, call)]
            # Tables of bytes are INT8 rows, and some ops read ids as unsigned.
            if all(
                torch.equal(old.double(), new.double())
                and (new.dtype != torch.uint8 or not old.is_floating_point())
                for old, new in pairs
            ):
                assert_same_values(outcome[:2], expected[:2])
            if device == "cpu":
                assert_tracing_agrees(call, outcome[0])
    trial.conclude()


@pytest.mark.cuda
@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("subject", "device", "elsewhere"),
    [
        *((subject, "cpu", "cuda") for subject in SUBJECTS if subject not in OF_HOST_MEMORY),
        # `test_every_op.py` has the others.
        *((s, "cuda", "cpu") for s in SUBJECTS if s not in SAMPLES and s not in OF_HOST_MEMORY),
    ],
)
def test_a_tensor_elsewhere_is_refused_or_not_needed_there(subject, device, elsewhere):
    trial, expected = start(subject, device)
    slots = trial.call.slots_of(torch.TensorType)
    for slot in slots if len(slots) > 1 else ():
        with trial.trying(str(slot)):
            call = replace(trial.call, arguments=arguments_on(device, trial.call))
            call = call.with_value(slot, copied(slot.value, elsewhere))
            if not isinstance(outcome := attempt(call, call.arguments), Refusal):
                assert_same_outcome(outcome, expected)
    trial.conclude()


def test_an_unpooled_lookup_of_unequal_widths_is_refused(device):
    """It would read past the end of the narrower table, which only a sanitizer sees."""
    trial, _ = start("_embedding_forward__lookup-deferred", device)
    call = replace(trial.call, arguments=trial.call.arguments | {"pooling_mode": 2})
    assert "must have one width" in trial.run(call).message
