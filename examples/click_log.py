"""Trains a click model on a log: it hashes the columns, and gives each hash a row of its own.

The log is a CSV file, compressed or not, with the columns of the Open Bandit Dataset
(https://github.com/st-tech/zr-obp). Commas, tabs or semicolons separate them.
"""

import argparse
import sys
import warnings
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import serrate
from serrate import nn, optim

NUMERIC_COLUMNS = ["position", "propensity_score"]
PROFILE_COLUMNS = [f"user_feature_{index}" for index in range(4)]
COLUMNS = ["timestamp", "item_id", "click", *NUMERIC_COLUMNS, *PROFILE_COLUMNS]
# In a profile these are texts like any other.
MISSING_NUMBERS = ["na", "n/a", "#n/a", "<na>", "none", "null"]

NUM_BUCKETS = 16
DIM = 16
NUM_STEPS = 200
BATCH_SIZE = 256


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


def bucket_bounds(log: Log) -> list[Tensor]:
    """Each bucket of a numeric column gets an equal share of the log."""
    shares = torch.linspace(0, 1, NUM_BUCKETS + 1, device=log.clicks.device)[1:-1]
    return [column.nanquantile(shares).nan_to_num() for column in log.numeric]


def ids_of(log: Log) -> dict[str, Tensor]:
    """Gives each impression one id for each feature."""
    device = log.clicks.device
    texts = [np.frombuffer(b"".join(column), dtype=np.int8) for column in log.strings]
    hashes = serrate.features.farmhash(
        [torch.tensor(text, device=device) for text in texts],
        [torch.tensor([0, *accumulate(map(len, each))], device=device) for each in log.strings],
    )
    buckets = serrate.ops.fused_bucketized(log.numeric, bucket_bounds(log))
    names = "item_id", *PROFILE_COLUMNS, *NUMERIC_COLUMNS
    return dict(zip(names, [log.item_ids, *hashes, *buckets], strict=True))


class ClickModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        keyed = {name: nn.KeyedTable(DIM) for name in ["item_id", *PROFILE_COLUMNS]}
        tables = keyed | {name: nn.Table(NUM_BUCKETS, DIM) for name in NUMERIC_COLUMNS}
        self.tables = nn.EmbeddingTables(tables)
        self.head = torch.nn.Sequential(
            torch.nn.Linear(len(tables) * DIM, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)
        )

    def forward(self, ids: dict[str, Tensor]) -> Tensor:
        """Returns the logit of a click."""
        return self.head(self.tables(ids).pooled).squeeze(1)


def train(ids: dict[str, Tensor], clicks: Tensor) -> ClickModel:
    model = ClickModel().to(clicks.device)
    optimizer = optim.Adagrad(model.parameters(), lr=0.05)
    for step in range(1, NUM_STEPS + 1):
        samples = torch.randint(len(clicks), (BATCH_SIZE,), device=clicks.device)
        logits = model({name: column[samples] for name, column in ids.items()})
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks[samples])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 1 or step % 20 == 0:
            print(f"step {step:3}: loss {loss.item():.4f}")
    return model


def read_command_line(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, Log]:
    parser.add_argument("path", type=Path, help="the log")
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
    return options, log


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="a file for the model's state_dict")
    options, log = read_command_line(parser)
    torch.manual_seed(0)
    model = train(ids_of(log), log.clicks)
    if options.save:
        torch.save(model.state_dict(), options.save)


if __name__ == "__main__":
    main()
