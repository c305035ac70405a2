"""The modules of `serrate.features`, against the ops that take a tensor for each column."""

import copy
import io
import pickle
from itertools import accumulate
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from harness.support import (
    LAYOUTS,
    assert_same_bits,
    averaged,
    every_average,
    forbidding_syncs,
    ops,
    raises,
)
from serrate.features import (
    PackedBucketize,
    PackedIdsEncode,
    PackedMultiHash,
    PackedNumberMask,
    PackedStringMask,
    PackedUint64Mod,
)
from tests.features.support import (
    INF,
    INT64_MAX,
    INT64_MIN,
    NAN,
    as_column,
    as_columns,
    column_sizes,
    draw_coarse,
    draw_ids,
    draw_strings,
)


class Numbers:
    """A module with random parameters, and the same transform by way of a list op."""

    def __init__(self, num_columns):
        self.parameters = self.draw_parameters(num_columns)

    def module(self):
        return self.Module(*self.parameters)

    def draw(self, size):
        return draw_ids((size,), "cpu")

    def pack(self, columns, device):
        return (torch.cat(columns).to(device),)

    def stack(self, columns, device):
        return (torch.stack(columns).to(device),)


class Bucketize(Numbers):
    Module = PackedBucketize

    def draw_parameters(self, count):
        sizes = [2100 if index == 3 else (index * 7 + 5) % 70 for index in range(count)]
        return ([draw_coarse(size, "cpu").sort().values for size in sizes],)

    def draw(self, size):
        return draw_coarse(size, "cpu")

    def expected(self, columns):
        return torch.cat(ops.fused_bucketized(columns, *self.parameters))


class Mod(Numbers):
    Module = PackedUint64Mod

    def draw_parameters(self, count):
        return (draw_ids((count,), "cpu") | 1,)

    def expected(self, columns):
        return torch.cat(ops.fused_uint64_mod(columns, *self.parameters))


class Encode(Numbers):
    Module = PackedIdsEncode

    def draw_parameters(self, count):
        return (torch.randint(4096, (count,)),)

    def expected(self, columns):
        return ops.ids_encode(columns, *self.parameters)


