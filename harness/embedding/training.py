"""Modules, batches and a float64 model for the training tests."""

from dataclasses import dataclass, replace

import pytest
import torch

from harness.embedding.lookups import int8_values
from harness.support import assert_same_bits
from serrate import _reference
from serrate.embedding import (
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    SplitTableBatchedEmbeddingBagsCodegen,
    WeightDecayMode,
)

NUM_ROWS = 40
FUSED = [
    OptimType.EXACT_SGD,
    OptimType.EXACT_ADAGRAD,
    OptimType.EXACT_ROWWISE_ADAGRAD,
    OptimType.ADAM,
    OptimType.PARTIAL_ROWWISE_ADAM,
    OptimType.LAMB,
    OptimType.PARTIAL_ROWWISE_LAMB,
    OptimType.LARS_SGD,
]
# Exact in float32, and large enough to matter. With this eps, no update hangs on a sum's rounding.
HYPER = {
    "learning_rate": 0.25,
    "eps": 0.125,
    "weight_decay": 0.0625,
    "beta1": 0.75,
    "beta2": 0.875,
    "momentum": 0.5,
    "eta": 0.375,
}


def hyper_parameters(optimizer, options=()):
    """Without those that the optimizer refuses."""
    options = dict(options)
    decays = optimizer.name not in ("NONE", "EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD")
    refused = [] if decays or options.get("weight_decay_mode") else ["weight_decay"]
    refused += ["momentum"] * (optimizer.name == "EXACT_SGD")
    return {name: value for name, value in HYPER.items() if name not in refused} | options


every_optimizer = pytest.mark.parametrize("optimizer", FUSED, ids=str)
every_pooling = pytest.mark.parametrize("pooling", PoolingMode, ids=lambda mode: mode.name)


def specs(dims, device, rows=NUM_ROWS, locations=None):
    rows = [rows] * len(dims) if isinstance(rows, int) else rows
    if locations is None and device == "cpu":
        return [
            (*table, EmbeddingLocation.HOST, ComputeDevice.CPU)
            for table in zip(rows, dims, strict=True)
        ]
    locations = locations or [EmbeddingLocation.DEVICE] * len(dims)
    return [(*table, ComputeDevice.CUDA) for table in zip(rows, dims, locations, strict=True)]


def split(dims, device, optimizer=OptimType.EXACT_SGD, rows=NUM_ROWS, locations=None, **options):
    """The same arguments give the same weights, on any device."""
    module = SplitTableBatchedEmbeddingBagsCodegen(
        specs(dims, device, rows, locations),
        device=device,
        optimizer=optimizer,
        **hyper_parameters(optimizer, options),
    )
    generator = torch.Generator().manual_seed(1)
    for table, dim in zip(module.split_embedding_weights(), dims, strict=True):
        values = torch.randn(len(table), dim, generator=generator)
        is_int8 = module.weights_precision == SparseType.INT8
        table.copy_(
            torch.ops.serrate.FloatToFused8BitRowwiseQuantized(values) if is_int8 else values
        )
    return module


def dense(dims, device, rows=NUM_ROWS, **options):
    tables = [spec[:2] for spec in specs(dims, device, rows)]
    return DenseTableBatchedEmbeddingBagsCodegen(tables, use_cpu=device == "cpu", **options)


def state_of(module):
    return [tensor.clone() for tensor in module.state_dict().values()]


def assert_same_state(module, other):
    assert_same_bits(state_of(module), state_of(other))


@dataclass
class Batch:
    ids: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None = None
    batch_sizes: list | None = None

    @classmethod
    def random(cls, module, batch_size=9, max_length=5, is_weighted=False, batch_sizes=None):
        """It leaves the last rows of each table alone."""
        sizes = (
            [sum(of) for of in batch_sizes]
            if batch_sizes
            else [batch_size] * len(module.feature_table_map)
        )
        lengths = [torch.randint(max_length + 1, (size,)) for size in sizes]
        rows = [module.embedding_specs[table][0] for table in module.feature_table_map]
        ids = [
            torch.randint(max(count - 3, 1), (int(of.sum()),))
            for count, of in zip(rows, lengths, strict=True)
        ]
        ids, offsets = torch.cat(ids), _reference.complete_cumsum(torch.cat(lengths))
        weights = torch.randn(len(ids)) if is_weighted else None
        return cls(ids, offsets, weights, batch_sizes).to(module.current_device)

    def to(self, device):
        weights = None if self.weights is None else self.weights.detach().to(device)
        return replace(
            self, ids=self.ids.to(device), offsets=self.offsets.to(device), weights=weights
        )

    def through(self, module, **options):
        if self.batch_sizes:
            options["batch_size_per_feature_per_rank"] = self.batch_sizes
        return module(self.ids, self.offsets, self.weights, **options)


def bags(*ids, device):
    """One for each id."""
    return torch.tensor(ids, device=device), torch.arange(len(ids) + 1, device=device)


def table_of(module):
    return module.split_embedding_weights()[0].clone()


def gradient_for(output):
    """The same on any device, and for any number of draws before."""
    values = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    return values.to(output)


def step(module, batch, **options):
    output = batch.through(module, **options)
    output.backward(gradient_for(output))
    return output.detach()


