"""Patches the functions in which TorchRec would lose state or train wrongly on fused tables."""

import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any, NamedTuple

from serrate._core import imports
from serrate._switch.torchrec import parameters, script_classes, step_counts, tables


class _Patch(NamedTuple):
    module: str
    #: The functions to replace, each as `function` or `Class.method`.
    targets: tuple[str, ...]
    #: Their replacement, which gets the original in front of the arguments.
    wrapper: Callable[..., Any]
    #: What the patch does, for the warning about a version that lacks a target.
    purpose: str


_FREEZING = "freezes single tables"
_COUNTING = "keeps Adam's step count in checkpoints"
_PATCHES = (
    _Patch(
        "torchrec.distributed.batched_embedding_kernel",
        ("_gen_named_parameters_by_table_fused", "_gen_named_parameters_by_table_dense"),
        parameters.freezable_slices,
        f"{_FREEZING}, and flushes the row cache for them",
    ),
    _Patch(
        "torchrec.distributed.embeddingbag",
        ("ShardedEmbeddingBagCollection.__init__",),
        parameters.keeping_frozen,
        _FREEZING,
    ),
    _Patch(
        "torchrec.distributed.embedding",
        ("ShardedEmbeddingCollection.__init__",),
        parameters.keeping_frozen,
        _FREEZING,
    ),
    _Patch(
        "torchrec.modules.fused_embedding_modules",
        tuple(
            f"FusedEmbedding{kind}Collection.{method}"
            for kind in ("Bag", "")
            for method in ("__init__", "__setstate__")
        ),
        parameters.with_freezable_weights,
        _FREEZING,
    ),
    _Patch("torchrec.optim.keyed", ("KeyedOptimizer.state_dict",), step_counts.saving, _COUNTING),
    _Patch(
        "torchrec.optim.keyed", ("KeyedOptimizer.load_state_dict",), step_counts.loading, _COUNTING
    ),
    _Patch(
        "torch.distributed.checkpoint.default_planner",
        ("create_default_local_load_plan",),
        step_counts.planning_without_absent,
        "loads checkpoints that have no step count",
    ),
    _Patch(
        "torchrec.distributed.mc_embedding_modules",
        ("BaseShardedManagedCollisionEmbeddingCollection.__init__",),
        tables.evicting_by_feature,
        "evicts rows from the right table",
    ),
    _Patch(
        "torchrec.distributed.model_parallel",
        ("DMPCollection.sync",),
        tables.after_a_flush,
        "flushes the row cache before replicas are averaged",
    ),
    _Patch(
        "torchrec.distributed.utils",
        ("_convert_weights",),
        tables.converting_in_place,
        "converts tables in host memory",
    ),
    _Patch(
        "torchrec.distributed.utils",
        ("EmbeddingQuantizationUtils._recalculate_torch_state",),
        tables.keeping_weights,
        "keeps the weights of tables that are cast back",
    ),
    _Patch(
        "torchrec.pt2.utils",
        ("register_fake_classes", "deregister_fake_classes"),
        script_classes.only_with_fbgemm,
        "exports quantised models without FBGEMM",
    ),
)


@cache
def patch_on_import() -> None:
    for patch in _PATCHES:
        imports.after_import(patch.module, partial(_apply, patch))


def _apply(patch: _Patch, module: ModuleType) -> None:
    for target in patch.targets:
        class_name, _, name = target.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        if (original := getattr(owner, name, None)) is None:
            warnings.warn(
                f"this version of {patch.module} has no {target}, through which serrate "
                f"{patch.purpose}. If you rely on that, use a version that serrate's migration "
                "page lists",
                stacklevel=1,
            )
        else:
            setattr(owner, name, _wrapped(original, patch.wrapper))


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return wrapped