class MultiHash(Numbers):
    Module = PackedMultiHash

    def draw_parameters(self, count):
        return [list(each) for each in draw_ids((3, count, 2), "cpu").abs() // 4 + 1]

    def expected(self, columns):
        hashes = ops.fused_multi_hash(columns, *self.parameters)
        return torch.stack([torch.cat(hashes[::2]), torch.cat(hashes[1::2])])


class NumberMask(Bucketize):
    Module = PackedNumberMask

    def draw_parameters(self, count):
        return ([draw_coarse((index * 7 + 5) % 30, "cpu").tolist() for index in range(count)],)

    def expected(self, columns):
        return torch.cat(ops.fused_number_mask(columns, *self.parameters))


class StringMask(Numbers):
    Module = PackedStringMask

    def draw_parameters(self, count):
        return ([self.draw((index * 7 + 5) % 11) for index in range(count)],)

    def draw(self, size):
        return draw_strings(size, 10, b"aaaa\xff")

    def pack(self, columns, device):
        return as_column([string for column in columns for string in column], device)

    stack = pack

    def expected(self, columns):
        return torch.cat(ops.fused_string_mask(*as_columns(columns, "cpu"), *self.parameters))


KINDS = [Bucketize, Mod, Encode, MultiHash, NumberMask, StringMask]
every_module = pytest.mark.parametrize("kind", KINDS)


def flat_call(transform, sizes, device):
    """The arguments, and the answer."""
    columns = [transform.draw(size) for size in sizes]
    offsets = torch.tensor([0, *accumulate(sizes)], device=device)
    return (*transform.pack(columns, device), offsets), transform.expected(columns)


def even_call(transform, count, size, device):
    columns = [transform.draw(size) for _ in range(count)]
    return transform.stack(columns, device), transform.expected(columns).unflatten(
        -1, (count, size)
    )


def assert_works(module, transform, device):
    args, expected = flat_call(transform, [50] * module.num_columns, device)
    assert_same_bits(module(*args), expected)


def test_by_eye(device):
    bucketize = PackedBucketize([[1, 2, 2, 3], [], [0.1, INF]]).to(device)
    values = torch.tensor([[0.5, 2, NAN], [1, 2, 3], [0, 0.1, INF]], device=device)
    assert bucketize(values).tolist() == [[0, 3, 4], [0, 0, 0], [0, 1, 2]]
    assert bucketize(values.new_full((3, 1), 0.1, dtype=torch.float64)).tolist() == [[0], [0], [1]]
    ids, offsets = torch.tensor([13, -1, -1], device=device), torch.tensor([0, 2, 3], device=device)
    assert PackedUint64Mod([10, 2**64 - 3]).to(device)(ids, offsets).tolist() == [3, 5, 2]
    mask = PackedNumberMask([[13.9, NAN], [1e30, -1]]).to(device)
    assert mask(ids, offsets).tolist() == mask(ids.int(), offsets).tolist() == [0, 1, 0]
    mask = PackedStringMask([["é", ""], [b"a"]]).to(device)
    assert mask(*as_column(["é".encode(), b"a"] * 2, device)).tolist() == [[0, 1], [1, 0]]


@every_module
@column_sizes
def test_flat_values_with_offsets(kind, sizes, device):
    transform = kind(len(sizes))
    args, expected = flat_call(transform, sizes, device)
    assert_same_bits(transform.module().to(device)(*args), expected)


@every_module
@pytest.mark.parametrize(("count", "size"), [(1, 1), (3, 0), (5, 2049), (600, 7)])
def test_even_columns(kind, count, size, device):
    transform = kind(count)
    args, expected = even_call(transform, count, size, device)
    assert_same_bits(transform.module().to(device)(*args), expected)


@every_module
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_layout(kind, layout, device):
    transform = kind(3)
    module = transform.module().to(device)
    (*args, offsets), expected = flat_call(transform, [1030, 0, 70], device)
    assert_same_bits(module(*map(layout, (*args, offsets.int()))), expected)
    args, expected = even_call(transform, 3, 1030, device)
    assert_same_bits(module(*map(layout, args)), expected)
    if kind is not StringMask:
        assert_same_bits(
            module(layout(args[0].view(3, 103, 10))), expected.unflatten(-1, (103, 10))
        )
        assert_same_bits(module(args[0][:, 5]), expected[..., 5])


def test_the_offsets_of_a_keyed_jagged_tensor(device):
    lengths, batch_size = torch.tensor([2, 0, 1, 1, 0, 3], device=device), 2
    offsets, ids = ops.asynchronous_complete_cumsum(lengths), torch.full((7,), 11, device=device)
    rows = PackedUint64Mod([2, 3, 4]).to(device)(ids, offsets[::batch_size])
    assert rows.tolist() == [1, 1, 2, 2, 3, 3, 3]


@every_module
def test_values_outside_the_offsets_join_the_nearest_column(kind, device):
    transform = kind(3)
    (*args, _), expected = flat_call(transform, [1500, 9, 2500], device)
    offsets = torch.tensor([1200, 1500, 1509, 1510], device=device)
    assert_same_bits(transform.module().to(device)(*args, offsets), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("count", [2, 7, 300])
def test_hostile_offsets_put_each_value_in_some_column(count):
    encode, ids = PackedIdsEncode(range(count)).cuda(), torch.arange(9000, device="cuda")
    choices = torch.tensor([*range(-2000, 11_000, 128), *[INT64_MIN, INT64_MAX] * 9])
    for offsets in choices[torch.randint(len(choices), (20, count + 1))].cuda():
        codes = encode(ids, offsets)
        assert torch.equal(codes % 2**52, ids)
        assert torch.equal((codes >> 52).sort().values.clamp(0, count - 1), codes >> 52)


@pytest.mark.parametrize("kind", [Bucketize, NumberMask, StringMask])
def test_buffers_that_were_overwritten_lead_nowhere_outside(kind, device):
    transform = kind(9)
    module, (args, _) = transform.module().to(device), flat_call(transform, [40] * 9, device)
    for _ in range(10):
        for buffer in module.buffers():
            buffer.copy_(draw_ids(buffer.shape, device))
        results = module(*args)
        assert 0 <= results.min() <= results.max() <= len(next(module.buffers()))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PackedBucketize([[1], [2, 1]]), "boundaries[1] must be sorted, got 1.0 after 2.0"),
        (lambda: PackedBucketize([[NAN]]), "boundaries[0] must not hold NaN"),
        (lambda: PackedBucketize([]), "there must be at least one column"),
        (lambda: PackedUint64Mod([3, 0]), "mods[1] must not be zero"),
        (lambda: PackedUint64Mod([2**64]), "mods: 18446744073709551616 does not fit 64 bits"),
        (
            lambda: PackedNumberMask([[2**53 + 1]]),
            "masks[0]: 9007199254740993 does not fit a double",
        ),
        (lambda: PackedNumberMask(torch.tensor([[2**62 + 1]])), "so it would match another id"),
        (lambda: PackedStringMask([["\ud800"]]), "masks[0]: 'utf-8' codec can't encode"),
        (lambda: PackedIdsEncode([4096]), "table_ids[0] must be from 0 to 4095, got 4096"),
        (lambda: PackedIdsEncode([-1]), "table_ids[0] must be from 0 to 4095, got -1"),
        (lambda: PackedMultiHash([[1, 3]], [[5, 0]], [[2, 2]]), "primes[0, 1] must be from 1 to"),
        (lambda: PackedMultiHash([[1]], [[2**62 + 1]], [[2]]), "primes[0, 0] must be from 1 to"),
        (lambda: PackedMultiHash([[1]], [[5]], [[0]]), "bucket_nums[0, 0] must be positive, got 0"),
        (lambda: PackedMultiHash([[1]], [[5, 7]], [[2]]), "one shape, got [1, 1], [1, 2], [1, 1]"),
        (lambda: PackedMultiHash([[1], []], [], []), "muls must have equally many entries"),
    ],
)
def test_bad_parameters(build, message):
    with raises(message, ValueError):
        build()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: PackedBucketize(torch.ones(2)), "boundaries[0] must be a list, got 1.0"),
        (lambda: PackedUint64Mod([2.5]), "mods: 'float' object cannot be interpreted"),
        (lambda: PackedStringMask(["null"]), "masks[0] must be a list, got 'null'"),
        (lambda: PackedStringMask([[0]]), "masks[0]: 0 is not a string"),
    ],
)
def test_parameters_of_the_wrong_type(build, message):
    with raises(message, TypeError):
        build()