def values_of(module):
    tables = [table.cpu() for table in module.split_embedding_weights()]
    return [int8_values(t) if t.dtype == torch.uint8 else t.double() for t in tables]


class Model:
    """A module in float64, with autograd's gradients and the optimizers' formulas."""

    def __init__(self, module):
        self.module, self.tables, self.count = module, values_of(module), 0
        self.states = [[0, 0] for _ in self.tables]

    def gradients(self, batch, output_gradient=None, limit=None):
        """Returns the output, the gradient of each table and of the weights, and the rows used."""
        batch, feature_tables = batch.to("cpu"), self.module.feature_table_map
        tables = [table.clone().requires_grad_() for table in self.tables]
        weights = torch.ones(len(batch.ids)) if batch.weights is None else batch.weights
        weights, lengths = weights.double().requires_grad_(), batch.offsets.diff()
        sizes = batch.batch_sizes or [[len(lengths) // len(feature_tables)]] * len(feature_tables)
        used = [torch.zeros(len(table), dtype=torch.bool) for table in tables]

        start, parts = int(batch.offsets[0]), []
        for table, counts in zip(
            feature_tables, lengths.split([sum(of) for of in sizes]), strict=True
        ):
            ids, factors = (each[start : start + counts.sum()] for each in (batch.ids, weights))
            start += len(ids)
            used[table][ids[ids >= 0]] = True
            rows = torch.cat([tables[table], torch.zeros(1, tables[table].shape[1])])[ids]
            if self.module.pooling_mode != PoolingMode.NONE:
                sums = rows.new_zeros(len(counts), rows.shape[1])
                rows = sums.index_add(0, torch.repeat_interleave(counts), rows * factors[:, None])
            if self.module.pooling_mode == PoolingMode.MEAN:
                rows = rows / counts.clamp(min=1)[:, None]
            parts.append(rows)

        if batch.batch_sizes:
            by_rank = zip(
                *(part.split(of) for part, of in zip(parts, sizes, strict=True)), strict=True
            )
            output = torch.cat([block.flatten() for blocks in by_rank for block in blocks])
        else:
            output = torch.cat(parts, int(self.module.pooling_mode != PoolingMode.NONE))
        given = gradient_for(output.float()) if output_gradient is None else output_gradient
        given = given.cpu().double()
        output.backward(given if limit is None else given.clamp(-limit, limit))
        return output.detach(), [table.grad for table in tables], weights.grad, used

    def step(self, batch, output_gradient=None):
        args = self.module.optimizer_args
        limit = args.max_gradient if args.gradient_clipping else None
        output, gradients, of_weights, used = self.gradients(batch, output_gradient, limit)
        self.count += 1
        for table, (gradient, rows) in enumerate(zip(gradients, used, strict=True)):
            old = self.tables[table], *self.states[table]
            new = self.update(gradient, *old)
            self.tables[table], *self.states[table] = (
                after if isinstance(after, int) else torch.where(rows[:, None], after, before)
                for after, before in zip(new, old, strict=True)
            )
        return output, of_weights

    def update(self, g, w, m, v):
        def norm(x):
            return x.norm(dim=1, keepdim=True)

        def mean(x):
            return x.mean(1, keepdim=True)

        kind, args = self.module.optimizer.name, self.module.optimizer_args
        lr, eps, decay = self.module.get_learning_rate(), args.eps, args.weight_decay
        if kind == "EXACT_SGD":
            return w - lr * g, m, v
        if kind == "EXACT_ADAGRAD":
            m = m + g**2
            return w - lr * g / (m.sqrt() + eps), m, v
        if kind == "EXACT_ROWWISE_ADAGRAD":
            mode = args.weight_decay_mode
            m = m + mean((g + decay * w * (mode == WeightDecayMode.L2)) ** 2)
            a = lr / (m.sqrt() + eps)
            w = (1 - [0, a, lr][mode] * decay) * w - a * g
            return w * (args.max_norm / norm(w)).clamp(max=1) if args.max_norm else w, m, v
        if kind == "LARS_SGD":
            a = lr * args.eta * norm(w) / (norm(g) + decay * norm(w))
            m = args.momentum * m + a * (g + decay * w)
            return w - m, m, v
        m = args.beta1 * m + (1 - args.beta1) * g
        v = args.beta2 * v + (1 - args.beta2) * (mean(g**2) if "ROWWISE" in kind else g**2)
        c1, c2 = 1 - args.beta1**self.count, 1 - args.beta2**self.count
        u = m / c1 / ((v / c2).sqrt() + eps) + decay * w
        return w - lr * (norm(w) / norm(u) if "LAMB" in kind else 1) * u, m, v

    def assert_matches(self, tolerance=1e-5):
        assert_close(values_of(self.module), self.tables, tolerance)
        for ours, states in zip(self.module.split_optimizer_states(), self.states, strict=False):
            expected = [state.view(like.shape) for like, state in zip(ours, states, strict=False)]
            assert_close(ours, expected, tolerance)


def assert_close(actual, expected, tolerance=1e-5):
    """The default allows a few dozen roundings to float32 of values near 1."""
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance, check_device=False, check_dtype=False
    )


def assert_trains_as_in_float64(module, batches, tolerance=1e-5):
    model = Model(module)
    for batch in batches:
        assert_close(step(module, batch), model.step(batch)[0], tolerance)
        model.assert_matches(tolerance)
