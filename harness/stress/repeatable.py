"""Calls for `benches.soak` to repeat: every op alone, with its backward pass, and refused."""

from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from harness.samples import DIFFERENTIABLE, with_gradients
from harness.stress import mutations
from harness.stress.subjects import SUBJECTS, call_of
from harness.stress.trial import arguments_on
from harness.tensors import tensors_of


def _with_backward(op, args):
    args = tree_map_only(torch.Tensor, torch.detach, args)
    sources = with_gradients(args)

    def trained():
        return [result for result in tensors_of(op(*args)) if result.requires_grad]

    given = [torch.ones_like(result) for result in trained()]
    return lambda: torch.autograd.grad(trained(), sources, given, allow_unused=True)


def _is_refused(op, args):
    try:
        op(*args)
    except (RuntimeError, TypeError, ValueError):
        return True
    return False


def calls_on(device):
    """Returns the calls by name. They take no arguments."""
    calls = {}
    for subject in SUBJECTS:
        call = call_of(subject)
        args = list(arguments_on(device, call).values())
        calls[subject] = partial(call.op, *args)
        if subject in DIFFERENTIABLE:
            calls[f"{subject} with its backward pass"] = _with_backward(call.op, args)
        # A late argument is refused when the op holds the most.
        for _, spoilt in reversed(list(mutations.wrong_shapes(call))):
            refused = partial(_is_refused, call.op, list(arguments_on(device, spoilt).values()))
            if refused():
                calls[f"{subject}, refused,"] = refused
                break
    return calls
