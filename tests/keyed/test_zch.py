"""`zero_collision_hash`, beside a plain Python version and FBGEMM's."""

import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.support import assert_same_bits, forbidding_syncs, ops, raises
from tests.keyed.support import EXTREMES, MASK, mix

pytestmark = pytest.mark.filterwarnings("ignore:zero_collision_hash has found no free slot")


def hash_of(key):
    def rotated(bits, count):
        return (bits << count | (bits & MASK) >> 64 - count) & MASK

    a = 5 * rotated(rotated(key * 0x87C37B91114253D5, 31) * 0x4CF5AD432745937F, 27) + 0x52DCE729
    a, b = a ^ 16, 5 * a + 0x38495AB5 ^ 16
    a, b = mix(a + b & MASK), mix(a + 2 * b & MASK)
    return (a + b ^ a + 2 * b) & MASK


class Reference:
    """Known ids are served first. Then each new one takes a slot that the batch has not used."""

    def __init__(self, size, num_regions, max_probe, policy, num_reserved):
        self.identities, self.ages, self.uses = [-1] * size, [-1] * size, [0] * size
        self.region, self.max_probe = size // num_regions, max_probe
        self.policy, self.num_reserved = policy, num_reserved

    def offset(self, key):
        return key % (len(self.identities) // self.region) * self.region

    def window(self, key):
        size = self.region - self.num_reserved
        return [
            self.offset(key) + (hash_of(key) + i) % size for i in range(min(self.max_probe, size))
        ]

    def find(self, key):
        return next((slot for slot in self.window(key) if self.identities[slot] == key), None)

    def shared(self, key):
        first = self.region - self.num_reserved if self.num_reserved else 0
        return self.offset(key) + first + hash_of(key) % (self.num_reserved or self.region)

    def write(self, keys, ages, threshold, admitted, has_fallback):
        used, evicted = {self.find(key) for key in keys}, []
        contenders = [each for each in zip(keys, ages, admitted, strict=True) if each[2]]
        for key in dict.fromkeys(key for key, *_ in contenders if self.find(key) is None):
            age = next(age for other, age, _ in contenders if other == key)
            free = [slot for slot in self.window(key) if slot not in used]
            empty = [slot for slot in free if self.identities[slot] == -1]
            expired = [slot for slot in free if self.ages[slot] < min(threshold, age)]
            choices = {
                None: empty,
                0: [slot for slot in free if slot in empty + expired],
                1: empty or sorted(expired, key=self.ages.__getitem__),
            }
            for slot in choices[self.policy][:1]:
                evicted += [slot] * (self.identities[slot] != -1)
                self.identities[slot], self.ages[slot], self.uses[slot] = key, age, 0
                used.add(slot)
        slots = []
        for key, age, is_admitted in zip(keys, ages, admitted, strict=True):
            if (slot := self.find(key)) is not None:
                self.uses[slot] += 1
            elif is_admitted:
                slots.append(self.shared(key) if has_fallback else -1)
                continue
            slots.append(self.shared(key) if slot is None else slot)
            self.ages[slots[-1]] = max(self.ages[slots[-1]], age)
        return slots, sorted(evicted)


uses = st.tuples(
    st.integers(0, 60) | st.sampled_from([key for key in EXTREMES if key != -1]),
    st.integers(1, 12),
    st.integers(0, 99),
)


@settings(max_examples=150)
@given(
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 3, 128]),
    st.sampled_from([None, 0, 1]),
    st.sampled_from([0, 0, 2]),
    st.booleans(),
    st.lists(st.tuples(st.lists(uses, max_size=40), st.integers(1, 12)), min_size=2, max_size=4),
)
def test_ids_choose_in_the_order_of_the_batch(
    device, num_regions, max_probe, policy, num_reserved, has_fallback, batches
):
    reference = Reference(24, num_regions, max_probe, policy, num_reserved)
    identities, metadata = ops.create_zch_buffer(24, policy is not None, device, True)
    counts = torch.zeros_like(identities)
    for batch, threshold in batches:
        keys, ages, draws = ([each[column] for each in batch] for column in range(3))
        ids = torch.tensor(keys, dtype=torch.int64, device=device)
        options = {"circular_probe": True, "disable_fallback": not has_fallback}
        if num_regions > 1:
            options["local_sizes"] = torch.full_like(ids, reference.region)
            options["offsets"] = ids % num_regions * reference.region
        if num_reserved:
            options |= {"opt_in_prob": 60, "num_reserved_slots": num_reserved}
        writes = {"runtime_meta": counts, "metadata": metadata}
        if num_reserved:
            writes["opt_in_rands"] = ids.new_tensor(draws).int()
        if policy is not None:
            writes |= {"eviction_threshold": threshold, "eviction_policy": policy}
            writes["input_metadata"] = ids.new_tensor(ages).int()

        slots, evicted = ops.zero_collision_hash(ids, identities, max_probe, **options, **writes)
        admitted = [draw < 60 or not num_reserved for draw in draws]
        expected = reference.write(keys, ages, threshold, admitted, has_fallback)
        assert (slots.tolist(), [] if policy is None else evicted.tolist()) == expected
        assert identities.flatten().tolist() == reference.identities
        assert counts.flatten().tolist() == reference.uses
        assert policy is None or metadata.flatten().tolist() == reference.ages

        found = ops.zero_collision_hash(ids, identities, max_probe, readonly=True, **options)
        missing = reference.shared if has_fallback else lambda _: -1
        known = [(key, reference.find(key)) for key in keys]
        assert found[0].tolist() == [missing(key) if at is None else at for key, at in known]
        assert found[1] is None


