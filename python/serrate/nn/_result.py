"""What `EmbeddingTables` returns."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from serrate._core.torch_internals import MappingKey, register_pytree_node


class Embeddings(dict[str, Tensor]):
    """Each feature's result, by its name."""

    #: All pooled features side by side, in the order of the module's `features`. Their results
    #: are views of this.
    pooled: Tensor


def embeddings_of(names: Iterable[str], results: Iterable[Tensor], pooled: Tensor) -> Embeddings:
    embeddings = Embeddings()
    for name, result in zip(names, results, strict=True):
        embeddings[name] = result
    embeddings.pooled = pooled
    return embeddings


def _flatten(embeddings: Embeddings) -> tuple[list[Tensor], list[str]]:
    return [*embeddings.values(), embeddings.pooled], list(embeddings)


def _flatten_with_keys(embeddings: Embeddings) -> tuple[list[tuple[Any, Tensor]], list[str]]:
    tensors, names = _flatten(embeddings)
    return list(zip(map(MappingKey, [*names, "pooled"]), tensors, strict=True)), names


def _unflatten(tensors: Iterable[Tensor], names: Any) -> Embeddings:
    *results, pooled = tensors
    return embeddings_of(names, results, pooled)


register_pytree_node(
    Embeddings,
    _flatten,
    _unflatten,
    serialized_type_name="serrate.nn.Embeddings",
    flatten_with_keys_fn=_flatten_with_keys,
)
