"""Trains a small next-item model on generated histories of unequal lengths, and never pads them.

The histories stay jagged, one row per item, through the lookup, the linear layers and attention.
One table has the items of the histories and the targets that they are to predict.
"""

import argparse
from typing import NamedTuple

import torch
from torch import Tensor, nn

from serrate import ops, optim
from serrate.nn import EmbeddingTables, Feature, Table

NUM_ITEMS = 50
MAX_LENGTH = 24
DIM = 32
NUM_HEADS = 2
BATCH_SIZE = 256
NUM_REPORTS = 10
#: The share of the items that follow no rule.
NOISE = 0.1


class Histories(NamedTuple):
    #: History i is `items[offsets[i] : offsets[i + 1]]`.
    items: Tensor
    offsets: Tensor
    #: The item that came after each history.
    targets: Tensor


def generate_histories(successors: Tensor, device: torch.device) -> Histories:
    """An item follows from the one two places before it, which only attention can see."""
    offsets = ops.asynchronous_complete_cumsum(torch.randint(2, MAX_LENGTH + 1, (BATCH_SIZE,)))
    items = torch.randint(NUM_ITEMS, (int(offsets[-1]),))
    is_noise, noise = torch.rand(BATCH_SIZE) < NOISE, torch.randint(NUM_ITEMS, (BATCH_SIZE,))
    targets = noise.where(is_noise, successors[items[offsets[1:] - 2]])
    return Histories(items.to(device), offsets.to(device), targets.to(device))


def attend(queries: Tensor, keys: Tensor, values: Tensor, offsets: Tensor) -> Tensor:
    """Each query of `[B, heads, D]` attends to its own history's rows of `[R, heads, D]`."""
    # Given the number of rows, no op waits for the GPU.
    repeated = ops.jagged_broadcast(queries.flatten(1), offsets, len(keys)).view_as(keys)
    scores = (repeated * keys).sum(2) * keys.shape[2] ** -0.5
    weights, _ = ops.jagged_softmax(scores, offsets, len(keys))
    return ops.jagged_reduce((weights[..., None] * values).flatten(1), offsets, "sum")


def attend_padded(
    queries: Tensor, keys: Tensor, values: Tensor, offsets: Tensor, length: int
) -> Tensor:
    """The same by padding each history to `length`, for the test and the benchmark."""
    keys, values = (
        ops.pack_segments(each, offsets.diff(), length).transpose(1, 2) for each in (keys, values)
    )
    is_real = torch.arange(length, device=keys.device) < offsets.diff()[:, None]
    mask = is_real[:, None, None]
    return nn.functional.scaled_dot_product_attention(
        queries[:, :, None], keys, values, mask
    ).flatten(1)


class NextItemModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = EmbeddingTables(
            {"item": Table(NUM_ITEMS, DIM), "age": Table(MAX_LENGTH, DIM)},
            features={
                "history": Feature("item", pooling=None),
                "target": Feature("item", pooling=None),
                "age": Feature("age", pooling=None),
            },
        )
        self.norm, self.project_in = nn.LayerNorm(DIM), nn.Linear(DIM, 2 * DIM)
        self.to_query, self.project_out = nn.Linear(DIM, DIM), nn.Linear(DIM, DIM)

    def forward(self, items: Tensor, offsets: Tensor, targets: Tensor) -> Tensor:
        """Returns, for each history, the logit that each of the batch's targets comes next."""
        positions = ops.offsets_range(offsets[:-1], len(items))
        ages = ops.jagged_broadcast(offsets.diff() - 1, offsets, len(items)) - positions
        rows = self.tables({"history": (items, offsets), "age": (ages, offsets), "target": targets})
        seen = self.norm(rows["history"] + rows["age"])
        latest, _ = ops.jagged_truncate(seen, offsets, 1, "last", len(targets))
        queries = self.to_query(latest).unflatten(1, (NUM_HEADS, -1))
        keys, values = self.project_in(seen).unflatten(1, (2, NUM_HEADS, -1)).unbind(1)
        return self.project_out(attend(queries, keys, values, offsets)) @ rows["target"].T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    torch.manual_seed(0)
    device, successors = torch.device(options.device), torch.randperm(NUM_ITEMS)
    model = NextItemModel().to(device)
    optimizer = optim.Adam(model.parameters(), 0.01)
    print(f"{NUM_ITEMS} items in histories of 2 to {MAX_LENGTH}, on {device}")
    for step in range(1, options.steps + 1):
        items, offsets, targets = generate_histories(successors, device)
        logits = model(items, offsets, targets)
        # An item may be many of the targets, and any of them is right.
        is_right = targets[:, None] == targets
        loss = -logits.log_softmax(1).where(is_right, -torch.inf).logsumexp(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % max(options.steps // NUM_REPORTS, 1) == 0 or step in (1, options.steps):
            accuracy = (targets[logits.argmax(1)] == targets).float().mean()
            print(f"step {step:4}: loss {loss.item():.4f}, accuracy {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    main()
