"""What the modules share: an engine that follows their parameters, and is made anew for a copy."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from serrate.nn import _compiled, _distributed, _lookup
from serrate.nn._engine import Engine, grouped, is_native, is_transformed
from serrate.nn._lookup import Call, Ids
from serrate.nn._registry import register


class TableModule(nn.Module):
    _engine: Engine

    def check(self) -> None:
        """Waits for the GPU, and raises if a call so far has had a bad id or bad offsets.

        The next call or `step()` does the same without the wait. So this serves the last batch of
        an evaluation, and the replays of a CUDA graph.
        """
        for device in {weight.device for weight in self._weights() if weight.is_cuda}:
            torch.cuda.synchronize(device)
        self._engine.raise_faults()

    def _weights(self) -> list[Tensor]:
        raise NotImplementedError

    def _weights_to_trace(self) -> list[Tensor]:
        return self._weights()

    def _new_engine(self) -> Engine:
        raise NotImplementedError

    def _start(self) -> None:
        self._engine = self._new_engine()
        register(self)
        _distributed.watch_for_wrappers()

    def _plan(self) -> tuple[list[Tensor], list[list[int]]]:
        """Returns the tables, and each lookup's features, of which PyTorch's own ops have none."""
        if torch.compiler.is_compiling():
            weights = self._weights_to_trace()
            # A table that the graph computes needs its gradient from the graph.
            can_keep = all(
                is_native(each) and (isinstance(each, nn.Parameter) or not each.requires_grad)
                for each in weights
            )
            if is_transformed() or not can_keep:
                if self._engine.keyed and not is_transformed():
                    raise RuntimeError("the tables beside a keyed one must be ordinary parameters")
                return self._weights(), []
            return weights, grouped(self._engine.readers, weights)
        weights = self._weights()
        if is_transformed():
            return weights, []
        with self._engine.clock:
            self._engine.follow(weights)
        return weights, self._engine.groups

    def _look_up(
        self,
        number: int,
        weights: Sequence[Tensor],
        ids: Ids,
        sample_weights: Tensor | None,
        output_shape: Sequence[int],
        dtype: torch.dtype,
        counts: Sequence[int] | None = None,
    ) -> Tensor:
        engine = self._engine
        if not torch.compiler.is_compiling():
            with engine.clock:
                call = engine.call_of(Call, number, weights, ids, torch.is_grad_enabled(), counts)
                return _lookup.look_up(call, ids, sample_weights, dtype)
        given = [None if table in engine.untraced else each for table, each in enumerate(weights)]
        traced = _compiled.Traced(number, given, ids, output_shape, dtype)
        return _compiled.look_up(engine.handle, traced, sample_weights)

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(
            "torch.jit.script cannot compile this module. Use torch.export or torch.jit.trace"
        )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_engine"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()

    def _replicate_for_data_parallel(self) -> "TableModule":
        """`DataParallel` runs its replicas at once, each on its own device."""
        replica: TableModule = super()._replicate_for_data_parallel()
        replica._engine = self._new_engine()
        return replica
