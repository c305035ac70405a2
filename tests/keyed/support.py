"""A keyed table as a Python dictionary, and a small model on the real ones."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import nn

from serrate import optim
from serrate.nn import EmbeddingTables, Feature, KeyedTable, Table
from tests.nn.support import jagged

MASK = 2**64 - 1
EXTREMES = [-(2**63), 2**63 - 1, -1, -2, 0, 1, 2**31, -(2**31), 2**32]
#: These differ only in their high bits.
TALL = [(high << 56) + 5 for high in range(-8, 8)]


def mix(bits):
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        bits = (bits ^ bits >> 33) * factor & MASK
    return bits ^ bits >> 33


def initial_row(seed, key, dim):
    of_row = mix(mix(key & MASK) + seed & MASK)
    words = [mix(of_row + column * 0x9E3779B97F4A7C15 & MASK) for column in range(1, dim + 1)]
    odds = [(word - (word >> 63 << 64)) >> 39 | 1 for word in words]
    return torch.tensor(odds) / 2**24 * 0.05


@dataclass
class Entry:
    last_step: int
    count: int = 0
    row: torch.Tensor | None = None
    squares: float = 0.5


class Dictionary:
    """It trains with Adagrad, from an accumulator of 0.5, on the gradient 1 for each use."""

    def __init__(self, spec, seed):
        self.spec, self.seed, self.step, self.num_refused = spec, seed, 0, 0
        self.rows, self.waiting = {}, {}

    def read(self, keys):
        zeros = torch.zeros(self.spec.dim)
        rows = [self.rows[key].row if key in self.rows else zeros for key in keys]
        return torch.stack(rows) if rows else zeros.expand(0, -1)

    def train(self, keys):
        counts = Counter(key for key in keys if key != self.spec.padding_id)
        for key, count in counts.items():
            if key not in self.rows:
                self._count(key, count)
        output = self.read(keys)
        for key in counts.keys() & self.rows:
            entry = self.rows[key]
            entry.last_step, entry.squares = self.step, entry.squares + counts[key] ** 2
            entry.row = entry.row - 0.1 * counts[key] / entry.squares**0.5
        self.step += 1
        return output

    def _count(self, key, count):
        entry = self.waiting.pop(key, Entry(0))
        entry.last_step, entry.count = self.step, entry.count + count
        is_due = entry.count >= self.spec.min_count
        if is_due and len(self.rows) != self.spec.max_rows:
            entry.row, self.rows[key] = initial_row(self.seed, key, self.spec.dim), entry
            return
        self.num_refused += is_due
        if self.spec.min_count > 1:
            self.waiting[key] = entry

    def evict(self, unused_for, keep, in_order):
        """Among ids of one age, those stay that have the first rows, or else are the lowest."""
        for entries, order in ((self.rows, in_order), (self.waiting, sorted(self.waiting))):
            by_age = sorted(order, key=lambda key, entries=entries: -entries[key].last_step)
            for place, key in enumerate(by_age):
                is_old = unused_for is not None and self.step - entries[key].last_step > unused_for
                if is_old or (keep is not None and place >= keep):
                    del entries[key]


def one_table(device, spec=None, **options):
    """Its one feature, `item`, is not pooled."""
    tables = {"item": spec or KeyedTable(4)}
    return EmbeddingTables(tables, {"item": Feature("item", None)}, device=device, **options)


def rows_by_id(tables, name="item"):
    ids = tables.ids(name).tolist()
    return dict(zip(ids, tables[name].weight.detach().tolist(), strict=False))


FEATURES = {
    "user": Feature("user"),
    "liked": Feature("item", pooling="mean"),
    "city": Feature("city"),
    "history": Feature("item", pooling=None),
    "bought": Feature("item"),
}


class Model(nn.Module):
    """A plain table lies between two keyed ones, and one of those serves three features."""

    def __init__(self, device, place="device", **options):
        super().__init__()
        tables = {
            "user": KeyedTable(8, **options),
            "city": Table(7, 4, dtype=options.get("dtype"), place=place),
            "item": KeyedTable(12, padding_id=raw(-1), **options),
        }
        self.tables = EmbeddingTables(tables, FEATURES, device=device)
        self.head = nn.Linear(48, 1, device=device)

    def forward(self, batch):
        """Returns the loss."""
        rows = self.tables(batch)
        inputs = *(rows[name] for name in FEATURES if name != "history"), rows["history"].sum(1)
        return (self.head(torch.cat(inputs, 1).float() * 9).sin() - 1).square().mean()


def raw(ids):
    """Spreads small ids over all 64 bits."""
    spread = (
        ids if torch.is_tensor(ids) else torch.tensor(ids, device="cpu")
    ) * 0x61C8864680B583EB + 12345
    return spread if torch.is_tensor(ids) else int(spread)


def small_batch(device, size=6, rows=60):
    """Its ids are those of plain tables."""
    ids, offsets = jagged(rows, size, device)
    return {
        "user": torch.randint(rows, (size,)).to(device),
        "liked": jagged(rows, size, device),
        "city": jagged(7, size, device),
        "history": torch.randint(-1, rows, (size, 3)).to(device),
        "bought": (ids, offsets, torch.rand(len(ids)).to(device)),
    }


def with_raw_ids(batch):
    def spread(given):
        return (raw(given[0]), *given[1:]) if isinstance(given, tuple) else raw(given)

    return {name: given if name == "city" else spread(given) for name, given in batch.items()}


def batch_on(device, size=6, rows=60):
    return with_raw_ids(small_batch(device, size, rows))


def seeded(device, name="Adam", **options):
    """Returns the same model and optimizer every time, and leaves the generator alone."""
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = Model(device, **options)
    return model, getattr(optim, name)(model.parameters(), lr=0.05)


def all_state(model, optimizer):
    states = optimizer.state_dict()["state"]
    return model.state_dict(), [sorted(states[number].items()) for number in sorted(states)]
