"""The step that all optimizers share."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from serrate._native import embedding as native
from serrate.embedding._modules.tracing import uncompiled
from serrate.nn import _ops
from serrate.nn._bank import Bank, Update
from serrate.nn._engine import is_native
from serrate.nn._gradient import KeptGradient, by_kept, contents_of
from serrate.nn._kept import Kept, is_captured_on
from serrate.nn._registry import table_identities
from serrate.nn._specs import DTYPES
from serrate.nn._term import Term
from serrate.optim._state import Slot, dense_state, step_count, table_state

Group = dict[str, Any]

#: These options of PyTorch's optimizers must keep their defaults.
_NOT_OFFERED = "dampening", "amsgrad", "differentiable"
#: These choose among PyTorch's kernels, which is of no account for the result.
_OF_NO_ACCOUNT = "foreach", "fused", "capturable"


class Scaling(NamedTuple):
    """What a `GradScaler` tells a step. Neither is read on the host."""

    #: The gradients are this many times too large.
    grad_scale: Tensor | None = None
    #: It is 1 if the step is to be skipped.
    found_inf: Tensor | None = None

    def to(self, device: torch.device) -> "Scaling":
        return Scaling(*(None if each is None else each.to(device).view(()) for each in self))


class TableOptimizer(torch.optim.Optimizer):
    """Tables that have always stepped together share one count of steps, and so one update."""

    _step_supports_amp_scaling = True
    #: Whether PyTorch's nearest optimizer keeps a count of steps.
    _counts_dense_steps = True

    def __init__(self, params: ParamsT, defaults: Group, others: Group) -> None:
        for name in others.keys() - {*_NOT_OFFERED, *_OF_NO_ACCOUNT}:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        self._check({**defaults, **others})
        self._tables: set[Tensor] = set()
        self._dense_banks: dict[Tensor, Bank] = {}
        super().__init__(params, defaults)

    def _slots(self, group: Group) -> list[Slot]:
        raise NotImplementedError

    def _native(self, group: Group) -> tuple[str, dict[str, Any]]:
        """Returns the name of the native optimizer, and its `Settings` but for the rate."""
        raise NotImplementedError

    def _update_dense(
        self, group: Group, params: list[Tensor], states: list[list[Tensor]], **options: Any
    ) -> None:
        """Calls PyTorch's function. `states` has the gradients, each slot, and then the counts."""
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        for name in _NOT_OFFERED:
            if group.get(name):
                raise NotImplementedError(f"serrate.optim does not offer {name}={group[name]!r}")
        for name in (
            "lr",
            "eps",
            "weight_decay",
            "momentum",
            "lr_decay",
            "initial_accumulator_value",
            "eta",
        ):
            value = group.get(name, 0)
            if not isinstance(value, Tensor) and not value >= 0:
                raise ValueError(f"{name} must be at least 0, got {value}")
        if "betas" in group and not (
            len(group["betas"]) == 2 and all(0 <= beta < 1 for beta in group["betas"])
        ):
            raise ValueError(f"betas must be two numbers from 0 to below 1, got {group['betas']}")
        if group.get("nesterov") and not group["momentum"]:
            raise ValueError("Nesterov momentum requires a momentum")

    def add_param_group(self, param_group: Group) -> None:
        """Makes the state at once, since a loader fills only what a `state_dict` has."""
        super().add_param_group(param_group)
        group, identities = self.param_groups[-1], table_identities()
        self._check(group)
        self._tables.update(
            each for each in group["params"] if id(each) in identities and _can_be_fused(each)
        )
        self._settle(group, [each for each in group["params"] if each.requires_grad])

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates every parameter that has a gradient. If this raises, it has changed nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        uncompiled(self._step)()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Each table gets a count of its own, since some formats refuse shared tensors."""
        saved = super().state_dict()
        saved["state"] = {
            key: {name: value.clone() if name == "step" else value for name, value in state.items()}
            for key, state in saved["state"].items()
        }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the `state_dict` of the optimizer of this name in `torch.optim`."""
        of_tables: dict[Tensor, dict[str, Any]] = {}

        def set_tables_aside(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            """PyTorch would give their states the table's dtype, in a GPU's memory."""
            states = dict(saved["state"])
            for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=False):
                slots = self._slots({**self.defaults, **saved_group})
                for weight, key in zip(group["params"], saved_group["params"], strict=False):
                    if weight in self._tables and (old := states.pop(key, None)):
                        new = {
                            slot.name: table_state(weight, slot, old.get(slot.name))
                            for slot in slots
                        }
                        of_tables[weight] = {"step": step_count(old), **new}
                    if missing := [
                        slot.name
                        for slot in slots
                        if step_count(state := saved["state"].get(key, {}))
                        and slot.name not in state
                    ]:
                        raise ValueError(
                            f"the state_dict is another optimizer's, since it lacks {missing}"
                        )
            return {**saved, "state": states}

        with self.register_load_state_dict_pre_hook(set_tables_aside):
            super().load_state_dict(state_dict)
        self.state.update(of_tables)
        for group in self.param_groups:
            group.update({**self.defaults, **group})
            self._settle(
                group,
                [each for each in group["params"] if each.requires_grad or each in self.state],
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tables": self._tables, "_dense_banks": {}}

    @torch.no_grad()
    def _step(self) -> None:
        work = [
            (group, [each for each in group["params"] if each.grad is not None])
            for group in self.param_groups
        ]
        for kept in by_kept(each.grad for _, params in work for each in params):
            kept.bank.raise_faults()
            kept.terms()
        for group, params in work:
            self._check(group)
            names = [slot.name for slot in self._slots(group)]
            if unready := [each for each in params if not self._is_ready(each, names)]:
                _refuse_in_capture(unready[0])
                self._settle(group, unready)

        found_inf = getattr(self, "found_inf", None)
        found_inf = found_inf.clamp(max=1) if isinstance(found_inf, Tensor) else None
        scaling = Scaling(getattr(self, "grad_scale", None), found_inf)
        for group, params in work:
            for count, tables in self._cohorts(
                group, [each for each in params if each in self._tables]
            ):
                self._step_tables(group, count, tables, scaling.to(count.device))
            self._step_dense(group, [each for each in params if each not in self._tables], scaling)

    def _is_ready(self, parameter: Tensor, names: Sequence[str]) -> bool:
        """It is not if it has moved, was frozen, or has a momentum now that it lacked."""
        state, is_table = self.state[parameter], parameter in self._tables
        if is_table or self._counts_dense_steps:
            names = [*names, "step"]
        if not all(name in state for name in names):
            return False
        return not names or (
            state[names[0]].device == parameter.device
            and (is_table or state[names[0]].dtype == parameter.dtype)
        )

    @torch.inference_mode(False)
    def _settle(self, group: Group, params: Iterable[Tensor]) -> None:
        """Gives each parameter its whole state, on its device."""
        counts: dict[tuple[int, torch.device], Tensor] = {}
        for parameter in params:
            state, device = self.state[parameter], parameter.device
            is_table, count = parameter in self._tables, step_count(state)
            for slot in self._slots(group):
                old = state.get(slot.name)
                if not is_table:
                    state[slot.name] = dense_state(parameter.detach(), slot, old)
                elif old is None or old.device != device:
                    state[slot.name] = table_state(parameter, slot, old)
            if is_table:
                if (count, device) not in counts:
                    counts[count, device] = torch.full((), count, dtype=torch.int64, device=device)
                state["step"] = counts[count, device]
            elif self._counts_dense_steps:
                state["step"] = torch.full((), count, dtype=torch.float32, device=device)

    def _cohorts(self, group: Group, tables: list[Tensor]) -> list[tuple[Tensor, list[Tensor]]]:
        """Groups the tables by their count. Those that leave others behind get a new one."""
        cohorts: dict[Tensor, list[Tensor]] = {}
        for weight in tables:
            cohorts.setdefault(self.state[weight]["step"], []).append(weight)
        if len(tables) < len(group["params"]):
            sizes = Counter(
                self.state[each].get("step") for each in group["params"] if each in self.state
            )
            for count in [
                count for count, members in cohorts.items() if len(members) < sizes[count]
            ]:
                _refuse_in_capture(count)
                cohorts[own := count.clone()] = cohorts.pop(count)
                for weight in cohorts[own]:
                    self.state[weight]["step"] = own
        return list(cohorts.items())

    def _step_tables(
        self, group: Group, count: Tensor, tables: list[Tensor], scaling: Scaling
    ) -> None:
        (optimizer, settings), rate, count = self._native(group), group["lr"], count.view(1)
        is_on_device = isinstance(rate, Tensor) and not rate.is_cpu
        step = _ops.next_step(
            _ops.Settings(count, 0.0 if is_on_device else float(rate), **settings)
        )
        if is_on_device:
            step[native.LEARNING_RATE] = rate.view(())
        if group.get("lr_decay"):
            step[native.LEARNING_RATE] /= 1 + (count[0] - 1) * group["lr_decay"]

        names = [slot.name for slot in self._slots(group)]
        for bank, term, weights in self._gradients_of(tables, scaling):
            if group.get("maximize"):
                term = term.scaled(-1.0)
            if scaling.found_inf is not None:
                term = term.without(scaling.found_inf.bool(), bank.layout.num_rows)
            parts = {
                number: [weight, *(self.state[weight][name] for name in names)]
                for number, weight in weights.items()
            }
            # The count makes the rounding repeat on every rank, and after a checkpoint.
            bank.update(
                term, parts, Update(optimizer, step, None if bank.dtype == torch.float32 else count)
            )
        if scaling.found_inf is not None:
            count.sub_(scaling.found_inf.long())

    def _gradients_of(
        self, tables: list[Tensor], scaling: Scaling
    ) -> Iterable[tuple[Bank, Term, dict[int, Tensor]]]:
        """Yields each term with its tables, by their numbers in its bank."""
        sharing: dict[Kept, dict[int, Tensor]] = {}
        for weight in tables:
            if (contents := contents_of(weight.grad)) is None:
                yield self._dense_gradient_of(weight, scaling)
            elif contents.kept is not None:
                sharing.setdefault(contents.kept, {})[contents.table] = weight
        for kept, weights in sharing.items():
            kept.bank.waiting.discard(kept)
            if scaling.grad_scale is not None:
                kept.scale(weights, scaling.grad_scale.reciprocal())
            if (term := kept.total()) is not None:
                yield kept.bank, term, weights

    def _dense_gradient_of(
        self, weight: Tensor, scaling: Scaling
    ) -> tuple[Bank, Term, dict[int, Tensor]]:
        gradient: Any = weight.grad
        if scaling.grad_scale is not None:
            gradient.div_(scaling.grad_scale)
        gradient = gradient.read() if isinstance(gradient, KeptGradient) else gradient.to_dense()
        bank = self._dense_banks.get(weight)
        if bank is None or (bank.shapes, bank.dtype, bank.device) != (
            [weight.shape],
            weight.dtype,
            weight.device,
        ):
            bank = self._dense_banks[weight] = Bank([weight], [0], {})
        return bank, Term.of_dense(gradient, bank.vector_width, bank.key_bounds.dtype), {0: weight}

    def _step_dense(self, group: Group, params: list[Tensor], scaling: Scaling) -> None:
        names = [slot.name for slot in self._slots(group)] + ["step"] * self._counts_dense_steps
        kinds: dict[bool, list[Tensor]] = {True: [], False: []}
        for parameter in params:
            kinds[_has_fused_kernel(parameter)].append(parameter)
        for is_fused, some in kinds.items():
            gradients: list[Any] = [parameter.grad for parameter in some]
            states = [gradients, *([self.state[each][name] for each in some] for name in names)]
            if some and is_fused:
                self._update_dense(group, some, states, fused=True, **scaling._asdict())
            elif some and not scaling.found_inf:
                for gradient in gradients if scaling.grad_scale is not None else ():
                    gradient.div_(scaling.grad_scale.to(gradient.device))  # type: ignore[union-attr]
                self._update_dense(group, some, states, foreach=False)


def _can_be_fused(weight: Tensor) -> bool:
    """A table on `meta` will be elsewhere by the first step."""
    return is_native(weight) or (weight.is_meta and weight.dtype in DTYPES)


def _has_fused_kernel(parameter: Tensor) -> bool:
    """PyTorch's fused kernels follow a `GradScaler` and a CUDA graph without the host."""
    gradient = parameter.grad
    is_plain = (
        gradient is not None and not gradient.is_sparse and gradient.stride() == parameter.stride()
    )
    return is_plain and parameter.is_cuda and parameter.is_floating_point()


def _refuse_in_capture(tensor: Tensor) -> None:
    if is_captured_on(tensor.device):
        raise RuntimeError(
            "the optimizer's state must be ready before a CUDA graph's capture. Run one step first"
        )
