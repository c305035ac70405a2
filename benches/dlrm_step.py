"""The training under TorchRec that `dlrm.py` times. It runs on whichever library TorchRec finds."""

import os
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch.profiler import ProfilerActivity, profile
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.optimizers import in_backward_optimizer_filter

from benches.dlrm_profile import Profile
from benches.embedding_shapes import NUM_BATCHES, Batches, Shape
from benches.timing import now

# MLPerf's DLRM, whose dense layers train with SGD.
NUM_DENSE, BOTTOM_LAYERS, TOP_LAYERS = 13, [512, 256, 128], [1024, 1024, 512, 256, 1]
LEARNING_RATE = 0.01
_TABLES = "model.sparse_arch.embedding_bag_collection"


class FreeLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, answer: torch.Tensor) -> torch.Tensor:
        return answer.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> None:
        return None


class Trainer:
    """One rank, with every table whole on its device. Batches come from the host's memory."""

    def __init__(self, store: Path, shape: Shape, device_type: str, is_pipelined: bool) -> None:
        self.is_gpu, self.is_pipelined = device_type == "cuda", is_pipelined
        self.device = torch.device("cuda:0" if self.is_gpu else "cpu")
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", LOCAL_RANK="0")
        backend = "nccl" if self.is_gpu else "gloo"
        dist.init_process_group(backend, store.as_uri(), world_size=1, rank=0)

        torch.manual_seed(0)
        self.bags = Batches(shape, self.device)
        self.features = [f"feature_{number}" for number in range(len(shape.rows))]
        self.batches = [self._batch(ids) for ids in self.bags.ids.cpu()]
        self._build(shape)
        self.losses = self._train()
        pooled_shape = self.bags.batch_size, len(self.features) * shape.dims[0]
        self.any_answer = (torch.randn(pooled_shape, device=self.device) / 20).requires_grad_()

    def _batch(self, ids: torch.Tensor) -> Any:
        size, lengths = self.bags.batch_size, self.bags.offsets.diff().int().cpu()
        features = torchrec.KeyedJaggedTensor.from_lengths_sync(self.features, ids, lengths)
        batch = Batch(torch.randn(size, NUM_DENSE), features, torch.randint(2, (size,)))
        return batch.pin_memory() if self.is_gpu else batch

    def _unsharded(self, dim: int) -> tuple[Any, Any]:
        """Returns the model, and its tables, which have no memory yet."""
        configs = [
            torchrec.EmbeddingBagConfig(rows, dim, f"table_of_{feature}", feature_names=[feature])
            for rows, feature in zip(self.bags.rows, self.features, strict=True)
        ]
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        return DLRMTrain(DLRM(tables, NUM_DENSE, BOTTOM_LAYERS, TOP_LAYERS, self.device)), tables

    def _build(self, shape: Shape) -> None:
        model, tables = self._unsharded(shape.dims[0])
        apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": LEARNING_RATE})
        whole = sharding_plan.apply_to_all(tables, sharding_plan.table_wise(rank=0))
        plan = sharding_plan.construct_module_sharding_plan(
            tables, whole, local_size=1, device_type=self.device.type
        )
        self.model = DistributedModelParallel(
            model, device=self.device, plan=ShardingPlan({_TABLES: plan})
        )
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        sgd = KeyedOptimizerWrapper(dense, lambda each: torch.optim.SGD(each, LEARNING_RATE))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, sgd])

    def _tables(self) -> list[torch.Tensor]:
        state = self.model.state_dict()
        names = (f"{_TABLES}.embedding_bags.table_of_{each}.weight" for each in self.features)
        return [state[name].local_tensor() for name in names]

    def _train(self) -> Iterator[torch.Tensor]:
        batches = cycle(self.batches)
        if self.is_pipelined:
            pipeline = TrainPipelineSparseDist(self.model, self.optimizer, self.device)
            while True:
                yield pipeline.progress(batches)[0]
        for batch in batches:
            self.optimizer.zero_grad()
            loss, _ = self.model(batch.to(self.device, non_blocking=True))
            loss.backward()
            self.optimizer.step()
            yield loss.detach()

    def describe(self) -> str:
        device = torch.cuda.get_device_name() if self.is_gpu else "CPU"
        return (
            f"{device}, torch {torch.__version__}, TorchRec {torchrec.__version__}, "
            f"{'TrainPipelineSparseDist' if self.is_pipelined else 'a plain loop'}\n"
            f"{len(self.features)} tables of {self.bags.rows[0]} rows, {self.bags.batch_size} "
            f"samples with {self.bags.ids.shape[1]} ids, layers {[NUM_DENSE, *BOTTOM_LAYERS]} "
            f"and {TOP_LAYERS}"
        )

    def first_steps(self) -> list[float]:
        """Returns the first steps' losses, and then how far the first has moved each table.

        Later moves would not do: Adagrad amplifies a last bit until FBGEMM disagrees with itself.
        """
        tables, generator = self._tables(), torch.Generator(self.device)

        def start_of(number: int) -> torch.Tensor:
            generator.manual_seed(number)
            return torch.empty_like(tables[number]).uniform_(-0.05, 0.05, generator=generator)

        for number, table in enumerate(tables):
            table.copy_(start_of(number))
        losses = [next(self.losses)]
        moves = [table.dist(start_of(number)) for number, table in enumerate(tables)]
        losses += islice(self.losses, NUM_BATCHES - 1)
        return torch.stack(losses + moves).tolist()

    def use_matmuls(self, precision: str) -> None:
        torch.set_float32_matmul_precision(precision)
        self.time(NUM_BATCHES)

    def time(self, num_steps: int) -> float:
        """Returns the microseconds per step."""
        start = now()
        for _ in range(num_steps):
            next(self.losses)
        return (now() - start) / num_steps * 1e6

    def time_with_free_lookups(self, num_steps: int) -> float:
        """The bound for any library: a lookup returns a stored answer, and updates nothing."""

        def forward(*args: Any, **kwargs: Any) -> torch.Tensor:
            return FreeLookup.apply(self.any_answer)

        with patch.object(SplitTableBatchedEmbeddingBagsCodegen, "forward", forward):
            return self.time(num_steps)

    def profile(self) -> Profile:
        activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self.is_gpu]
        # The first time it runs, the profiler may miss the earliest kernels.
        for num_steps in (1, NUM_BATCHES):
            with profile(activities=activities, acc_events=True) as profiler:
                self.time(num_steps)
        return Profile.of(profiler.events(), NUM_BATCHES)

    def close(self) -> None:
        dist.destroy_process_group()
