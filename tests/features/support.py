"""Inputs for the feature ops, and their answers in Python's own integers and bytes."""

import random
from itertools import accumulate, pairwise

import farmhash
import pytest
import torch
from hypothesis import strategies as st

from harness import peers

INF, NAN = float("inf"), float("nan")
INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

int64s = (
    st.integers(INT64_MIN, INT64_MAX)
    | st.integers(-99, 99)
    | st.sampled_from([INT64_MIN, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**62, INT64_MAX])
)
# Few columns, more than one launch takes, and sizes around a tile and a CPU thread's share.
column_sizes = pytest.mark.parametrize(
    "sizes",
    [[0], [0, 0], [1, 0, 2047, 2048, 2049, 30_001, 3], list(range(33)), [5, 0, 1100, 1, 9] * 104],
    ids=lambda sizes: f"{len(sizes)} columns",
)


def recis_op(name):
    if (op := peers.recis_op(name)) is None:
        pytest.skip(f"this version of RecIS has no {name}")
    return op


def draw_ids(sizes, device):
    """Of every number of digits."""
    return (torch.randint(INT64_MIN, INT64_MAX, sizes) >> torch.randint(64, sizes)).to(device)


def draw_coarse(sizes, device, dtype=torch.float32):
    """Multiples of 1/8, so that values often tie with boundaries and masks."""
    return ((torch.randn(sizes, dtype=torch.float64) * 16).round() / 8).to(device, dtype)


def draw_strings(count, max_length=12, alphabet=None):
    draw = random.Random(int(torch.randint(2**31, ())))
    lengths = (draw.randint(0, max_length) for _ in range(count))
    return [bytes(draw.choices(alphabet, k=n)) if alphabet else draw.randbytes(n) for n in lengths]


def as_column(strings, device):
    """The int8 bytes and the offsets."""
    text = torch.tensor(list(b"".join(strings)), dtype=torch.uint8).view(torch.int8)
    return text.to(device), torch.tensor([0, *accumulate(map(len, strings))], device=device)


def as_columns(columns, device):
    pairs = [as_column(strings, device) for strings in columns]
    return [text for text, _ in pairs], [offsets for _, offsets in pairs]


def as_strings(text, offsets):
    """With the offsets clamped, as the ops do."""
    whole = bytes(text.contiguous().view(torch.uint8).tolist())
    return [whole[max(start, 0) : max(end, 0)] for start, end in pairwise(offsets.tolist())]


def lists(tensors):
    return [tensor.tolist() for tensor in tensors]


def signed(value):
    return (value + 2**63) % 2**64 - 2**63


def multi_hash(value, mul, prime, buckets):
    def remainder(dividend, divisor):
        rest = abs(dividend) % abs(divisor) if divisor else abs(dividend)
        return -rest if dividend < 0 else rest

    shifted = signed(remainder(signed(value * mul), prime) + prime)
    return remainder(remainder(shifted, prime), buckets)


def _murmur(string):
    def times(value):
        return value * 0xC6A4A7935BD1E995 % 2**64

    def mix(value):
        return value ^ value >> 47

    state = times(len(string))
    for start in range(0, len(string), 8):
        word = int.from_bytes(string[start : start + 8], "little")
        state = times(state ^ (times(mix(times(word))) if start + 8 <= len(string) else word))
    return mix(times(mix(state)))


def _polynomial(string, state, base):
    for byte in string:
        state = (state * base + (byte ^ 128) - 128) % 2**64
    return state


HASHES = {
    "farm": lambda string: signed(farmhash.fingerprint64(string)),
    "ev_farm": lambda string: farmhash.fingerprint64(string) % 2**63,
    "murmur": lambda string: signed(_murmur(string)),
    "djb2": lambda string: signed(_polynomial(string, 5381, 33)),
    "sdbm": lambda string: signed(_polynomial(string, 0, 65599)),
}
