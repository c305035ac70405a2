"""A module's fused optimizer, which keeps its hyper-parameters on the device."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from serrate._core.torch_internals import current_stream_address, is_capturing
from serrate._native import embedding as native
from serrate.embedding._modules.offered import refuse_unless
from serrate.embedding.enums import EmbOptimType, WeightDecayMode


class OptimizerKind(NamedTuple):
    code: int
    #: The names that `get_optimizer_state` gives its states.
    state_names: list[str] | None
    counts_steps: bool


KINDS = {name: OptimizerKind(**kind) for name, kind in sorted(native.optimizers().items())}
#: FBGEMM's modules have these.
OPTIMIZERS = {
    EmbOptimType[name]: kind for name, kind in KINDS.items() if name in EmbOptimType.__members__
}
_DECAY_MODES = WeightDecayMode.NONE, WeightDecayMode.L2, WeightDecayMode.DECOUPLE


class OptimizerArgs(NamedTuple):
    """The fields of FBGEMM's `OptimizerArgs` that our optimizers have."""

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
    #: Only global weight decay would read it.
    lower_bound: float = 0.0


def with_scaled_clipping(step: Tensor, factor: Tensor) -> Tensor:
    scaled = step.clone()
    scaled[native.MAX_GRADIENT] *= factor.to(step.device)
    return scaled


class FusedOptimizer:
    """Kernels read the settings from the device, so a captured step follows any change."""

    def __init__(
        self,
        optimizer: EmbOptimType,
        learning_rate: float,
        args: Mapping[str, Any],
        frozen_tables: Collection[int] = (),
    ) -> None:
        self._optimizer, self.kind = optimizer, OPTIMIZERS[optimizer]
        self.args, self._learning_rate = OptimizerArgs(**args), float(learning_rate)
        self.frozen_tables = frozenset(frozen_tables)
        self._floats = self._floats_of(self._learning_rate, self.args)
        self.learning_rate_tensor = torch.tensor(
            self._learning_rate, dtype=torch.float32, device="cpu"
        )
        self._rounded_rate = self.learning_rate_tensor.item()
        self.move_to(torch.device("cpu"))

    def arguments(self) -> dict[str, Any]:
        """Returns what a pickled module stores, from which the constructor makes this one again."""
        self.learning_rate()
        return {
            "optimizer": self._optimizer,
            "learning_rate": self._learning_rate,
            "args": self.args._asdict(),
            "frozen_tables": sorted(self.frozen_tables),
        }

    def move_to(self, device: torch.device) -> None:
        self.on_device = torch.tensor(self._floats, dtype=torch.float32, device=device)
        self._steps: dict[int | None, Tensor] = {}

    def learning_rate(self) -> float:
        """Also notices a write to `learning_rate_tensor`, which FBGEMM's users may make."""
        rate = self.learning_rate_tensor.item()
        if rate != self._rounded_rate:
            self._change(rate, self.args)
        return rate

    def set_learning_rate(self, rate: float) -> None:
        self.learning_rate()
        if rate != self._learning_rate:
            self.learning_rate_tensor.fill_(rate)
            self._change(float(rate), self.args)

    def set_args(self, args: OptimizerArgs) -> None:
        self.learning_rate()
        self._change(self._learning_rate, args)

    @contextmanager
    def around_use(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        """Sends a write to `learning_rate_tensor` at once, since a replayed graph calls nothing."""
        yield
        self.learning_rate()

    def current_step(self) -> Tensor:
        """Returns a copy of the settings, for the backward pass of the running forward pass."""
        self.learning_rate()
        # Steps on one stream share a copy until a setting changes, which saves a launch.
        stream = None
        if self.on_device.is_cuda:
            if is_capturing():
                return self.on_device.clone()
            stream = current_stream_address(self.on_device.get_device())
        if (step := self._steps.get(stream)) is None:
            step = self._steps[stream] = self.on_device.clone()
        return step

    def _floats_of(self, rate: float, args: OptimizerArgs) -> list[float]:
        refuse_unless("weight_decay_mode", WeightDecayMode(args.weight_decay_mode), _DECAY_MODES)
        return native.step_of(self._optimizer.name, rate, args)

    def _change(self, rate: float, args: OptimizerArgs) -> None:
        """A value is noted only once it is sent, so an interrupted change can be repeated."""
        for position, value in enumerate(self._floats_of(rate, args)):
            if value != self._floats[position]:
                self._steps.clear()
                self.on_device[position].fill_(value)
                self._floats[position] = value
        self.args, self._learning_rate = args, rate
        self._rounded_rate = self.learning_rate_tensor.item()
