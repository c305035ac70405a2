"""Trains TorchRec's DLRM on generated clicks. One line makes it run on serrate.

    python examples/torchrec_dlrm.py
    torchrun --standalone --nproc-per-node 2 examples/torchrec_dlrm.py

Without that line, `python -m serrate run` does the same. FBGEMM need not be installed.
"""

import argparse
import gc
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.optim  # Imported after the process group is made, it would hold on to it.
from torch import Tensor

import serrate

serrate.install()

import torchrec
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

#: The rows of each feature's table, and the most ids that a sample has for it.
FEATURES = {"user": (2000, 1), "item": (1000, 1), "tags": (200, 4), "history": (1000, 12)}
NUM_DENSE = 4
DIM = 16
BATCH_SIZE = 512
NUM_REPORTS = 10


def generate_batches(rank: int) -> Iterator[Any]:
    """The odds of a click follow from a hidden appeal of each id, which the tables must learn."""
    world = torch.Generator().manual_seed(0)
    appeals = [torch.randn(rows, generator=world) for rows, _ in FEATURES.values()]
    generator = torch.Generator().manual_seed(1 + rank)
    samples = torch.arange(BATCH_SIZE)
    while True:
        ids, lengths, log_odds = [], [], torch.zeros(BATCH_SIZE)
        for (rows, longest), appeal in zip(FEATURES.values(), appeals, strict=True):
            lengths.append(torch.randint(1, longest + 1, (BATCH_SIZE,), generator=generator))
            # Low ids are the popular ones.
            ids.append((torch.rand(int(lengths[-1].sum()), generator=generator) ** 3 * rows).long())
            log_odds.index_add_(0, samples.repeat_interleave(lengths[-1]), appeal[ids[-1]])
        features = torchrec.KeyedJaggedTensor.from_lengths_sync(
            list(FEATURES), torch.cat(ids), torch.cat(lengths)
        )
        dense = torch.rand(BATCH_SIZE, NUM_DENSE, generator=generator)
        yield Batch(dense, features, torch.bernoulli(log_odds.sigmoid(), generator=generator))


def join_ranks(device_type: str) -> torch.device:
    """Joins the ranks that torchrun started, or else makes a group of this process alone."""
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    return device


def build_model(device: torch.device) -> Any:
    """TorchRec's planner shards the tables, which take no memory until then."""
    configs = [
        torchrec.EmbeddingBagConfig(rows, DIM, f"{feature}_table", feature_names=[feature])
        for feature, (rows, _) in FEATURES.items()
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": 0.1})
    model = DLRMTrain(DLRM(tables, NUM_DENSE, [32, DIM], [64, 32, 1], device))
    return DistributedModelParallel(model, device=device)


def mean_over_ranks(values: list[Tensor]) -> float:
    mean = torch.stack(values).mean()
    dist.all_reduce(mean)
    return mean.item() / dist.get_world_size()


def report(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(device: torch.device, num_steps: int) -> None:
    torch.manual_seed(0)
    model = build_model(device)
    report(f"world size {dist.get_world_size()}, on {device.type}")
    for tables in model.plan.plan.values():
        for name, table in tables.items():
            report(f"{name}: {table.sharding_type}, {table.compute_kernel}, on ranks {table.ranks}")

    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    adam = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adam(parameters, 0.003))
    optimizer = CombinedOptimizer([model.fused_optimizer, adam])
    pipeline = TrainPipelineSparseDist(model, optimizer, device)
    batches, losses, hits = generate_batches(dist.get_rank()), [], []
    for step in range(1, num_steps + 1):
        loss, logits, clicks = pipeline.progress(batches)
        losses.append(loss)
        hits.append(((logits > 0) == clicks).float().mean())
        if step % max(num_steps // NUM_REPORTS, 1) == 0 or step == num_steps:
            loss, accuracy = mean_over_ranks(losses), mean_over_ranks(hits)
            report(f"step {step:4}: loss {loss:.4f}, accuracy {accuracy:.1%}")
            losses, hits = [], []


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default_device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    train(join_ranks(options.device), options.steps)
    # Gloo's threads last while anything holds their group, and can abort a Python that is exiting.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