def test_the_hash(device):
    assert [hash_of(1), hash_of(3)] == [0xD6290C3E64A73F15, 0x15D518676C7E454D]
    for key in EXTREMES:
        assert ops.murmur_hash3(torch.tensor([key], device=device), 0, 0).item() & MASK == hash_of(
            key
        )


def crowded(device, policy, long_type=True):
    """Three skewed batches overfill a table. Returns everything that they give and write."""
    generator, results = torch.Generator().manual_seed(0), []
    identities, metadata = ops.create_zch_buffer(50_000, policy is not None, device, long_type)
    for hour in (1, 3, 4):
        ids = ((torch.rand(200_000, generator=generator) ** 9 * 1e5).long() + hour * 999) << 20
        options = {"metadata": metadata, "eviction_threshold": hour, "eviction_policy": policy}
        options["input_metadata"] = torch.full_like(ids, hour + 1, dtype=torch.int32).to(device)
        options = {} if policy is None else options
        results += ops.zero_collision_hash(ids.to(device), identities, 32, True, **options)
    return results, identities, metadata


@pytest.mark.cuda
@pytest.mark.parametrize("policy", [None, 0, 1])
@pytest.mark.parametrize("long_type", [False, True])
def test_the_gpu_equals_the_cpu_in_a_crowded_table(policy, long_type):
    results, identities, _ = on_gpu = crowded("cuda", policy, long_type)
    assert_same_bits(on_gpu, crowded("cpu", policy, long_type))
    assert len(identities[identities != -1].unique()) == (identities != -1).sum() > 45_000
    assert policy is None or len(results[3]) > 1000


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_without_eviction_nothing_waits_and_a_graph_inserts():
    ids, (identities, _) = torch.arange(9).cuda(), ops.create_zch_buffer(99, False, "cuda", True)
    with forbidding_syncs():
        ops.zero_collision_hash(ids, identities, 99, True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        slots, _ = ops.zero_collision_hash(ids, identities, 99, True)
    ids += 9
    graph.replay()
    assert identities[slots, 0].tolist() == [*range(9, 18)]


@pytest.mark.parametrize("evicts", [False, True])
@pytest.mark.unsanitized
@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_calls_keep_their_writes_and_their_order(device, evicts):
    def twice(ids, identities, metadata):
        def call(ids, hour):
            ages = torch.full_like(ids, hour, dtype=torch.int32)
            options = {"metadata": metadata, "input_metadata": ages, "eviction_threshold": hour}
            return ops.zero_collision_hash(ids, identities, 9, True, **options if evicts else {})

        call(ids, 1)
        return call(ids + 5, 2)

    def results(function):
        tables = ops.create_zch_buffer(12, evicts, device, True)
        return function(torch.arange(9, device=device), *tables), tables

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same_bits(results(torch.compile(twice, fullgraph=True)), results(twice))


def test_a_write_reaches_autograd_and_a_collision_is_warned_of(device):
    identities, _ = ops.create_zch_buffer(2, False, device, True)
    with pytest.warns(RuntimeWarning, match="has found no free slot for some ids"):
        [
            ops.zero_collision_hash(torch.arange(3).to(device), identities, 9, True)[0].cpu()
            for _ in "ab"
        ]
    assert identities._version > 0


def test_the_clock_stands_in_for_metadata(device):
    identities, metadata = ops.create_zch_buffer(1, True, device)
    for key, age, expected in ((1, 0, []), (2, 1, []), (3, 9, [0])):
        metadata -= age
        ids = torch.tensor([key], device=device)
        assert (
            ops.zero_collision_hash(ids, identities, 1, True, 5, metadata=metadata)[1].tolist()
            == expected
        )
    assert abs(metadata.item() - time.time() // 3600) <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"circular_probe": False}, "circular_probe must be true"),
        ({"max_probe": 0}, "max_probe must be positive, got 0"),
        ({"identities": torch.zeros(8).long()}, "identities must have shape [size, 1]"),
        ({"eviction_policy": 1}, "metadata must be given exactly if"),
        ({"eviction_threshold": 5}, "input_metadata and eviction_threshold must be given together"),
        ({"opt_in_prob": 50}, "opt_in_prob must be from 1 to 100 and num_reserved_slots positive"),
        ({"offsets": torch.tensor([1])}, "must describe more than 0 of the 8 slots, got 8 from 1"),
    ],
)
def test_bad_arguments(options, message):
    valid = {"identities": torch.full((8, 1), -1), "max_probe": 4, "circular_probe": True}
    with raises(message):
        ops.zero_collision_hash(torch.tensor([1]), **valid | options)


