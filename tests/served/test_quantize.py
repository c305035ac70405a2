"""`nn.quantize` gives the answers of a model whose tables have been rounded."""

import copy
import io

import pytest
import torch

from harness.embedding.keyed import Keyed
from harness.support import assert_same_bits, forbidding_syncs, ops, raises
from serrate import nn
from tests.nn.support import assert_close

every_size = pytest.mark.parametrize("bits", [8, 4])
RAW_IDS = [2**63 - 1, -1, 5, -(2**63), 2**40, 0]


class Model(torch.nn.Module):
    def __init__(self, device, place="device"):
        super().__init__()
        tables = {
            "user": nn.Table(50, 7, place=place),
            "item": nn.KeyedTable(16, padding_id=0),
            "tag": nn.KeyedTable(4),
        }
        features = {
            "user": nn.Feature("user"),
            "liked": nn.Feature("item", "mean"),
            "history": nn.Feature("item", None),
            "tags": nn.Feature("tag", "mean"),
        }
        self.tables, self.head = (
            nn.EmbeddingTables(tables, features, device=device),
            torch.nn.Linear(27, 1, device=device),
        )

    def forward(self, batch):
        results = self.tables(batch)
        return self.head(results.pooled), results["history"]


def batch_of(size, device, raw_ids=RAW_IDS):
    def raw(*shape):
        return torch.tensor(raw_ids)[torch.randint(len(raw_ids), shape)].to(device)

    offsets = torch.arange(size + 1, device=device) * 3 // 2
    count = int(offsets[-1])
    users = (
        torch.randint(-1, 50, (count,), device=device),
        offsets,
        torch.rand(count, device=device),
    )
    return {
        "user": users,
        "liked": (raw(count), offsets),
        "history": raw(size, 3),
        "tags": raw(size, 2),
    }


def trained(device, raw_ids=RAW_IDS[1:], **options):
    model = Model(device, **options)
    model(batch_of(99, device, raw_ids))
    return model


def rounded(model, bits):
    model = copy.deepcopy(model).eval()
    for name, weight in model.named_parameters():
        if "head" not in name:
            padded = torch.cat([weight, weight[:, : weight.shape[1] % 2]], 1).detach().float()
            coded = ops.FloatToFusedNBitRowwiseQuantizedSBHalf(padded, bits)
            weight.detach().copy_(
                ops.FusedNBitRowwiseQuantizedSBHalfToFloat(coded, bits)[:, : weight.shape[1]]
            )
    return model


@every_size
@pytest.mark.parametrize("place", ["device", "host", "cached"])
def test_a_model_with_plain_and_keyed_tables(bits, place, device):
    model, batch = trained(device, place=place), batch_of(40, device)
    before = copy.deepcopy(model.state_dict())
    small = nn.quantize(model, bits)
    assert_same_bits(small(batch), rounded(model, bits)(batch))
    assert_same_bits(model.state_dict(), before)
    assert model.training
    assert not small.training
    assert small.head is not model.head
    assert ops.is_uvm_tensor(small.tables.host_weights) == (device == "cuda" and place != "device")


@every_size
def test_the_error_is_half_a_step(bits, device):
    table = nn.Embedding(100, 64, device=device)
    steps = (table.weight.amax(1) - table.weight.amin(1))[:, None] / (2**bits - 1)
    errors = (nn.quantize(table, bits)(torch.arange(100, device=device)) - table.weight).abs()
    assert 0.49 < (errors / steps).max() < 0.63


@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("padding_idx", [None, 3])
def test_the_drop_ins(mode, padding_idx, device):
    options = {"padding_idx": padding_idx, "device": device}
    model = torch.nn.ModuleList(
        [nn.EmbeddingBag(9, 6, mode=mode, **options), nn.Embedding(9, 5, **options)]
    )
    ids, offsets = torch.randint(9, (4, 5), device=device), torch.tensor([0, 0, 7], device=device)
    (bag, table), (small_bag, small_table) = rounded(model, 4), nn.quantize(model, 4)
    assert_same_bits(small_table(ids), table(ids))
    for arguments in ((ids,), (ids.flatten(), offsets)):
        assert_close(small_bag(*arguments), bag(*arguments))


