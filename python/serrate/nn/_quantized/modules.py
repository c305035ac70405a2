"""A quantised counterpart for each module of tables, and the function that puts them in."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from serrate.nn import _inputs
from serrate.nn._drop_ins import Embedding, EmbeddingBag
from serrate.nn._keyed.table import KeyedWeight
from serrate.nn._lookup import Ids
from serrate.nn._quantized.rows import QuantizedRows, Stored
from serrate.nn._registry import modules_in
from serrate.nn._result import Embeddings, assembled, embeddings_of, split
from serrate.nn._specs import check_dtype
from serrate.nn._tables import EmbeddingTables

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def quantize(module: ModuleT, bits: int = 8, *, checks_programs: bool = True) -> ModuleT:
    """Returns a copy for serving, in which each value of serrate's tables takes 8 or 4 bits.

    Each row also has a float16 scale and bias. The copy is in evaluation mode, takes the same
    inputs, and has a complete `state_dict`. Hooks on the modules of tables are not copied.

    Args:
        module: An `EmbeddingTables`, `Embedding` or `EmbeddingBag`, or a model that has some.
        checks_programs: Whether a compiled or exported copy raises for a bad id or bad offsets,
            for which it waits for the GPU. Otherwise those read zeros there.
    """
    if bits not in (8, 4):
        raise ValueError(f"bits must be 8 or 4, got {bits}")
    if not (originals := modules_in(module)):
        raise ValueError(
            "there is no EmbeddingTables, Embedding or EmbeddingBag of serrate.nn to quantise"
        )
    replacements: dict[int, Any] = {}
    for original in originals:
        kind = next(
            (
                it
                for base, it in _COUNTERPARTS.items()
                if isinstance(original, base) and type(original).forward is base.forward
            ),
            None,
        )
        if kind is None:
            raise TypeError(
                f"{type(original).__name__} has a forward() of its own, which a quantised copy "
                "would lack. Make the tables its submodule, or load a sharded one into an "
                "EmbeddingTables"
            )
        with torch.no_grad():
            replacements[id(original)] = kind(original, bits=bits, checks_programs=checks_programs)
    # What is in the memo counts as copied, so the floats never are.
    return copy.deepcopy(module, replacements).eval()


class QuantizedEmbeddingTables(QuantizedRows):
    """What `quantize` makes of an `EmbeddingTables`."""

    def __init__(self, original: EmbeddingTables, **options: Any) -> None:
        tables, weights = [], original._weights()
        contents: list[tuple[Tensor, Tensor | None]] = []
        for name, weight in zip(original._names, weights, strict=True):
            spec, prefix = original[name].table, f"{name}."
            if isinstance(original[name], KeyedWeight):
                ids = original.ids(name)
                tables.append(Stored(prefix, len(ids), spec.dim, False, True, spec.padding_id))
                contents.append((weight[: len(ids)], ids))
            else:
                tables.append(Stored(prefix, len(weight), spec.dim, spec.place != "device"))
                contents.append((weight, None))
        dims, dtype = original._widths_and_dtype(weights)
        check_dtype("the dtype of the results", dtype)
        like = torch.empty(0, dtype=dtype, device=weights[0].device)
        super().__init__(tables, original._engine.readers, like, padding=-1, **options)
        self._names, self._dims = [*original._features], dims
        self._fill(contents)

    def forward(self, inputs: Any) -> Embeddings:
        readers, device = self._readers, self.weights.device
        is_one_batch = (
            len(self._groups) == 1
            and readers[0].pooling
            and not any(it.is_keyed for it in self._tables)
        )
        if _inputs.is_keyed(inputs) and is_one_batch and inputs.keys() == self._names:
            bags = _inputs.whole(inputs, readers[0].name, device)
            pooled = self._look_up(
                0, Ids([bags.ids], [bags.offsets], [], bags.batch_size), bags.weights
            )
            return embeddings_of(self._names, split(pooled, self._dims, 1), pooled)
        features = [
            bags._replace(ids=self._ids_to_rows(reader.table, bags.ids))
            for reader, bags in zip(
                readers, _inputs.features_of(self._names, readers, inputs, device), strict=True
            )
        ]
        outputs = [
            self._look_up(number, *_inputs.to_join([features[each] for each in group]))
            for number, group in enumerate(self._groups)
        ]
        return assembled(self._names, readers, features, self._groups, outputs, self._dims)


class _QuantizedDropIn(QuantizedRows):
    def __init__(self, original: Embedding | EmbeddingBag, **options: Any) -> None:
        weight, engine = original.weight, original._engine
        check_dtype("the dtype of the table", weight.dtype)
        table = Stored("", weight.shape[0], weight.shape[1])
        super().__init__([table], engine.readers, weight, padding=engine.padding.skipped, **options)
        self.num_embeddings, self.embedding_dim = weight.shape
        self.padding_idx = original.padding_idx
        self._fill([(weight, None)])


class QuantizedEmbedding(_QuantizedDropIn):
    """What `quantize` makes of an `Embedding`."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_nested:
            ids, offsets = _inputs.unnested("the input", input)
            return torch.nested.nested_tensor_from_jagged(self.forward(ids), offsets)
        _inputs.check_indices("the input", "ids", input, self.weights.device)
        return self._look_up(0, Ids([input], [None], [0], 1), None).view(
            *input.shape, self.embedding_dim
        )


class QuantizedEmbeddingBag(_QuantizedDropIn):
    """What `quantize` makes of an `EmbeddingBag`."""

    def __init__(self, original: EmbeddingBag, **options: Any) -> None:
        super().__init__(original, **options)
        self.mode, self.include_last_offset = original.mode, original.include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        device = self.weights.device
        return self._look_up(
            0, *_inputs.of_embedding_bag(self, device, input, offsets, per_sample_weights)
        )


_COUNTERPARTS: dict[Any, Any] = {
    EmbeddingTables: QuantizedEmbeddingTables,
    Embedding: QuantizedEmbedding,
    EmbeddingBag: QuantizedEmbeddingBag,
}
