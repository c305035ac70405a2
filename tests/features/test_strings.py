"""The feature ops on strings."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness.support import LAYOUTS, assert_same_bits, ops, raises
from serrate import features
from tests.features.support import (
    HASHES,
    INT64_MAX,
    INT64_MIN,
    as_column,
    as_columns,
    as_strings,
    column_sizes,
    draw_ids,
    draw_strings,
    int64s,
    lists,
    recis_op,
)

every_hash = pytest.mark.parametrize("name", HASHES)

# Each with its farm, murmur, djb2 and sdbm hash.
KNOWN = {
    b"": (-7286425919675154353, 0, 5381, 0),
    b"\xff": (2425282684166416103, 3866667633532608802, 177572, -1),
    b"\0\1\2": (-7736835464683084646, -4003751876240412087, 193377032, 65601),
    b"hello": (-5436999610281751320, 2191231550387646743, 210714636441, 7416051667693574450),
    bytes(range(12)): (
        -6929387038567547523,
        1299592590530538829,
        -8649255136185115577,
        8722136970330959878,
    ),
    b"-9223372036854775808": (
        1493431938208774112,
        7041972817570798892,
        4384659834338752987,
        4598062171249434006,
    ),
    bytes(range(40)): (
        645241335607543436,
        9169118336075923220,
        5180049555625274385,
        -8132438086313582572,
    ),
    bytes(range(200)): (
        525935771297148851,
        5493919488189011880,
        7442947997732204225,
        -2537353805498130332,
    ),
}


def hashed(name, columns):
    return [[*map(HASHES[name], strings)] for strings in columns]


def masked(columns, masks):
    pairs = zip(columns, map(set, masks), strict=True)
    return [[string not in unwanted for string in strings] for strings, unwanted in pairs]


def assert_prints(ids):
    expected = as_columns([[b"%d" % x for x in column] for column in lists(ids)], "cpu")
    assert_same_bits(ops.fused_int64_to_string_int8(ids), expected)


def test_to_string_by_eye(device):
    ids = [torch.tensor(x, dtype=torch.int64, device=device) for x in ([123, -456], [0, 789], [])]
    texts, offsets = ops.fused_int64_to_string_int8(ids)
    assert lists(texts) == [[49, 50, 51, 45, 52, 53, 54], [48, 55, 56, 57], []]
    assert lists(offsets) == [[0, 3, 7], [0, 1, 4], [0]]


def test_to_string_around_every_power_of_ten_and_of_two(device):
    powers = [10**n for n in range(19)] + [2**n for n in range(63)]
    near = [sign * (power + step) for power in powers for step in (-1, 0, 1) for sign in (1, -1)]
    longest = torch.full((2049,), INT64_MIN, device=device)
    assert_prints([torch.tensor([*near, INT64_MAX], device=device), longest, longest * 0])


@given(columns=st.lists(st.lists(int64s), min_size=1, max_size=4))
def test_to_string_equals_pythons(columns, device):
    assert_prints([torch.tensor(column, dtype=torch.int64, device=device) for column in columns])


@column_sizes
def test_to_string(sizes, device):
    assert_prints([draw_ids((size,), device) for size in sizes])


def test_to_string_of_a_long_column(device):
    count = 2**20 + 77
    ids = torch.tensor([7, -10, 333], device=device).repeat(count)
    (text,), (offsets,) = ops.fused_int64_to_string_int8([ids])
    assert torch.equal(text, as_column([b"7-10333"], device)[0].repeat(count))
    assert torch.equal(offsets.diff(), torch.tensor([1, 3, 3], device=device).repeat(count))


def test_hashes_by_eye(device):
    column = as_columns([KNOWN], device)
    results = [ops.fused_hash(*column, name)[0] for name in ("farm", "murmur", "djb2", "sdbm")]
    assert [*zip(*lists(results), strict=True)] == [*KNOWN.values()]
    assert_same_bits(ops.fused_hash(*column, "ev_farm"), [results[0] & INT64_MAX])


@every_hash
def test_hash_of_every_length_at_every_alignment(name, device):
    whole = b"".join(draw_strings(999))
    strings = [whole[length : 2 * length] for length in (*range(270), 2500)]
    # The first string of each column shifts the others.
    columns = [[b"\xff" * shift, *strings] for shift in range(8)]
    assert lists(ops.fused_hash(*as_columns(columns, device), name)) == hashed(name, columns)


@every_hash
def test_hash_reads_nothing_beside_a_tensor(name, device):
    """Each tensor is one string, and ends with its allocation, as compute-sanitizer can tell."""
    columns = [[bytes(range(100, 100 + length))] for length in range(140)]
    _, offsets = as_columns(columns, device)
    texts, _ = as_columns([[b"?" * (len(s) % 9) + s] for (s,) in columns], device)
    texts = [text[length % 9 :] for length, text in enumerate(texts)]
    assert lists(ops.fused_hash(texts, offsets, name)) == hashed(name, columns)


@every_hash
@given(strings=st.lists(st.binary(max_size=150)))
def test_hash_equals_pythons(name, strings, device):
    assert lists(ops.fused_hash(*as_columns([strings], device), name)) == hashed(name, [strings])


@column_sizes
def test_hash_and_mask(sizes, device):
    columns = [draw_strings(size, alphabet=b"ab") for size in sizes]
    masks = [
        draw_strings(index * 3 % 11, 4, b"ab") + each[:1] for index, each in enumerate(columns)
    ]
    tensors = as_columns(columns, device)
    assert lists(ops.fused_hash(*tensors, "farm")) == hashed("farm", columns)
    assert lists(ops.fused_string_mask(*tensors, masks)) == masked(columns, masks)


def test_string_mask_by_eye(device):
    (text,), offsets = (
        as_columns([[b"abcde"]], device)[0],
        torch.tensor([0, 3, 3, 5], device=device),
    )
    kept = ops.fused_string_mask(
        [text] * 3, [offsets, offsets[2:], offsets], [["abc", "d", ""], ["de"], []]
    )
    assert_same_bits(kept, [torch.tensor(each) for each in ([0.0, 0, 1], [0.0], [1.0, 1, 1])])
    strings = ["é".encode(), b"\xe9", b"a\0", b"a", b"a\0\0"]
    assert lists(ops.fused_string_mask(*as_columns([strings], device), [["é", "a\0"]])) == [
        [0, 1, 0, 1, 1]
    ]


# These often share their length and their last bytes, or differ in zeros alone.
ends = st.lists(st.sampled_from(b"\0a\xff"), max_size=3).map(bytes)
alike = st.tuples(ends, st.sampled_from([b"", b"\0" * 5, b"x" * 21]), ends).map(b"".join)


@given(strings=st.lists(alike), masks=st.lists(alike))
def test_string_mask_equals_pythons(strings, masks, device):
    columns = [strings + masks + [mask[:-1] for mask in masks]]
    kept = ops.fused_string_mask(*as_columns(columns, device), [masks])
    assert lists(kept) == masked(columns, [masks])


@pytest.mark.parametrize("count", [100, 2048, 2049, 9000])
@pytest.mark.parametrize("form", [b"%d", b"%d@example.com", b"x" * 45 + b"%d"])
def test_every_string_mask_is_found(count, form, device):
    strings = [form % number for number in range(2 * count)]
    (kept,) = ops.fused_string_mask(*as_columns([strings], device), [strings[::-2]])
    assert kept.tolist() == [1, 0] * count


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16])
def test_any_layout(layout, dtype, device):
    strings = draw_strings(1500, 20)
    text, offsets = as_column(strings, device)
    column = [layout(text)], [layout(offsets.to(dtype))]
    assert lists(ops.fused_hash(*column, "murmur")) == hashed("murmur", [strings])
    assert lists(ops.fused_string_mask(*column, [strings[:9]])) == masked([strings], [strings[:9]])
    assert_prints([layout(draw_ids((1500,), device))])


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([3, 2], "offsets[0][1] must be at least 3, got 2"),
        ([-1, 2], "offsets[0][0] must be at least 0, got -1"),
        ([0, 6], "offsets[0] must end within the 5 bytes, got 6"),
    ],
)
def test_the_cpu_refuses_bad_offsets(offsets, message):
    column = [torch.ones(5, dtype=torch.int8)], [torch.tensor(offsets)]
    with raises(f"fused_hash: {message}"):
        ops.fused_hash(*column, "farm")
    with raises(f"fused_string_mask: {message}"):
        ops.fused_string_mask(*column, [["a"]])


@pytest.mark.cuda
@pytest.mark.parametrize("num_bytes", [0, 5, 300])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_a_gpu_clamps_hostile_offsets(num_bytes, dtype):
    device = "cuda"
    text = torch.randint(-128, 128, (num_bytes,), dtype=torch.int8, device=device)
    limits = torch.iinfo(dtype)
    choices = torch.tensor(
        [*range(-20, num_bytes + 20), *[limits.min, limits.max] * 9], dtype=dtype
    )
    offsets = choices[torch.randint(len(choices), (1100,))].to(device)
    strings = as_strings(text, offsets)
    for name in HASHES:
        assert lists(ops.fused_hash([text], [offsets], name)) == hashed(name, [strings])
    kept = ops.fused_string_mask([text], [offsets], [strings[:20]])
    assert lists(kept) == masked([strings], [strings[:20]])


def test_no_columns():
    assert ops.fused_hash([], [], "farm") == []
    with raises("fused_string_mask: Input vector must not be empty"):
        ops.fused_string_mask([], [], [])
    with raises("fused_int64_to_string_int8: Input vector must not be empty"):
        ops.fused_int64_to_string_int8([])


ERRORS = {
    "fused_hash": [
        (lambda b, o: ([b], [o], "md5"), "Unsupported hash type: md5"),
        (
            lambda b, o: ([b], [], "farm"),
            "bytes and offsets must have the same length, got 1 and 0",
        ),
        (lambda b, o: ([b.int()], [o], "farm"), "bytes[0] must be int8 or uint8, got int32"),
        (lambda b, o: ([b], [o.float()], "farm"), "offsets[0] must be int64 or int32"),
        (
            lambda b, o: ([b], [o[:0]], "farm"),
            "offsets[0] must be 1-D and not empty, got shape [0]",
        ),
        (lambda b, o: ([b], [o[None]], "farm"), "offsets[0] must be 1-D"),
    ],
    "fused_string_mask": [
        (lambda b, o: ([], [o], [[]]), "Input vector must not be empty"),
        (
            lambda b, o: ([b, o], [o, o], [[], []]),
            "All input tensors must be of type int8 or uint8, but inputs[1] is int64",
        ),
        (lambda b, o: ([b[None]], [o], [[]]), "All input tensors must be 1-dimensional"),
        (lambda b, o: ([b], [o, o], [[]]), "inputs and offsets must have the same length"),
        (lambda b, o: ([b], [o], []), "inputs and masks must have the same length"),
    ],
    "fused_int64_to_string_int8": [
        (lambda b, o: ([o.int()],), "All input tensors must be of type int64"),
        (
            lambda b, o: ([o, o[0]],),
            "All input tensors must be 1-dimensional, but inputs[1] is 0-D",
        ),
    ],
}


@pytest.mark.parametrize(
    ("name", "call", "message"), [(name, *case) for name in ERRORS for case in ERRORS[name]]
)
def test_errors(name, call, message, device):
    with raises(f"{name}: {message}"):
        getattr(ops, name)(*call(*as_column([b"a"], device)))


@pytest.mark.cuda
@pytest.mark.peer("recis")
class TestBesideRecis:
    @pytest.mark.parametrize("name", ["farm", "murmur", "djb2", "sdbm"])
    def test_hash(self, name):
        args = *as_columns([draw_strings(2000, length) for length in (8, 40, 300)], "cuda"), name
        try:
            expected = recis_op("fused_hash")(*args)
        except RuntimeError as error:
            if "Unsupported hash type" not in str(error):
                raise
            pytest.skip(f"this version of RecIS has no {name}")
        assert_same_bits(ops.fused_hash(*args), expected)

    def test_to_string_and_mask(self):
        ids = [draw_ids((size,), "cuda") for size in (1, 77, 5000)]
        strings = ops.fused_int64_to_string_int8(ids)
        assert_same_bits(strings, recis_op("fused_int64_to_string_int8")(ids))
        args = *strings, [[*map(str, column[:5].tolist()), "0", ""] for column in ids]
        assert_same_bits(ops.fused_string_mask(*args), recis_op("fused_string_mask")(*args))


@pytest.mark.cuda
@pytest.mark.unsanitized
class TestOnTheGpu:
    def test_to_string_waits_once(self):
        ids = [draw_ids((99,), "cuda") for _ in range(300)]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            ops.fused_int64_to_string_int8(ids)
        names = [event.name for event in profile.events()]
        assert (names.count("cudaStreamSynchronize"), names.count("cudaMemcpyAsync")) == (1, 1)

    def test_more_than_2_to_the_32_bytes(self):
        count = 2**32 // 20 + 2000
        ids = torch.full((count,), INT64_MIN, device="cuda")
        ids[-1] = 42
        texts, offsets = ops.fused_int64_to_string_int8([ids])
        assert offsets[0][-2:].tolist() == [20 * (count - 1), 20 * (count - 1) + 2]
        (hashes,) = ops.fused_hash(texts, offsets, "farm")
        assert [hashes[:-1].aminmax(), hashes[-1]] == [
            (1493431938208774112,) * 2,
            HASHES["farm"](b"42"),
        ]
        (kept,) = ops.fused_string_mask(texts, offsets, [[str(INT64_MIN)]])
        assert kept.nonzero().tolist() == [[count - 1]]


@pytest.mark.parametrize("masks", [["12"], "1"])
def test_a_bare_string_is_not_taken_for_its_characters(masks, device):
    strings = ops.fused_int64_to_string_int8([torch.tensor([1, 12, 2], device=device)])
    for call in [ops.fused_string_mask, *[features.fused_string_mask] * (device == "cuda")]:
        with raises("fused_string_mask: masks[0] must be a list of strings, got the string '1"):
            call(*strings, masks=masks)
