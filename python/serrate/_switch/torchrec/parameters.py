"""TorchRec shows each table as a parameter that is only a view. These make it act for the table."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from torch import Tensor, nn

from serrate.embedding._modules.dense import DenseTableBatchedEmbeddingBagsCodegen
from serrate.embedding._modules.split import SplitTableBatchedEmbeddingBagsCodegen
from serrate.embedding._modules.watched import Watched, unwatched


class _Freezable(Tensor):
    """A parameter whose `requires_grad` freezes its table.

    Autograd's own flag stays as it is: it cannot be set on a view, and no lookup reads it.
    """

    def requires_grad_(self, mode: bool = True) -> Tensor:
        self.requires_grad = mode
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.data.as_subclass(Tensor), self.requires_grad).__reduce_ex__(
            protocol
        )


class _FusedTable(_Freezable):
    module: SplitTableBatchedEmbeddingBagsCodegen
    #: The module's tables that this one consists of. Sharding by columns makes several.
    numbers: list[int]

    @property
    def requires_grad(self) -> bool:
        return self.numbers[0] not in self.module._optimizer.frozen_tables

    @requires_grad.setter
    def requires_grad(self, is_trainable: bool) -> None:
        self.module._engine.set_trainable(self.numbers, is_trainable)


class _DenseTable(_Freezable):
    """It freezes by hiding its gradient, because optimizers skip a parameter without one."""

    _is_frozen = False

    @property
    def requires_grad(self) -> bool:
        return not self._is_frozen

    @requires_grad.setter
    def requires_grad(self, is_trainable: bool) -> None:
        was_frozen, self._is_frozen = self._is_frozen, not is_trainable
        # Nobody has cleared its part of the module's gradient in the meantime.
        if was_frozen and (gradient := self.grad) is not None:
            gradient.zero_()

    @property
    def grad(self) -> Tensor | None:
        return None if self._is_frozen else super().grad

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if not self._is_frozen:
            inspect.getattr_static(type(self).__bases__[-1], "grad").__set__(self, gradient)


@cache
def _class_of(*bases: type) -> type:
    *_, theirs = bases

    def deepcopy(table: Tensor, memo: dict[int, Any]) -> Tensor:
        if theirs is nn.Parameter:
            return nn.Parameter(table.detach().clone(), table.requires_grad)
        return vars(theirs)["__deepcopy__"](table, memo)

    return type(theirs.__name__, bases, {"__deepcopy__": deepcopy})


def _mix_into(parameter: object, *ours: type) -> None:
    bases: tuple[Any, ...] = *ours, type(parameter)
    parameter.__class__ = _class_of(*bases)


def _acting_for(
    module: SplitTableBatchedEmbeddingBagsCodegen, numbers: list[int], parameter: Any
) -> Any:
    buffer = getattr(module, module._layout.parts[0].buffer_of(numbers[0]))
    if isinstance(buffer, Watched):
        _mix_into(parameter, _FusedTable, Watched)
        parameter.watcher = buffer.watcher
    else:
        _mix_into(parameter, _FusedTable)
    parameter.module, parameter.numbers = module, numbers
    return parameter


def freezable_slices(
    generate: Callable[..., Any], *args: Any, **kwargs: Any
) -> Iterator[tuple[str, Tensor]]:
    arguments = inspect.signature(generate).bind(*args, **kwargs).arguments
    module, configs = arguments["emb_module"], arguments["config"].embedding_tables
    for name, parameter in generate(*args, **kwargs):
        if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
            numbers = [number for number, config in enumerate(configs) if config.name == name]
            _acting_for(module, numbers, parameter)
        elif isinstance(module, DenseTableBatchedEmbeddingBagsCodegen):
            _mix_into(parameter, _DenseTable)
        yield name, parameter


def _tables_of(collection: Any) -> Any:
    """Returns a module for each table's name, whose `weight` is the table."""
    return getattr(collection, "embedding_bags", getattr(collection, "embeddings", {}))


def keeping_frozen(build: Callable[..., None], sharded: Any, *args: Any, **kwargs: Any) -> None:
    """Sharding makes new parameters, and forgets which of the old ones were frozen."""
    build(sharded, *args, **kwargs)
    source = inspect.signature(build).bind(sharded, *args, **kwargs).arguments["module"]
    for name, table in _tables_of(source).items():
        if not table.weight.requires_grad and name in _tables_of(sharded):
            _tables_of(sharded)[name].weight.requires_grad_(False)


def with_freezable_weights(
    build: Callable[..., None], fused: Any, *args: Any, **kwargs: Any
) -> None:
    """This also runs for a copy, whose weights would otherwise view nothing that trains."""
    build(fused, *args, **kwargs)
    for configs, lookup in zip(fused._key_to_tables.values(), fused._emb_modules, strict=True):
        if isinstance(module := lookup._emb_module, SplitTableBatchedEmbeddingBagsCodegen):
            views = module.split_embedding_weights()
            for number, (config, view) in enumerate(zip(configs, views, strict=True)):
                table = _tables_of(fused)[config.name]
                table.weight = _acting_for(module, [number], nn.Parameter(unwatched(view)))