def test_a_keyed_jagged_tensor_and_the_dtype(device):
    tables = nn.EmbeddingTables({"a": nn.Table(9, 4), "b": nn.Table(9, 8)}, device=device)
    ids, offsets = (torch.tensor(it, device=device) for it in ([1, 2, 3, 4], [0, 1, 1, 2, 4]))
    small = nn.quantize(tables)
    for keys in (["a", "b"], ["b", "a"]):
        batch = Keyed(keys, ids, offsets)
        assert_same_bits(small(batch), rounded(tables, 8)(batch))
    assert_same_bits(small(batch).pooled.half(), small.half()(batch).pooled)


@pytest.mark.parametrize("start", ["same", "meta"])
def test_the_state_dict_is_complete(start, device):
    small, batch = nn.quantize(trained(device)), batch_of(40, device)
    torch.save(small.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    other = nn.quantize(trained(device, [7, 8]))
    if start == "meta":
        other = other.to("meta").to_empty(device=device)
    other.load_state_dict(state)
    assert_same_bits(other(batch), small(batch))
    assert_same_bits(other.state_dict(), state)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tables.bits": torch.tensor(4)}, "tables.bits must be 8, got 4"),
        (
            {"tables.user.weight": torch.ones(49, 11).byte()},
            "tables.user.weight must be uint8 of [50, 11]",
        ),
        ({"tables.item.ids": torch.arange(3)}, "tables.item.weight must be uint8 of [3, 20]"),
        ({"tables.item.ids": torch.ones(4).long()}, "tables.item.ids must be distinct"),
    ],
)
def test_a_bad_state_dict_changes_no_table(change, message):
    small = nn.quantize(trained("cpu"))
    before = small.tables.state_dict()
    with raises(message):
        small.load_state_dict(nn.quantize(trained("cpu")).state_dict() | change)
    assert_same_bits(small.tables.state_dict(), before)


def test_copies_and_moves(device):
    small, batch = nn.quantize(trained("cpu", place="host")), batch_of(9, "cpu")
    result = small(batch)
    torch.save(copy.deepcopy(small.to(device)), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert ops.is_uvm_tensor(loaded.tables.host_weights) == (device == "cuda")
    assert_same_bits(loaded.cpu()(batch), result)


def test_what_cannot_be_quantised_is_refused():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * super().forward(ids)

    for value in (torch.nan, -1e6):
        with raises("weight has values that are not finite, or beyond float16's range", ValueError):
            nn.quantize(nn.Embedding.from_pretrained(torch.tensor([[0, value]])))
    with raises("Scaled has a forward() of its own", TypeError):
        nn.quantize(Scaled(2, 2))
    with raises("there is no EmbeddingTables", ValueError):
        nn.quantize(torch.nn.Embedding(2, 2))
    with raises("To load floats, quantise the module afterwards"):
        nn.quantize(Model("cpu")).load_state_dict(Model("cpu").state_dict(), strict=False)


def spoilt(batch):
    """Yields a batch with a bad id, and one with lengths for offsets."""
    ids, offsets, weights = batch["user"]
    yield batch | {"user": (ids + 50, offsets, weights)}
    yield batch | {"user": (ids, offsets + 1, weights)}


def test_bad_input_raises(device):
    small = nn.quantize(trained(device))

    def call(batch):
        small(batch)
        small.tables.check()

    faults = ("had an id out of range", IndexError), ("had offsets", ValueError)
    for batch, fault in zip(spoilt(batch_of(9, device)), faults, strict=True):
        with raises(*fault):
            call(batch)


@pytest.mark.unsanitized
@pytest.mark.parametrize("kind", ["export", "strict export", "compile"])
def test_a_program_answers_alike_and_raises_too(kind, device, fresh_compiler):
    small, batch = nn.quantize(trained(device)), batch_of(9, device)
    batch["liked"] = tuple(it.clone() for it in batch["liked"])
    if kind == "compile":
        program = torch.compile(small, backend="aot_eager", fullgraph=True)
    else:
        torch.export.save(
            torch.export.export(small, (batch,), strict=kind != "export"), file := io.BytesIO()
        )
        program = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_close(program(batch), small(batch))
    for bad, message in zip(
        spoilt(batch), ("but the table of feature 0 has 50 rows", "offsets[0] must"), strict=True
    ):
        with raises(message):
            program(bad)


@pytest.mark.cuda
@pytest.mark.unsanitized
def test_nothing_waits_for_the_gpu(fresh_compiler):
    small, batch = nn.quantize(trained("cuda"), checks_programs=False), batch_of(9, "cuda")
    program = torch.export.export(small, (batch,)).module()
    with forbidding_syncs():
        results = small(batch), program(batch)
    assert_close(*results)