def test_bad_calls(device):
    mod, ids = PackedUint64Mod([3, 5]).to(device), torch.arange(3, device=device)
    for args, message in [
        ((ids,), "values without offsets must have shape [2, ...], got [3]"),
        ((ids[0],), "values without offsets must have shape [2, ...], got []"),
        ((ids.float(), ids), "values must be int32 or int64, got float32"),
        ((ids[None], ids), "values with offsets must be 1-D, got shape [1, 3]"),
        ((ids, ids[:2]), "offsets must have 3 entries for 2 columns, got 2"),
        ((ids, ids.float()), "offsets must be int32 or int64, got float32"),
    ]:
        with raises(f"packed_uint64_mod: {message}"):
            mod(*args)
    with raises("the number of strings must be a multiple of 2, got 3"):
        PackedStringMask([[], []]).to(device)(*as_column([b"a"] * 3, device))


@pytest.mark.parametrize("offsets", [[0, 2, 1], [-1, 1, 3], [0, 1, 4]])
def test_the_cpu_refuses_offsets_that_do_not_rise(offsets):
    with raises("the columns' offsets must rise within 0 to 3"):
        PackedUint64Mod([3, 5])(torch.arange(3), torch.tensor(offsets))


@every_module
def test_casts_and_copies_change_no_result(kind, device):
    transform = kind(4)
    model = torch.nn.Sequential(transform.module())
    for change in (
        lambda: model.to(device, torch.bfloat16),
        lambda: model.type(torch.float16),
        lambda: model.to_empty(device=device),
        lambda: copy.deepcopy(model),
        lambda: pickle.loads(pickle.dumps(model)),
    ):
        assert_works(change()[0], transform, device)