@pytest.mark.peer("fbgemm")
class TestBesideFbgemm:
    @pytest.mark.parametrize("long_type", [False, True])
    @pytest.mark.parametrize("reserve", [{}, {"opt_in_prob": 100, "num_reserved_slots": 7}])
    @pytest.mark.parametrize("disable_fallback", [False, True])
    def test_each_reads_what_the_other_wrote(self, device, long_type, reserve, disable_fallback):
        ids = torch.cat([torch.randint(-(2**62), 2**62, (3000,)), torch.tensor(EXTREMES)]).to(
            device
        )
        options = {"local_sizes": torch.full_like(ids, 500), "offsets": ids % 4 * 500} | reserve
        options |= {"circular_probe": True, "disable_fallback": disable_fallback}
        # FBGEMM writes only on a GPU.
        for writer in (ops, torch.ops.fbgemm)[: 1 + (device == "cuda")]:
            identities, _ = writer.create_zch_buffer(2000, False, torch.device(device), long_type)
            own = {name: it[:1800] if torch.is_tensor(it) else it for name, it in options.items()}
            written, _ = writer.zero_collision_hash(ids[:1800], identities, 16, **own)
            ours, theirs = (
                library.zero_collision_hash(ids, identities, 16, readonly=True, **options)[0]
                for library in (ops, torch.ops.fbgemm)
            )
            assert_same_bits([ours, ours[:1800]], [theirs, written])

    def test_the_hash_with_a_second_word_and_a_seed(self):
        num_compared = 0
        for key in range(20):
            arguments = torch.tensor([key]), key * 977 - 5, key << 40
            # FBGEMM raises for a hash that does not fit an int64.
            if (ours := ops.murmur_hash3(*arguments)) >= 0:
                assert_same_bits(ours, torch.ops.fbgemm.murmur_hash3(*arguments))
                num_compared += 1
        assert num_compared > 4
