"""Opens what release 0.1.0 stored. Its pickles name private modules, and its programs private ops.

Unpickling imports `serrate` before any module under it, so the old names are in place when it asks.
"""

import sys
from collections import namedtuple
from itertools import pairwise
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from serrate import embedding, features
from serrate._core.no_derivative import refusing_derivatives
from serrate._core.registry import intercept_calls, python_op
from serrate._switch.fbgemm import codec, options
from serrate.embedding import (
    BoundsCheckMode,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    SparseType,
)
from serrate.embedding._modules import ops
from serrate.embedding._modules.layout import Layout, TablesConfig
from serrate.embedding._modules.optimizers import OPTIMIZERS, OptimizerArgs
from serrate.embedding._modules.split import STREAMING_BUFFERS

# Pickles.

#: The attributes of a module that are properties now, or that follow from its arguments.
_GONE = {
    *("_layout", "_parts", "_bounds_check_mode", "_descriptions", "_buffers_on_host", "_cache"),
    *("_optimizer", "_settings", "_overflow", "_buffer_names", "_cache_plan", "pooling_mode"),
    *("weights_precision", "weight_decay_mode", "stochastic_rounding"),
}


class _OldLayout(SimpleNamespace):
    def upgrade(self, state: dict[str, Any]) -> dict[str, Any]:
        """Turns a pickled module's state into today's."""
        weights, *states = state["_parts"]
        optimizer, plan = state.get("optimizer"), state.get("_cache_plan")
        optimizer = optimizer and EmbOptimType(optimizer)
        tables = {
            "specs": list(zip(self.rows, self.dims, weights.placements, strict=True)),
            "feature_table_map": self.table_of,
            "precision": SparseType.from_dtype(weights.dtype),
            "pooling_mode": self.pooling_mode,
            "bounds_check_mode": state["_bounds_check_mode"],
            "optimizer": optimizer,
            "states_on_host": any(
                len(part.shapes[0]) == 2 and EmbeddingLocation.DEVICE not in part.placements
                for part in states
            ),
            "enforce_hbm": optimizer is not None and "weights_uvm" not in state["_buffers_on_host"],
        }
        cache = plan and {
            "algorithm": state["cache_algorithm"],
            "sets": plan.num_sets,
            "precision": SparseType.from_dtype(plan.dtype),
            "prefetch_pipeline": plan._has_locks,
        }
        arguments = {
            "tables": tables,
            "optimizer": optimizer and _optimizer_of(optimizer, state),
            "cache": cache,
        }
        buffers = {
            name: each for name, each in state["_buffers"].items() if name not in STREAMING_BUFFERS
        }
        kept = {name: each for name, each in state.items() if name not in _GONE}
        return {"_printed_stats": [0] * 6, **kept, "_buffers": buffers, "arguments": arguments}