@every_module
@every_average
def test_averaging_changes_no_result(kind, average, device):
    transform = kind(4)
    module = transform.module().to(device)
    mean = averaged(module, **average)
    assert_works(mean, transform, device)
    assert_same_bits(dict(mean.state_dict()), dict(module.state_dict()))


def test_averaging_keeps_constants_that_a_loader_has_assigned(device):
    with torch.device("meta"):
        module = PackedUint64Mod([3])
    module._buffers["mods"] = torch.tensor([100_000_007], device=device)  # As accelerate does.
    mean = torch.compile(averaged(module), backend="aot_eager", fullgraph=True)
    assert mean(torch.tensor([10**12], device=device)).item() == 10**12 % 100_000_007


def test_different_constants_have_no_average():
    mean = torch.optim.swa_utils.AveragedModel(PackedUint64Mod([3]), use_buffers=True)
    mean.update_parameters(PackedUint64Mod([5]))
    with raises("integer constants, [5], cannot take the floats [6.0]. Average only modules"):
        mean.update_parameters(PackedUint64Mod([7]))


def test_constants_are_stored_and_sent_as_ordinary_tensors():
    module, ids, file = PackedUint64Mod([3]), torch.tensor([5]), io.BytesIO()
    for dumps in (pickle.dumps, ForkingPickler.dumps):
        assert vars(pickle.loads(dumps(module.state_dict()))["mods"]) == {}
    assert b"_constants" not in pickle.dumps(module)
    program = torch.export.export(module, (ids,)).run_decompositions()
    torch.export.save(program, file)
    for each in (program, torch.export.load(io.BytesIO(file.getvalue()))):
        assert copy.deepcopy(each.module())(ids).item() == 2
    assert torch.func.functional_call(module, {"mods": torch.tensor([4])}, ids).item() == 1


@every_module
def test_built_on_meta(kind, device):
    transform, other = kind(4), kind(4)
    with torch.device("meta"):
        modules = [transform.module() for _ in range(3)]
    args, expected = flat_call(transform, [5] * 4, "meta")
    assert modules[0](*args).shape == expected.shape
    assert_works(modules[0].to_empty(device=device), transform, device)
    modules[1].load_state_dict(other.module().to(device).state_dict(), assign=True)
    assert_works(modules[1], other, device)
    for name, buffer in modules[2].named_buffers():  # As TorchRec does.
        modules[2]._buffers[name] = torch.zeros_like(buffer, device=device)
    modules[2].reset_parameters()
    assert_works(modules[2], transform, device)


@every_module
def test_a_state_dict_brings_its_parameters(kind, device):
    saved, file = kind(4), io.BytesIO()
    torch.save(torch.nn.Sequential(saved.module()).state_dict(), file)
    model = torch.nn.Sequential(kind(4).module()).to(device)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_works(model[0], saved, device)


def test_a_state_dict_may_have_more_boundaries(device):
    bucketize = PackedBucketize([[], [1]]).to(device)
    with torch.inference_mode():
        bucketize.load_state_dict(PackedBucketize([[6, 7, 8], [0]]).state_dict())
    bucketize.load_state_dict(PackedBucketize([[1, 2, 3], [9]]).state_dict())
    bucketize.to("meta").to_empty(device=device)
    assert bucketize(torch.full((2,), 5.0, device=device)).tolist() == [3, 0]


def test_a_subclass_keeps_its_own_parameters():
    class Embedded(PackedUint64Mod):
        def __init__(self):
            super().__init__([3])
            self.table = torch.nn.Embedding(3, 2)

    assert Embedded().half().table.weight.dtype == torch.float16


ONE, TWO = 0x3FF0 << 48, 0x4000 << 48


