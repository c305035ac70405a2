"""Runs a click log through feature, jagged, embedding and FP8 ops, and trains a model on it.

Every stage is checked against plain PyTorch. The log is a CSV file, compressed or not, with the
columns of the Open Bandit Dataset (https://github.com/st-tech/zr-obp). Commas, tabs or semicolons
separate them.
"""

import argparse
import io
import sys
import warnings
from collections.abc import Hashable, Iterable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import serrate
from serrate import embedding

ops = torch.ops.serrate

NUMERIC_COLUMNS = ["position", "propensity_score"]
PROFILE_COLUMNS = [f"user_feature_{index}" for index in range(4)]
COLUMNS = ["timestamp", "item_id", "click", *NUMERIC_COLUMNS, *PROFILE_COLUMNS]
# In a profile these are texts like any other.
MISSING_NUMBERS = ["na", "n/a", "#n/a", "<na>", "none", "null"]

NUM_BUCKETS = 16
NUM_ROWS = 1009
DIM = 64
MAX_HISTORY = 50
NUM_STEPS = 40
BATCH_SIZE = 256
LEARNING_RATE = 0.05
# This is far above the rounding of a gradient, whose sign Adagrad would otherwise amplify.
EPS = 1e-4


class Log(NamedTuple):
    """One entry per impression, newest first."""

    numeric: list[Tensor]
    item_ids: Tensor
    clicks: Tensor
    #: The columns that make up a user's profile.
    strings: list[list[bytes]]


class BadLog(Exception):
    pass


def read_log(path: Path, device: str) -> Log:
    try:
        with warnings.catch_warnings():
            # pandas only warns when it drops the end of a row that is longer than the header.
            warnings.simplefilter("error", pd.errors.ParserWarning)
            frame = pd.read_csv(
                path,
                sep=None,
                engine="python",
                dtype=str,
                index_col=False,
                keep_default_na=False,
                na_values=[""],
            )
    except Exception as error:  # Each parser and decompressor has errors of its own.
        raise BadLog(f"cannot read {path}: {error}") from error
    frame.columns = frame.columns.str.strip().str.lower()
    if missing := [name for name in COLUMNS if name not in frame]:
        raise BadLog(
            f"{path} has no column {', '.join(missing)}. "
            f"Its first line begins with {list(frame.columns[:3])}"
        )
    frame = frame[COLUMNS].dropna(how="all").apply(lambda column: column.str.strip())
    if frame.empty:
        raise BadLog(f"{path} has no impressions")

    for name in ["timestamp", "item_id", "click", *NUMERIC_COLUMNS]:
        try:
            frame[name] = parse_column(name, frame[name])
        except (ValueError, OverflowError) as error:
            raise BadLog(f"column {name} of {path} has a bad value: {error}") from error
    frame = frame.sort_values("timestamp", ascending=False, kind="stable")

    def tensor(column: "pd.Series[Any]", dtype: str) -> Tensor:
        return torch.from_numpy(column.to_numpy().astype(dtype)).to(device)

    return Log(
        numeric=[tensor(frame[name], "float32") for name in NUMERIC_COLUMNS],
        item_ids=tensor(frame["item_id"], "int64"),
        clicks=tensor(frame["click"] > 0, "float32"),
        strings=[frame[name].fillna("").str.encode("utf-8").tolist() for name in PROFILE_COLUMNS],
    )


def parse_column(name: str, text: "pd.Series[str]") -> "pd.Series[Any]":
    if name == "timestamp":
        return pd.to_datetime(text, format="ISO8601", utc=True)
    if name in NUMERIC_COLUMNS:
        return text.mask(text.str.lower().isin(MISSING_NUMBERS)).astype("float32")
    return text.astype("int64")


def check(stage: str, ours: Any, plain: Any, tolerance: float = 0) -> None:
    torch.testing.assert_close(
        ours, plain, rtol=0, atol=tolerance, msg=lambda difference: f"{stage}: {difference}"
    )
    print(f"ok  {stage}")


def bucketize(columns: list[Tensor]) -> list[Tensor]:
    shares = torch.linspace(0, 1, NUM_BUCKETS + 1, device=columns[0].device)[1:-1]
    boundaries = [column.nanquantile(shares).nan_to_num() for column in columns]
    buckets: list[Tensor] = ops.fused_bucketized(columns, boundaries)
    plain = [torch.bucketize(c, b, right=True) for c, b in zip(columns, boundaries, strict=True)]
    check(f"bucketized {len(columns)} numeric columns at their quantiles", buckets, plain)
    return buckets


