"""One lookup, from its forward pass to its gradients and its update."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd.graph import Node

from serrate._core.torch_internals import (
    increment_versions,
    is_capturing,
    is_graph_retained,
    never_compiled,
    will_run_node,
)
from serrate.embedding._modules import ops
from serrate.embedding._modules.backward_pass import BackwardPass
from serrate.embedding._modules.cache import Pin
from serrate.embedding._modules.engine import CallArgs, Engine
from serrate.embedding._modules.ops import Batch, CacheArgs, Gradient, Located, Report, Weights
from serrate.embedding._modules.optimizers import with_scaled_clipping
from serrate.embedding._modules.storage import is_frozen, version_of
from serrate.embedding._modules.tracing import is_repeated_pass
from serrate.embedding._ops.cache import seed_for

_WITHOUT_CACHE = nullcontext(ops.NO_CACHE)


class Call:
    """Eager autograd, compiled graphs and exported programs all run their lookups through this."""

    #: The hyper-parameters at the time of the forward pass.
    step: Tensor | None = None
    is_stochastic = False
    _pin: Pin | None = None
    #: The pass in which activation checkpointing has repeated this call.
    _repeated_in: BackwardPass | None = None
    #: These three serve the gradient of per-sample weights.
    _batch_to_read: Batch | None = None
    _kept_rows: Tensor | None = None
    _versions: list[int] | None = None
    #: Only a compiled graph keeps its batch here, since it has no other place for it.
    batch: Batch

    def __init__(self, engine: Engine, args: CallArgs) -> None:
        self.engine, self.args = engine, args
        self.weights = Weights(args.parts.dev_weights, args.parts.uvm_weights)

    def begin(self) -> "Call":
        """Runs outside autograd's own forward, which would hide the caller's grad mode."""
        engine = self.engine
        engine.report_earlier_faults()
        if engine.is_fused:
            if is_repeated_pass():
                engine.history.check_repeated_call()
                self._repeated_in = BackwardPass.outermost()
            else:
                engine.history.note_call()
        return self

    def forward(self, batch: Batch, output: Tensor | None) -> Tensor:
        """With an `output`, the result is empty."""
        engine, args = self.engine, self.args
        if engine.faults is None:
            report = Report(engine.is_fatal, None, None)
        else:
            report = Report(engine.is_fatal, args.fault_count, engine.faults.word)
        layout, weights, dtype = args.layout, self.weights, args.output_dtype
        if engine.cache is None:
            return ops.look_up(layout, batch, weights, ops.NOT_LOCATED, report, dtype, output)
        with engine.cache.for_forward(batch) as (located, self._pin):
            return ops.look_up(layout, batch, weights, located, report, dtype, output)

    def prepare_backward(self, batch: Batch, weights_need_gradient: bool) -> None:
        if (optimizer := self.engine.optimizer) is not None:
            self.step = optimizer.current_step()
            self.is_stochastic = optimizer.args.stochastic_rounding
        if weights_need_gradient and self.engine.is_fused:
            self._batch_to_read, self._versions = batch, self._current_versions()
            self.engine.history.readers.add(self)

    def keep_rows(self) -> None:
        batch, self._batch_to_read = self._batch_to_read, None
        if batch is not None and self._versions == self._current_versions():
            with self._cache() as cache:
                self._kept_rows = ops.kept_rows(self.args.layout, batch, self.weights, cache)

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
        if self.engine.is_dense:
            of_tables = ops.dense_gradient(
                self.args.layout, batch, Gradient(gradient, None), self.args.source
            )
        elif self.engine.is_sparse:
            of_tables = self._sparse_gradient(gradient, batch)
        elif accumulator is not None and self._still_trains() and _is_asked_for(accumulator):
            self._backward_pass().add(FusedUpdate(self, gradient, batch))
            if self.args.source.is_cuda and is_capturing():
                # Autograd waits for the source's stream, which joins a capture only if it gets a
                # gradient. The source is empty on a GPU, so this costs nothing.
                of_tables = torch.zeros_like(self.args.source)
        return of_tables, of_weights

    def _still_trains(self) -> bool:
        """Like any parameter, a table may be frozen after the forward pass."""
        return self.args.source.requires_grad and not is_frozen(self.weights.uvm_weights)

    def _sample_weight_gradients(self, of_output: Tensor, batch: Batch) -> Tensor:
        kept = ops.NOT_LOCATED
        if (rows := self._kept_rows) is not None:
            kept = Located(rows, torch.arange(len(rows), device=rows.device))
        elif self._versions not in (None, self._current_versions()):
            raise RuntimeError(
                "the tables have been modified by an inplace operation since the forward pass, but "
                "the gradient of per_sample_weights needs its rows. Write to them after backward()"
            )
        args, gradient = self.args, self._still_scaled(of_output)
        with self._cache() if rows is None else _WITHOUT_CACHE as cache:
            result = ops.sample_weight_gradients(
                args.layout, batch, gradient, self.weights, cache, kept, args.feature_requires_grad
            )
        if not is_graph_retained():
            self._batch_to_read = self._kept_rows = None
        return result

    def _sparse_gradient(self, of_output: Tensor, batch: Batch) -> Tensor:
        args, table, flag = self.args, self.args.source, self.engine.lost_rows
        assert flag is not None
        gradient = self._still_scaled(of_output)
        keys, rows = ops.sparse_gradient(
            args.layout, batch, gradient, args.total_unique_indices, flag.word
        )
        # Spare rows are zero. They repeat the first id, or an optimizer might move another row.
        keys = keys.masked_fill(keys == len(table), 0)
        ids = torch.maximum(keys, keys[:1])[None]
        return torch.sparse_coo_tensor(ids, rows, table.shape, check_invariants=False)

    def update(self, gradient: Gradient, batch: Batch) -> None:
        engine, layout, parts = self.engine, self.args.layout, self.args.parts
        engine.history.note_update()
        seed = seed_for(parts.dev_weights, torch.float32, self.is_stochastic)
        optimizer, is_trained = engine.optimizer_code, engine.is_trained
        with self._cache(self._pin) as cache:
            ops.update(layout, batch, gradient, parts, cache, optimizer, seed, is_trained)
        increment_versions([buffer for buffer in parts if buffer is not None])

    def _cache(self, to_release: Pin | None = None) -> AbstractContextManager[CacheArgs]:
        cache = self.engine.cache
        return _WITHOUT_CACHE if cache is None else cache.for_backward(to_release)

    def _backward_pass(self) -> BackwardPass:
        outer = self._repeated_in
        return BackwardPass.current() if outer is None or outer.has_ended else outer

    def _still_scaled(self, of_output: Tensor) -> Gradient:
        """This gradient's results stay scaled until a `GradScaler` meets them in an optimizer."""
        if self.step is None or (scale := self._backward_pass().scale) is None:
            return Gradient(of_output, self.step)
        return Gradient(of_output, with_scaled_clipping(self.step, scale.factor))

    def _current_versions(self) -> list[int]:
        return [
            version_of(buffer) for buffer in (self.weights.dev_weights, self.weights.uvm_weights)
        ]


class FusedUpdate:
    """An update that waits for the end of its backward pass."""

    def __init__(self, call: Call, gradient: Tensor, batch: Batch) -> None:
        self._call, self._batch, self._step = call, batch, call.step
        self.gradient = gradient

    def count(self, overflow: Tensor | None) -> None:
        count = self._call.args.step_count
        if count is not None and self._step is not None:
            self._step = ops.count_step(self._step, count)
            if overflow is not None:
                count.sub_(overflow.to(count))

    def apply(self, overflow: Tensor | None) -> None:
        batch = self._batch
        if overflow is not None:
            # The host does not know whether to skip it, so all ids may become padding.
            ids = batch.indices
            batch = batch._replace(indices=ids.masked_fill(overflow.to(ids.device), -1))
        self._call.update(Gradient(self.gradient, self._step), batch)


def _is_asked_for(accumulator: Node) -> bool:
    """It is not if `torch.autograd.grad` or `backward(inputs=...)` names only other tensors."""
    try:
        return will_run_node(accumulator)
    except RuntimeError as error:
        # That is how PyTorch answers for one of the inputs of `torch.autograd.grad`.
        if "autograd.grad()" in str(error):
            return True
        raise
