"""Embedding tables with PyTorch's own habits. `serrate.optim` trains them.

`backward()` changes no table and makes no gradient of a table's size. It keeps the ids and the
output's gradient, and the optimizer's `step()` makes one fused update from all that was kept.
"""

from serrate.nn._drop_ins import Embedding, EmbeddingBag
from serrate.nn._keyed.clock import Clock
from serrate.nn._keyed.index import KeyIndex
from serrate.nn._keyed.table import KeyedWeight
from serrate.nn._quantized.modules import (
    QuantizedEmbedding,
    QuantizedEmbeddingBag,
    QuantizedEmbeddingTables,
    quantize,
)
from serrate.nn._result import Embeddings
from serrate.nn._specs import Feature, KeyedTable, Table
from serrate.nn._tables import EmbeddingTables
from serrate.nn._weight import TableWeight

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingTables",
    "Embeddings",
    "Feature",
    "KeyedTable",
    "QuantizedEmbedding",
    "QuantizedEmbeddingBag",
    "QuantizedEmbeddingTables",
    "Table",
    "quantize",
]

# Pickles then name the classes as users do, wherever their code moves.
for _class in (*map(globals().__getitem__, __all__), Clock, KeyIndex, KeyedWeight, TableWeight):
    _class.__module__ = __name__