def hash_profiles(columns: list[list[bytes]], device: torch.device) -> Tensor:
    """Hashes each column's strings, and then each impression's hashes together."""
    texts, offsets = [], []
    for strings in columns:
        text = torch.tensor(np.frombuffer(b"".join(strings), dtype=np.int8), device=device)
        texts.append(text)
        offsets.append(torch.tensor([0, *accumulate(map(len, strings))], device=device))
    hashes = serrate.features.farmhash(texts, offsets)
    stage = f"hashed {len(columns)} string columns, and told their strings apart"
    check(stage, [labels(each.tolist()) for each in hashes], [*map(labels, columns)])

    rows = torch.stack(hashes, dim=1).view(torch.int8)
    row_offsets = torch.arange(len(rows) + 1, device=device) * rows.shape[1]
    (profile_ids,) = serrate.features.farmhash([rows.flatten()], [row_offsets])
    plain = labels(zip(*columns, strict=True))
    check(f"hashed those into {plain.max() + 1} profile ids", labels(profile_ids.tolist()), plain)
    return profile_ids


def labels(items: Iterable[Hashable]) -> Tensor:
    """Numbers the distinct items in the order in which they first appear."""
    seen: dict[Hashable, int] = {}
    return torch.tensor([seen.setdefault(item, len(seen)) for item in items])


def group_by_profile(profile_ids: Tensor) -> tuple[Tensor, Tensor]:
    """An order of the impressions that keeps each profile's newest first, and their numbers."""
    grouped, order = profile_ids.sort(stable=True)
    return order, grouped.unique_consecutive(return_counts=True)[1]


def map_to_rows(columns: list[Tensor]) -> list[Tensor]:
    rows: list[Tensor] = ops.fused_uint64_mod(columns, torch.full((len(columns),), NUM_ROWS))
    # A hash that reads as negative stands for itself plus 2^64.
    plain = [(ids % NUM_ROWS + (ids < 0) * (2**64 % NUM_ROWS)) % NUM_ROWS for ids in columns]
    check(f"mapped item and profile ids to {NUM_ROWS} table rows", rows, plain)
    return rows


def build_histories(lengths: Tensor) -> Tensor:
    offsets: Tensor = ops.asynchronous_complete_cumsum(lengths)
    stage = f"built {len(lengths)} histories of {lengths.min()} to {lengths.max()} items"
    check(stage, offsets, torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]))
    return offsets


def pool(table: Tensor, rows: Tensor, offsets: Tensor) -> Tensor:
    columns = torch.tensor([0, DIM], dtype=torch.int32, device=table.device)
    pooled: Tensor = ops.dense_embedding_codegen_forward_unweighted_cuda(
        dev_weights=table.flatten(),
        weights_offsets=offsets.new_zeros(1),
        D_offsets=columns,
        total_D=DIM,
        max_D=DIM,
        indices=rows,
        offsets=offsets,
        pooling_mode=1,  # mean
        output_dtype=0,  # float32
        is_experimental=False,
    )
    plain = torch.nn.functional.embedding_bag(rows, table.double(), offsets[:-1], mode="mean")
    # A float32 sum rounds once for each item.
    tolerance = float(offsets.diff().max() * table.abs().max()) * 2**-23
    check(f"pooled each history into {list(pooled.shape)}", pooled.double(), plain, tolerance)
    return pooled


def pad(embeddings: Tensor, offsets: Tensor) -> Tensor:
    padded: Tensor = ops.jagged_to_padded_dense(embeddings, [offsets], [MAX_HISTORY])
    plain, kept = torch.zeros_like(padded), torch.zeros_like(embeddings)
    for profile, (start, end) in enumerate(pairwise(offsets.tolist())):
        newest = slice(start, min(end, start + MAX_HISTORY))
        plain[profile, : end - start] = kept[newest] = embeddings[newest]
    check(f"padded the newest items into {list(padded.shape)}", padded, plain)
    unpadded, _ = ops.dense_to_jagged(padded, [offsets], len(embeddings))
    check(f"unpadded them into {list(unpadded.shape)}", unpadded, kept)
    return padded


def quantize(padded: Tensor, pooled: Tensor) -> None:
    """Each item's embedding, joined with the mean of its history."""
    items, contexts = padded.bfloat16(), pooled.bfloat16().unsqueeze(1).expand_as(padded)
    codes, scales = serrate.fp8.fused_cat_fp8(items, contexts, use_ue8m0=True)
    rows = torch.cat([items, contexts], dim=-1).flatten(0, 1).double()
    plain_scales = (rows.abs().amax(1, keepdim=True).clamp(min=1e-12) / 448).log2().ceil().exp2()
    plain = (rows / plain_scales).to(torch.float8_e4m3fn).float(), plain_scales.float()
    check(f"quantised {list(codes.shape)} to FP8", (codes.float(), scales), plain)


