"""The same model and batches as in `dlrm_step.py`, with the whole step in one CUDA graph.

TorchRec supplies only the dense layers. The CPU runs the step eagerly.
"""

from collections.abc import Iterator
from itertools import cycle
from typing import Any
from unittest.mock import patch

import torch
import torchrec
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch import Tensor
from torchrec.datasets.utils import Batch

from benches import training
from benches.dlrm_profile import Profile
from benches.dlrm_step import LEARNING_RATE, FreeLookup, Trainer
from benches.embedding_shapes import Shape
from serrate import nn, optim

#: TorchRec leaves FBGEMM at this.
_EPS = 1e-8


class _Lookup(torch.nn.Module):
    """Takes the place of the DLRM's `sparse_arch`."""

    def __init__(self, trainer: "GraphTrainer") -> None:
        super().__init__()
        self.trainer = trainer

    def forward(self, features: Any) -> Tensor:
        trainer = self.trainer
        pooled = FreeLookup.apply(trainer.any_answer) if trainer.is_free else trainer.pool(features)
        return pooled.view(len(pooled), len(trainer.features), -1)


class GraphTrainer(Trainer):
    is_free = is_eager = False
    optimizers: list[torch.optim.Optimizer]

    def pool(self, features: Any) -> Tensor:
        raise NotImplementedError

    def _build(self, shape: Shape) -> None:
        self.model, _ = self._unsharded(shape.dims[0])
        self.model.model.sparse_arch = _Lookup(self)
        self.model.to(self.device)
        self.optimizers = [torch.optim.SGD(self.model.parameters(), LEARNING_RATE)]

    def _step(self, dense: Tensor, ids: Tensor, lengths: Tensor, labels: Tensor) -> Tensor:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        features = torchrec.KeyedJaggedTensor(self.features, ids, None, lengths, stride=len(dense))
        loss, _ = self.model(Batch(dense, features, labels))
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
        return loss.detach()

    def _train(self) -> Iterator[Tensor]:
        batches = [*map(_tensors_of, self.batches)]
        if not self.is_gpu:
            yield from (self._step(*batch) for batch in cycle(batches))
        # PyTorch captures only a step that has run on a side stream.
        torch.cuda.synchronize()
        torch.cuda.set_stream(stream := torch.cuda.Stream())
        graphs: dict[object, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        for buffers in _prefetched(batches, self.device):
            variant = torch.get_float32_matmul_precision(), self.is_free
            if variant in graphs and not self.is_eager:
                graph, loss = graphs[variant]
                graph.replay()
                yield loss.clone()
                continue
            loss = self._step(*buffers)
            if variant not in graphs:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
                    graphs[variant] = graph, self._step(*buffers)
            yield loss

    def time_with_free_lookups(self, num_steps: int) -> float:
        with patch.object(self, "is_free", True):
            self.time(1)
            return self.time(num_steps)

    def profile(self) -> Profile:
        """In a graph, the profiler cannot tell which op has launched a kernel."""
        with patch.object(self, "is_eager", True):
            return super().profile()


def _tensors_of(batch: Any) -> list[Tensor]:
    features = batch.sparse_features
    return [batch.dense_features, features.values(), features.lengths(), batch.labels]


def _prefetched(batches: list[list[Tensor]], device: torch.device) -> Iterator[list[Tensor]]:
    """Fills one set of buffers with each batch in turn. The next crosses the bus meanwhile."""
    buffers, staged = ([each.to(device) for each in batches[0]] for _ in range(2))
    bus, stream = torch.cuda.Stream(), torch.cuda.current_stream()
    for batch in cycle(batches[1:] + batches[:1]):
        stream.wait_stream(bus)
        for buffer, source in zip(buffers, staged, strict=True):
            buffer.copy_(source)
        bus.wait_stream(stream)
        with torch.cuda.stream(bus):
            for buffer, source in zip(staged, batch, strict=True):
                buffer.copy_(source, non_blocking=True)
        yield buffers


class OnTables(GraphTrainer):
    def _build(self, shape: Shape) -> None:
        super()._build(shape)
        specs = zip(self.features, self.bags.rows, shape.dims, strict=True)
        tables = {name: nn.Table(rows, dim) for name, rows, dim in specs}
        self.tables = nn.EmbeddingTables(tables, device=self.device)
        self.optimizers += [optim.RowWiseAdagrad(self.tables.parameters(), LEARNING_RATE, eps=_EPS)]

    def pool(self, features: Any) -> Tensor:
        return self.tables(features).pooled

    def _tables(self) -> list[Tensor]:
        return [each.detach() for each in self.tables.parameters()]


class OnBareModule(GraphTrainer):
    def _build(self, shape: Shape) -> None:
        super()._build(shape)
        options = {"learning_rate": LEARNING_RATE, "eps": _EPS}
        self.tables = training.module_for(
            fbgemm, shape, self.bags, training.ROWWISE, self.device, **options
        )

    def pool(self, features: Any) -> Tensor:
        return self.tables(features.values(), features.offsets().long())

    def _tables(self) -> list[Tensor]:
        return self.tables.split_embedding_weights()
