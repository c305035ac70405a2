"""Every private name of PyTorch that serrate uses. A new torch can break only this file.

Where a public name does the same more slowly, it takes over if the private one is gone. The hooks
that `nn.Module` offers its subclasses, such as `_apply` and `_buffers`, do not count as private.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.library import Library
from torch.utils import _foreach_utils, _pytree

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def _faster(name: str, public: FunctionT) -> FunctionT:
    return getattr(_C, name, public)


# Tensors.

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
register_pytree_node = _pytree.register_pytree_node
MappingKey = _pytree.MappingKey
without_subclass_overrides = _C.DisableTorchFunctionSubclass
#: An assertion that may depend on symbolic sizes. Its message is a function.
check = torch._check
storage_at_address: Callable[[int, torch.device, int], Any] = (
    _C._construct_storage_from_data_pointer
)


#: Makes a tensor of a subclass, which has sizes but no memory.
make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass
#: C++ code that asks such a tensor for its memory then raises, and reads no null pointer.
refuse_data_pointer: Callable[[Tensor], None] = _C._set_throw_on_mutable_data_ptr
no_torch_function = _C._disabled_torch_function_impl


def allow_in_foreach_ops(subclass: type[Tensor]) -> None:
    """Otherwise `clip_grad_norm_` would take every gradient on its own if it met one of these."""
    _foreach_utils._foreach_supported_types.append(subclass)


def skip_gradients_of_integers(ctx: Any) -> None:
    """`backward` gets None for them. Zeros would cost a kernel, and leak if memory ran out."""
    ctx._materialize_non_diff_grads = False


def write_count(tensor: Tensor) -> int:
    return tensor._version


def _increment_versions(tensors: Sequence[Tensor]) -> None:
    torch.autograd.graph.increment_version(tensors)


increment_versions = _faster("_increment_version", _increment_versions)


# The dispatcher. An `op` is an overload, such as `torch.ops.serrate.offsets_range.default`.

has_kernel: Callable[[str, str], bool] = _C._dispatch_has_kernel_for_dispatch_key
all_op_names: Callable[[], list[str]] = _C._dispatch_get_all_op_names
schemas_named = _C._jit_get_schemas_for_operator
schema_of: Callable[[Any], torch.FunctionSchema] = attrgetter("_schema")
name_of: Callable[[Any], str] = attrgetter("_opname")
#: What calling an overload or its packet runs.
callable_of: Callable[[Any], Callable[..., Any]] = attrgetter("_op")


def direct_callable(op: Any) -> Callable[..., Any]:
    """Enters the dispatcher without searching every argument for a `__torch_function__`."""
    call_boxed = getattr(_C, "_dispatch_call_boxed", None)
    return partial(call_boxed, op._handle) if call_boxed else op._op


def keep_in_order(library: Library, name: str) -> None:
    """Makes compiled code keep every call of an op, and the order of the calls."""
    library._register_effectful_op(f"{library.ns}::{name}", EffectType.ORDERED)


def set_traced_decomposition(op: Any, decompose: Callable[..., Any]) -> None:
    """Only tracers look at this kernel, so eager calls cost no more."""
    op.py_kernels[_C.DispatchKey.CompositeImplicitAutograd] = decompose
    op._dispatch_cache.clear()


def unregister(library: Library) -> None:
    library._destroy()


# Autograd.

are_functorch_transforms_active = _C._are_functorch_transforms_active
below_autograd = _C._AutoDispatchBelowAutograd
#: The number of the backward pass that this thread runs, or -1.
current_pass_number = _C._current_graph_task_id
is_graph_retained = _C._autograd._get_current_graph_task_keep_graph
next_node_number = _C._autograd._get_sequence_nr
will_run_node: Callable[[Node], bool] = _C._will_engine_execute_node
call_after_backward_pass = torch.autograd.Variable._execution_engine.queue_callback


def _any_requires_grad(*args: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(args))


any_requires_grad = _faster("_any_requires_grad", _any_requires_grad)


def has_gradient_hooks(leaf: Tensor) -> bool:
    return bool(leaf._backward_hooks)


def has_accumulation_hooks(leaf: Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def is_forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def is_below_autograd() -> bool:
    return _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality)


def current_node_number() -> int | None:
    """The sequence number of the node that the backward pass is running, if any."""
    node = _C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def saved_tensor_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The pack and unpack hooks that are in force."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


# GradScaler.

unscale_and_find_overflow = torch._amp_foreach_non_finite_check_and_unscale_


def scale_of(scaler: Any) -> Tensor:
    return scaler._scale


UNSCALE_OP = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def optimizer_states_of(scaler: Any) -> dict[int, dict[str, Any]]:
    """What the scaler has found in this step, by the `id` of each optimizer."""
    return scaler._per_optimizer_states


# DistributedDataParallel.


def is_ddp_joining(wrapper: Any) -> bool:
    return bool(wrapper._join_config.enable)


def call_after_ddp_forward(wrapper: Any, hook: Callable[[Any, Any], None]) -> None:
    """Unlike a forward hook, this one also runs for `wrapper.forward()`. It gets the output."""
    vars(wrapper)["_post_forward"] = partial(_post_forward, wrapper, hook)


def _post_forward(wrapper: Any, hook: Callable[[Any, Any], None], output: Any) -> Any:
    hook(wrapper, output := type(wrapper)._post_forward(wrapper, output))
    return output


def give_ddp_an_idle_parameter(wrapper: Any, device: torch.device) -> None:
    """DDP cannot be built with nothing to reduce. It gets a parameter that no model has."""

    def parameters() -> tuple[list[Tensor], list[bool]]:
        del wrapper._build_params_for_reducer
        wrapper._assign_modules_buffers()
        return [torch.zeros(1, device=device, requires_grad=True)], [False]

    def names(_: object) -> dict[int, str]:
        del wrapper._build_debug_param_to_name_mapping
        return {0: "idle"}

    vars(wrapper).update(
        _build_params_for_reducer=parameters, _build_debug_param_to_name_mapping=names
    )


# ShardedTensor, which TorchRec and `torch.distributed.checkpoint` both know.


def is_sharded_tensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return module is not None and isinstance(value, module.ShardedTensor)


def sharded_by_rows(own: Tensor, starts: Sequence[int], group: Any) -> Tensor:
    """Rank `r` has the rows from `starts[r]` to below the next. The ranks need not communicate."""
    sharded_tensor = importlib.import_module("torch.distributed._shard.sharded_tensor")
    others, ranks = own.shape[1:], torch.distributed.get_process_group_ranks(group)
    shards = [
        sharded_tensor.ShardMetadata(
            [start, *[0] * len(others)], [end - start, *others], f"rank:{rank}/{own.device}"
        )
        for rank, (start, end) in zip(ranks, pairwise(starts), strict=True)
    ]
    whole = sharded_tensor.ShardedTensorMetadata(
        shards, torch.Size([starts[-1], *others]), sharded_tensor.TensorProperties(own.dtype)
    )
    local = sharded_tensor.Shard(own.contiguous(), shards[torch.distributed.get_rank(group)])
    build = sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata
    return build([local], whole, process_group=group)


# Tracing and compiling.

is_jit_tracing = _faster("_is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is true under `torch.compile` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_in_compiled_autograd() -> bool:
    # Importing the compiler just to ask would take seconds.
    compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
    return compiled_autograd is not None and compiled_autograd.in_compiled_autograd_region


def never_compiled(function: FunctionT) -> FunctionT:
    """Keeps the compiler out of a hook or a kernel, which it would trace if compiled code ran it.

    Unlike `torch.compiler.disable`, this neither imports the compiler nor slows a call.
    """
    frames: Any = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def making_real_tensors() -> AbstractContextManager[object]:
    """Suspends the fake tensor mode of a tracer."""
    return torch._subclasses.fake_tensor.unset_fake_temporarily()


def append_to_compile_cache_key(tag: str) -> None:
    config: Any = torch.compiler.config
    config.cache_key_tag += tag
    # Newer torch keeps that setting per thread, and other threads read one of these.
    entry = config._config["cache_key_tag"]
    entry.default += tag
    if isinstance(entry.env_value_default, str):
        entry.env_value_default += tag


# CUDA streams. A CPU build of torch lacks the private names.


def _current_stream(device_index: int) -> tuple[int, int, int]:
    """The stream's id, its device's index and its device's type."""
    stream = torch.cuda.current_stream(device_index)
    return stream.stream_id, stream.device_index, stream.device_type


def _current_stream_address(device_index: int) -> int:
    return torch.cuda.current_stream(device_index).cuda_stream


current_stream = _faster("_cuda_getCurrentStream", _current_stream)
current_stream_address = _faster("_cuda_getCurrentRawStream", _current_stream_address)
is_capturing = _faster("_cuda_isCurrentStreamCapturing", torch.cuda.is_current_stream_capturing)