@pytest.mark.parametrize(
    ("module", "stored"),
    [
        (
            PackedBucketize([[1, 2], []]),
            {"boundary_bits": [ONE, TWO], "boundary_offsets": [0, 2, 2]},
        ),
        (PackedUint64Mod([3, 2**64 - 1]), {"mods": [3, -1]}),
        (PackedIdsEncode([7]), {"table_ids": [7]}),
        (
            PackedMultiHash([[1, 3]], [[5, 7]], [[2, 4]]),
            {"muls": [[1, 3]], "primes": [[5, 7]], "bucket_nums": [[2, 4]]},
        ),
        (PackedNumberMask([[2, NAN, 1]]), {"mask_bits": [ONE, TWO], "mask_offsets": [0, 2]}),
        (
            PackedStringMask([["ab", "b"], [""]]),
            {
                "mask_bytes": [98, 97, 98],
                "mask_byte_offsets": [0, 1, 3, 3],
                "mask_offsets": [0, 2, 3],
            },
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_stored_format(module, stored):
    """Checkpoints hold these. A change needs a migration."""
    state = {
        name: torch.tensor(items, dtype=torch.uint8 if name == "mask_bytes" else torch.int64)
        for name, items in stored.items()
    }
    assert list(module.state_dict()) == list(state)
    assert_same_bits(dict(module.state_dict()), state)
    module.load_state_dict(state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boundary_bits": torch.tensor([TWO, ONE])}, "boundaries[0] must be sorted"),
        (
            {"boundary_bits": torch.tensor([1.0, 2])},
            "boundary_bits must be a 1-D tensor of torch.int64",
        ),
        ({"boundary_offsets": torch.tensor([0, 3])}, "boundary_offsets must rise from 0 to 2"),
        ({"boundary_offsets": torch.tensor([0, 1, 2])}, "there must be 1 columns, got 2"),
    ],
)
def test_a_bad_state_dict_is_refused_whole(change, message):
    model = torch.nn.ModuleDict({"ages": PackedBucketize([[5, 6]])})
    state = PackedBucketize([[1, 2]]).state_dict() | change
    with raises(f"ages: {message}"):
        model.load_state_dict({f"ages.{name}": value for name, value in state.items()})
    assert model["ages"](torch.tensor([5.5])).tolist() == [1]


@every_module
@pytest.mark.unsanitized
def test_compile_and_export(kind, device):
    torch.compiler.reset()
    transform = kind(3)
    module = transform.module().to(device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for size, stance in ((170, "default"), (230, "fail_on_recompile")):
        calls = flat_call(transform, [size, 0, 9], device), even_call(transform, 3, size, device)
        for args, expected in calls:
            with torch.compiler.set_stance(stance):
                assert_same_bits(compiled(*args), expected)
    assert_same_bits(torch.export.export(module, tuple(args)).module()(*args), expected)


@pytest.mark.cuda
class TestOnTheGpu:
    @every_module
    @pytest.mark.unsanitized
    def test_no_sync_and_a_graph_that_follows_new_offsets(self, kind):
        transform, graph = kind(3), torch.cuda.CUDAGraph()
        module, ((*args, offsets), expected) = (
            transform.module().cuda(),
            flat_call(transform, [5, 3000, 70], "cuda"),
        )
        captured_offsets = torch.zeros_like(offsets)
        with forbidding_syncs():
            module(*args, offsets)
        with torch.cuda.graph(graph):
            results = module(*args, captured_offsets)
        captured_offsets.copy_(offsets)
        graph.replay()
        assert_same_bits(results, expected)

    @every_module
    def test_a_module_left_on_the_cpu_is_refused(self, kind):
        with raises("must be on cuda:0, got cpu"):
            kind(2).module()(*flat_call(kind(2), [3, 4], "cuda")[0])

    @pytest.mark.unsanitized
    def test_more_than_2_to_the_31_values(self):
        mask, size = PackedNumberMask([[], [7]]).cuda(), 2**30 + 9
        values = torch.tensor([7], device="cuda").expand(2, size)
        assert [row.aminmax() for row in mask(values)] == [(1, 1), (0, 0)]
        kept = mask(
            values[0, :1].expand(2 * size), torch.tensor([0, 2 * size - 2, 2 * size]).cuda()
        )
        assert (kept[:-2].min(), kept[-2:].tolist()) == (1, [0, 0])
