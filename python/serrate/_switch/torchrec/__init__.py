"""Mends the places where TorchRec would lose state or train wrongly on fused tables."""

import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any, NamedTuple

from serrate._switch import imports
from serrate._switch.torchrec import parameters, step_counts, tables


class _Mend(NamedTuple):
    module: str
    #: Each is a function, or a class and its method.
    targets: tuple[str, ...]
    #: It is called in their place, with the original in front of the arguments.
    wrapper: Callable[..., Any]
    purpose: str


_FREEZING = "freezes single tables"
_COUNTING = "keeps Adam's step count in checkpoints"
_MENDS = (
    _Mend(
        "torchrec.distributed.batched_embedding_kernel",
        ("_gen_named_parameters_by_table_fused", "_gen_named_parameters_by_table_dense"),
        parameters.freezable_slices,
        f"{_FREEZING}, and flushes the row cache for them",
    ),
    _Mend(
        "torchrec.distributed.embeddingbag",
        ("ShardedEmbeddingBagCollection.__init__",),
        parameters.keeping_frozen,
        _FREEZING,
    ),
    _Mend(
        "torchrec.distributed.embedding",
        ("ShardedEmbeddingCollection.__init__",),
        parameters.keeping_frozen,
        _FREEZING,
    ),
    _Mend(
        "torchrec.modules.fused_embedding_modules",
        tuple(
            f"FusedEmbedding{kind}Collection.{method}"
            for kind in ("Bag", "")
            for method in ("__init__", "__setstate__")
        ),
        parameters.with_freezable_weights,
        _FREEZING,
    ),
    _Mend("torchrec.optim.keyed", ("KeyedOptimizer.state_dict",), step_counts.saving, _COUNTING),
    _Mend(
        "torchrec.optim.keyed", ("KeyedOptimizer.load_state_dict",), step_counts.loading, _COUNTING
    ),
    _Mend(
        "torch.distributed.checkpoint.default_planner",
        ("create_default_local_load_plan",),
        step_counts.planning_without_absent,
        "loads checkpoints that have no step count",
    ),
    _Mend(
        "torchrec.distributed.mc_embedding_modules",
        ("BaseShardedManagedCollisionEmbeddingCollection.__init__",),
        tables.evicting_by_feature,
        "evicts rows from the right table",
    ),
    _Mend(
        "torchrec.distributed.model_parallel",
        ("DMPCollection.sync",),
        tables.after_a_flush,
        "flushes the row cache before replicas are averaged",
    ),
    _Mend(
        "torchrec.distributed.utils",
        ("_convert_weights",),
        tables.converting_in_place,
        "converts tables in host memory",
    ),
    _Mend(
        "torchrec.distributed.utils",
        ("EmbeddingQuantizationUtils._recalculate_torch_state",),
        tables.keeping_weights,
        "keeps the weights of tables that are cast back",
    ),
)


@cache
def mend_on_import() -> None:
    for mend in _MENDS:
        imports.after_import(mend.module, partial(_apply, mend))


def _apply(mend: _Mend, module: ModuleType) -> None:
    for target in mend.targets:
        class_name, _, name = target.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if (original := getattr(owner, name, None)) is None:
            warnings.warn(
                f"this version of {mend.module} has no {target}, through which serrate "
                f"{mend.purpose}. If you rely on that, use a version that serrate's migration page "
                "lists",
                stacklevel=1,
            )
        else:
            setattr(owner, name, _wrapped(original, mend.wrapper))


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped
