"""The fused optimizers, and their hyper-parameters on the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from serrate._ops.embedding.training import counted_step, new_step
from serrate._tbe.enums import EmbOptimType, WeightDecayMode

PER_ROW, PER_COLUMN = True, False


class Optimizer(NamedTuple):
    #: Its place in the enum of `src/embedding/backward/optimizers.rs`.
    code: int
    #: For momentum1 and momentum2, if it has them: whether a row has only one value.
    states: tuple[bool, ...] = ()
    #: What `get_optimizer_state` calls them.
    state_names: tuple[str, ...] | None = None
    counts_steps: bool = False


_MOMENTS = "exp_avg", "exp_avg_sq"

OPTIMIZERS = {
    EmbOptimType.NONE: Optimizer(0),
    EmbOptimType.EXACT_SGD: Optimizer(1, (), ()),
    EmbOptimType.EXACT_ADAGRAD: Optimizer(2, (PER_COLUMN,), ("sum",)),
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: Optimizer(3, (PER_ROW,), ("sum",)),
    EmbOptimType.ADAM: Optimizer(4, (PER_COLUMN, PER_COLUMN), _MOMENTS, True),
    EmbOptimType.PARTIAL_ROWWISE_ADAM: Optimizer(5, (PER_COLUMN, PER_ROW), _MOMENTS, True),
    EmbOptimType.LAMB: Optimizer(6, (PER_COLUMN, PER_COLUMN), _MOMENTS, True),
    EmbOptimType.PARTIAL_ROWWISE_LAMB: Optimizer(7, (PER_COLUMN, PER_ROW), _MOMENTS, True),
    EmbOptimType.LARS_SGD: Optimizer(8, (PER_COLUMN,)),
}


class OptimizerArgs(NamedTuple):
    stochastic_rounding: bool
    gradient_clipping: bool
    max_gradient: float
    max_norm: float
    eps: float
    beta1: float
    beta2: float
    weight_decay: float
    weight_decay_mode: int
    eta: float
    momentum: float
    #: Of global weight decay, so it has no effect.
    lower_bound: float = 0.0


class Settings:
    """Kernels read them from the device, so a captured or compiled step follows every change."""

    def __init__(self, learning_rate: float, args: OptimizerArgs, device: torch.device) -> None:
        self.args, self._learning_rate = args, float(learning_rate)
        self._allocate(device)

    def move_to(self, device: torch.device) -> None:
        self.learning_rate()  # Takes in a write to the tensor that is about to be replaced.
        self._allocate(device)

    def _allocate(self, device: torch.device) -> None:
        self.learning_rate_tensor = torch.tensor(
            self._learning_rate, dtype=torch.float32, device="cpu"
        )
        self._rounded_rate = self.learning_rate_tensor.item()
        self._on_device = torch.tensor(self._floats(), dtype=torch.float32, device=device)
        self._steps: dict[int | None, Tensor] = {}

    def learning_rate(self) -> float:
        """Also notices a write to `learning_rate_tensor`, which FBGEMM's users may make."""
        rate = self.learning_rate_tensor.item()
        if rate != self._rounded_rate:
            self._send_learning_rate(rate)
        return rate

    def set_learning_rate(self, rate: float) -> None:
        self.learning_rate()
        if rate != self._learning_rate:
            self.learning_rate_tensor.fill_(rate)
            self._send_learning_rate(float(rate))

    def set_args(self, args: OptimizerArgs) -> None:
        before, self.args = self._floats(), args
        for position, (old, new) in enumerate(zip(before, self._floats(), strict=True)):
            if old != new:
                self._send(position, new)

    def begin_step(self, count: Tensor | None) -> Tensor:
        """Adds a step to `count`, and returns a copy of the settings for its backward pass."""
        if torch.compiler.is_compiling():
            begin = torch.ops.serrate._embedding_forward__counted_step.default
            return self._new_step() if count is None else begin(self._on_device, count)
        self.learning_rate()
        return self._shared_step() if count is None else counted_step(self._on_device, count)

    def _new_step(self) -> Tensor:
        return new_step(self._on_device, None, False)

    def _shared_step(self) -> Tensor:
        """Uncounted steps on one stream share a copy until a setting changes, and save a launch."""
        stream = None
        if self._on_device.is_cuda:
            if torch.cuda.is_current_stream_capturing():
                return self._new_step()
            stream = torch._C._cuda_getCurrentRawStream(self._on_device.get_device())
        if stream not in self._steps:
            self._steps[stream] = self._new_step()
        return self._steps[stream]

    def _send_learning_rate(self, rate: float) -> None:
        self._learning_rate, self._rounded_rate = rate, self.learning_rate_tensor.item()
        self._send(0, rate)

    def _send(self, position: int, value: float) -> None:
        self._on_device[position].fill_(value)
        self._steps.clear()

    def _floats(self) -> list[float]:
        """The fields of `Settings` in `csrc/embedding/backward/step.cuh`."""
        args = self.args
        return [
            self._learning_rate,
            args.eps,
            args.beta1,
            args.beta2,
            args.weight_decay,
            args.weight_decay * (args.weight_decay_mode == WeightDecayMode.L2),
            args.weight_decay * (args.weight_decay_mode == WeightDecayMode.DECOUPLE),
            args.momentum,
            args.eta,
            args.max_norm,
            args.max_gradient if args.gradient_clipping else math.inf,
        ]