class ClickModel(nn.Module):
    """A factorisation machine over one id for each feature. Adagrad trains all of it."""

    def __init__(self, tables: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.tables, self.head = tables, nn.Linear(DIM, 1, device=device)
        # serrate's tables update themselves in the backward pass, and leave this no gradient.
        self.optimizer = torch.optim.Adagrad(self.parameters(), LEARNING_RATE, eps=EPS)

    def train_on(self, ids: Tensor, clicks: Tensor) -> float:
        offsets = torch.arange(ids.numel() + 1, device=ids.device)
        rows = self.tables(ids.flatten(), offsets).view(len(clicks), len(ids), DIM)
        total = rows.sum(1)
        logits = self.head(total + (total.square() - rows.square().sum(1)) / 2)
        loss = nn.functional.binary_cross_entropy_with_logits(logits.flatten(), clicks)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()


class PlainTables(nn.Module):
    def __init__(self, tables: list[Tensor]) -> None:
        super().__init__()
        bags = (nn.EmbeddingBag.from_pretrained(table.clone(), freeze=False) for table in tables)
        self.bags = nn.ModuleList(bags)

    def forward(self, ids: Tensor, offsets: Tensor) -> Tensor:
        features = ids.view(len(self.bags), -1, 1)
        return torch.cat([bag(each) for bag, each in zip(self.bags, features, strict=True)], 1)


def fused_tables(
    sizes: list[int], device: torch.device
) -> embedding.SplitTableBatchedEmbeddingBagsCodegen:
    place = embedding.EmbeddingLocation.DEVICE, embedding.ComputeDevice.CUDA
    if device.type == "cpu":
        place = embedding.EmbeddingLocation.HOST, embedding.ComputeDevice.CPU
    return embedding.SplitTableBatchedEmbeddingBagsCodegen(
        [(size, DIM, *place) for size in sizes],
        optimizer=embedding.OptimType.EXACT_ADAGRAD,
        learning_rate=LEARNING_RATE,
        eps=EPS,
    )


def train(ids: Tensor, sizes: list[int], clicks: Tensor) -> None:
    """`ids` has a row for each feature, and `sizes` the rows of its table."""
    device, half = ids.device, NUM_STEPS // 2
    samples = torch.randint(len(clicks), (NUM_STEPS, BATCH_SIZE), device=device)
    batches = [(ids[:, each], clicks[each]) for each in samples]
    tables = fused_tables(sizes, device)
    tables.init_embedding_weights_uniform(-0.05, 0.05)
    model = ClickModel(tables, device)
    plain = ClickModel(PlainTables(tables.split_embedding_weights()), device)
    plain.head.load_state_dict(model.head.state_dict())

    losses = [model.train_on(*batch) for batch in batches[:half]]
    torch.save([model.state_dict(), model.optimizer.state_dict()], checkpoint := io.BytesIO())
    losses += [model.train_on(*batch) for batch in batches[half:]]
    stage = f"trained for {NUM_STEPS} steps, from a loss of {losses[0]:.4f} to {losses[-1]:.4f}"
    check(stage, losses, [plain.train_on(*batch) for batch in batches], tolerance=1e-4)

    checkpoint.seek(0)
    resumed = ClickModel(fused_tables(sizes, device), device)
    weights, optimizer_state = torch.load(checkpoint)
    resumed.load_state_dict(weights)
    resumed.optimizer.load_state_dict(optimizer_state)
    stage = f"resumed from the checkpoint of step {half}, with the very same losses"
    check(stage, [resumed.train_on(*batch) for batch in batches[half:]], losses[half:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    try:
        log = read_log(options.path, options.device)
    except BadLog as problem:
        sys.exit(str(problem))
    print(f"{len(log.item_ids)} impressions, on {options.device}")

    torch.manual_seed(0)
    table = torch.randn(NUM_ROWS, DIM, device=options.device)
    buckets = bucketize(log.numeric)
    profile_ids = hash_profiles(log.strings, table.device)
    order, history_lengths = group_by_profile(profile_ids)
    item_rows, profile_rows = map_to_rows([log.item_ids[order], profile_ids[order]])
    offsets = build_histories(history_lengths)
    pooled = pool(table, item_rows, offsets)
    quantize(pad(table[item_rows], offsets), pooled)
    ids = torch.stack([item_rows, profile_rows, *(column[order] for column in buckets)])
    train(ids, [NUM_ROWS] * 2 + [NUM_BUCKETS] * len(buckets), log.clicks[order])


if __name__ == "__main__":
    main()
