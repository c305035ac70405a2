"""Each optimizer's arguments, its states, and its nearest one in PyTorch."""

from typing import Any

from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT
from torch.optim.sgd import sgd

from serrate.optim._base import Group, TableOptimizer
from serrate.optim._state import Slot


class SGD(TableOptimizer):
    """`torch.optim.SGD`, without `dampening`. Momentum and decay move only looked-up rows."""

    _counts_dense_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        **others: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults, others)

    def _slots(self, group: Group) -> list[Slot]:
        return [Slot("momentum_buffer")] if group["momentum"] else []

    def _native(self, group: Group) -> tuple[str, dict[str, Any]]:
        settings = {
            "momentum": group["momentum"],
            "l2_decay": group["weight_decay"],
            "nesterov": group["nesterov"],
        }
        return "MOMENTUM_SGD" if group["momentum"] else "EXACT_SGD", settings

    def _update_dense(
        self, group: Group, params: list[Tensor], states: list[list[Tensor]], **options: Any
    ) -> None:
        gradients, *buffers = states
        momenta: list[Any] = buffers[0] if buffers and group["momentum"] else [None] * len(params)
        options |= {name: group[name] for name in ("lr", "momentum", "weight_decay", "maximize")}
        has_sparse = any(gradient.is_sparse for gradient in gradients)
        sgd(
            params,
            gradients,
            momenta,
            has_sparse,
            dampening=0,
            nesterov=group.get("nesterov", False),
            **options,
        )


class LarsSGD(SGD):
    """SGD with momentum, in which a row's step is `eta` times its norm over its gradient's.

    Other parameters get `torch.optim.SGD`'s update.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.9,
        eta: float = 1e-3,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **others: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "eta": eta,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        TableOptimizer.__init__(self, params, defaults, others)

    def _slots(self, group: Group) -> list[Slot]:
        return [Slot("momentum_buffer")]

    def _native(self, group: Group) -> tuple[str, dict[str, Any]]:
        return "LARS_SGD", {name: group[name] for name in ("momentum", "eta", "weight_decay")}


class Adagrad(TableOptimizer):
    """`torch.optim.Adagrad`. A row decays when it is looked up."""

    _is_rowwise = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **others: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "eps": eps,
            "maximize": maximize,
        }
        super().__init__(params, defaults, others)

    def _slots(self, group: Group) -> list[Slot]:
        return [Slot("sum", self._is_rowwise, group["initial_accumulator_value"])]

    def _native(self, group: Group) -> tuple[str, dict[str, Any]]:
        name = "EXACT_ROWWISE_ADAGRAD" if self._is_rowwise else "EXACT_ADAGRAD"
        return name, {"eps": group["eps"], "l2_decay": group["weight_decay"]}

    def _update_dense(
        self, group: Group, params: list[Tensor], states: list[list[Tensor]], **options: Any
    ) -> None:
        gradients, sums, counts = states
        options |= {
            name: group[name] for name in ("lr", "lr_decay", "weight_decay", "eps", "maximize")
        }
        has_sparse = any(gradient.is_sparse for gradient in gradients)
        adagrad(params, gradients, sums, counts, has_sparse_grad=has_sparse, **options)


class RowWiseAdagrad(Adagrad):
    """Adagrad with one sum for each row of a table, which adds the mean of its squared gradient.

    Other parameters get `torch.optim.Adagrad`'s update.
    """

    _is_rowwise = True


class Adam(TableOptimizer):
    """`torch.optim.Adam`, without `amsgrad`. A row and its moments move when it is looked up."""

    _name, _is_rowwise = "ADAM", False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **others: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, others)

    def _slots(self, group: Group) -> list[Slot]:
        return [Slot("exp_avg"), Slot("exp_avg_sq", self._is_rowwise)]

    def _native(self, group: Group) -> tuple[str, dict[str, Any]]:
        beta1, beta2 = map(float, group["betas"])
        decay = "weight_decay" if group["decoupled_weight_decay"] else "l2_decay"
        return self._name, {
            "beta1": beta1,
            "beta2": beta2,
            "eps": group["eps"],
            decay: group["weight_decay"],
        }

    def _update_dense(
        self, group: Group, params: list[Tensor], states: list[list[Tensor]], **options: Any
    ) -> None:
        gradients, means, squares, counts = states
        if any(gradient.is_sparse for gradient in gradients):
            raise RuntimeError(
                "Adam does not support sparse gradients. Use serrate.nn's modules for those tables"
            )
        names = "lr", "eps", "weight_decay", "maximize", "decoupled_weight_decay"
        options |= {name: group[name] for name in names}
        beta1, beta2 = group["betas"]
        adam(
            params,
            gradients,
            means,
            squares,
            [],
            counts,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            **options,
        )


class AdamW(Adam):
    """`torch.optim.AdamW`, without `amsgrad`. A row decays when it is looked up."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **others: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **others
        )


class PartialRowWiseAdam(Adam):
    """Adam with one second moment for each row of a table.

    Other parameters get `torch.optim.Adam`'s update.
    """

    _name, _is_rowwise = "PARTIAL_ROWWISE_ADAM", True


class LAMB(AdamW):
    """AdamW in which a row's step has the length of `lr` times its norm.

    Other parameters get `torch.optim.AdamW`'s update.
    """

    _name = "LAMB"


class PartialRowWiseLAMB(LAMB):
    """LAMB with one second moment for each row of a table."""

    _name, _is_rowwise = "PARTIAL_ROWWISE_LAMB", True
