"""What `EmbeddingTables` returns."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from serrate._core.torch_internals import MappingKey, register_pytree_node
from serrate.nn._inputs import Bags
from serrate.nn._lookup import Reader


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


def assembled(
    names: Iterable[str],
    readers: Sequence[Reader],
    features: list[Bags],
    groups: list[list[int]],
    outputs: list[Tensor],
    dims: list[int],
) -> Embeddings:
    """Takes each lookup's output. Unless only one is pooled, the pooled ones are copied."""
    blocks = []
    results: dict[int, Tensor] = {}
    for group, output in zip(groups, outputs, strict=True):
        is_pooled = readers[group[0]].pooling is not None
        sizes = [dims[each] if is_pooled else features[each].ids.numel() for each in group]
        results.update(zip(group, split(output, sizes, int(is_pooled)), strict=True))
        blocks += [output] if is_pooled else []
    numbers = [number for number, reader in enumerate(readers) if reader.pooling is not None]
    if len(blocks) == 1:
        (pooled,) = blocks
    elif numbers:
        pooled = torch.cat([results[number] for number in numbers], 1)
        views = split(pooled, [dims[number] for number in numbers], 1)
        results.update(zip(numbers, views, strict=True))
    else:
        pooled = results[0].new_empty(features[0].batch_size, 0)
    formed = [
        results[number] if reader.pooling else _in_form_of(bags, results[number])
        for number, (reader, bags) in enumerate(zip(readers, features, strict=True))
    ]
    return embeddings_of(names, formed, pooled)


def split(output: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
    return [output] if len(sizes) == 1 else output.split(list(sizes), dim)


def _in_form_of(bags: Bags, rows: Tensor) -> Tensor:
    if bags.is_nested:
        return torch.nested.nested_tensor_from_jagged(rows, bags.offsets)
    return rows.view(*bags.ids.shape, rows.shape[1])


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
