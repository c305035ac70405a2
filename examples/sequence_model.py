"""Trains a small next-item model on generated histories of unequal lengths.

The histories stay jagged, one row per item, through the lookup, the linear layers and the loss.
Only attention needs a rectangle, so they are padded just before it and unpadded just after.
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
BATCH_SIZE = 64
NUM_REPORTS = 10
#: The share of the items that follow no rule.
NOISE = 0.1


class Histories(NamedTuple):
    #: History i is `items[offsets[i] : offsets[i + 1]]`.
    items: Tensor
    offsets: Tensor
    #: The item that came after each.
    targets: Tensor


def generate_histories(successors: Tensor, device: torch.device) -> Histories:
    """An item follows from the one two places before it, which only attention can see."""
    items = torch.randint(NUM_ITEMS, (BATCH_SIZE, MAX_LENGTH + 1))
    for position in range(2, MAX_LENGTH + 1):
        is_noise = torch.rand(BATCH_SIZE) < NOISE
        items[:, position] = items[:, position].where(is_noise, successors[items[:, position - 2]])
    lengths = torch.randint(1, MAX_LENGTH + 1, (BATCH_SIZE,))
    is_kept = torch.arange(MAX_LENGTH) < lengths[:, None]
    offsets = ops.asynchronous_complete_cumsum(lengths.to(device))
    return Histories(items[:, :-1][is_kept].to(device), offsets, items[:, 1:][is_kept].to(device))


class JaggedAttention(nn.Module):
    """It is causal, so no item sees the padding behind it, and no mask is needed."""

    def __init__(self) -> None:
        super().__init__()
        self.project_in, self.project_out = nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM)

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        padded = ops.jagged_to_padded_dense(self.project_in(rows), [offsets], [MAX_LENGTH])
        query, key, value = padded.unflatten(2, (3, NUM_HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        # Given the number of rows, this does not wait for the GPU.
        mixed, _ = ops.dense_to_jagged(heads.transpose(1, 2).flatten(2), [offsets], len(rows))
        return self.project_out(mixed)


class NextItemModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tables = EmbeddingTables(
            {"item": Table(NUM_ITEMS, DIM), "position": Table(MAX_LENGTH, DIM)},
            features={
                "history": Feature("item", pooling=None),
                "target": Feature("item", pooling=None),
                "position": Feature("position", pooling=None),
            },
        )
        self.norm, self.attention = nn.LayerNorm(DIM), JaggedAttention()

    def forward(self, items: Tensor, offsets: Tensor, targets: Tensor) -> Tensor:
        """Returns, for each item, the logit that each of the batch's targets comes next."""
        positions = ops.offsets_range(offsets[:-1], len(items))
        ids = {"history": items, "target": targets, "position": positions}
        rows = self.tables({name: (each, offsets) for name, each in ids.items()})
        seen = self.norm(rows["history"] + rows["position"])
        return self.attention(seen, offsets) @ rows["target"].T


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
    print(f"{NUM_ITEMS} items in histories of 1 to {MAX_LENGTH}, on {device}")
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
