"""One lookup, from its forward pass to its gradients and its update."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from serrate._core.torch_internals import (
    increment_versions,
    is_graph_retained,
    never_compiled,
    will_run_node,
)
from serrate.embedding._modules import ops, optimizers
from serrate.embedding._modules.backward_pass import BackwardPass
from serrate.embedding._modules.cache import Claim
from serrate.embedding._modules.layout import without_alignment
from serrate.embedding._modules.lookup import DENSE, Batch, Lookup, Tensors
from serrate.embedding._modules.storage import is_frozen, version_of
from serrate.embedding._ops.cache import seed_for


class Call:
    """Eager autograd, compiled graphs and exported programs all run their lookups through this."""

    _step: Tensor | None = None
    _is_stochastic = False
    _claim: Claim | None = None
    #: The pass in which activation checkpointing has repeated this call.
    _repeated_in: BackwardPass | None = None
    #: These serve the gradient of per-sample weights.
    _batch_to_read: Batch | None = None
    _kept_rows: Tensor | None = None
    _versions: list[int] | None = None
    #: A compiled graph has no other place to keep it.
    batch: Batch

    def __init__(self, lookup: Lookup, tensors: Tensors) -> None:
        self.lookup, self.tensors = lookup, tensors

    def begin(self) -> "Call":
        """Outside autograd's own forward, which would hide the caller's grad mode."""
        lookup = self.lookup
        lookup.check_alarms()
        if lookup.optimizer > 0:
            if ops.is_repeated_pass():
                lookup.history.check_repeated_call()
                self._repeated_in = BackwardPass.outermost()
            else:
                lookup.history.note_call()
        return self

    def forward(self, batch: Batch, output_dtype: int, output: Tensor | None) -> Tensor:
        """With an `output`, the result is empty."""
        lookup, (_, buffers, _, fault_count) = self.lookup, self.tensors
        ids, offsets, segments, size, sample_weights, _, _, _ = batch
        alarm = None if lookup.faults is None else lookup.faults.word
        # fmt: off
        arguments = (
            buffers[0], buffers[1], lookup.features, lookup.shape, ids, offsets, segments,
            sample_weights, output_dtype, size, output, lookup.is_fatal, fault_count, alarm,
        )
        # fmt: on
        if lookup.cache is None:
            return ops.look_up_rows(*arguments, ())
        bags = ids, offsets, segments, size
        with lookup.cache.for_forward(bags, lookup.reports_faults) as (cache, self._claim):
            return ops.look_up_rows(*arguments, cache)

    def prepare_backward(self, batch: Batch, weights_need_gradient: bool) -> None:
        if (settings := self.lookup.settings) is not None:
            self._step = settings.current_step()
            self._is_stochastic = settings.args.stochastic_rounding
        if weights_need_gradient and self.lookup.optimizer > 0:
            self._batch_to_read, self._versions = batch, self._current_versions()
            self.lookup.history.readers.add(self)

    def set_step(self, step: Tensor, is_stochastic: bool) -> None:
        self._step, self._is_stochastic = step, is_stochastic

    def keep_rows(self) -> None:
        batch, self._batch_to_read = self._batch_to_read, None
        if batch is not None and self._versions == self._current_versions():
            arguments = *self._request(batch), batch.output_size, self.tensors.buffers[:2]
            self._kept_rows = self._with_cache(ops.kept_rows, *arguments)

    @never_compiled
    def backward(
        self,
        gradient: Tensor,
        batch: Batch,
        trains: bool,
        accumulator: Node | None,
        weights_need_gradient: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Returns the gradients of the tables and of the per-sample weights.

        A fused update needs the `accumulator`, which is autograd's node for the source.
        """
        of_tables = of_weights = None
        if weights_need_gradient:
            of_weights = self._sample_weight_gradients(gradient, batch)
        if not trains:
            return None, of_weights
        if self.lookup.optimizer == DENSE:
            arguments = gradient, None, *self._request(batch), batch.sample_weights
            of_tables = ops.dense_gradient(*arguments, self.tensors.source)
        elif self.lookup.optimizer == optimizers.NONE:
            of_tables = self._sparse_gradient(gradient, batch)
        elif accumulator is not None and self._still_trains() and _is_asked_for(accumulator):
            self._backward_pass().add(FusedUpdate(self, gradient, batch))
        return of_tables, of_weights

    def _still_trains(self) -> bool:
        """As for any parameter, to freeze it after the forward pass is in time."""
        source, buffers = self.tensors[:2]
        return source.requires_grad and not is_frozen(buffers[1])

    def _sample_weight_gradients(self, gradient: Tensor, batch: Batch) -> Tensor:
        arguments = gradient, self._scaled_step(), *self._request(batch), self.tensors.buffers[:2]

        def compute(cache: list[Tensor]) -> Tensor:
            return ops.sample_weight_gradients(*arguments, cache, batch.feature_requires_grad)

        if (rows := self._kept_rows) is not None:
            result = compute([rows, torch.arange(len(rows), device=rows.device)])
        elif self._versions in (None, self._current_versions()):
            result = self._with_cache(compute)
        else:
            raise RuntimeError(
                "the tables have been modified by an inplace operation since the forward pass, but "
                "the gradient of per_sample_weights needs its rows. Write to them after backward()"
            )
        if not is_graph_retained():
            self._batch_to_read = self._kept_rows = None
        return result

    def _sparse_gradient(self, gradient: Tensor, batch: Batch) -> Tensor:
        table, alarm = self.tensors.source, self.lookup.lost_rows
        assert alarm is not None
        arguments = gradient, self._scaled_step(), *self._request(batch), batch.sample_weights
        keys, rows = ops.sparse_gradient(*arguments, table, batch.num_distinct, alarm.word)
        # Spare rows are zero. They repeat the first id, or an optimizer might move another row.
        keys = keys.masked_fill(keys == len(table), 0)
        ids = torch.maximum(keys, keys[:1])[None]
        return torch.sparse_coo_tensor(ids, rows, table.shape, check_invariants=False)

    def update(self, gradient: Tensor, batch: Batch, step: Tensor | None) -> None:
        lookup, buffers = self.lookup, self.tensors.buffers
        lookup.history.note_update()
        seed = seed_for(buffers[0], torch.float32, self._is_stochastic)
        arguments = gradient, step, *self._request(batch), batch.sample_weights, lookup.optimizer
        parts = buffers[:2], buffers[2:4], buffers[4:]
        if lookup.cache is None:
            ops.update_rows(*arguments, *parts, [], seed, lookup.is_trained)
        else:
            with lookup.cache.for_backward(self._claim) as cache:
                ops.update_rows(*arguments, *parts, cache, seed, lookup.is_trained)
        increment_versions(buffers)

    def _request(self, batch: Batch) -> tuple[Any, ...]:
        """The fields of `Request` in `src/embedding/backward/mod.rs`."""
        lookup = self.lookup
        # The host cannot see where a caller has placed the results.
        shape = without_alignment(lookup.shape) if batch.is_placed else lookup.shape
        bags = batch.ids, batch.offsets, batch.segments
        return lookup.tables, lookup.features, shape, *bags, lookup.reports_faults

    def _with_cache(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        if self.lookup.cache is None:
            return function(*arguments, [])
        with self.lookup.cache.for_backward(None) as cache:
            return function(*arguments, cache)

    def _backward_pass(self) -> BackwardPass:
        outer = self._repeated_in
        return BackwardPass.current() if outer is None or outer.has_ended else outer

    def _scaled_step(self) -> Tensor | None:
        """For a gradient that stays scaled, until a `GradScaler` meets it in an optimizer."""
        if self._step is None or (scale := self._backward_pass().scale) is None:
            return self._step
        return optimizers.with_scaled_clipping(self._step, scale.factor)

    def _current_versions(self) -> list[int]:
        return [version_of(buffer) for buffer in self.tensors.buffers[:2]]


class FusedUpdate:
    """An update that waits for the end of its backward pass."""

    def __init__(self, call: Call, gradient: Tensor, batch: Batch) -> None:
        self._call, self._batch, self._step = call, batch, call._step
        self.gradient = gradient

    def count(self, overflow: Tensor | None) -> None:
        count = self._call.tensors.step_count
        if count is not None and self._step is not None:
            self._step = ops.new_step(self._step, count, True)
            if overflow is not None:
                count.sub_(overflow.to(count))

    def apply(self, overflow: Tensor | None) -> None:
        batch = self._batch
        if overflow is not None:
            # The host does not know whether to skip it, so all ids may become padding.
            batch = batch._replace(ids=batch.ids.masked_fill(overflow.to(batch.ids.device), -1))
        self._call.update(self.gradient, batch, self._step)


def _is_asked_for(accumulator: Node) -> bool:
    """Not if `torch.autograd.grad` or `backward(inputs=...)` names only other tensors."""
    try:
        return will_run_node(accumulator)
    except RuntimeError as error:
        # That is how PyTorch answers for one of the inputs of `torch.autograd.grad`.
        if "autograd.grad()" in str(error):
            return True
        raise
