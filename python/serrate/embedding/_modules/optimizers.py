"""The fused optimizers, and their hyper-parameters on the device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from serrate._core.torch_internals import current_stream_address, is_capturing
from serrate.embedding._modules.enums import EmbOptimType, WeightDecayMode
from serrate.embedding._modules.ops import new_step

PER_ROW, PER_COLUMN = True, False
#: The code of the optimizer that leaves a sparse gradient.
NONE = 0
#: Its place in a step.
_MAX_GRADIENT = 10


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
    EmbOptimType.NONE: Optimizer(NONE),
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


class _Default(float):
    """Tells a default from the same number that a caller has given."""


DEFAULT_MOMENTUM: float = _Default(0.9)


def refuse_dropped(optimizer: EmbOptimType, args: OptimizerArgs) -> None:
    """Raises for a setting that would change the update if the optimizer's formula had it."""
    mode, name = WeightDecayMode(args.weight_decay_mode), optimizer.name
    is_rowwise = optimizer == EmbOptimType.EXACT_ROWWISE_ADAGRAD
    if optimizer == EmbOptimType.LARS_SGD:
        modes = [WeightDecayMode.NONE, WeightDecayMode.L2]
    elif OPTIMIZERS[optimizer].counts_steps:
        modes = [WeightDecayMode.NONE, WeightDecayMode.DECOUPLE]
    else:
        modes = [WeightDecayMode.L2, WeightDecayMode.DECOUPLE] if is_rowwise else []
    if args.weight_decay and not modes:
        raise ValueError(
            f"{name} has no weight decay, got weight_decay={args.weight_decay}. Leave it out, or "
            "use ADAM, or EXACT_ROWWISE_ADAGRAD with a weight_decay_mode"
        )
    if args.weight_decay and mode not in modes:
        raise ValueError(
            f"{name} applies weight_decay={args.weight_decay} only with the weight_decay_mode "
            f"{modes[0].name} or {modes[1].name}, got {mode.name}"
        )
    if optimizer == EmbOptimType.EXACT_SGD and args.momentum:
        raise ValueError(
            f"{name} has no momentum, got momentum={args.momentum}. Leave it out, or use LARS_SGD"
        )
    if args.max_norm > 0 and not is_rowwise:
        raise ValueError(
            f"{name} caps no norm, got max_norm={args.max_norm}. Leave it out, or use "
            "EXACT_ROWWISE_ADAGRAD"
        )


def without_dropped(optimizer: EmbOptimType, args: OptimizerArgs) -> OptimizerArgs:
    """Arguments that `refuse_dropped` accepts, and that give the same updates."""
    if optimizer == EmbOptimType.EXACT_ROWWISE_ADAGRAD:
        return args if args.weight_decay_mode else args._replace(weight_decay=0.0)
    args = args._replace(max_norm=0.0, weight_decay_mode=int(WeightDecayMode.NONE))
    if optimizer == EmbOptimType.LARS_SGD or OPTIMIZERS[optimizer].counts_steps:
        return args
    return args._replace(weight_decay=0.0, momentum=0.0)


def with_scaled_clipping(step: Tensor, factor: Tensor) -> Tensor:
    scaled = step.clone()
    scaled[_MAX_GRADIENT] *= factor.to(step.device)
    return scaled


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
        self._on_device = torch.tensor(self._floats(self.args), dtype=torch.float32, device=device)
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
        changes = zip(self._floats(self.args), self._floats(args), strict=True)
        for position, (old, new) in enumerate(changes):
            if old != new:
                self._send(position, new)
        self.args = args

    @property
    def on_device(self) -> Tensor:
        return self._on_device

    @contextmanager
    def around_use(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Sends a write to `learning_rate_tensor` at once, since a replayed graph calls nothing."""
        yield
        self.learning_rate()

    def current_step(self) -> Tensor:
        """A copy of the settings, for the backward pass of the forward pass that is running."""
        self.learning_rate()
        # Steps on one stream share a copy until a setting changes, which saves a launch.
        stream = None
        if self._on_device.is_cuda:
            if is_capturing():
                return new_step(self._on_device, None, False)
            stream = current_stream_address(self._on_device.get_device())
        if (step := self._steps.get(stream)) is None:
            step = self._steps[stream] = new_step(self._on_device, None, False)
        return step

    def _send_learning_rate(self, rate: float) -> None:
        self._send(0, rate)
        self._learning_rate, self._rounded_rate = rate, self.learning_rate_tensor.item()

    def _send(self, position: int, value: float) -> None:
        """Callers note a value only once it is sent, so an interrupted change can be repeated."""
        self._steps.clear()
        self._on_device[position].fill_(value)

    def _floats(self, args: OptimizerArgs) -> list[float]:
        """The fields of `Settings` in `csrc/embedding/backward/step.cuh`."""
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
