"""Optimizers that give the tables of `serrate.nn` one fused update, in `step()`.

They have the arguments and the defaults of `torch.optim`. In a table, only rows that were looked up
move, as with `torch.optim.SparseAdam`. Any other parameter gets PyTorch's nearest update.
"""

from serrate.optim._optimizers import (
    LAMB,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    LarsSGD,
    PartialRowWiseAdam,
    PartialRowWiseLAMB,
    RowWiseAdagrad,
)

__all__ = [
    "LAMB",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "LarsSGD",
    "PartialRowWiseAdam",
    "PartialRowWiseLAMB",
    "RowWiseAdagrad",
]

# Pickles then name the classes as users do, wherever their code moves.
for _name in __all__:
    globals()[_name].__module__ = __name__
