"""A small model on serrate's tables, and its twin in plain PyTorch."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

from serrate import optim
from serrate.nn import EmbeddingTables, Feature, Table

SHAPES = {"user": (40, 8), "item": (60, 12), "city": (7, 4)}
FEATURES = {
    "user": Feature("user"),
    "liked": Feature("item", pooling="mean"),
    "history": Feature("item", pooling=None),
    "visited": Feature("city"),
}
#: With this eps, no update depends on the sign of a sum near zero.
EPS = 1e-2
OPTIONS = {"SGD": {"lr": 0.1}, "Adagrad": {"lr": 0.1, "eps": EPS}}

every_optimizer = pytest.mark.parametrize("name", OPTIONS)
every_place = pytest.mark.parametrize("place", ["device", "host", "cached"])


def tables_on(device, features=FEATURES, shapes=SHAPES, **options):
    tables = {name: Table(*shape, **options) for name, shape in shapes.items()}
    return EmbeddingTables(tables, features, device=device)


def offsets_of(lengths):
    return nn.functional.pad(lengths.cumsum(0), (1, 0))


def jagged(rows, size, device, longest=5):
    """Some bags are empty, and some ids are padding."""
    offsets = offsets_of(torch.randint(longest + 1, (size,)))
    return torch.randint(-1, rows, (offsets[-1],)).to(device), offsets.to(device)


def batch_on(device, size=6):
    ids, offsets = jagged(7, size, device)
    return {
        "user": torch.randint(40, (size,)).to(device),
        "liked": jagged(60, size, device),
        "history": torch.randint(-1, 60, (size, 3)).to(device),
        "visited": (ids, offsets, torch.rand(len(ids)).to(device)),
    }


def plain_lookup(weight, given, pooling):
    ids, offsets, weights = (*given, None)[:3] if isinstance(given, tuple) else (given, None, None)
    rows = weight[ids.long()] * (ids >= 0)[..., None]
    if pooling is None:
        return rows
    if offsets is None:
        offsets = torch.arange(len(ids) + 1) * ids[:1].numel()
    rows = rows if weights is None else rows * weights[..., None]
    rows, ids = rows.flatten(0, -2), ids.flatten()
    bags = [slice(*ends) for ends in pairwise(offsets.tolist())]
    counts = [(ids[bag] >= 0).sum().clamp(min=1) if pooling == "mean" else 1 for bag in bags]
    return torch.stack([rows[bag].sum(0) / n for bag, n in zip(bags, counts, strict=True)])


class PlainTables(nn.ModuleDict):
    def __init__(self, tables, features=FEATURES):
        weights = {name: table.weight.detach().clone() for name, table in tables.named_children()}
        super().__init__(
            {name: nn.Embedding.from_pretrained(each, False) for name, each in weights.items()}
        )
        self.features = features

    def forward(self, batch):
        return {
            name: plain_lookup(self[feature.table].weight, batch[name], feature.pooling)
            for name, feature in self.features.items()
        }


class Model(nn.Module):
    def __init__(self, device, **options):
        super().__init__()
        self.tables = tables_on(device, init=nn.init.normal_, **options)
        self.head = nn.Linear(36, 1, device=device)

    def forward(self, batch):
        """Returns the loss."""
        rows = self.tables(batch)
        inputs = rows["user"], rows["liked"], rows["history"].sin().sum(1), rows["visited"]
        return (self.head(torch.cat(inputs, 1).float()) - 1).square().mean()

    def twin(self):
        twin = copy.deepcopy(self)
        twin.tables = PlainTables(self.tables)
        return twin


def optimizer_for(model, name, library=optim, **options):
    return getattr(library, name)(model.parameters(), **OPTIONS.get(name, {}) | options)


def plain_step(model, optimizer, batch):
    optimizer.zero_grad()
    loss = model(batch)
    loss.backward()
    optimizer.step()
    return loss.detach()


def values_of(model):
    return {name: each.detach().to("cpu", copy=True) for name, each in model.named_parameters()}


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-5)


def assert_trains_as_pytorch(device, name, habit, library=optim, **options):
    """`habit` makes a step from a model, its optimizer and a batch, and may return a result."""
    model = Model(device, **options)
    twin, before = model.twin(), values_of(model)
    optimizers = optimizer_for(model, name, library), optimizer_for(twin, name, torch.optim)
    for _ in range(3):
        batch = batch_on(device)
        assert_close(habit(model, optimizers[0], batch), habit(twin, optimizers[1], batch))
        assert_close(values_of(model), values_of(twin))
    assert not torch.equal(values_of(model)["tables.item.weight"], before["tables.item.weight"])