def _optimizer_of(optimizer: EmbOptimType, state: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the settings that had no effect, and that are refused now."""
    settings = state["_settings"]
    args = settings.args._asdict() | {"stochastic_rounding": state["stochastic_rounding"]}
    if optimizer != EmbOptimType.EXACT_ROWWISE_ADAGRAD:
        args |= {"max_norm": 0.0, "weight_decay_mode": 0}
    if optimizer == EmbOptimType.EXACT_SGD:
        args["momentum"] = 0.0
    if not (
        args["weight_decay_mode"]
        or optimizer == EmbOptimType.LARS_SGD
        or OPTIMIZERS[optimizer].counts_steps
    ):
        args["weight_decay"] = 0.0
    return {
        "optimizer": optimizer,
        "learning_rate": settings.learning_rate_tensor.item(),
        "args": args,
    }


def _classes_of(module: ModuleType) -> dict[str, type]:
    return {name: each for name, each in vars(module).items() if isinstance(each, type)}


_OLD_MODULES: dict[str, dict[str, type]] = {
    "serrate._packed": _classes_of(features),
    "serrate._switch.fbgemm_codec": _classes_of(codec),
    "serrate._switch.fbgemm_options": _classes_of(options),
    "serrate._tbe": {},
    **{f"serrate._tbe.{name}": _classes_of(embedding) for name in ("dense", "enums", "split")},
    "serrate._tbe.cache_plan": {"CachePlan": SimpleNamespace},
    "serrate._tbe.layout": {"Layout": _OldLayout, "Part": SimpleNamespace},
    "serrate._tbe.optimizers": {
        "Optimizer": namedtuple("Optimizer", "code states state_names counts_steps"),
        "OptimizerArgs": OptimizerArgs,
        "Settings": SimpleNamespace,
    },
}

for _name, _classes in _OLD_MODULES.items():
    # The import system asks a parent module for its path.
    vars(sys.modules.setdefault(_name, ModuleType(_name))).update(_classes, __path__=[])

# Programs. They only ever ran the forward pass.

_layouts: Any = WeakIdKeyDictionary()


def _layout_of(features: Tensor, dtype: torch.dtype) -> ops.LayoutArgs:
    """Reads the old matrix of features once, which waits for a GPU."""
    if (layouts := _layouts.setdefault(features, {})).get(dtype) is None:
        dim_offsets, placements, starts, rows, first_rows = features.tolist()
        dims = [end - start for start, end in pairwise(dim_offsets)]
        of_features = list(zip(first_rows, rows, starts, dims, placements, strict=False))
        tables = sorted(set(of_features))
        config = TablesConfig(
            specs=[(rows, dim, location) for _, rows, _, dim, location in tables],
            feature_table_map=[*map(tables.index, of_features)],
            precision=SparseType.from_dtype(dtype),
            pooling_mode=PoolingMode.SUM,
            bounds_check_mode=BoundsCheckMode.WARNING,
        )
        layouts[dtype] = Layout(config).on_device(features.device)
    return layouts[dtype]


def _batch_of(old: SimpleNamespace) -> ops.Batch:
    first_bags, starts = old.segments or (None, None)
    is_placed, reports_faults = old.vbe_output is not None, old.is_fatal or old.alarm is not None
    *_, pooling_mode = old.shape
    return ops.Batch(
        old.indices,
        old.offsets,
        old.per_sample_weights,
        first_bags,
        starts,
        old.vbe_output_size,
        is_placed,
        pooling_mode,
        reports_faults,
    )


_FORWARD = (
    "_embedding_forward(Tensor dev_weights, Tensor uvm_weights, Tensor features, int[] shape, "
    "Tensor indices, Tensor offsets, Tensor[] segments, Tensor? per_sample_weights, "
    "int output_dtype, SymInt vbe_output_size, Tensor(a!)? vbe_output, bool is_fatal, "
    "Tensor(b!) warning, Tensor? alarm, Tensor[] cache) -> Tensor"
)
_FORWARD_NAMES = [argument.name for argument in torch.parse_schema(_FORWARD).arguments]


def _fake_forward(*args: Any) -> Tensor:
    old = SimpleNamespace(**dict(zip(_FORWARD_NAMES, args, strict=True)))
    total_dim, max_dim, *_ = old.shape
    return ops.output_like(_batch_of(old), old.features[0], total_dim, max_dim, old.output_dtype)


@python_op(_FORWARD, _fake_forward)
def _forward(*args: Any) -> Tensor:
    old = SimpleNamespace(**dict(zip(_FORWARD_NAMES, args, strict=True)))
    weights = ops.Weights(old.dev_weights, old.uvm_weights)
    layout = _layout_of(old.features, max(old.dev_weights, old.uvm_weights, key=Tensor.numel).dtype)
    report = ops.Report(old.is_fatal, None if old.alarm is None else old.warning, old.alarm)
    return ops.look_up(
        layout, _batch_of(old), weights, ops.NOT_LOCATED, report, old.output_dtype, old.vbe_output
    )


def _unused_step(settings: Tensor, *rest: Any) -> Tensor:
    """The programs made a step for a backward pass that they did not have."""
    return settings.new_zeros(len(settings) + 2)


_SOURCES = "dev_weights", "uvm_weights", "per_sample_weights"
intercept_calls("_embedding_forward", refusing_derivatives("_embedding_forward", _SOURCES))
for _schema in (
    "_embedding_forward__step(Tensor settings, Tensor? iter, bool is_new) -> Tensor",
    "_embedding_forward__counted_step(Tensor settings, Tensor(a!) iter) -> Tensor",
):
    python_op(_schema, _unused_step)(_unused_step)
