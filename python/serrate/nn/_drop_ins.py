"""`torch.nn.Embedding` and `EmbeddingBag` on serrate's kernels."""

from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from serrate.nn import _inputs
from serrate.nn._base import TableModule
from serrate.nn._engine import Engine
from serrate.nn._gradient import KeptGradient
from serrate.nn._lookup import Ids, Padding, Reader
from serrate.nn._specs import check_width


class _DropIn(TableModule):
    weight: Tensor
    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_width("embedding_dim", self.embedding_dim)
        self._start()

    def __setattr__(self, name: str, value: Any) -> None:
        is_refused = (
            (name == "max_norm" and value is not None)
            or (name == "scale_grad_by_freq" and value)
            or (name == "mode" and value == "max")
        )
        if is_refused:
            kind = type(self).__name__
            raise NotImplementedError(
                f"serrate.nn.{kind} does not offer {name}={value!r}. Use torch.nn.{kind}"
            )
        if name == "padding_idx" and value is not None and value < 0:
            value += self.num_embeddings
        super().__setattr__(name, value)
        if name in ("mode", "padding_idx") and "_engine" in vars(self):
            self._start()

    def _weights(self) -> list[Tensor]:
        return [self.weight]

    def _start(self) -> None:
        super()._start()
        _serve_sparse_adam()


class Embedding(_DropIn, nn.Embedding):
    """`torch.nn.Embedding`, whose table `serrate.optim` trains with a fused update.

    `max_norm` and `scale_grad_by_freq` are refused. The gradient is never dense, whatever
    `sparse` is.
    """

    @wraps(nn.Embedding.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        weights, groups = self._plan() if isinstance(input, Tensor) else ([], [])
        if not groups:
            return nn.Embedding.forward(self, input)
        if input.is_nested:
            ids, offsets = _inputs.unnested("the input", input)
            return torch.nested.nested_tensor_from_jagged(self.forward(ids), offsets)
        (weight,) = weights
        _inputs.check_indices("the input", "ids", input, weight.device)
        shape = [input.numel(), weight.shape[1]]
        rows = self._look_up(0, weights, Ids([input], [None], [0], 1), None, shape, weight.dtype)
        return rows.view(*input.shape, shape[1])

    def _new_engine(self) -> Engine:
        return Engine(self, [Reader("the input", 0, None)], Padding(None, self.padding_idx))


class EmbeddingBag(_DropIn, nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, whose table `serrate.optim` trains with a fused update.

    `mode="max"`, `max_norm` and `scale_grad_by_freq` are refused. The gradient is never dense,
    whatever `sparse` is.
    """

    @wraps(nn.EmbeddingBag.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        weights, groups = self._plan() if isinstance(input, Tensor) else ([], [])
        if not groups:
            return nn.EmbeddingBag.forward(self, input, offsets, per_sample_weights)
        (weight,) = weights
        ids, per_sample_weights = _inputs.of_embedding_bag(
            self, weight.device, input, offsets, per_sample_weights
        )
        return self._look_up(
            0, weights, ids, per_sample_weights, [ids.batch_size, weight.shape[1]], weight.dtype
        )

    def _new_engine(self) -> Engine:
        if self.mode not in ("sum", "mean"):
            raise ValueError(f"mode must be 'sum' or 'mean', got {self.mode!r}")
        reader = Reader("the input", 0, "sum" if self.mode == "sum" else "mean")
        return Engine(self, [reader], Padding(self.padding_idx))


@cache
def _serve_sparse_adam() -> None:
    register_optimizer_step_pre_hook(_make_gradients_sparse)


def _make_gradients_sparse(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """`SparseAdam` alone among PyTorch's optimizers takes no other kind of gradient."""
    if isinstance(optimizer, torch.optim.SparseAdam):
        for weight in (each for group in optimizer.param_groups for each in group["params"]):
            if isinstance(weight.grad, KeptGradient):
                weight.grad = weight.grad.read().to_sparse(1)
